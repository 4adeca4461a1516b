//! Reads URL-encoded forms and queries. The `form_urlencoded` crate assumes UTF-8, and would garble other text.

use encoding_rs::Encoding;
use percent_encoding::percent_decode;

use super::body::{Body, decode};

/// Returns every value that has this name in a list of `name=value` pairs.
pub fn values<'a>(pairs: &'a [u8], charset: &'static Encoding, name: &'a str) -> impl Iterator<Item = String> + 'a {
    let unescape = move |escaped: &[u8]| {
        let spaced: Vec<_> = escaped.iter().map(|&byte| if byte == b'+' { b' ' } else { byte }).collect();
        decode(&percent_decode(&spaced).collect::<Vec<_>>(), charset)
    };
    pairs.split(|&byte| byte == b'&').filter_map(move |pair| {
        let mut halves = pair.splitn(2, |&byte| byte == b'=');
        let found = halves.next()?;
        // Most names need no decoding, which would take three allocations for each pair.
        let is_plain = found.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-.[]".contains(byte));
        let is_wanted = if is_plain { found == name.as_bytes() } else { unescape(found) == name };
        is_wanted.then(|| unescape(halves.next().unwrap_or_default()))
    })
}

/// Returns every value that has this name, or none if the body is evidently not a form.
pub fn values_in_body<'a>(body: &'a Body<'_>, name: &'a str) -> impl Iterator<Item = String> + 'a {
    // An `&name=` inside JSON, XML or a multipart body would take all that follows for its value, a card's number too.
    let pairs = match body.bytes.trim_ascii() {
        [b'{' | b'[' | b'<', ..] | [b'-', b'-', ..] => &[],
        pairs => pairs,
    };
    values(pairs, body.charset, name)
}
