//! A request's parameters, the same whether they came as JSON or as a form.

use std::collections::BTreeMap;

use axum::Form;
use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::header::CONTENT_TYPE;
use serde_json::Value;

use super::refusal::Refusal;

const LONGEST_NAME: usize = 200;
const LONGEST_TEXT: usize = 500;
const LARGEST_AMOUNT: u64 = 99_999_999;

/// Named as in a form: `{"card": {"number": 1}}` is `card[number]`. Not `Debug`, since it may hold a card number.
#[derive(Default, Hash)]
pub struct Params(BTreeMap<String, String>);

impl Params {
    /// Goes by the body and not by `Content-Type`, because `curl -d` calls everything a form.
    pub async fn parse(body: Bytes) -> Result<Self, Refusal> {
        if !body.trim_ascii_start().starts_with(b"{") {
            let form = Request::post("/").header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(body.into());
            let unreadable = || Refusal::invalid("The body is neither a JSON object nor a form.");
            let Form(params) =
                Form::from_request(form.map_err(|_| unreadable())?, &()).await.map_err(|_| unreadable())?;
            return Ok(Self(params));
        }
        let json = serde_json::from_slice(&body).map_err(|cause| Refusal::invalid(format!("Bad JSON: {cause}.")))?;
        let mut params = Self::default();
        params.flatten(String::new(), json)?;
        Ok(params)
    }

    fn flatten(&mut self, name: String, value: Value) -> Result<(), Refusal> {
        // Every member repeats its parent's name, so a long one would multiply the body's size.
        if name.len() > LONGEST_NAME {
            return Err(Refusal::invalid(format!("A parameter's name is longer than {LONGEST_NAME} bytes.")));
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

    /// A value that is short enough to keep.
    pub fn text(&self, name: &'static str) -> Result<Option<Box<str>>, Refusal> {
        match self.get(name) {
            Some(text) if text.len() > LONGEST_TEXT => {
                Err(Refusal::param(name, "parameter_invalid", &format!("must be at most {LONGEST_TEXT} bytes long")))
            }
            text => Ok(text.filter(|text| !text.is_empty()).map(Box::from)),
        }
    }

    pub fn amount(&self) -> Result<Option<u64>, Refusal> {
        match self.get("amount").map(str::parse) {
            None => Ok(None),
            Some(Ok(amount @ 1..=LARGEST_AMOUNT)) => Ok(Some(amount)),
            Some(_) => {
                let rule = format!("must be a whole number of cents, from 1 to {LARGEST_AMOUNT}");
                Err(Refusal::param("amount", "parameter_invalid_integer", &rule))
            }
        }
    }
}
