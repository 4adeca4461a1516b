//! The headers that belong to one connection and are not relayed (RFC 9110, 7.6.1).

use hyper::HeaderMap;
use hyper::header::{CONNECTION, Entry, HeaderName, HeaderValue, TRAILER, TRANSFER_ENCODING};

/// The memory that a header takes in a map.
pub fn size(name: &HeaderName, value: &HeaderValue) -> usize {
    name.as_str().len() + value.len() + 100
}

pub fn is_hop_by_hop(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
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

/// HTTP/2 needs no notice of trailers, and over HTTP/1.1 hyper sends none without it.
pub fn declare_trailers(headers: &mut HeaderMap, trailers: &HeaderMap) {
    if !headers.contains_key(TRAILER) {
        headers.extend(trailers.keys().map(|name| (TRAILER, name.clone().into())));
    }
}

/// hyper undoes chunks alone. Any other coding would stay on the body while its header was removed.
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
