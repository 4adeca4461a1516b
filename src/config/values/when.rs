//! A route's `when`: a condition on one header or query parameter of the request.

use hyper::{HeaderMap, Uri};
use serde_json::{Value as Json, json};
use toml::{Table, Value};

use super::field::{Literal, Test};
use super::header_names::is_credential;
use super::kind::{Kind, List, normalized_name, or_variable, text};
use crate::http::fields::{Field, Message};

#[derive(Clone, Debug, PartialEq)]
pub struct When {
    /// This is a header or a query parameter, since the route is chosen before the body is read.
    pub field: Field,
    pub test: Test,
}

/// The result of testing a request against a route's `when`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhenMatch {
    Yes,
    No,
    /// The field is repeated and only some of its values pass. Nobody knows which one the gateway would obey.
    Ambiguous,
}

impl When {
    /// Tests a request. Clients may join a repeated header with commas, so for a `read_only` route, where a wrong
    /// match could make a payment twice, every part between commas has to pass.
    pub fn matches(&self, target: &Uri, headers: &HeaderMap, read_only: bool) -> WhenMatch {
        let is_header = matches!(self.field, Field::Header(_));
        let (mut any_passed, mut any_failed) = (false, false);
        for value in Message::new(headers, Some(target), &[]).all(&self.field) {
            let (passed, has_other_part) = match &self.test {
                Test::Equals(all) if is_header => (all.iter().any(|one| unquoted(one) == unquoted(&value)), false),
                Test::Equals(all) => (all.contains(&value), false),
                Test::Contains(part) => {
                    (value.contains(part), !part.contains(',') && value.split(',').any(|item| !item.contains(part)))
                }
            };
            any_passed |= passed;
            any_failed |= !passed || read_only && is_header && has_other_part;
        }
        match (any_passed, any_failed) {
            (true, false) => WhenMatch::Yes,
            (true, true) => WhenMatch::Ambiguous,
            (false, _) => WhenMatch::No,
        }
    }

    /// Returns a text that is the same for two conditions that differ only in the order or quoting of their values.
    pub fn canonical(&self) -> String {
        let Test::Equals(values) = &self.test else { return format!("{self:?}") };
        let is_header = matches!(self.field, Field::Header(_));
        let values = values.iter().map(|value| if is_header { unquoted(value) } else { value });
        format!("{:?} {:?}", self.field, values.collect::<std::collections::BTreeSet<_>>())
    }
}

/// SOAP 1.1 puts `SOAPAction` in quotes, and some clients leave them out.
fn unquoted(value: &str) -> &str {
    value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(value)
}

impl Kind for When {
    type Value = Self;

    fn read(value: &Value) -> Result<Self, String> {
        const EXPECTED: &str = "expected one of header and query, with one of equals and contains: \
                                write when = { header = \"SOAPAction\", contains = \"Query\" }";
        let table = value.as_table().ok_or(EXPECTED)?;
        if ["json", "form", "xml"].iter().any(|&kind| table.contains_key(kind)) {
            return Err(
                "can't look into the body, which is read after the route is chosen: name a header or query".into()
            );
        }
        let name = |value| text(value, "SOAPAction").ok().filter(|name| !name.is_empty()).ok_or(EXPECTED);
        let field = match (table.get("header"), table.get("query")) {
            _ if table.len() != 2 => return Err(EXPECTED.into()),
            (Some(header), None) => Field::Header(name(header)?.parse().map_err(|_| "expected a header's name alone")?),
            (None, Some(query)) => Field::Query(normalized_name(name(query)?)),
            _ => return Err(EXPECTED.into()),
        };
        let test = match (table.get("equals"), table.get("contains")) {
            (Some(values), _) => Test::Equals(List::<Literal>::read(values)?),
            (_, part) => Test::Contains(Literal::read(part.ok_or(EXPECTED)?)?),
        };
        if test == Test::Contains(String::new()) {
            return Err("contains is empty, so every value would match: name a part of the value".into());
        }
        Ok(Self { field, test })
    }

    fn show(when: &Self) -> Value {
        let (kind, name) = when.field.parts();
        let (test, wanted) = match &when.test {
            Test::Equals(values) => ("equals", List::<Literal>::show(values)),
            Test::Contains(part) => ("contains", Literal::show(part)),
        };
        let wanted = if is_credential(&name.to_lowercase()) { "(hidden)".into() } else { wanted };
        Table::from_iter([(kind.to_owned(), name.into()), (test.to_owned(), wanted)]).into()
    }

    fn schema() -> Json {
        let one_of = |keys: [&str; 2]| json!({ "oneOf": keys.map(|key| json!({ "required": [key] })) });
        let (name, equals) = (json!({ "type": "string" }), or_variable(List::<Literal>::schema()));
        json!({
            "type": "object",
            "properties": { "header": name, "query": name, "equals": equals, "contains": Literal::schema() },
            "additionalProperties": false,
            "allOf": [one_of(["header", "query"]), one_of(["equals", "contains"])]
        })
    }
}
