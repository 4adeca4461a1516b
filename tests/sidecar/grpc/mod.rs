//! gRPC, frame by frame.

mod blame;
mod calls;
mod errors;
mod metadata;
mod outcomes;
mod statuses;
mod streams;

use crate::http2::{HASTY, access_log, config, doubts, fill, wait_for_counts};
use crate::support::grpc::*;
use crate::support::http2::*;
use crate::support::*;

const PAY: &str = "/pay.Ledger/Pay";
/// On the route of [`HASTY`].
const PAY_HASTILY: &str = "/hasty/Pay";

/// With no `protocol`: gRPC needs none.
fn start(rest: &str) -> (Http2Gateway, Sidecar, Connection) {
    let gateway = Http2Gateway::http();
    let sidecar = Sidecar::start_in(Folder::with_config(config(&gateway, rest)));
    let caller = Connection::to(sidecar.address);
    (gateway, sidecar, caller)
}

/// A whole unary call, which the gateway answers with this status.
#[track_caller]
fn unary(caller: &Connection, gateway: &Http2Gateway, path: &str, metadata: &[&str], code: u8) {
    let call = begin(caller, path, metadata);
    answer(&gateway.next_whole(), code);
    let answer = call.whole();
    assert_eq!((status(&answer), trailer(&answer, "breakerd-error")), (Some(code), None), "{answer:?}");
}

/// Both ends of a call whose sides are both open, once a message has gone each way.
#[track_caller]
fn flowing(caller: &Connection, gateway: &Http2Gateway, path: &str) -> (Stream, Stream) {
    let (call, served) = (open(caller, path, &[]), gateway.next());
    respond(&served);
    pass(&call, &served, "up");
    pass(&served, &call, "down");
    (call, served)
}

#[track_caller]
fn pass(from: &Stream, to: &Stream, message: &str) {
    assert!(from.send(framed(message)));
    assert_eq!(receive(to), message.as_bytes());
}

/// Ends both sides well.
#[track_caller]
fn finish((call, served): (Stream, Stream)) {
    call.finish("");
    served.whole();
    end(&served, 0);
    assert_eq!(status(&call.whole()), Some(0));
}

/// An error of breakerd's own before any answer, which must be trailers-only.
#[track_caller]
fn assert_grpc_error(call: &Stream, code: &str) {
    let error = call.head();
    assert!(error.whole, "not trailers-only: {:?}", call.rest());
    assert_eq!((error.status(), error.header("content-type")), (200, Some("application/grpc")), "{error:?}");
    assert_ends_in(call, code);
}

/// An error of breakerd's own, at any point.
#[track_caller]
fn assert_ends_in(call: &Stream, code: &str) {
    let (expected, delivery) = match code {
        "circuit_open" | "connect_failed" | "overloaded" | "rate_limited" => (14, "not_sent"),
        "no_route" => (12, "not_sent"),
        "bad_request" => (3, "not_sent"),
        "timeout" => (4, "unknown"),
        "connection_lost" | "bad_response" | "sent_before" | "duplicate" => (2, "unknown"),
        _ => panic!("{code} is not an error code"),
    };
    let error = call.whole();
    let seen = (status(&error), trailer(&error, "breakerd-error"), trailer(&error, "breakerd-delivery"));
    assert_eq!(seen, (Some(expected), Some(code), Some(delivery)), "{error:?}");
    assert_eq!(trailer(&error, "grpc-retry-pushback-ms") == Some("-1"), delivery == "unknown", "{error:?}");
    assert!(trailer(&error, "grpc-message").is_some_and(|sentence| !sentence.is_empty()), "{error:?}");
}
