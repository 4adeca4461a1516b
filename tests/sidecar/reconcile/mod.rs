//! How the doubts of a sidecar with no fleet end: by its handler, or by a person.

mod faulty_handlers;
mod not_made;
mod questions;
mod record;
mod refusals;
mod releasing;
mod roles;
mod searching;

use serde_json::{Value, json};

use crate::support::*;
pub use releasing::claim_of;

/// A gateway, the service's handler, and a sidecar between them. `/relay` and `/refuse` are its routes.
struct Rig {
    gateway: Gateway,
    handler: Gateway,
    sidecar: Sidecar,
}

const ROUTES: &str = "[routes.relay]\npath = '/relay'\n[routes.refuse]\npath = '/refuse'\nrepeats = 'refuse'\n";

/// `reconcile` has more keys for the handler's table, and may go on with other tables. With `None` there is no handler.
fn config(gateway: &Gateway, handler: &Gateway, reconcile: Option<&str>) -> String {
    let reconcile = reconcile.map(|rest| format!("[defaults.reconcile]\nurl = '{}/orders/'\n{rest}", handler.url()));
    let defaults = "[defaults]\nreference = { header = 'Order' }\ntimeout = '2s'\n";
    let rest = [defaults, NEVER_OPENS, ROUTES, &reconcile.unwrap_or_default()].concat();
    format!("state_dir = 'journal'\n{}", upstream(&gateway.url(), &rest))
}

impl Rig {
    fn with_handler(rest: &str) -> Self {
        Self::start(Some(rest))
    }

    fn without_handler() -> Self {
        Self::start(None)
    }

    fn start(reconcile: Option<&str>) -> Self {
        let (gateway, handler) = (Gateway::http(), Gateway::http());
        handler.always(answer("unknown"));
        let sidecar = Sidecar::start_in(Folder::with_config(config(&gateway, &handler, reconcile)));
        Self { gateway, handler, sidecar }
    }

    fn restart(self, signal: Signal) -> Self {
        Self { sidecar: crate::journal::restart(self.sidecar, signal), ..self }
    }

    /// Returns the code of breakerd's error, or else the gateway's status.
    fn pay(&self, path: &str, order: &str) -> String {
        let response = self.sidecar.call(payment(path, order));
        response.header("breakerd-error").unwrap_or(response.target()).to_owned()
    }

    /// Sends a payment that the gateway answers with 500, and returns the id of its row.
    fn doubt(&self, path: &str, order: &str) -> String {
        self.gateway.once(Reply::status(500));
        assert_eq!(self.pay(path, order), "500");
        self.sidecar.list_doubts().iter().rfind(|row| row["reference"] == order).unwrap()["id"].as_str().unwrap().into()
    }

    fn row(&self, id: &str) -> Value {
        row(&self.sidecar, id)
    }

    fn post(&self, target: &str) -> Message {
        Client::connect(self.sidecar.admin_address).call(request(&format!("POST /internal/{target}"), &[], ""))
    }

    fn resolve(&self, id: &str, query: &str) -> Message {
        self.post(&format!("doubts/{id}/resolve?{query}"))
    }
}

/// Returns a payment whose key and reference are both `order`.
pub fn payment(path: &str, order: &str) -> Vec<u8> {
    charge(path, &[&format!("Idempotency-Key: {order}"), &format!("Order: {order}")])
}

pub fn answer(outcome: &str) -> Reply {
    Reply::new(200, &[], json!({ "outcome": outcome, "note": "ch_1" }).to_string())
}

/// Returns the bodies of the POSTs that a handler has had.
pub fn posts(handler: &Gateway) -> Vec<Value> {
    handler.requests().iter().filter(|request| request.whole).map(Message::json).collect()
}

/// Returns the resolutions that a handler has been given, each with its doubt's reference.
pub fn deliveries(handler: &Gateway) -> Vec<String> {
    let describe =
        |post: &Value| Some(format!("{} {}", post["reference"].as_str()?, post["resolution"]["outcome"].as_str()?));
    posts(handler).iter().filter_map(describe).collect()
}

pub fn row(sidecar: &Sidecar, id: &str) -> Value {
    sidecar.admin(&format!("/internal/doubts/{id}")).json()
}

/// Waits until a doubt has a field such as `/last_check/result`, and returns the doubt.
#[track_caller]
pub fn row_with(sidecar: &Sidecar, id: &str, pointer: &str) -> Value {
    wait_for(pointer, || Some(row(sidecar, id)).filter(|row| row.pointer(pointer).is_some()))
}
