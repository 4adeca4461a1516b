//! Shows the sidecar's circuits in the service's own log. No decision rests on this: each reply says all that is needed.

use std::collections::HashMap;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;
use tracing::info;

#[derive(Deserialize)]
struct Circuits {
    routes: HashMap<String, Circuit>,
}

#[derive(Deserialize)]
struct Circuit {
    state: String,
    reason: String,
}

pub fn log_changes(admin_url: &str) {
    let agent = crate::gateway::agent();
    let read = || -> Result<Circuits> {
        let mut reply = agent.get(format!("{admin_url}/internal/circuit-breaker")).call()?;
        Ok(serde_json::from_slice(&reply.body_mut().read_to_vec()?)?)
    };
    let mut states = HashMap::new();
    loop {
        for (route, Circuit { state, reason }) in read().map(|circuits| circuits.routes).unwrap_or_default() {
            if states.get(&route) != Some(&state) {
                info!(route, reason, "circuit is {state}");
                states.insert(route, state);
            }
        }
        thread::sleep(Duration::from_millis(200));
    }
}
