//! A route's fields, and what it does with a repeated key.

use hyper::header::HeaderName;
use serde_json::{Value as Json, json};
use toml::Value;

use super::kinds::{Key, Kind, OrOff, is_word, items, text};
use super::problem::Problem;
use super::{Pattern, RouteConfig, file, header_names, limits};
use crate::http::fields::Field;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Repeats {
    #[default]
    Relay,
    Refuse,
}

impl Repeats {
    pub fn name(self) -> &'static str {
        match self {
            Self::Relay => "relay",
            Self::Refuse => "refuse",
        }
    }
}

impl Kind for Repeats {
    type Value = Self;

    fn read(value: &Value) -> Result<Self, String> {
        let repeats = [Self::Relay, Self::Refuse].into_iter().find(|repeats| is_word(value, repeats.name()));
        repeats.ok_or("expected \"relay\" or \"refuse\"".to_owned())
    }

    fn schema() -> Json {
        json!({ "enum": ["relay", "refuse"] })
    }
}

/// A field as typed. A segment's name means something only with a route's path.
#[derive(Clone)]
pub enum TypedField {
    Placeholder(String),
    Other(Field),
}

const KINDS: [&str; 6] = ["header", "query", "path", "json", "form", "xml"];

impl Kind for TypedField {
    type Value = Self;

    fn read(value: &Value) -> Result<Self, String> {
        let malformed = || format!("expected a field such as {{ json = \"/id\" }}, with one of {}", KINDS.join(", "));
        let only_entry = value.as_table().filter(|table| table.len() == 1).and_then(|table| table.iter().next());
        let (kind, name) = only_entry.ok_or_else(malformed)?;
        let name = super::normalized_name(text(name, "order_id")?);
        Ok(Self::Other(match kind.as_str() {
            _ if name.is_empty() => return Err("the name is empty".to_owned()),
            "path" => return Ok(Self::Placeholder(name.trim_matches(['{', '}']).to_owned())),
            "header" => Field::Header(header(&name)?),
            "query" => Field::Query(name),
            "json" => Field::Json(name.parse()?),
            "form" => Field::Form(name),
            "xml" => Field::Xml(name.parse()?),
            _ => return Err(malformed()),
        }))
    }

    fn schema() -> Json {
        let kinds: serde_json::Map<_, _> =
            KINDS.iter().map(|&kind| (kind.to_owned(), json!({ "type": "string" }))).collect();
        json!({
            "type": "object", "properties": kinds, "additionalProperties": false, "minProperties": 1, "maxProperties": 1
        })
    }
}

pub struct TypedFields;

impl Kind for TypedFields {
    type Value = Vec<TypedField>;

    fn read(value: &Value) -> Result<Self::Value, String> {
        if !(1..=limits::FIELDS_IN_LIST).contains(&items(value).len()) {
            return Err(format!("expected a list of 1 to {} fields", limits::FIELDS_IN_LIST));
        }
        items(value).iter().map(TypedField::read).collect()
    }

    fn schema() -> Json {
        let field = TypedField::schema();
        json!({ "anyOf": [{ "type": "array", "items": field, "minItems": 1, "maxItems": limits::FIELDS_IN_LIST }, field] })
    }
}

fn header(typed: &str) -> Result<HeaderName, &'static str> {
    let name: HeaderName = typed.parse().map_err(|_| "expected a header's name alone, such as \"Order-Id\"")?;
    if header_names::is_credential(name.as_str()) {
        return Err("this header holds a credential, which breakerd never keeps: name another field");
    }
    Ok(name)
}

/// Gives `route` its fields. An implied route has no placeholder, so it goes without a default that names one.
pub fn resolve(
    table: &[&str],
    route: &mut RouteConfig,
    typed: &file::Route,
    defaults: &file::Route,
) -> Result<(), Problem> {
    let problem = |key, message: &str| Problem::at(&[table, &[key]].concat(), message);
    let field = |key, own: &Key<OrOff<TypedFields>>, inherited| {
        let typed = own.or(inherited).flatten().unwrap_or_default();
        let mut fields = Vec::new();
        for field in &typed {
            match field {
                TypedField::Other(field) => fields.push(field.clone()),
                TypedField::Placeholder(name) => match segment(&route.path, name) {
                    Ok(None) if table == ["defaults"] || own.0.is_none() => {}
                    Ok(Some(field)) => fields.push(field),
                    Ok(None) => return Err(problem(key, &format!("{NO_PLACEHOLDER}: put it in path once, in braces"))),
                    Err(cause) => return Err(problem(key, &format!("{cause}: put it in path once, in braces"))),
                },
            }
        }
        if fields.is_empty() && !typed.is_empty() && table != ["defaults"] {
            return Err(problem(key, &format!("{NO_PLACEHOLDER}, which [defaults] names: set {key} = \"off\" here")));
        }
        Ok(fields)
    };
    route.idempotency_key = field("idempotency_key", &typed.idempotency_key, &defaults.idempotency_key)?;
    route.reference = field("reference", &typed.reference, &defaults.reference)?;
    route.tenant = field("tenant", &typed.tenant, &defaults.tenant)?;

    let is_no_key =
        |field: &Field| matches!(field, Field::Header(name) if header_names::is_on_every_call(name.as_str()));
    if route.idempotency_key.iter().any(is_no_key) {
        let fix = "this header is no idempotency key, so new payments would be taken for repeats: name another field";
        return Err(problem("idempotency_key", fix));
    }
    let conflict = match route.repeats {
        Repeats::Refuse if route.read_only => "read_only says that this route's POSTs are reads",
        Repeats::Refuse if route.resend_writes_with_header.is_some() => "resend_writes_with_header sends writes again",
        _ => return Ok(()),
    };
    Err(problem("repeats", &format!("refuses a write's repeats, but {conflict}: set repeats = \"relay\" here")))
}

const NO_PLACEHOLDER: &str = "the route's path has no such placeholder";

fn segment(path: &Pattern, name: &str) -> Result<Option<Field>, &'static str> {
    let mut indexes = path.placeholders().filter(|&(_, other)| other == name).map(|(index, _)| index);
    match (indexes.next(), indexes.next()) {
        (index, None) => Ok(index.map(Field::Path)),
        _ => Err("the route's path has more than one such placeholder"),
    }
}
