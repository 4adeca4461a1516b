//! The faults that a gateway's HTTP/1.1 connection may suffer, and how often.

use fastrand::Rng;

use crate::payments::gateway::Admitted;
use crate::payments::processor::{Response, Status};
use crate::payments::{Faults, LARGEST_BODY, PAST_THE_HOLD, body, draw};
use crate::{chunk, wire};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    ResetMidRequest,
    ResetAfterReading,
    CloseAfterReading,
    Hang,
    Garbage,
    CutHead,
    /// The gateway cuts off a response that is small enough for breakerd to hold back.
    CutHeld(Framing),
    /// The gateway cuts off a response after breakerd has begun to relay it.
    CutStreamed(Framing),
    HangMidResponse,
    /// The gateway responds. When the next request comes, it resets the connection without reading that request.
    ResetBeforeReading,
    /// The gateway responds, and closes the connection within two milliseconds.
    IdleClose,
    /// The gateway responds, and closes the connection just as the next request comes, which is that race at its worst.
    IdleCloseMeetsRequest,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framing {
    Length,
    Chunks,
}

/// Each fault is listed with its share of a thousand requests. Hangs are few because each takes a whole timeout.
pub const SHARES: [(Fault, u32); 14] = [
    (Fault::ResetMidRequest, 12),
    (Fault::ResetAfterReading, 12),
    (Fault::CloseAfterReading, 12),
    (Fault::Hang, 4),
    (Fault::Garbage, 5),
    (Fault::CutHead, 5),
    (Fault::CutHeld(Framing::Length), 8),
    (Fault::CutHeld(Framing::Chunks), 8),
    (Fault::CutStreamed(Framing::Length), 8),
    (Fault::CutStreamed(Framing::Chunks), 8),
    (Fault::HangMidResponse, 4),
    (Fault::ResetBeforeReading, 12),
    (Fault::IdleClose, 12),
    (Fault::IdleCloseMeetsRequest, 12),
];

impl Fault {
    pub fn draw(faults: Faults, dice: &mut Rng) -> Self {
        let fault = match faults {
            Faults::Every => draw(SHARES, dice),
            Faults::LostResponses => draw([(Self::CloseAfterReading, 40)], dice),
        };
        fault.unwrap_or(Self::None)
    }

    pub fn cuts_the_response(self) -> bool {
        matches!(self, Self::CutHead | Self::CutHeld(_) | Self::CutStreamed(_) | Self::HangMidResponse)
    }

    /// Returns as many bytes of the response as this fault lets out.
    pub fn encode(self, request: Admitted, response: &Response, dice: &mut Rng) -> Vec<u8> {
        let (framing, is_large) = match self {
            Self::CutHeld(framing) => (framing, false),
            Self::CutStreamed(framing) => (framing, true),
            Self::HangMidResponse => (Framing::draw(dice), dice.bool()),
            _ => (Framing::draw(dice), dice.u32(..50) == 0),
        };
        let Status::Http(status) = response.status else { panic!("a gRPC call came over HTTP/1.1") };
        let content =
            body(request.call, if is_large { dice.usize(96 << 10..LARGEST_BODY) } else { dice.usize(1..2000) });
        let (framed_by, framed) = match framing {
            Framing::Length => (format!("Content-Length: {}", content.len()), content.to_vec()),
            Framing::Chunks => {
                let chunks = content.chunks(content.len().div_ceil(dice.usize(1..8))).chain([&[][..]]);
                ("Transfer-Encoding: chunked".to_owned(), chunks.map(chunk).collect::<Vec<_>>().concat())
            }
        };
        let lines = request.response_headers(response, content.len(), self.cuts_the_response());
        let headers: Vec<_> = lines.iter().chain([&framed_by]).map(String::as_str).collect();
        let head = wire::head(&format!("HTTP/1.1 {status} Drawn"), &headers);
        let kept = match self {
            Self::CutHead => return head[..dice.usize(1..head.len())].to_vec(),
            _ if !self.cuts_the_response() => framed.len(),
            // The cuts that are easiest to miss drop only the last byte, or only the empty chunk at the end.
            _ if dice.bool() => framed.len() - if framing == Framing::Chunks { chunk("").len() } else { 1 },
            _ => dice.usize(if is_large { PAST_THE_HOLD } else { 0 }..framed.len()),
        };
        [&head, &framed[..kept]].concat()
    }
}

impl Framing {
    fn draw(dice: &mut Rng) -> Self {
        if dice.bool() { Self::Length } else { Self::Chunks }
    }
}
