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
use crate::payload::Payload;
use crate::route::Route;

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

/// Leaves the head as the upstream will get it, but for its framing.
pub fn rewrite(head: &mut Parts, route: &Route) -> Result<(), Error> {
    let url = &route.upstream.config.url;
    if !url.base_path.is_empty() {
        let target = head.uri.path_and_query().map_or("/", |target| target.as_str());
        head.uri = Uri::try_from([&url.base_path, target].concat()).map_err(|_| Error::BAD_TARGET)?;
    }
    let headers = &mut head.headers;
    if headers.keys().any(is_not_relayed) {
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
    Ok(())
}

fn is_not_relayed(name: &HeaderName) -> bool {
    headers::is_hop_by_hop(name) || name == EXPECT
}

/// A body that came in chunks leaves with a length, which every gateway accepts, unless trailers need the chunks.
pub fn frame(mut head: Parts, mut body: Payload, was_chunked: bool) -> Request<Payload> {
    if was_chunked {
        body.trailers = body.trailers.filter(|_| head.headers.contains_key(TRAILER));
        match body.trailers {
            Some(_) => head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked")),
            None => head.headers.insert(CONTENT_LENGTH, body.data.len().into()),
        };
    }
    Request::from_parts(head, body)
}

pub fn expects_continue(headers: &HeaderMap) -> bool {
    headers.contains_key(EXPECT)
}
