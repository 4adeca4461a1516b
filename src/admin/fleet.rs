//! The fleet's replicas, with their routes' states.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};

use super::Admin;
use crate::journal::Replica;

#[derive(Serialize, Deserialize)]
pub struct FleetState {
    /// `None` for a sidecar that is in no fleet.
    pub name: Option<String>,
    pub connected: bool,
    /// Why not, where that is known.
    pub error: Option<String>,
    /// Only this one, if the others can't be asked for.
    pub replicas: Vec<Replica>,
}

pub async fn list(State(admin): State<Arc<Admin>>) -> Json<FleetState> {
    let listed = admin.proxy.journal.replicas().await;
    let routing = admin.proxy.routing.load();
    let connected = listed.is_some();
    let own = || Replica {
        name: routing.replica.to_string(),
        in_touch: false,
        awaited: false,
        last_heard_ms: 0,
        status: routing.status(),
    };
    let mut replicas = listed.unwrap_or_else(|| vec![own()]);
    replicas.sort_by(|one, other| one.name.cmp(&other.name));
    let (name, error) = admin.proxy.journal.fleet_health().map(|health| (health.fleet_name, health.error)).unzip();
    Json(FleetState { name, connected, error: error.flatten().filter(|_| !connected), replicas })
}
