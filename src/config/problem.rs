//! Mistakes in the configuration, and the words in which they are reported.

use std::fmt;

/// A mistake as it is shown, such as `proxy.toml: line 12: routes.charge.timeout: the number has no unit`.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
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

impl std::error::Error for ConfigError {}

/// A mistake whose line has not been looked up yet.
#[derive(Debug)]
pub struct Problem {
    /// This is the path to the setting, such as `["routes", "charge", "timeout"]`. An index names a table in a list.
    pub key: Vec<String>,
    pub message: String,
}

impl Problem {
    pub fn at(key: &[&str], message: impl Into<String>) -> Self {
        Self { key: key.iter().map(|&part| part.to_owned()).collect(), message: message.into() }
    }

    /// Puts the path of a table in front of the key, so that the table's checks needn't know where it stands.
    pub fn under(mut self, table: &[&str]) -> Self {
        self.key.splice(..0, table.iter().map(|&part| part.to_owned()));
        self
    }
}

/// Returns the error for a setting, so that a check can end with `return refuse(...)`.
pub fn refuse<T>(key: &[&str], message: impl Into<String>) -> Result<T, Problem> {
    Err(Problem::at(key, message))
}

/// Borrows a key's parts, so that they can be matched with a slice pattern.
pub fn parts(key: &[String]) -> Vec<&str> {
    key.iter().map(String::as_str).collect()
}

/// Returns a key as messages write it, such as `routes."cobrança".timeout`.
pub fn dotted(key: &[impl AsRef<str>]) -> String {
    // A hold's index is left out, because the line tells which hold it is.
    let parts = key.iter().enumerate().filter(|&(index, _)| index != 1 || key[0].as_ref() != "holds");
    parts.map(|(_, part)| toml_key(part.as_ref())).collect::<Vec<_>>().join(".")
}

/// Returns a name as a TOML header writes it, with quotes only where they are needed.
pub fn toml_key(name: &str) -> String {
    let is_bare = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if is_bare { name.to_owned() } else { serde_json::Value::from(name).to_string() }
}

/// Returns the number of the line that holds the byte at `offset`, counting from 1.
pub fn line_at(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
}

/// Returns the known word that was probably meant, if one is close enough.
pub fn closest<'a>(typed: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let typed: String = typed.to_lowercase().chars().take(100).collect();
    let scored = known.map(|word| (strsim::jaro_winkler(&typed, &word.to_lowercase()), word));
    scored.filter(|&(score, _)| score > 0.82).max_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, word)| word)
}
