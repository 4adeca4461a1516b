//! Phase 1: find a request's route, and start its call.

use std::borrow::Cow;
use std::sync::Arc;

use hyper::http::request::Parts;
use hyper::{Method, Request, Version};
use percent_encoding::percent_decode_str;

use super::error::{Error, ErrorKind};
use super::grpc::GrpcCall;
use super::request::{self, HeaderScan, OutgoingRequest};
use super::state::{Call, Caller};
use crate::clock::PauseWatch;
use crate::config::RouteConfig;
use crate::http::headers;
use crate::http::payload::Payload;
use crate::policy::delivery::{Delivery, RequestKind};
use crate::route::Route;
use crate::telemetry::CallRecord;
use crate::telemetry::trace::Trace;

/// nginx ends a whole HTTP/2 connection for a header that is larger than this, so a larger head doesn't share one.
const LARGEST_SHARED_HEAD: usize = 8 << 10;

/// Returns the new call, its request as the gateway will get it, and its route or the reason why it can't be relayed.
pub fn route(caller: Caller, mut head: Parts) -> (Box<Call>, OutgoingRequest, Result<Arc<Route>, Error>) {
    let found = find(&caller, &head);
    let route = found.as_ref().ok().cloned();
    let config = route.as_ref().map(|route| &route.config);
    let scan = HeaderScan::of(&head.headers, config);
    let mut record = CallRecord::new(&head.method, scan.trace_id);

    // These read the head as the caller sent it, so they come before the rewrite.
    let head_size = scan.size + head.uri.path_and_query().map_or(0, |target| target.as_str().len());
    let is_head_oversized = headers::http2_size(head_size, head.headers.len()) > LARGEST_SHARED_HEAD;
    let is_http2_caller = head.version == Version::HTTP_2;
    let grpc = GrpcCall::of(&head, record.started.now);
    let name = config.map(|config| &*config.name);
    let trace = Trace::begin(caller.proxy.tracer.as_ref(), &head, name, grpc.is_some(), &mut record);

    let mut callers_target = None;
    let found = found.and_then(|route| {
        callers_target = request::rewrite_target(&mut head, &route)?;
        request::rewrite_headers(&mut head, &route, scan.has_unrelayed)?;
        Ok(route)
    });
    let call = Box::new(Call {
        delivery: Delivery::new(kind(&head, config)),
        _pauses: PauseWatch::begin(),
        caller,
        route,
        is_http2_caller,
        grpc,
        head_size,
        is_head_oversized,
        write: None,
        is_key_unread: false,
        permit: None,
        memory: Default::default(),
        entry: None,
        record,
        trace,
        progress: Default::default(),
    });
    let message = Some(Request::from_parts(head, Payload::default()));
    (call, OutgoingRequest { message, keys: scan.keys, callers_target, ..Default::default() }, found)
}

/// Finds the route, after refusing any target that could lead somewhere other than where its route says.
fn find(caller: &Caller, head: &Parts) -> Result<Arc<Route>, Error> {
    if head.method == Method::CONNECT || head.uri.authority().is_some() {
        return Err(ErrorKind::UsedAsProxy.into());
    }
    if !head.uri.path().starts_with('/') || has_dot_segment(head.uri.path()) {
        return Err(ErrorKind::BadTarget.into());
    }
    let routing = caller.proxy.routing.load();
    let route = routing.tables[caller.address].find(&head.method, &head.uri, &head.headers);
    Ok(route.ok_or(ErrorKind::NoRoute)?.clone())
}

/// Returns whether the path has a `.` or `..` segment, by any of the separators that some server accepts.
fn has_dot_segment(path: &str) -> bool {
    if !path.bytes().any(|byte| byte == b'.' || byte == b'%') {
        return false;
    }
    let decoded = Cow::from(percent_decode_str(path));
    let mut segments = decoded.split(|byte| b"/\\".contains(byte));
    segments.any(|segment| matches!(segment.split(|&byte| byte == b';').next(), Some(b"." | b"..")))
}

/// Tells a read from a write. It takes the rewritten head, because a key that the gateway won't see protects nothing.
fn kind(Parts { method, headers, .. }: &Parts, route: Option<&RouteConfig>) -> RequestKind {
    let is_read = match *method {
        // Many servers run their GET handler for a HEAD.
        Method::GET | Method::HEAD => !route.is_some_and(|route| route.get_is_write),
        Method::OPTIONS => true,
        Method::POST => route.is_some_and(|route| route.read_only),
        _ => false,
    };
    let has_key = |name| headers.contains_key(name) && headers.get_all(name).iter().all(|key| !key.is_empty());
    if is_read {
        RequestKind::Read
    } else if route.and_then(|route| route.resend_writes_with_header.as_ref()).is_some_and(has_key) {
        RequestKind::ResendableWrite
    } else {
        RequestKind::Write
    }
}
