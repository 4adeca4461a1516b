//! The circuits' states as JSON.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State as Shared};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};

use super::{Admin, refusal};
use crate::clock::rfc3339;
use crate::config::normalized_name;
use crate::policy::breaker::State;
use crate::policy::code::Code;
use crate::policy::outcome::Outcome;
use crate::route::{Route, View};

#[derive(Serialize, Deserialize)]
pub struct Overview {
    pub state: State,
    pub routes: BTreeMap<Arc<str>, RouteState>,
}

#[derive(Serialize, Deserialize)]
pub struct RouteState {
    pub state: State,
    pub mode: String,
    pub forced: bool,
    pub since: String,
    pub reason: String,
    pub retry_in_ms: Option<u64>,
    pub in_flight: u32,
    pub counts: Counts,
    pub failures_in_a_row: u32,
    pub window: Window,
    pub last_failure: Option<LastFailure>,
}

#[derive(Serialize, Deserialize)]
pub struct Counts {
    pub success: u64,
    pub failure: u64,
    pub ignored: u64,
    pub blocked: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Window {
    pub calls: u64,
    pub failures: u64,
}

#[derive(Serialize, Deserialize)]
pub struct LastFailure {
    pub time: String,
    pub status: Option<u16>,
    pub error: Option<Code>,
}

impl RouteState {
    pub fn of(route: &Route) -> Self {
        let view @ View { window: (calls, failures), .. } = route.circuit.view();
        let [success, failure, ignored, blocked] =
            Outcome::ALL.map(|outcome| route.circuit.tally.calls[outcome as usize].get());
        Self {
            state: view.state,
            mode: "enforce".to_owned(),
            forced: false,
            since: rfc3339(view.since),
            reason: view.reason.to_string(),
            retry_in_ms: view.blocked.map(|blocked| blocked.retry_in.as_micros().div_ceil(1000) as u64),
            in_flight: view.in_flight,
            counts: Counts { success, failure, ignored, blocked },
            failures_in_a_row: view.failures_in_a_row,
            window: Window { calls, failures },
            last_failure: (view.last_failure).map(|failure| LastFailure {
                time: rfc3339(failure.time),
                status: failure.status,
                error: failure.error,
            }),
        }
    }
}

pub async fn all(Shared(admin): Shared<Arc<Admin>>) -> Json<Overview> {
    let routing = admin.proxy.routing.load();
    let routes: BTreeMap<_, _> =
        routing.routes.iter().map(|route| (route.config.name.clone(), RouteState::of(route))).collect();
    Json(Overview { state: routes.values().map(|route| route.state).max().unwrap_or(State::Closed), routes })
}

pub async fn one(Shared(admin): Shared<Arc<Admin>>, Path(name): Path<String>) -> Response {
    match admin.proxy.routing.load().named(&normalized_name(&name)) {
        Some(route) => Json(RouteState::of(route)).into_response(),
        None => refusal(StatusCode::NOT_FOUND, "no such route: /internal/circuit-breaker lists them"),
    }
}
