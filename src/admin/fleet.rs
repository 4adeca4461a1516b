//! The handler that lists the fleet's replicas, with the states of their routes.

use axum::Json;
use serde::{Deserialize, Serialize};

use super::context::AdminRef;
use crate::journal::Replica;

#[derive(Serialize, Deserialize)]
pub struct FleetState {
    /// The name is `None` if the sidecar is in no fleet.
    pub name: Option<String>,
    pub connected: bool,
    /// This says why the fleet can't be reached, if the cause is known.
    pub error: Option<String>,
    /// If the fleet can't be reached, only this replica is listed.
    pub replicas: Vec<Replica>,
}

pub async fn list(admin: AdminRef) -> Json<FleetState> {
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
