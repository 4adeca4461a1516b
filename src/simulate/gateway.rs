//! Takes one call through the simulated gateway: checks its key, applies the faults, and books it in the ledger.

use std::convert::Infallible;
use std::iter;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;

use super::dialect::{Dialect, booking_response};
use super::entry::Entry;
use super::faults::Faults;
use super::keys::{Key, Keys};
use super::ledger::{Booking, Ledger};
use super::operation::Operation;
use super::refusal::Refusal;
use super::search::{Search, search_response};

pub const MAX_CONNECTIONS: usize = 4096;
/// Hung calls must leave some connections free, or nobody could fix the gateway.
const MAX_IN_FLIGHT: usize = MAX_CONNECTIONS - 96;
/// Past this many waiting late commits, a write is booked as soon as its call ends.
const MAX_UNCOMMITTED: usize = 50_000;

#[derive(Default)]
pub struct Gateway(Mutex<State>);

#[derive(Default)]
struct State {
    faults: Faults,
    ledger: Ledger,
    keys: Keys,
    calls: CallCounts,
}

#[derive(Default, Serialize)]
struct CallCounts {
    received: u64,
    in_flight: usize,
    faulted: u64,
    replayed: u64,
    /// This is how many writes have ended and have yet to be booked by `late_commit`.
    uncommitted: usize,
}

impl Gateway {
    pub async fn call(self: &Arc<Self>, operation: Operation, key: Option<Key>) -> Response {
        let faults = self.faults();
        let Some(mut call) = SimulatedCall::enter(self, faults) else {
            let refusal = Refusal::gateway(StatusCode::SERVICE_UNAVAILABLE, "overloaded", "Too many calls at once.");
            return ([(CONNECTION, "close")], refusal).into_response();
        };
        let mut plan = call.plan(operation, key);
        if faults.after_charging && matches!(plan, Plan::Book) {
            plan = Plan::Respond(call.carry_out(plan));
        }
        // Even a sleep of zero waits for the timer's next tick.
        if !faults.latency.is_zero() {
            tokio::time::sleep(faults.latency).await;
        }
        let Some(fault) = faults.pick(fastrand::f64()) else { return call.carry_out(plan) };
        self.0.lock().calls.faulted += 1;
        fault.response().await
    }

    pub fn faults(&self) -> Faults {
        self.0.lock().faults
    }

    pub fn set_faults(&self, faults: Faults) {
        self.0.lock().faults = faults;
    }

    /// Returns the ledger as JSON. Entries are written one at a time, so that a slow reader doesn't hold megabytes.
    pub fn statement(&self) -> Response {
        let State { ledger, calls, .. } = &*self.0.lock();
        let (calls, totals) = (json!(calls), json!(ledger.totals));
        let opening = format!(r#"{{"calls":{calls},"totals":{totals},"evicted":{},"entries":["#, ledger.evicted);
        let separators = iter::once("").chain(iter::repeat(","));
        let entries = separators.zip(ledger.entries()).map(|(comma, entry)| format!("{comma}\n{}", json!(entry)));
        let pieces = iter::once(opening).chain(entries).chain(["\n]}\n".to_owned()]).map(Ok::<_, Infallible>);
        ([(CONTENT_TYPE, "application/json")], Body::from_stream(stream::iter(pieces))).into_response()
    }
}

impl State {
    fn release(&mut self, key: Option<Key>, booked: Option<Arc<Entry>>) {
        if let Some(key) = key {
            self.keys.release(key, booked);
        }
    }

    /// Books a write whose call has ended, and releases the key that it has held since.
    fn commit_late(&mut self, booking: Booking, key: Option<Key>) {
        let booked = self.ledger.book(Booking { is_late: true, ..booking }).ok();
        self.release(key, booked);
    }
}

/// What a call will do if no fault stops it.
enum Plan {
    /// The call books the write that it holds in `unbooked`.
    Book,
    LookUp(Dialect, String),
    Search(Search),
    Respond(Response),
}

/// A call in flight. Dropping it releases its key or starts its late commit, even when the client leaves early.
struct SimulatedCall<'a> {
    gateway: &'a Arc<Gateway>,
    faults: Faults,
    held_key: Option<Key>,
    unbooked: Option<Booking>,
    booked: Option<Arc<Entry>>,
}

impl<'a> SimulatedCall<'a> {
    /// Counts a new call, or returns `None` if too many are in flight.
    fn enter(gateway: &'a Arc<Gateway>, faults: Faults) -> Option<Self> {
        let calls = &mut gateway.0.lock().calls;
        calls.received += 1;
        (calls.in_flight < MAX_IN_FLIGHT).then(|| {
            calls.in_flight += 1;
            Self { gateway, faults, held_key: None, unbooked: None, booked: None }
        })
    }

    fn plan(&mut self, operation: Operation, key: Option<Key>) -> Plan {
        let text = key.as_ref().map(|key| Arc::clone(&key.text));
        if let Some(key) = key.filter(|_| !self.faults.ignore_keys) {
            let state = &mut *self.gateway.0.lock();
            match state.keys.claim(&key) {
                Ok(None) => self.held_key = Some(key),
                Ok(Some(entry)) => {
                    state.calls.replayed += 1;
                    return Plan::Respond(
                        ([("idempotent-replayed", "true")], booking_response(&entry)).into_response(),
                    );
                }
                Err(refusal) => return Plan::Respond(refusal.into_response()),
            }
        }
        match operation {
            Operation::Write(write) => {
                self.unbooked = Some(Booking { write, key: text, search_lag: self.faults.search_lag, is_late: false });
                Plan::Book
            }
            Operation::LookUp { dialect, id } => Plan::LookUp(dialect, id),
            Operation::Search(search) => Plan::Search(search),
            Operation::Refuse(refusal) => Plan::Respond(refusal.into_response()),
        }
    }

    fn carry_out(&mut self, plan: Plan) -> Response {
        let ledger = &mut self.gateway.0.lock().ledger;
        match plan {
            Plan::Respond(response) => response,
            Plan::LookUp(dialect, id) => ledger.look_up(dialect, &id).map(Json).into_response(),
            Plan::Search(search) => {
                let (objects, total) = ledger.search(&search);
                search_response(&search, objects, total)
            }
            Plan::Book => {
                let booking = self.unbooked.take().expect("only a call with a write plans to book one");
                ledger.book(booking).map(|entry| booking_response(self.booked.insert(entry))).into_response()
            }
        }
    }
}

impl Drop for SimulatedCall<'_> {
    fn drop(&mut self) {
        let mut state = self.gateway.0.lock();
        state.calls.in_flight -= 1;
        let key = self.held_key.take();
        match self.unbooked.take().filter(|_| !self.faults.late_commit.is_zero()) {
            None => state.release(key, self.booked.take()),
            Some(booking) if state.calls.uncommitted == MAX_UNCOMMITTED => state.commit_late(booking, key),
            Some(booking) => {
                state.calls.uncommitted += 1;
                tokio::spawn(commit_after(self.faults.late_commit, Arc::clone(self.gateway), booking, key));
            }
        }
    }
}

async fn commit_after(delay: Duration, gateway: Arc<Gateway>, booking: Booking, key: Option<Key>) {
    tokio::time::sleep(delay).await;
    let mut state = gateway.0.lock();
    state.calls.uncommitted -= 1;
    state.commit_late(booking, key);
}
