//! The trait that every kind of value implements, and the kinds that wrap another kind.

use std::marker::PhantomData;

use serde_json::{Value as Json, json};
use toml::Value;
use unicode_normalization::UnicodeNormalization;

use crate::policy::breaker::Auto;

/// A kind of value, such as a duration. It knows how the value is read, shown and described to editors.
pub trait Kind {
    type Value: Clone;

    /// This is the error for a [`List`] of this kind that has no items.
    const IF_EMPTY: &str = "an empty list matches nothing: name a value";

    /// Checks a value from the file.
    ///
    /// An error is `cause` or `cause: advice`. Only the advice may repeat the value, and only in quotes or braces, so
    /// that the advice can be left out where the value came from a variable.
    fn read(value: &Value) -> Result<Self::Value, String>;

    /// Returns the value as `check` prints it, in a form that `read` accepts.
    fn show(value: &Self::Value) -> Value;

    /// Returns the JSON Schema for editors. It may accept more than `read` does.
    fn schema() -> Json {
        json!({ "type": "string" })
    }
}

/// Returns a string without the spaces at its ends, or an error that gives `example`.
pub fn text<'a>(value: &'a Value, example: &str) -> Result<&'a str, String> {
    value.as_str().map(str::trim).ok_or_else(|| format!("expected text in quotes, such as \"{example}\""))
}

/// Returns a name in the one form that is compared and shown, however its accents were encoded.
pub fn normalized_name(typed: &str) -> String {
    typed.nfc().collect()
}

pub fn is_word(value: &Value, word: &str) -> bool {
    value.as_str().is_some_and(|text| text.trim().eq_ignore_ascii_case(word))
}

/// Returns the items of a list. A lone value counts as a list of one.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// Returns the schema of a list that may also be written as a lone item.
pub fn list_of(item: Json) -> Json {
    json!({ "anyOf": [{ "type": "array", "items": or_variable(item.clone()) }, item] })
}

/// Widens a schema so that it also accepts a string with a `${VARIABLE}`.
pub fn or_variable(mut schema: Json) -> Json {
    let variable = json!({ "type": "string", "pattern": "\\$\\{" });
    if let Some(choices) = schema.get_mut("anyOf").and_then(Json::as_array_mut) {
        choices.push(variable);
    } else if schema["type"] != "string" || schema.get("pattern").is_some() {
        return json!({ "anyOf": [schema, variable] });
    }
    schema
}

/// A list of one or more values of another kind.
pub struct List<K>(PhantomData<K>);

impl<K: Kind> Kind for List<K> {
    type Value = Vec<K::Value>;

    fn read(value: &Value) -> Result<Self::Value, String> {
        if items(value).is_empty() { Err(K::IF_EMPTY.to_owned()) } else { items(value).iter().map(K::read).collect() }
    }

    fn show(items: &Self::Value) -> Value {
        Value::Array(items.iter().map(K::show).collect())
    }

    fn schema() -> Json {
        list_of(K::schema())
    }
}

/// The word `"auto"`, or a value of another kind.
pub struct OrAuto<K>(PhantomData<K>);

impl<K: Kind> Kind for OrAuto<K> {
    type Value = Auto<K::Value>;

    fn read(value: &Value) -> Result<Self::Value, String> {
        Ok(read_unless::<K>("auto", value)?.map_or(Auto::Fitted, Auto::Exactly))
    }

    fn show(value: &Self::Value) -> Value {
        if let Auto::Exactly(value) = value { K::show(value) } else { "auto".into() }
    }

    fn schema() -> Json {
        json!({ "anyOf": [{ "const": "auto" }, K::schema()] })
    }
}

/// The word `"off"`, or a value of another kind.
pub struct OrOff<K>(PhantomData<K>);

impl<K: Kind> Kind for OrOff<K> {
    type Value = Option<K::Value>;

    fn read(value: &Value) -> Result<Self::Value, String> {
        read_unless::<K>("off", value)
    }

    fn show(value: &Self::Value) -> Value {
        value.as_ref().map_or_else(|| "off".into(), K::show)
    }

    fn schema() -> Json {
        json!({ "anyOf": [{ "const": "off" }, K::schema()] })
    }
}

/// Reads a value of kind `K`, or returns `None` if the value is `word`.
fn read_unless<K: Kind>(word: &str, value: &Value) -> Result<Option<K::Value>, String> {
    if is_word(value, word) { Ok(None) } else { K::read(value).map(Some).map_err(|fix| format!("{fix}, or {word:?}")) }
}
