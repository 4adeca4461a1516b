//! A mistake in the configuration, and where in the file it stands.

use std::fmt;
use std::ops::Range;
use std::path::Path;

use toml::de::{DeTable, DeValue};

/// A mistake as it is shown: `proxy.toml:12: routes.charge.timeout: ...`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError(String);

impl ConfigError {
    pub(super) fn new(origin: impl fmt::Display, line: Option<usize>, message: String) -> Self {
        let line = line.map(|line| format!(": line {line}")).unwrap_or_default();
        // A URL typed under the wrong key would otherwise be repeated with its password.
        let hide = |word| if str::contains(word, '@') && str::contains(word, ':') { "(hidden)" } else { word };
        let message = message.split(' ').map(hide).collect::<Vec<_>>().join(" ");
        Self(format!("{origin}{line}: {message}"))
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for ConfigError {}

/// A mistake that has yet to be found in the text: the parser knows its offset, and the checks know its key.
#[derive(Debug)]
pub struct Problem {
    place: Place,
    pub message: String,
}

#[derive(Debug)]
enum Place {
    Key(Vec<String>),
    Offset(usize),
}

impl Problem {
    pub fn at(key: &[&str], message: impl Into<String>) -> Self {
        Self { place: Place::Key(key.iter().map(|&part| part.to_owned()).collect()), message: message.into() }
    }

    pub fn at_offset(offset: usize, message: String) -> Self {
        Self { place: Place::Offset(offset), message }
    }

    pub fn locate(self, path: &Path, text: &str) -> ConfigError {
        let (document, syntax_errors) = DeTable::parse_recoverable(text);
        let mut entries = Vec::new();
        collect_entries(document.get_ref(), &[], &mut entries);
        let mut message = self.message;
        let (offset, key) = match self.place {
            // A key that is missing is shown at its table.
            Place::Key(key) => {
                let nearest =
                    entries.iter().filter(|entry| key.starts_with(&entry.key)).max_by_key(|entry| entry.key.len());
                (nearest.map(|entry| entry.name.start), dotted(&key))
            }
            Place::Offset(offset) if syntax_errors.is_empty() => {
                let named = entries.iter().find(|entry| entry.name.contains(&offset));
                let valued = || entries.iter().rfind(|entry| entry.value.contains(&offset));
                (Some(offset), named.or_else(valued).map(|entry| dotted(&entry.key)).unwrap_or_default())
            }
            Place::Offset(offset) => {
                let (key, advice) = syntax_advice(text.lines().nth(line_at(text, offset) - 1).unwrap_or_default());
                message += advice;
                (Some(offset), key.to_owned())
            }
        };
        let message = if key.is_empty() { message } else { format!("{key}: {message}") };
        ConfigError::new(path.display(), offset.map(|offset| line_at(text, offset)), message)
    }
}

/// The key on a line that doesn't parse, and the mend for the slips that people make most.
fn syntax_advice(line: &str) -> (&str, &'static str) {
    let (key, value) = line.split_once('=').map_or(("", ""), |(key, value)| (key.trim(), value.trim()));
    let key = if key.chars().all(|letter| letter.is_alphanumeric() || "_-.".contains(letter)) { key } else { "" };
    let advice = if line.contains(['“', '”', '‘', '’']) {
        " (replace the curly quotes with straight ones)"
    } else if line.contains('\u{a0}') {
        " (replace the no-break space with a plain one)"
    } else if line.trim_start().starts_with('[') && !line.is_ascii() {
        " (a name with accents goes in quotes, as in [routes.\"cobrança\"])"
    } else if value.starts_with(|first: char| first.is_ascii_digit()) && value.contains(char::is_alphabetic) {
        " (a value with a unit goes in quotes, as in \"5s\")"
    } else {
        ""
    };
    (key, advice)
}

struct Entry {
    key: Vec<String>,
    name: Range<usize>,
    value: Range<usize>,
}

fn collect_entries(table: &DeTable<'_>, parent: &[String], entries: &mut Vec<Entry>) {
    for (name, value) in table {
        let key = [parent, &[name.get_ref().to_string()]].concat();
        entries.push(Entry { key: key.clone(), name: name.span(), value: value.span() });
        if let DeValue::Table(inner) = value.get_ref() {
            collect_entries(inner, &key, entries);
        }
    }
}

fn dotted(key: &[String]) -> String {
    key.iter().map(|part| super::toml_key(part)).collect::<Vec<_>>().join(".")
}

pub fn line_at(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
}

/// The known word that was probably meant.
pub fn closest<'a>(typed: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let typed: String = typed.to_lowercase().chars().take(100).collect();
    let scored = known.map(|word| (strsim::jaro_winkler(&typed, &word.to_lowercase()), word));
    scored.filter(|&(score, _)| score > 0.82).max_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, word)| word)
}
