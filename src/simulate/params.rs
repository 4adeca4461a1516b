//! Reads a request's parameters into one shape, whether they came as JSON or as a form.

use std::collections::BTreeMap;

use serde_json::Value;

use super::refusal::Refusal;

const MAX_NAME_BYTES: usize = 200;
const MAX_TEXT_BYTES: usize = 500;
const MAX_AMOUNT: u64 = 99_999_999;

/// Parameters are named as in a form, so `{"card": {"number": 1}}` becomes `card[number]`.
///
/// This type does not implement `Debug`, because it may hold a card number.
#[derive(Default, Hash)]
pub struct Params(BTreeMap<String, String>);

impl Params {
    /// Parses JSON or a form. `Content-Type` is ignored, because `curl -d` calls everything a form.
    pub fn parse(body: &[u8]) -> Result<Self, Refusal> {
        if !body.trim_ascii_start().starts_with(b"{") {
            return Ok(Self::form(body));
        }
        let json = serde_json::from_slice(body).map_err(|cause| Refusal::invalid(format!("Bad JSON: {cause}.")))?;
        let mut params = Self::default();
        params.flatten(String::new(), json)?;
        Ok(params)
    }

    pub fn form(text: &[u8]) -> Self {
        Self(form_urlencoded::parse(text).into_owned().collect())
    }

    fn flatten(&mut self, name: String, value: Value) -> Result<(), Refusal> {
        // Every member repeats its parent's name, so a long one would multiply the body's size.
        if name.len() > MAX_NAME_BYTES {
            return Err(Refusal::invalid(format!("A parameter's name is longer than {MAX_NAME_BYTES} bytes.")));
        }
        let text = match value {
            Value::Null => return Ok(()),
            Value::Object(members) => {
                let nested = |member| if name.is_empty() { member } else { format!("{name}[{member}]") };
                return members.into_iter().try_for_each(|(member, value)| self.flatten(nested(member), value));
            }
            Value::String(text) => text,
            other => other.to_string(),
        };
        self.0.insert(name, text);
        Ok(())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim())
    }

    /// Returns a value that the ledger will keep, and refuses one that is too long for that.
    pub fn text(&self, name: &'static str) -> Result<Option<Box<str>>, Refusal> {
        match self.get(name) {
            Some(text) if text.len() > MAX_TEXT_BYTES => {
                Err(Refusal::param(name, "parameter_invalid", &format!("must be at most {MAX_TEXT_BYTES} bytes long")))
            }
            text => Ok(text.filter(|text| !text.is_empty()).map(Box::from)),
        }
    }

    pub fn required(&self, name: &'static str) -> Result<Box<str>, Refusal> {
        self.text(name)?.ok_or_else(|| Refusal::required(name))
    }

    /// Reads an amount such as `12.5`, and returns it in cents.
    pub fn decimal_amount(&self, name: &'static str) -> Result<u64, Refusal> {
        let cents = self.required(name)?.parse().map(|units: f64| (units * 100.0).round() as u64);
        let rule = format!("must be a number from 0.01 to {}", MAX_AMOUNT as f64 / 100.0);
        let cents = cents.ok().filter(|cents| (1..=MAX_AMOUNT).contains(cents));
        cents.ok_or_else(|| Refusal::param(name, "parameter_invalid", &rule))
    }

    pub fn amount(&self) -> Result<Option<u64>, Refusal> {
        match self.get("amount").map(str::parse) {
            None => Ok(None),
            Some(Ok(amount @ 1..=MAX_AMOUNT)) => Ok(Some(amount)),
            Some(_) => {
                let rule = format!("must be a whole number of cents, from 1 to {MAX_AMOUNT}");
                Err(Refusal::param("amount", "parameter_invalid_integer", &rule))
            }
        }
    }
}
