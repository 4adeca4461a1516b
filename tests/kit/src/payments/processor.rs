//! The part of the gateway that books payments and remembers idempotency keys. It knows nothing of connections.

use std::collections::HashMap;
use std::fmt;
use std::time::Instant;

use fastrand::Rng;
use parking_lot::Mutex;

use super::routes::{KeyMemory, RESEND_HEADER, SHORT_LIFETIME};
use super::{Order, Protocol, draw};
use crate::Message;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Http(u16),
    Grpc(u8),
}

/// What the gateway did with one request, and the response that it meant to send. A fault may still lose the response.
#[derive(Clone, Copy, Debug)]
pub struct Response {
    pub status: Status,
    pub is_marked_as_replay: bool,
    /// This very request moved money.
    pub has_booked: bool,
    pub decided_at: Instant,
}

/// What the gateway chooses to do with a request.
#[derive(Clone, Copy, PartialEq)]
enum Decision {
    Approve,
    /// The gateway approves, and responds with 303.
    SeeOther,
    Decline,
    /// The gateway books the payment, and responds only that it is still working on it.
    Postpone,
    FailAfterBooking,
    // A front end gives the remaining responses, without looking at the key.
    FailAtOnce,
    KeyInUse,
    Redirect,
    RateLimit,
}

/// Each decision is listed with its share of a thousand first requests, and its share of a thousand repeats. Repeats
/// get more of the responses that could be mistaken for the result of the earlier request.
const SHARES: [(Decision, u32, u32); 8] = [
    (Decision::SeeOther, 10, 30),
    (Decision::Decline, 30, 40),
    (Decision::Postpone, 10, 110),
    (Decision::FailAfterBooking, 45, 30),
    (Decision::FailAtOnce, 15, 20),
    (Decision::KeyInUse, 10, 30),
    (Decision::Redirect, 5, 90),
    (Decision::RateLimit, 5, 30),
];

/// The gateway's memory of keys. Each entry is an operation that it has seen, with the stored result if there is one.
#[derive(Default)]
pub struct Processor(Mutex<HashMap<String, Option<Response>>>);

impl Processor {
    /// Decides a request's response, and whether it books a payment.
    pub fn process(&self, order: &Order, head: &Message, dice: &mut Rng) -> Response {
        let mut operations = self.0.lock();
        let operation = operation(head).filter(|_| order.is_write());
        let is_repeat = operation.as_ref().is_some_and(|operation| operations.contains_key(operation));
        let shares = SHARES.map(|(decision, first, repeat)| (decision, if is_repeat { repeat } else { first }));
        let decision = draw(shares, dice).unwrap_or(Decision::Approve);
        let mut unkeyed = None;
        let stored = operation.map_or(&mut unkeyed, |operation| operations.entry(operation).or_default());
        stored.take_if(|first| match order.route.keys {
            KeyMemory::Honours => false,
            KeyMemory::Forgets => first.decided_at.elapsed() >= SHORT_LIFETIME,
            KeyMemory::Ignores => true,
        });

        let respond = |(http, grpc), has_booked: bool| Response {
            status: if order.protocol == Protocol::Grpc { Status::Grpc(grpc) } else { Status::Http(http) },
            is_marked_as_replay: false,
            has_booked: has_booked && order.is_write(),
            decided_at: Instant::now(),
        };
        let failure = dice.choice([(500, 2), (500, 13), (502, 13), (503, 14), (504, 4)]).unwrap();
        match (decision, *stored) {
            (Decision::FailAtOnce, _) => respond(failure, false),
            (Decision::KeyInUse, _) => respond((409, 10), false),
            // gRPC has no redirect. NOT_FOUND says as little about the payment.
            (Decision::Redirect, _) => respond((dice.choice([302, 302, 307]).unwrap(), 5), false),
            (Decision::RateLimit, _) => respond((429, 8), false),
            // gRPC has no 202 either. A server that says CANCELLED may also have done the work.
            (Decision::Postpone, Some(_)) => respond((dice.choice([202, 208]).unwrap(), 1), false),
            (_, Some(first)) => Response {
                status: first.status,
                is_marked_as_replay: order.route.marks_replays,
                has_booked: false,
                decided_at: Instant::now(),
            },
            (Decision::Approve, None) => *stored.insert(respond((200, 0), true)),
            (Decision::SeeOther, None) => *stored.insert(respond((303, 0), true)),
            (Decision::Decline, None) => *stored.insert(respond((402, 9), false)),
            (Decision::Postpone, None) => {
                *stored = Some(respond((200, 0), true));
                respond((202, 1), true)
            }
            (Decision::FailAfterBooking, None) => {
                // Some gateways store the failure and replay it. Others replay the payment that they made.
                *stored = Some(respond(if dice.u32(..4) == 0 { failure } else { (200, 0) }, true));
                respond(failure, true)
            }
        }
    }
}

/// Returns what the gateway files a result under: the key, the method, the path and the account. Returns `None` for a
/// request with no key.
fn operation(head: &Message) -> Option<String> {
    let key = head.header(RESEND_HEADER).or(head.header("paypal-request-id")).filter(|key| !key.is_empty())?;
    let (method_and_path, _version) = head.line.rsplit_once(' ')?;
    let account = ["authorization", "x-api-key", "merchant"].map(|name| head.header(name).unwrap_or_default());
    Some(format!("{key} {method_and_path} {}", account.join(" ")))
}

impl Response {
    /// Returns whether the manual tells a service to reconcile after this response.
    pub fn leaves_doubt(&self) -> bool {
        match self.status {
            Status::Http(status) => matches!(status, 408 | 409 | 424 | 500 | 502..=504 | 506..),
            Status::Grpc(status) => matches!(status, 1 | 2 | 4 | 8 | 10 | 13..=15),
        }
    }

    /// Returns whether the manual calls this response final, which it must be to resolve an earlier doubt.
    pub fn is_final(&self) -> bool {
        let is_result = matches!(self.status, Status::Http(200 | 201 | 203..=207 | 303) | Status::Grpc(0));
        !self.leaves_doubt() && (is_result || self.is_marked_as_replay)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Http(status) => write!(formatter, "{status}"),
            Self::Grpc(status) => write!(formatter, "grpc-status {status}"),
        }
    }
}
