//! The file's JSON Schema. It is derived from the structs that read the file, so it can't miss a key.
//!
//! Editors use it, and so does the message for a key that is unknown or in the wrong table.

use schemars::Schema;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use serde_json::{Value, json};

use super::file::{File, Route};
use super::problem::closest;
use super::resolve;

/// Each table has its place in the schema, its place in a resolved file, and the words that tell a user where it is.
const TABLES: [(&str, &str, &str); 11] = [
    ("", "", "at the top of the file, above the first table"),
    ("/definitions/Admin", "/admin", "under [admin]"),
    ("/definitions/Upstream", "/upstreams/a", "under [upstreams.NAME]"),
    ("/definitions/Route", "/routes/a", "under [routes.NAME] or [defaults]"),
    ("/definitions/Breaker", "/routes/a/breaker", "under [routes.NAME.breaker] or [defaults.breaker]"),
    ("/definitions/Retry", "/routes/a/retry", "under [routes.NAME.retry] or [defaults.retry]"),
    ("/definitions/Answer", "/routes/a/answers/0", "under [[routes.NAME.answers]] or [[defaults.answers]]"),
    ("/definitions/Fleet", "/fleet", "under [fleet]"),
    ("/definitions/Reconcile", "/routes/a/reconcile", "under [routes.NAME.reconcile] or [defaults.reconcile]"),
    ("/definitions/AdminToken", "/admin/tokens/a", "under [admin.tokens.NAME]"),
    ("/definitions/Hold", "/holds/0", "under [[holds]]"),
];

/// Returns the schema that `breakerd schema` prints.
pub fn schema() -> String {
    let mut schema = derived();
    // [defaults] is read as a route, but some keys make sense only for one route.
    let defaults = &mut schema["properties"]["defaults"];
    defaults["propertyNames"] = json!({ "not": { "enum": Route::default().own_keys().map(|(key, _)| key) } });
    defaults["properties"] = json!({ "retry": { "not": { "required": ["resend_writes_with_header"] } } });
    add_defaults(&mut schema);
    format!("{schema:#}")
}

fn derived() -> Value {
    // Editors support draft 7 best. The derived defaults are dropped, since they only say that a setting is unset.
    let no_defaults = RecursiveTransform(|schema: &mut Schema| _ = schema.remove("default"));
    SchemaSettings::draft07().with_transform(no_defaults).into_generator().into_root_schema_for::<File>().to_value()
}

/// Takes the defaults from a resolved file that sets only what is required, so that each default is written once.
fn add_defaults(schema: &mut Value) {
    const ONLY_WHAT_IS_REQUIRED: &str = "upstreams.a.url = 'http://gateway.example'
        fleet.url = 'redis://valkey.example'
        defaults.reconcile.url = 'http://service.example'
        holds = [{ upstream = 'a', from = 2000-01-01T00:00:00Z, until = 2000-01-02T00:00:00Z }]";
    // The default of `max_memory` depends on the machine, and the others are what that file sets.
    const NO_DEFAULT: [&str; 6] = ["url", "upstream", "holds", "from", "until", "max_memory"];
    let Ok(mut file) = toml::from_str(ONLY_WHAT_IS_REQUIRED) else { return };
    let resolved = resolve::config(&mut file, None).map(|_| json!(file)).unwrap_or_default();
    for (definition, table, _) in TABLES {
        for (key, value) in resolved.pointer(table).and_then(Value::as_object).into_iter().flatten() {
            let is_default = !value.is_null() && !value.is_object() && !NO_DEFAULT.contains(&key.as_str());
            if is_default && let Some(setting) = schema.pointer_mut(&format!("{definition}/properties/{key}")) {
                let description = setting["description"].as_str().unwrap_or_default();
                setting["description"] = format!("{description} Default: {value}.").into();
                setting["default"] = value.clone();
            }
        }
    }
}

/// Explains why the file could not be read at `key`, if the key is unknown or should hold tables.
///
/// It returns `None` for a known setting, whose own message says what is wrong. No value is repeated, since a value in
/// the wrong place may be a credential.
pub fn explain(key: &[String]) -> Option<String> {
    let root = derived();
    let mut schema = &root;
    for part in key {
        let inner = [&schema["properties"][part], &schema["additionalProperties"], &schema["items"]];
        let Some(inner) = inner.into_iter().find(|inner| inner.is_object()) else {
            let known = schema["properties"].as_object()?.keys().map(String::as_str);
            return Some(unknown_key(&root, part, known.collect()));
        };
        // Draft 7 wraps a reference in `allOf` where it has a description beside it.
        let reference = inner["$ref"].as_str().or(inner["allOf"][0]["$ref"].as_str());
        schema = reference.and_then(|reference| root.pointer(reference.strip_prefix('#')?)).unwrap_or(inner);
    }
    let advice = match schema["type"].as_str()? {
        "array" => {
            "a list of tables, each under a header in double brackets: write [[holds]] or [[routes.NAME.answers]]"
        }
        "object" => "a table, under a header in single brackets such as [routes.charge] or [routes.charge.retry]",
        _ => return None,
    };
    Some(format!("expected {advice}"))
}

fn unknown_key(schema: &Value, key: &str, known: Vec<&str>) -> String {
    if ["retries", "max_retries"].contains(&key) {
        return "unknown key: set max_attempts, which counts the first attempt too, under [routes.NAME.retry]".into();
    }
    let has_key = |definition| schema.pointer(definition).is_some_and(|table| table["properties"][key].is_object());
    let home = TABLES.into_iter().find(|&(definition, ..)| has_key(definition)).map(|(.., home)| home);
    match (closest(key, known.iter().copied()), home) {
        (Some(near), None) => format!("unknown key: did you mean `{near}`?"),
        (Some(near), Some(home)) => format!("unknown key here: did you mean `{near}`? `{key}` belongs {home}"),
        (None, Some(home)) => format!("unknown key here: it belongs {home}"),
        (None, None) => format!("unknown key: the keys here are {}", known.join(", ")),
    }
}
