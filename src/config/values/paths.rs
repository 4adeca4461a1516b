//! Values that name a file or a folder.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::str::FromStr;

use serde_json::{Value as Json, json};
use toml::Value;

use super::kind::{Kind, is_word, text};

impl Kind for PathBuf {
    type Value = Self;

    fn read(value: &Value) -> Result<Self, String> {
        match text(value, "certs/gateway.pem")? {
            "" => Err("the path is empty: name a file, or remove the key".to_owned()),
            // The error doesn't repeat the text, which may be a private key.
            path if path.contains('\n') || path.contains("-----") || path.len() > 150 && !path.contains('.') => {
                Err("expected a file's path, not its contents".to_owned())
            }
            path => Ok(path.into()),
        }
    }

    fn show(path: &Self) -> Value {
        path.display().to_string().into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AccessLog {
    Off,
    Stdout,
    File(LogFile),
}

/// The access log's file. Its `Display` is safe to log.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{}", set_by.as_deref().unwrap_or(&path.to_string_lossy()))]
pub struct LogFile {
    pub path: PathBuf,
    /// Messages show this text instead of a path that came from a variable.
    pub set_by: Option<String>,
}

impl Kind for AccessLog {
    type Value = Self;

    fn read(value: &Value) -> Result<Self, String> {
        // Someone who types one of these words doesn't mean a file of that name.
        const NOT_FILES: [&str; 9] = ["on", "true", "false", "yes", "no", "none", "stderr", "json", "-"];
        match PathBuf::read(value) {
            _ if is_word(value, "off") => Ok(Self::Off),
            _ if is_word(value, "stdout") => Ok(Self::Stdout),
            Ok(path) if !NOT_FILES.iter().any(|word| is_word(value, word)) => {
                Ok(Self::File(LogFile { path, set_by: None }))
            }
            _ => Err("expected \"off\", \"stdout\" or a file's path, such as \"access.log\"".to_owned()),
        }
    }

    fn show(log: &Self) -> Value {
        match log {
            Self::Off => "off".into(),
            Self::Stdout => "stdout".into(),
            Self::File(file) => PathBuf::show(&file.path),
        }
    }

    fn schema() -> Json {
        json!({ "type": "string", "examples": ["off", "stdout", "access.log"] })
    }
}

/// The journal's folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StateDir {
    Off,
    /// The journal goes in [`default_state_dir`], if that can be used. The file can't spell this value.
    Default,
    Named(PathBuf),
}

impl FromStr for StateDir {
    type Err = &'static str;

    fn from_str(typed: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected \"off\" or a folder's path, such as \"/var/lib/breakerd\"";
        match &*typed.trim().to_lowercase() {
            "off" => Ok(Self::Off),
            // Someone who types one of these words doesn't mean a folder of that name.
            "" | "on" | "true" | "false" | "yes" | "no" | "none" | "auto" | "default" | "memory" => Err(EXPECTED),
            path if path.contains(char::is_control) => Err(EXPECTED),
            path if path.starts_with('~') => Err("a ~ is not expanded: write the folder's whole path"),
            _ => Ok(Self::Named(typed.trim().into())),
        }
    }
}

impl Kind for StateDir {
    type Value = Self;

    fn read(value: &Value) -> Result<Self, String> {
        Ok(value.as_str().unwrap_or_default().parse()?)
    }

    fn show(folder: &Self) -> Value {
        if let Self::Named(path) = folder { PathBuf::show(path) } else { "off".into() }
    }

    fn schema() -> Json {
        json!({ "type": "string", "examples": ["off", "/var/lib/breakerd"] })
    }
}

/// Returns the folder for the sidecar that listens on `listen`. Port 0 has none, since it identifies no sidecar.
pub fn default_state_dir(listen: SocketAddr) -> Option<PathBuf> {
    // The XDG specification ignores a relative path, and therefore an empty one.
    let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let base = absolute("XDG_STATE_HOME").or_else(|| Some(absolute("HOME")?.join(".local/state")))?;
    let name = format!("{}_{}", listen.ip(), listen.port()).replace(':', "-");
    (listen.port() != 0).then(|| base.join("breakerd").join(name))
}
