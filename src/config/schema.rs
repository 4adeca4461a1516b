//! The file's JSON Schema, for editors. It comes from the structs that read the file, so it can't miss a key.

use std::borrow::Cow;
use std::path::Path;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Value, json};

use super::file::{File, Route};
use super::kinds::{Key, Kind};
use super::{Origin, Source, resolve};

pub fn schema() -> String {
    // The draft that editors support best.
    let mut schema = SchemaSettings::draft07().into_generator().into_root_schema_for::<File>();
    schema.insert("title".to_owned(), "breakerd's configuration".into());
    schema.insert("required".to_owned(), json!(["upstreams"]));
    // [defaults] is read as a route, but some keys make sense only for one route.
    if let Some(defaults) = schema.pointer_mut("/properties/defaults") {
        defaults["propertyNames"] = json!({ "not": { "enum": Route::default().own_keys().map(|(key, _)| key) } });
        defaults["properties"] = json!({ "retry": { "not": { "required": ["resend_writes_with_header"] } } });
    }
    let mut schema = schema.to_value();
    add_defaults(&mut schema);
    format!("{schema:#}")
}

/// Takes them from what `check` prints for a file that sets nothing, so that each has one home.
fn add_defaults(schema: &mut Value) {
    const ONLY_WHAT_IS_REQUIRED: &str = "upstreams.default.url = 'http://gateway.example'
        fleet.url = 'redis://valkey.example'
        holds = [{ upstream = 'default', from = 2000-01-01T00:00:00Z, until = 2000-01-02T00:00:00Z }]";
    // The last depends on the machine.
    const NO_DEFAULT: [&str; 6] = ["url", "upstream", "holds", "from", "until", "max_memory"];
    let shown = toml::from_str(ONLY_WHAT_IS_REQUIRED).ok().and_then(|file: File| {
        let config = resolve::config(&file, &Source::new(Origin::Text(String::new())), Path::new(""), None).ok()?;
        toml::from_str::<Value>(&config.to_string()).ok()
    });
    let tables = [
        ("", ""),
        ("/definitions/Admin", "/admin"),
        ("/definitions/Fleet", "/fleet"),
        ("/definitions/Hold", "/holds/0"),
        ("/definitions/Upstream", "/upstreams/default"),
        ("/definitions/Route", "/routes/default"),
        ("/definitions/Breaker", "/routes/default/breaker"),
        ("/definitions/Retry", "/routes/default/retry"),
    ];
    for (definition, table) in tables {
        let values = shown.as_ref().and_then(|shown| shown.pointer(table)?.as_object());
        let is_default = |(key, value): &(&String, &Value)| !value.is_object() && !NO_DEFAULT.contains(&key.as_str());
        for (key, value) in values.into_iter().flatten().filter(is_default) {
            if let Some(setting) = schema.pointer_mut(&format!("{definition}/properties/{key}")) {
                let description = setting["description"].as_str().unwrap_or_default();
                setting["description"] = format!("{description} Default: {value}.").into();
                setting["default"] = value.clone();
            }
        }
    }
}

impl<K: Kind> JsonSchema for Key<K> {
    fn schema_name() -> Cow<'static, str> {
        std::any::type_name::<K>().into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        or_variable(K::schema()).try_into().unwrap_or_default()
    }
}

pub(super) fn or_variable(mut schema: Value) -> Value {
    let variable = json!({ "type": "string", "pattern": "\\$\\{" });
    if let Some(choices) = schema.get_mut("anyOf").and_then(Value::as_array_mut) {
        choices.push(variable);
        schema
    } else if schema["type"] == "string" && schema.get("pattern").is_none() {
        schema
    } else {
        json!({ "anyOf": [schema, variable] })
    }
}

pub(super) fn or_word(word: &str, other: Value) -> Value {
    json!({ "anyOf": [{ "const": word }, other] })
}

/// A lone value is read as a list of one.
pub(super) fn list_of(item: Value) -> Value {
    json!({ "anyOf": [{ "type": "array", "items": or_variable(item.clone()) }, item] })
}
