//! The admin port: state, controls, metrics and health.

mod connections;
mod controls;
mod doubts;
mod events;
mod fleet;
mod guard;
mod history;
mod metrics;
mod page;
mod present;
mod serve;
mod state;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use crate::journal::JournalState;
use arc_swap::ArcSwapOption;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
pub use doubts::{Page, Resolved};
pub use fleet::FleetState;
pub use history::ListedOutage;
use jiff::Timestamp;
use parking_lot::Mutex;
use serve::Server;
pub use state::{Overview, RouteState, RunEnd};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::call::Proxy;
use crate::config::Token;
use crate::telemetry::Count;

pub struct Admin {
    proxy: Arc<Proxy>,
    /// Bounded, so that the admin port can't take the descriptors that calls need.
    most_connections: usize,
    /// Event streams never end, so they get only half of the connections.
    streams: Arc<Semaphore>,
    token: ArcSwapOption<Token>,
    started: Timestamp,
    pub stopping: AtomicBool,
    pub reloads: Reloads,
}

#[derive(Default)]
pub struct Reloads {
    succeeded: Count,
    failed: Count,
    latest_failed: AtomicBool,
    /// When, if the latest did.
    failed_at: Mutex<Option<Timestamp>>,
}

impl Admin {
    pub fn new(proxy: Arc<Proxy>, most_connections: usize) -> Self {
        let (streams, (token, stopping, reloads)) =
            (Arc::new(Semaphore::new(most_connections / 2)), Default::default());
        Self { proxy, most_connections, streams, token, started: Timestamp::now(), stopping, reloads }
    }

    pub fn set_token(&self, token: Option<Token>) {
        self.token.store(token.map(Arc::new));
    }
}

impl Reloads {
    pub fn count(&self, succeeded: bool) {
        self.latest_failed.store(!succeeded, Relaxed);
        *self.failed_at.lock() = (!succeeded).then(Timestamp::now);
        if succeeded { &self.succeeded } else { &self.failed }.add(1);
    }
}

/// Serves on the present runtime from now on.
pub fn serve(listeners: Vec<TcpListener>, admin: Arc<Admin>) {
    let (proxy, most_connections) = (admin.proxy.clone(), admin.most_connections);
    let router = page::routes()
        .route("/internal/circuit-breaker", get(state::all))
        .route("/internal/circuit-breaker/{route}", get(state::one))
        .route("/internal/circuit-breaker/{route}/{control}", post(controls::on_route))
        .route("/internal/controls/{control}", post(controls::on_many))
        .route("/internal/accept-gap", post(controls::accept_gap))
        .route("/internal/doubts", get(doubts::list))
        .route("/internal/doubts/{id}/resolve", post(doubts::resolve))
        .route("/internal/fleet", get(fleet::list))
        .route("/internal/outages", get(history::outages))
        .route("/internal/figures", get(history::figures))
        .route("/internal/events", get(events::stream))
        .route("/metrics", get(metrics::scrape))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .fallback(async || refusal(StatusCode::NOT_FOUND, "no such page: this is breakerd's admin port"))
        .with_state(admin);
    let server = Server::new(router, most_connections);
    for listener in listeners {
        tokio::spawn(server.clone().accept(listener, proxy.clone()));
    }
}

/// Ready whatever the circuits do: a gateway's outage is no reason to take the service out of its pool.
async fn ready(State(admin): State<Arc<Admin>>) -> (StatusCode, &'static str) {
    if admin.stopping.load(Relaxed) {
        (StatusCode::SERVICE_UNAVAILABLE, "stopping\n")
    } else {
        (StatusCode::OK, "ok\n")
    }
}

fn refusal(status: StatusCode, message: &str) -> Response {
    (status, Json(serde_json::json!({ "error": message }))).into_response()
}
