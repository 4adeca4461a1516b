//! From the caller's request to the upstream's.

use std::borrow::Cow;

use hyper::header::{
    CONNECTION, CONTENT_LENGTH, EXPECT, HOST, HeaderName, HeaderValue, TE, TRAILER, TRANSFER_ENCODING,
};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Method, Request, Uri, Version};
use percent_encoding::percent_decode_str;

use super::error::Error;
use super::headers;
use super::identity::Keys;
use crate::http::payload::Payload;
use crate::key::TraceId;
use crate::policy::delivery::Class;
use crate::route::Route;

/// What the headers tell breakerd itself, found in one pass.
#[derive(Default)]
pub struct Facts {
    pub keys: Keys,
    pub trace_id: Option<TraceId>,
    pub has_unwanted: bool,
    pub size: usize,
}

impl Facts {
    pub fn of(headers: &HeaderMap, route: Option<&Route>) -> Self {
        let routes_key = route.and_then(|route| route.config.resend_writes_with_header.as_ref());
        let mut facts = Self::default();
        for (name, value) in headers {
            facts.size += headers::size(name, value);
            match name.as_str() {
                _ if Some(name) == routes_key => facts.keys.add(value),
                "idempotency-key"
                | "x-idempotency-key"
                | "paypal-request-id"
                | "cko-idempotency-key"
                | "x-vps-request-id"
                | "x-gcs-idempotence-key"
                | "idempotency" => {
                    facts.keys.add(value);
                }
                "traceparent" => facts.trace_id = TraceId::in_traceparent(value.as_bytes()),
                _ => facts.has_unwanted |= is_not_relayed(name),
            }
        }
        facts
    }
}

/// Takes the head as it will be sent: a key that the upstream won't see protects nothing.
pub fn class(Parts { method, headers, .. }: &Parts, route: Option<&Route>) -> Class {
    let config = route.map(|route| &route.config);
    let has_key = |name| headers.contains_key(name) && headers.get_all(name).iter().all(|key| !key.is_empty());
    match *method {
        Method::GET | Method::HEAD | Method::OPTIONS => Class::Read,
        Method::POST if config.is_some_and(|config| config.read_only) => Class::Read,
        _ if config.and_then(|config| config.resend_writes_with_header.as_ref()).is_some_and(has_key) => {
            Class::ResendableWrite
        }
        _ => Class::Write,
    }
}

/// Refuses a target that could lead anywhere but where its route says.
pub fn check_target(method: &Method, target: &Uri) -> Result<(), Error> {
    if method == Method::CONNECT || target.authority().is_some() {
        return Err(Error::USED_AS_PROXY);
    }
    let path = target.path();
    if !path.starts_with('/') || has_dot_segment(path) {
        return Err(Error::BAD_TARGET);
    }
    Ok(())
}

/// Servers differ in what they take for a separator, so this takes everything that any of them does.
fn has_dot_segment(path: &str) -> bool {
    if !path.bytes().any(|byte| byte == b'.' || byte == b'%') {
        return false;
    }
    let decoded = Cow::from(percent_decode_str(path));
    let mut segments = decoded.split(|byte| b"/\\".contains(byte));
    segments.any(|segment| matches!(segment.split(|&byte| byte == b';').next(), Some(b"." | b"..")))
}

/// Leaves the head as the upstream will get it, but for its framing. Gives the target that it has replaced, if any.
pub fn rewrite(head: &mut Parts, route: &Route, has_unwanted: bool) -> Result<Option<Uri>, Error> {
    let (url, mut replaced) = (&route.upstream.config.url, None);
    if !url.base_path.is_empty() || route.config.strip_prefix {
        let stripped = if route.config.strip_prefix { route.config.path.segments.len() } else { 0 };
        let rest = without_segments(head.uri.path(), stripped);
        let rest = if rest.is_empty() && url.base_path.is_empty() { "/" } else { rest };
        let (mark, query) = head.uri.query().map_or(("", ""), |query| ("?", query));
        let target = Uri::try_from([&url.base_path, rest, mark, query].concat()).map_err(|_| Error::BAD_TARGET)?;
        replaced = Some(std::mem::replace(&mut head.uri, target));
    }
    let headers = &mut head.headers;
    if has_unwanted {
        if headers::has_unknown_coding(headers) {
            return Err(Error::BAD_CODING);
        }
        let wants_trailers = headers::has_token(headers, TE, "trailers");
        headers::remove_connection(headers);
        headers::remove_where(headers, is_not_relayed);
        if wants_trailers {
            headers.insert(TE, HeaderValue::from_static("trailers"));
            headers.insert(CONNECTION, HeaderValue::from_static("te"));
        }
    }
    headers.insert(HOST, url.host_header.clone());
    head.version = Version::HTTP_11;
    Ok(replaced)
}

fn without_segments(path: &str, segments: usize) -> &str {
    (0..segments).fold(path, |path, _| path.trim_start_matches('/').trim_start_matches(|letter| letter != '/'))
}

fn is_not_relayed(name: &HeaderName) -> bool {
    headers::is_hop_by_hop(name) || name == EXPECT
}

/// A body that came in chunks leaves with a length, which every gateway accepts, unless trailers need the chunks.
pub fn frame(request: &mut Request<Payload>, was_chunked: bool) {
    if !was_chunked {
        return;
    }
    if request.body().trailers.is_some() && request.headers().contains_key(TRAILER) {
        request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    } else {
        request.body_mut().trailers = None;
        let length = request.body().data.len();
        request.headers_mut().insert(CONTENT_LENGTH, length.into());
    }
}
