//! Bearer tokens: those that the admin port asks for, and the one that a reconcile handler is sent.

use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA256, digest};

use super::files::Files;
use super::problem::{Problem, refuse};
use super::values::Role;

const VARIABLE: &str = "BREAKERD_ADMIN_TOKEN";

#[derive(Clone, PartialEq)]
pub struct Token(String);

/// One of the admin port's tokens.
#[derive(Clone)]
pub struct NamedToken {
    pub name: Arc<str>,
    pub role: Role,
    pub token: Token,
}

impl std::fmt::Debug for Token {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("(hidden)")
    }
}

impl Token {
    /// Returns the token in the environment, or else the one in `file`.
    pub(super) fn find(file: Option<&Path>, files: &mut Files) -> Result<Option<Self>, Problem> {
        if let Some(text) = Self::in_environment() {
            return Self::parse(&text, VARIABLE, &[]).map(Some);
        }
        file.map(|path| Self::read(path, &["admin", "token_file"], files)).transpose()
    }

    /// Reads the file that the setting `key` names.
    pub(super) fn read(path: &Path, key: &[&str], files: &mut Files) -> Result<Self, Problem> {
        // The error doesn't repeat the path, in case the token itself was typed in its place.
        let text = files.read_lossy(path).or_else(|cause| refuse(key, format!("the file cannot be read: {cause}")))?;
        Self::parse(&text, "the file", key)
    }

    pub(super) fn parse(text: &str, origin: &str, key: &[&str]) -> Result<Self, Problem> {
        let token = text.trim();
        if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return refuse(key, format!("{origin} must hold the token alone: one word of ASCII characters"));
        }
        Ok(Self(token.to_owned()))
    }

    pub(super) fn in_environment() -> Option<String> {
        std::env::var_os(VARIABLE).filter(|text| !text.is_empty()).map(|text| text.to_string_lossy().into_owned())
    }

    /// Returns whether `offered` is the token. The time that this takes reveals neither the token nor its length.
    pub fn matches(&self, offered: &str) -> bool {
        let [own, offered] = [&self.0, offered].map(|text| digest(&SHA256, text.as_bytes()));
        verify_slices_are_equal(own.as_ref(), offered.as_ref()).is_ok()
    }

    pub fn as_bearer(&self) -> String {
        format!("Bearer {}", self.0)
    }
}
