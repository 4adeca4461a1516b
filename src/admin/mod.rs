//! The admin port: state, controls, metrics and health.

mod controls;
mod events;
mod guard;
mod metrics;
mod page;
mod state;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use guard::Ends;
use hyper::server::conn::http1::Builder;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
pub use state::{Overview, RouteState};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::call::Proxy;
use crate::config::Token;
use crate::report::Count;

pub struct Admin {
    proxy: Arc<Proxy>,
    /// Bounded, so that the admin port can't take the descriptors that calls need.
    most_connections: usize,
    /// Event streams never end, so they get only half of the connections.
    streams: Arc<Semaphore>,
    token: ArcSwapOption<Token>,
    pub stopping: AtomicBool,
    pub reloads: Reloads,
}

#[derive(Default)]
pub struct Reloads {
    succeeded: Count,
    failed: Count,
    latest_failed: AtomicBool,
}

impl Admin {
    pub fn new(proxy: Arc<Proxy>, most_connections: usize) -> Self {
        let (streams, (token, stopping, reloads)) =
            (Arc::new(Semaphore::new(most_connections / 2)), Default::default());
        Self { proxy, most_connections, streams, token, stopping, reloads }
    }

    pub fn set_token(&self, token: Option<Token>) {
        self.token.store(token.map(Arc::new));
    }
}

impl Reloads {
    pub fn count(&self, succeeded: bool) {
        self.latest_failed.store(!succeeded, Relaxed);
        if succeeded { &self.succeeded } else { &self.failed }.add(1);
    }
}

pub async fn serve(listener: TcpListener, admin: Arc<Admin>) {
    let places = Arc::new(Semaphore::new(admin.most_connections));
    let router = page::routes()
        .route("/internal/circuit-breaker", get(state::all))
        .route("/internal/circuit-breaker/{route}", get(state::one))
        .route("/internal/circuit-breaker/{route}/{control}", post(controls::apply))
        .route("/internal/events", get(events::stream))
        .route("/metrics", get(metrics::scrape))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .fallback(async || refusal(StatusCode::NOT_FOUND, "no such page: this is breakerd's admin port"))
        .with_state(admin);
    while let Ok(place) = places.clone().acquire_owned().await {
        let accepted = listener.accept().await;
        let Ok((ends, stream)) =
            accepted.and_then(|(stream, peer)| Ok((Ends { local: stream.local_addr()?, peer }, stream)))
        else {
            tokio::time::sleep(crate::net::PAUSE_AFTER_ERROR).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let router = TowerToHyperService::new(router.clone());
        let service = service_fn(move |mut request: hyper::Request<_>| {
            request.extensions_mut().insert(ends);
            router.call(request)
        });
        let connection = Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(Duration::from_secs(5))
            .max_buf_size(32 << 10)
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move { drop((connection.await, place)) });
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
