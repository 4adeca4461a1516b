//! The faults that a gateway's HTTP/2 stream may suffer, and how often.

use fastrand::Rng;

use crate::grpc;
use crate::http2::Stream;
use crate::payments::gateway::{Admitted, FALSE_VERDICT};
use crate::payments::processor::{Response, Status};
use crate::payments::{LARGEST_BODY, PAST_THE_HOLD, body, draw};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    /// The gateway sends REFUSED_STREAM, and doesn't process the request.
    Refuse(Point),
    /// The gateway sends a GOAWAY that names an earlier stream, and doesn't process the request.
    LeaveOut(Point),
    /// The gateway sends a GOAWAY that includes this stream, and responds.
    GoAway(Point),
    /// The gateway sends a GOAWAY that refuses nothing, responds, and then sends one that refuses later streams.
    GoAwayInTwoSteps,
    /// The gateway sends a GOAWAY that includes this stream, and closes the connection without responding.
    GoAwayAndClose,
    /// The gateway sends a GOAWAY with an error that names no stream, although it has processed some.
    Crash,
    /// The gateway sends REFUSED_STREAM after it has begun to respond, which shows that it did process the request.
    RefuseMidResponse,
    Reset(Point),
    Close(Point),
    Hang(Point),
    /// The gateway sends END_STREAM before the announced length, or before gRPC's trailers.
    EndEarly,
    /// The gateway responds without reading the request's body.
    RespondUnread,
    Garbage,
    /// The whole connection stops for up to one and a half timeouts, and then goes on with all that came meanwhile.
    Freeze,
    /// The gateway lowers the connection's limit to one stream at a time.
    LowerTheLimit,
}

/// The point in a stream's life at which a fault strikes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Point {
    AtHead,
    AfterReading,
    MidResponse,
    AfterResponse,
}

/// Each fault is listed with its share of a thousand streams. Faults that end or stop a connection are few, because
/// each hits the connection's other streams too.
pub const SHARES: [(Fault, u32); 26] = [
    (Fault::Refuse(Point::AtHead), 20),
    (Fault::Refuse(Point::AfterReading), 20),
    (Fault::LeaveOut(Point::AtHead), 6),
    (Fault::LeaveOut(Point::AfterReading), 6),
    (Fault::GoAway(Point::AtHead), 4),
    (Fault::GoAway(Point::AfterReading), 4),
    (Fault::GoAway(Point::MidResponse), 4),
    (Fault::GoAway(Point::AfterResponse), 4),
    (Fault::GoAwayInTwoSteps, 4),
    (Fault::GoAwayAndClose, 3),
    (Fault::Crash, 3),
    (Fault::RefuseMidResponse, 10),
    (Fault::Reset(Point::AtHead), 10),
    (Fault::Reset(Point::AfterReading), 10),
    (Fault::Reset(Point::MidResponse), 16),
    (Fault::Close(Point::AtHead), 3),
    (Fault::Close(Point::AfterReading), 3),
    (Fault::Close(Point::MidResponse), 3),
    (Fault::Close(Point::AfterResponse), 3),
    (Fault::Hang(Point::AfterReading), 4),
    (Fault::Hang(Point::MidResponse), 4),
    (Fault::EndEarly, 8),
    (Fault::RespondUnread, 8),
    (Fault::Garbage, 3),
    (Fault::Freeze, 2),
    (Fault::LowerTheLimit, 4),
];

impl Fault {
    pub fn draw(dice: &mut Rng) -> Self {
        draw(SHARES, dice).unwrap_or(Self::None)
    }

    pub fn point(self) -> Point {
        match self {
            Self::Refuse(point) | Self::LeaveOut(point) | Self::GoAway(point) => point,
            Self::Reset(point) | Self::Close(point) | Self::Hang(point) => point,
            Self::RefuseMidResponse | Self::EndEarly => Point::MidResponse,
            _ => Point::AfterReading,
        }
    }

    fn cuts_the_response(self) -> bool {
        self.point() == Point::MidResponse && self != Self::GoAway(Point::MidResponse)
    }

    /// Sends the response's head and some of its body, and returns the rest.
    pub fn begin_response(self, stream: &Stream, request: Admitted, response: &Response, dice: &mut Rng) -> Unsent {
        let (status, grpc_status) = match response.status {
            Status::Http(status) => (status, None),
            Status::Grpc(status) => (200, Some(status)),
        };
        let is_grpc = grpc_status.is_some();
        // A caller sends its whole request before it reads. If a gateway answered a large gRPC request with a large
        // response and read nothing, each would wait for the other's window, with or without a proxy between them.
        let would_deadlock = is_grpc && self == Self::RespondUnread;
        let is_large = dice.u32(..if self.cuts_the_response() { 2 } else { 50 }) == 0 && !would_deadlock;
        let content =
            body(request.call, if is_large { dice.usize(96 << 10..LARGEST_BODY) } else { dice.usize(1..2000) });
        let lines = request.response_headers(response, content.len(), self.cuts_the_response());
        let mut headers: Vec<_> = lines.iter().map(String::as_str).collect();
        let content_length = format!("content-length: {}", content.len());
        if is_grpc {
            headers.push(grpc::CONTENT_TYPE);
        } else if self == Self::EndEarly || dice.bool() {
            headers.push(&content_length);
        }
        stream.respond(status, &headers);

        let mut data = if is_grpc { grpc::framed(content) } else { content.to_vec() };
        let sent = match dice.u32(..3) {
            // A cut before the last byte is the easiest one to miss.
            0 => data.len() - 1,
            1 if !is_large => 0,
            _ => dice.usize(if is_large { PAST_THE_HOLD } else { 0 }..data.len()),
        };
        if sent > 0 {
            stream.send(&data[..sent]);
        }
        let trailer = match grpc_status {
            Some(status) => Some(format!("grpc-status: {status}")),
            None => (dice.u32(..10) == 0).then(|| "checksum: 1".to_owned()),
        };
        Unsent { data: data.split_off(sent), trailer }
    }
}

/// The part of a response that the gateway has not sent yet.
pub struct Unsent {
    data: Vec<u8>,
    trailer: Option<String>,
}

impl Unsent {
    pub fn send(self, stream: &Stream) {
        match self.trailer {
            Some(trailer) if stream.send(&self.data) => stream.trailers(&[&trailer, FALSE_VERDICT]),
            Some(_) => {}
            None => drop(stream.finish(self.data)),
        }
    }
}
