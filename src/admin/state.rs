//! The circuits' states as JSON.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, State as Shared};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize, Serializer};

use super::present::{self, Present};
use super::{Admin, ListedOutage, refusal};
use crate::clock::{self, rfc3339};
use crate::config::{closest, normalized_name};
use crate::journal::JournalState;
use crate::policy::breaker::{Mode, OpenTenant, State};
use crate::policy::code::Code;
use crate::policy::health::CallOutcome;
use crate::route::{Route, Routing};
use crate::telemetry::Count;

#[derive(Serialize, Deserialize)]
pub struct Overview<Routes = BTreeMap<Arc<str>, RouteState>, Worst = State> {
    pub time: String,
    pub routes: Routes,
    /// After `routes`, since writing those finds it.
    pub state: Worst,
    pub journal: JournalState,
    #[serde(default)]
    pub sidecar: SidecarState,
}

#[derive(Default, Serialize, Deserialize)]
pub struct SidecarState {
    pub replica: Arc<str>,
    pub started: String,
    /// How the run before this one ended, if the folder knows of one.
    pub previous_run: Option<RunEnd>,
    /// When, if the latest reload did.
    pub reload_failed: Option<String>,
    /// For the controls and the list of doubts.
    pub needs_token: bool,
    /// The number of the latest event, by which a listener can tell that its stream has gone silent.
    pub latest_event: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunEnd {
    Stopped,
    Died,
}

impl SidecarState {
    fn of(admin: &Admin) -> Self {
        let common = &admin.proxy.common;
        Self {
            replica: admin.proxy.routing.load().replica.clone(),
            started: rfc3339(admin.started),
            previous_run: common
                .history
                .previous_run()
                .map(|run| if run.stopped { RunEnd::Stopped } else { RunEnd::Died }),
            reload_failed: admin.reloads.failed_at.lock().map(rfc3339),
            needs_token: admin.token.load().is_some(),
            latest_event: common.events.latest_id(),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct RouteState {
    pub state: State,
    pub mode: Mode,
    pub forced: bool,
    pub hold_ends_in_ms: Option<u64>,
    pub hold_reason: Option<Arc<str>>,
    pub since: String,
    pub reason: String,
    pub outage: Option<Outage>,
    pub retry_in_ms: Option<u64>,
    pub in_flight: u32,
    pub silent: bool,
    pub waiting: usize,
    pub tenants: Vec<Tenant>,
    pub in_doubt: usize,
    pub counts: Counts,
    pub would_block: u64,
    pub would_wait: u64,
    pub latency: Latency,
    pub failures_in_a_row: u32,
    pub window: Window,
    pub last_failure: Option<LastFailure>,
    pub thresholds: Thresholds,
    #[serde(default)]
    pub present: Present,
    /// Trouble that the state doesn't show, in words.
    #[serde(default)]
    pub warnings: Vec<String>,
    pub last_outage: Option<ListedOutage>,
}

/// One whose own circuit is not closed.
#[derive(Serialize, Deserialize)]
pub struct Tenant {
    pub tenant: Arc<str>,
    pub since: String,
    pub retry_in_ms: u64,
}

impl From<OpenTenant> for Tenant {
    fn from(OpenTenant { name, since, next_probe_in }: OpenTenant) -> Self {
        Self { tenant: name, since: rfc3339(clock::time_of_day(since)), retry_in_ms: millis(next_probe_in) }
    }
}

/// When and why the circuit left the closed state. `since` and `reason` move with every probe.
#[derive(Serialize, Deserialize)]
pub struct Outage {
    pub since: String,
    pub reason: String,
}

/// Of the calls that made an attempt, since the start.
#[derive(Serialize, Deserialize)]
pub struct Latency {
    pub calls: u64,
    pub total_ms: f64,
}

/// As they are now, with what `auto` has fitted.
#[derive(Serialize, Deserialize)]
pub struct Thresholds {
    pub consecutive_failures: u32,
    pub failure_rate: Option<f64>,
    pub window_ms: u64,
    pub min_calls: u32,
    pub slow_call_ms: Option<u64>,
    pub cooldown_ms: u64,
    pub successes_to_close: u32,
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
    pub fn of(route: &Route, admin: &Admin) -> Self {
        let counters = &route.live.counters;
        let view = route.live.view();
        let (calls, failures) = view.window;
        let [success, failure, ignored, blocked] =
            CallOutcome::ALL.map(|outcome| counters.calls[outcome as usize].get());
        let (settings, fitted) = (&route.config.breaker, view.thresholds);
        let history = &admin.proxy.common.history;
        let (present, warnings) = present::assess(route, &view, history);
        route.live.update_outage();
        let last_outage = history.outages.lock().of(&route.config.name).next_back().map(ListedOutage::from);
        Self {
            present,
            warnings,
            last_outage,
            state: view.state,
            mode: route.config.breaker.mode,
            forced: view.is_held,
            hold_ends_in_ms: view.hold_ends.map(|end| millis(clock::until(end))),
            outage: view.outage.map(|(since, reason)| Outage { since: rfc3339(since), reason: reason.to_string() }),
            latency: Latency {
                calls: counters.durations.iter().map(Count::get).sum(),
                total_ms: counters.total_micros.get() as f64 / 1e3,
            },
            since: rfc3339(view.since),
            reason: view
                .hold_note
                .as_ref()
                .map_or_else(|| view.reason.to_string(), |note| format!("{}: {note}", view.reason)),
            hold_reason: view.hold_note,
            in_doubt: admin.proxy.journal.doubts_on_route(&route.config.name),
            retry_in_ms: view.next_probe_in.map(millis),
            in_flight: route.live.in_flight() as u32,
            counts: Counts { success, failure, ignored, blocked },
            silent: view.is_silent,
            waiting: route.live.waiting(),
            tenants: view.open_tenants.into_iter().map(Tenant::from).collect(),
            would_wait: counters.would_wait.get(),
            would_block: counters.would_block.get(),
            failures_in_a_row: view.failures_in_a_row,
            window: Window { calls, failures },
            thresholds: Thresholds {
                consecutive_failures: fitted.consecutive_failures,
                failure_rate: settings.failure_rate,
                window_ms: millis(settings.window),
                min_calls: settings.min_calls,
                slow_call_ms: fitted.slow_call.map(millis),
                cooldown_ms: millis(fitted.cooldown),
                successes_to_close: settings.successes_to_close,
            },
            last_failure: (view.last_failure).map(|failure| LastFailure {
                time: rfc3339(failure.time),
                status: failure.status,
                error: failure.error,
            }),
        }
    }
}

fn millis(duration: Duration) -> u64 {
    duration.as_micros().div_ceil(1000) as u64
}

pub async fn all(Shared(admin): Shared<Arc<Admin>>) -> Response {
    overview(admin.proxy.routing.load().routes.iter().collect(), &admin)
}

pub fn overview(routes: Vec<&Arc<Route>>, admin: &Admin) -> Response {
    let worst = Cell::new(State::Closed);
    let (journal, sidecar) = (admin.proxy.journal.state(), SidecarState::of(admin));
    let (time, routes) = (rfc3339(jiff::Timestamp::now()), RouteStates { routes, admin, worst: &worst });
    Json(Overview { time, routes, state: &worst, journal, sidecar }).into_response()
}

/// Makes each state as it is written out: 10,000 of them at once would take more memory than their JSON.
struct RouteStates<'a> {
    routes: Vec<&'a Arc<Route>>,
    admin: &'a Admin,
    /// Of those so far that can block.
    worst: &'a Cell<State>,
}

impl Serialize for RouteStates<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.routes.iter().map(|route| {
            let state = RouteState::of(route, self.admin);
            if state.mode == Mode::Enforce || state.forced {
                self.worst.set(self.worst.get().max(state.state));
            }
            (&route.config.name, state)
        }))
    }
}

pub async fn one(Shared(admin): Shared<Arc<Admin>>, Path(name): Path<String>) -> Response {
    let routing = admin.proxy.routing.load();
    match routing.named(&normalized_name(&name)) {
        Some(route) => Json(RouteState::of(route, &admin)).into_response(),
        None => no_such_route(&name, &routing),
    }
}

pub fn no_such_route(asked: &str, routing: &Routing) -> Response {
    let names = || routing.routes.iter().map(|route| &*route.config.name);
    let hint = match closest(asked, names()) {
        Some(near) => format!("did you mean {near:?}?"),
        None if routing.routes.len() <= 20 => format!("the routes are {}", names().collect::<Vec<_>>().join(", ")),
        None => "/internal/circuit-breaker lists them".to_owned(),
    };
    refusal(StatusCode::NOT_FOUND, &format!("no such route: {hint}"))
}
