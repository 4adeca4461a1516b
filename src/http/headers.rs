//! Helpers for headers, above all for those that belong to one connection and are not relayed (RFC 9110, 7.6.1).

use hyper::HeaderMap;
use hyper::header::{CONNECTION, CONTENT_LENGTH, Entry, HeaderName, HeaderValue, TRAILER, TRANSFER_ENCODING};

/// A `HeaderMap` takes about this many bytes for each header, beyond its name and its value.
const MEMORY_OVERHEAD: usize = 100;
/// HTTP/2's limits count this many bytes for each header, beyond its name and its value (RFC 9113, 6.5.2).
const HTTP2_OVERHEAD: usize = 32;

/// Returns about how many bytes of memory a header takes in a `HeaderMap`.
pub fn size(name: &str, value: &HeaderValue) -> usize {
    name.len() + value.len() + MEMORY_OVERHEAD
}

/// Converts the memory that a head with this many headers takes to its size as HTTP/2 counts it.
pub fn http2_size(memory: usize, headers: usize) -> usize {
    memory.saturating_sub(headers * (MEMORY_OVERHEAD - HTTP2_OVERHEAD))
}

pub fn content_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

pub fn is_hop_by_hop(name: &str) -> bool {
    matches!(
        name,
        "connection"
            | "keep-alive"
            | "proxy-authenticate"
            | "proxy-authorization"
            | "proxy-connection"
            | "te"
            | "transfer-encoding"
            | "upgrade"
    )
}

/// Removes `Connection` and the headers that it names.
pub fn remove_connection(headers: &mut HeaderMap) {
    let Entry::Occupied(connection) = headers.entry(CONNECTION) else { return };
    let names = connection.iter().flat_map(tokens).filter(|token| !is_any_of(token, &["keep-alive", "close"]));
    let named: Vec<HeaderName> = names.filter_map(|token| HeaderName::from_bytes(token).ok()).collect();
    connection.remove();
    for name in named {
        headers.remove(name);
    }
}

pub fn remove_where(headers: &mut HeaderMap, unwanted: impl Fn(&HeaderName) -> bool) {
    let names: Vec<HeaderName> = headers.keys().filter(|name| unwanted(name)).cloned().collect();
    for name in names {
        headers.remove(name);
    }
}

/// Names the trailers in a `Trailer` header. HTTP/2 needs none, but over HTTP/1.1 hyper drops undeclared trailers.
pub fn declare_trailers(headers: &mut HeaderMap, trailers: &HeaderMap) {
    if !headers.contains_key(TRAILER) {
        headers.extend(trailers.keys().map(|name| (TRAILER, name.clone().into())));
    }
}

/// Returns whether `Transfer-Encoding` names anything but `chunked`. hyper decodes only that, so another coding would
/// stay on the body after its header was removed.
pub fn has_unknown_coding(headers: &HeaderMap) -> bool {
    let mut codings = headers.get_all(TRANSFER_ENCODING).iter().flat_map(tokens);
    codings.next().is_some_and(|first| !is_any_of(first, &["chunked"]) || codings.next().is_some())
}

pub fn has_token(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    headers.get_all(name).iter().flat_map(tokens).any(|other| is_any_of(other, &[token]))
}

pub fn tokens(value: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    value.as_bytes().split(|&byte| byte == b',').map(<[u8]>::trim_ascii).filter(|token| !token.is_empty())
}

pub fn is_any_of(token: &[u8], words: &[&str]) -> bool {
    words.iter().any(|word| token.eq_ignore_ascii_case(word.as_bytes()))
}
