//! gRPC's conventions, on top of [`super::http2`].

use super::Message;
use super::http2::{Connection, Stream};

pub const CONTENT_TYPE: &str = "content-type: application/grpc";

/// Returns a message with gRPC's five-byte prefix before it.
pub fn framed(message: impl AsRef<[u8]>) -> Vec<u8> {
    let message = message.as_ref();
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

/// Starts a call, and leaves the caller's side open.
pub fn open(caller: &Connection, path: &str, metadata: &[&str]) -> Stream {
    caller.open(&format!("POST {path}"), &[&[CONTENT_TYPE, "te: trailers"], metadata].concat())
}

/// Starts a call whose request is one small message.
pub fn begin(caller: &Connection, path: &str, metadata: &[&str]) -> Stream {
    let stream = open(caller, path, metadata);
    stream.finish(framed("request"));
    stream
}

/// Reads the next message from a stream, at either end, and returns it without its prefix.
#[track_caller]
pub fn receive(stream: &Stream) -> Vec<u8> {
    let prefix = stream.read(5);
    assert_eq!(prefix.len(), 5, "no message came: {:?}", stream.rest());
    stream.read(u32::from_be_bytes(*prefix.last_chunk().unwrap()) as usize)
}

/// Sends the head of a gateway's response.
pub fn respond(stream: &Stream) {
    stream.respond(200, &[CONTENT_TYPE]);
}

/// Ends a response that has begun, by sending trailers with this status.
pub fn end(stream: &Stream, status: u8) {
    stream.trailers(&[&format!("grpc-status: {status}")]);
}

/// Sends a whole response: a head, one message and trailers.
pub fn answer(stream: &Stream, status: u8) {
    respond(stream);
    stream.send(framed("answer"));
    end(stream, status);
}

/// Sends a whole response in one frame, which gRPC calls trailers-only.
pub fn answer_trailers_only(stream: &Stream, status: u8) {
    stream.answer(200, &[CONTENT_TYPE, &format!("grpc-status: {status}")], "");
}

/// Returns a field of a response's trailers. A trailers-only response has them in its head.
pub fn trailer<'a>(answer: &'a Message, name: &str) -> Option<&'a str> {
    answer.trailer(name).or_else(|| answer.header(name))
}

pub fn status(answer: &Message) -> Option<u8> {
    trailer(answer, "grpc-status").map(|status| status.parse().unwrap())
}
