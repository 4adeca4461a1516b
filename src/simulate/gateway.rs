//! Takes one call through the simulated gateway: checks its key, applies the faults, and books it in the ledger.

use std::convert::Infallible;
use std::iter;
use std::sync::Arc;

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;

use super::faults::Faults;
use super::keys::{Key, Keys};
use super::ledger::{Entry, Ledger};
use super::operation::Operation;
use super::refusal::Refusal;

pub const MAX_CONNECTIONS: usize = 4096;
/// Hung calls must leave some connections free, or nobody could fix the gateway.
const MAX_IN_FLIGHT: usize = MAX_CONNECTIONS - 96;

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
}

impl Gateway {
    pub async fn call(&self, operation: Operation, key: Option<Key>) -> Response {
        let faults = self.faults();
        let Some(mut call) = SimulatedCall::enter(self) else {
            let refusal = Refusal::gateway(StatusCode::SERVICE_UNAVAILABLE, "overloaded", "Too many calls at once.");
            return ([(CONNECTION, "close")], refusal).into_response();
        };
        let plan = call.plan(operation, key, faults.ignore_keys);
        let plan = if faults.after_charging { Plan::Respond(call.carry_out(plan)) } else { plan };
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

/// What a call will do if no fault stops it: perform an operation under a key, or send a response that is ready.
enum Plan {
    Perform(Operation, Option<Arc<str>>),
    Respond(Response),
}

/// A call in flight. Dropping it releases its key, which therefore happens even when the client leaves early.
struct SimulatedCall<'a> {
    gateway: &'a Gateway,
    held_key: Option<Key>,
    booked: Option<Arc<Entry>>,
}

impl<'a> SimulatedCall<'a> {
    /// Counts a new call, or returns `None` if too many are in flight.
    fn enter(gateway: &'a Gateway) -> Option<Self> {
        let calls = &mut gateway.0.lock().calls;
        calls.received += 1;
        (calls.in_flight < MAX_IN_FLIGHT).then(|| {
            calls.in_flight += 1;
            Self { gateway, held_key: None, booked: None }
        })
    }

    fn plan(&mut self, operation: Operation, key: Option<Key>, ignore_keys: bool) -> Plan {
        let text = key.as_ref().map(|key| Arc::clone(&key.text));
        if let Some(key) = key.filter(|_| !ignore_keys) {
            let state = &mut *self.gateway.0.lock();
            match state.keys.claim(&key) {
                Ok(None) => self.held_key = Some(key),
                Ok(Some(entry)) => {
                    state.calls.replayed += 1;
                    return Plan::Respond(([("idempotent-replayed", "true")], entry.response()).into_response());
                }
                Err(refusal) => return Plan::Respond(refusal.into_response()),
            }
        }
        Plan::Perform(operation, text)
    }

    fn carry_out(&mut self, plan: Plan) -> Response {
        let ledger = &mut self.gateway.0.lock().ledger;
        let booking = match plan {
            Plan::Respond(response) => return response,
            Plan::Perform(Operation::LookUp { charge }, _) => return ledger.look_up(&charge).into_response(),
            Plan::Perform(Operation::Charge(payment), key) => Ok(ledger.charge(payment, key)),
            Plan::Perform(Operation::Refund { charge, amount }, key) => ledger.refund(&charge, amount, key),
            Plan::Perform(Operation::Refuse(refusal), _) => Err(refusal),
        };
        booking.map(|entry| self.booked.insert(entry).response()).into_response()
    }
}

impl Drop for SimulatedCall<'_> {
    fn drop(&mut self) {
        let mut state = self.gateway.0.lock();
        state.calls.in_flight -= 1;
        if let Some(key) = self.held_key.take() {
            state.keys.release(key, self.booked.take());
        }
    }
}
