//! Checks that docs/configuration.md lists the settings and defaults that the binary has.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::support::*;

const TABLES: [(&str, &str); 11] = [
    ("", ""),
    ("admin", "/definitions/Admin"),
    ("admin.tokens.NAME", "/definitions/AdminToken"),
    ("fleet", "/definitions/Fleet"),
    ("holds", "/definitions/Hold"),
    ("upstreams.NAME", "/definitions/Upstream"),
    ("routes.NAME", "/definitions/Route"),
    ("routes.NAME.breaker", "/definitions/Breaker"),
    ("routes.NAME.answers", "/definitions/Answer"),
    ("routes.NAME.reconcile", "/definitions/Reconcile"),
    ("routes.NAME.retry", "/definitions/Retry"),
];

/// A map of each setting's default, by table and key.
type Settings = BTreeMap<(&'static str, String), Option<Value>>;

pub fn settings() -> Settings {
    let schema: Value = serde_json::from_str(&Folder::empty().run(&["schema"]).stdout).unwrap();
    let mut settings = Settings::new();
    for (table, definition) in TABLES {
        for (key, setting) in schema.pointer(definition).unwrap()["properties"].as_object().unwrap() {
            if !setting.to_string().contains("$ref") {
                settings.insert((table, key.clone()), setting.get("default").cloned());
            }
        }
    }
    settings
}

#[test]
fn the_page_lists_every_setting_with_its_default() {
    let (mut documented, mut table) = (Settings::new(), None);
    for line in include_str!("../../../docs/configuration.md").lines() {
        if let Some((_, heading)) = line.split_once("## ") {
            let name = if heading == "The top of the file" { "" } else { heading.trim_matches(['`', '[', ']']) };
            table = TABLES.iter().map(|&(table, _)| table).find(|&table| table == name);
        } else if let Some(table) = table.filter(|_| line.starts_with("| `")) {
            let cells: Vec<_> = line.split('|').map(str::trim).collect();
            let default = cells[2].strip_prefix('`').map(|rest| {
                let typed = rest.split('`').next().unwrap();
                toml::from_str::<Value>(&format!("value = {typed}")).unwrap()["value"].clone()
            });
            for key in cells[1].split(", ") {
                documented.insert((table, key.trim_matches('`').to_owned()), default.clone());
            }
        }
    }
    let settings = settings();
    for key in settings.keys().chain(documented.keys()) {
        assert_eq!(documented.get(key), settings.get(key), "{key:?}: the page, then the binary");
    }
}
