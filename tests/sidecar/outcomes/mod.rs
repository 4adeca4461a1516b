//! What breakerd says became of a write: in the response's header, on the list of doubts, and in its counters.

mod fields;
mod refusals;
mod repeats;
mod responses;

use serde_json::Value;

use crate::support::*;

const RESENDS: &str =
    "[routes.pay]\nmethods = ['POST']\npath = '/pay'\nretry.resend_writes_with_header = 'Idempotency-Key'\n";

fn start(routes: &str) -> (Gateway, Sidecar) {
    let gateway = Gateway::http();
    let config =
        format!("state_dir = 'journal'\n{}", upstream(&gateway.url(), &[PATIENT, NEVER_OPENS, routes].concat()));
    (gateway, Sidecar::start_in(Folder::with_config(config)))
}

#[track_caller]
fn pay(sidecar: &Sidecar, key: &str) -> Message {
    sidecar.call(charge("/pay", &[&format!("Idempotency-Key: {key}")]))
}

fn doubts(sidecar: &Sidecar) -> Vec<Value> {
    serde_json::from_value(sidecar.admin("/internal/doubts").json()["doubts"].take()).unwrap()
}

/// Returns the cause and the status of each doubt.
fn causes(sidecar: &Sidecar) -> Vec<(String, Option<u64>)> {
    doubts(sidecar)
        .iter()
        .map(|doubt| (doubt["cause"].as_str().unwrap().to_owned(), doubt["status"].as_u64()))
        .collect()
}

#[track_caller]
fn assert_causes(sidecar: &Sidecar, expected: &[(&str, u64)]) {
    let expected: Vec<_> = expected.iter().map(|&(cause, status)| (cause.to_owned(), Some(status))).collect();
    assert_eq!(causes(sidecar), expected);
}
