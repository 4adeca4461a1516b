//! The record of a run: what each caller sent and received, what the gateways did, and what breakerd listed.

use std::collections::{BTreeMap, HashSet};
use std::fmt::{self, Debug};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use fastrand::Rng;
use parking_lot::Mutex;
use serde_json::Value;

use super::Order;
use super::processor::{Response, Status};
use crate::{Client, Sidecar, request};

#[derive(Default)]
pub struct Ledger {
    seed: u64,
    payments: AtomicUsize,
    pub(super) calls: Mutex<Vec<Call>>,
    /// These are the references of the orders that were on the list of doubts when their round ended.
    pub(super) listed: Mutex<HashSet<String>>,
    pub(super) events: Mutex<BTreeMap<String, usize>>,
    /// Each rule that [`Self::require`] found broken is kept with the number of cases and the first case.
    pub(super) broken_rules: Mutex<BTreeMap<&'static str, (usize, String)>>,
}

/// One request from a caller to breakerd.
#[derive(Clone, Debug)]
pub struct Call {
    pub number: usize,
    pub order: Order,
    /// This is the index of the fleet's replica that took the call. It is 0 for a lone sidecar.
    pub replica: usize,
    pub began: Instant,
    /// The caller finished with the call at this time. If the caller left, breakerd may have finished later.
    pub ended: Instant,
    pub ending: Ending,
    /// The caller hung up, or reset its stream, before it had read a response.
    pub has_left: bool,
    /// There is one of these for each time that the request reached a gateway and was not refused as a stream.
    pub arrivals: Vec<Arrival>,
}

#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub at: Instant,
    /// This is `None` if a fault struck before the gateway had processed the request.
    pub(super) response: Option<Response>,
}

/// How a call ended for its caller.
#[derive(Clone, Debug)]
pub enum Ending {
    /// The caller never finished its request, so breakerd must not send it.
    RequestUnfinished,
    /// breakerd said by REFUSED_STREAM or GOAWAY that it did not process the stream, so a client may send it again.
    StreamRefused,
    /// The caller read all that breakerd wrote, and that was not a whole response.
    Cut,
    /// The caller left without reading, so nobody knows whether breakerd had written a whole response.
    Unread,
    /// The caller got one of breakerd's own errors.
    Error { code: String, is_not_sent: bool },
    /// The caller got a whole response from the gateway. `says_unknown` is true if breakerd marked it `unknown`.
    Relayed { response: Response, says_unknown: bool },
}

impl Ledger {
    pub fn new(seed: u64) -> Self {
        Self { seed, ..Self::default() }
    }

    /// Returns a random generator that depends only on the seed and `purpose`, however the threads are scheduled.
    pub fn dice(&self, purpose: impl Hash) -> Rng {
        Rng::with_seed(BuildHasherDefault::<DefaultHasher>::new().hash_one((self.seed, purpose)))
    }

    pub(super) fn next_payment(&self) -> usize {
        self.payments.fetch_add(1, SeqCst)
    }

    /// Enters a call that is about to be sent, and returns its number.
    pub fn begin_call(&self, order: Order, replica: usize) -> usize {
        let mut calls = self.calls.lock();
        let number = calls.len();
        let began = Instant::now();
        let ending = Ending::Unread;
        calls.push(Call { number, order, replica, began, ended: began, ending, has_left: false, arrivals: Vec::new() });
        number
    }

    pub fn end_call(&self, number: usize, ending: Ending, has_left: bool) {
        let call = &mut self.calls.lock()[number];
        call.ended = Instant::now();
        call.ending = ending;
        call.has_left = has_left;
    }

    pub fn call_count(&self) -> usize {
        self.calls.lock().len()
    }

    pub fn call(&self, number: usize) -> Call {
        self.calls.lock()[number].clone()
    }

    /// Enters that a gateway has accepted the head of a call's request. Returns the index of this arrival in the call.
    pub(super) fn arrive(&self, call: usize) -> usize {
        let arrivals = &mut self.calls.lock()[call].arrivals;
        arrivals.push(Arrival { at: Instant::now(), response: None });
        arrivals.len() - 1
    }

    pub(super) fn respond(&self, call: usize, arrival: usize, response: Response) {
        self.calls.lock()[call].arrivals[arrival].response = Some(response);
    }

    /// Enters the rows of the list of doubts, and resolves them so that the list has room for the next round.
    /// No order that was sent before this may be sent again.
    pub fn collect_doubts(&self, rows: &[Value], sidecar: &Sidecar) {
        let mut admin = Client::connect(sidecar.admin_address);
        for row in rows {
            let reference = row["reference"].as_str();
            self.require(reference.is_some(), "a doubt has no reference", row);
            // A refusal's row is no doubt about a write that was sent, so it must not stand in for one.
            self.listed.lock().extend(reference.filter(|_| !crate::is_refusal(row)).map(str::to_owned));
            let id = row["id"].as_str().unwrap();
            let response = admin.call(request(&format!("POST /internal/doubts/{id}/resolve?as=made"), &[], ""));
            self.require(response.status() == 200, "a listed doubt could not be resolved", (row, response));
        }
    }

    /// Counts one occurrence of something that a run should have, such as a fault.
    pub fn count(&self, event: impl Into<String>) {
        *self.events.lock().entry(event.into()).or_default() += 1;
    }

    pub fn has_seen(&self, event: &str) -> bool {
        self.events.lock().contains_key(event)
    }

    /// Records that `rule` was broken in this `case`, unless `holds` is true. The audit reports it.
    pub fn require(&self, holds: bool, rule: &'static str, case: impl Debug) {
        if !holds {
            self.broken_rules.lock().entry(rule).or_insert_with(|| (0, format!("{case:?}"))).0 += 1;
        }
    }
}

impl Call {
    /// Returns the responses that the gateway meant to send for this call, whether or not they got through.
    pub(super) fn responses(&self) -> impl Iterator<Item = &Response> {
        self.arrivals.iter().filter_map(|arrival| arrival.response.as_ref())
    }

    /// Returns whether the call reached a gateway that did anything but turn it away with 429.
    pub(super) fn was_taken_in(&self) -> bool {
        let is_turned_away = |response: Response| response.status == Status::Http(429);
        self.arrivals.iter().any(|arrival| !arrival.response.is_some_and(is_turned_away))
    }
}

impl Ending {
    /// Returns whether breakerd said that it did not send this request, whatever it said of earlier ones.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Error { code, is_not_sent }
            if *is_not_sent || matches!(&**code, "sent_before" | "key_unchecked" | "duplicate" | "bad_request"))
    }

    /// Returns whether the caller now knows that its payment was made or declined.
    pub(super) fn tells_the_result(&self) -> bool {
        matches!(self, Self::Relayed { response, says_unknown: false }
            if response.is_final() || matches!(response.status, Status::Http(402) | Status::Grpc(9)))
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Error { code, .. } => formatter.write_str(code),
            Self::Relayed { response, .. } => write!(formatter, "{}", response.status),
            other => write!(formatter, "{other:?}"),
        }
    }
}
