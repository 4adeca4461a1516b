//! The token that the admin port's controls ask for.

use std::path::Path;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA256, digest};

use super::files::Files;
use super::problem::{Problem, refuse};

const VARIABLE: &str = "BREAKERD_ADMIN_TOKEN";

#[derive(Clone)]
pub struct Token(String);

impl Token {
    /// Returns the token in the environment, or else the one in `file`.
    pub(super) fn find(file: Option<&Path>, files: &mut Files) -> Result<Option<Self>, Problem> {
        const KEY: &[&str] = &["admin", "token_file"];
        if let Some(text) = Self::in_environment() {
            return Self::parse(&text, VARIABLE, &[]).map(Some);
        }
        let Some(path) = file else { return Ok(None) };
        // The error doesn't repeat the path, in case the token itself was typed in its place.
        let text = files.read_lossy(path).or_else(|cause| refuse(KEY, format!("the file cannot be read: {cause}")))?;
        Self::parse(&text, "the file", KEY).map(Some)
    }

    fn parse(text: &str, origin: &str, key: &[&str]) -> Result<Self, Problem> {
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
