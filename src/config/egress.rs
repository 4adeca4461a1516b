//! An egress proxy's URL. Its credentials are kept only as a header, and never shown.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::HeaderValue;
use percent_encoding::percent_decode_str;
use toml::Value;

use super::Url;
use super::kinds::{Kind, text};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EgressProxy {
    pub url: Url,
    pub authorization: Option<HeaderValue>,
}

impl Kind for EgressProxy {
    type Value = Self;

    fn read(value: &Value) -> Result<Self, String> {
        const EXAMPLE: &str = "http://127.0.0.1:3128";
        let malformed = || format!("expected the proxy's http:// address, such as \"{EXAMPLE}\"");
        let (scheme, rest) = text(value, EXAMPLE)?.split_once("://").ok_or_else(malformed)?;
        let (credentials, address) =
            rest.rsplit_once('@').map_or((None, rest), |(before, after)| (Some(before), after));
        let url: Url = format!("{scheme}://{address}").parse().map_err(|_| malformed())?;
        if url.is_https() || !url.base_path.is_empty() {
            return Err(malformed());
        }
        let authorization = credentials.map(basic).transpose().map_err(|_| malformed())?;
        Ok(Self { url, authorization })
    }
}

/// RFC 7617.
fn basic(credentials: &str) -> Result<HeaderValue, hyper::header::InvalidHeaderValue> {
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let pair: Vec<u8> = percent_decode_str(user).chain(*b":").chain(percent_decode_str(password)).collect();
    let mut header = HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(pair)))?;
    header.set_sensitive(true);
    Ok(header)
}

impl fmt::Display for EgressProxy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.url.fmt(formatter)
    }
}
