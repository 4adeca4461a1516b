//! A sidecar as one of a fleet, with a route of each kind.

use serde_json::Value;

use super::valkey::Valkey;
use crate::support::{
    Client, Folder, Gateway, Message, NEVER_OPENS, Port, Sidecar, Signal, charge, is_refusal, request, wait_until,
};

/// So that a busy machine doesn't pass for a Valkey that is away.
pub const PATIENT: &str = "timeout = '5s'";

/// `/relay` and `/refuse` lead to the gateway. `/down` leads nowhere, so a write there shows what is known of its key.
pub fn config(gateway: &str, url: &str, fleet: &str) -> String {
    static NOWHERE: std::sync::LazyLock<Port> = std::sync::LazyLock::new(Port::reserve);
    let nowhere = NOWHERE.url();
    format!(
        "state_dir = 'journal'\nworkers = 1\n[fleet]\nurl = '{url}'\n{fleet}\n{NEVER_OPENS}\
         [upstreams.gateway]\nurl = '{gateway}'\n[upstreams.nowhere]\nurl = '{nowhere}'\n\
         [routes.relay]\nupstream = 'gateway'\npath = '/relay'\nreference = {{ header = 'Order' }}\n\
         [routes.refuse]\nupstream = 'gateway'\npath = '/refuse'\nreference = {{ header = 'Order' }}\nrepeats = 'refuse'\n\
         [routes.down]\nupstream = 'nowhere'\npath = '/down'\nretry.max_attempts = 1\n"
    )
}

pub fn start(gateway: &Gateway, url: &str, fleet: &str) -> Sidecar {
    Sidecar::start_in(Folder::with_config(config(&gateway.url(), url, fleet)))
}

/// Starts a replica, and returns once it is sure of its keys.
pub fn join(gateway: &Gateway, url: &str) -> Sidecar {
    let replica = start(gateway, url, PATIENT);
    replica.wait_until_sure();
    replica
}

/// Starts a replica with this whole configuration, and returns once it is sure of its keys.
pub fn join_with(config: String) -> Sidecar {
    let replica = Sidecar::start_in(Folder::with_config(config));
    replica.wait_until_sure();
    replica
}

pub fn pair() -> (Valkey, Gateway, Sidecar, Sidecar) {
    let (valkey, gateway) = (Valkey::start(), Gateway::http());
    let (one, other) = (join(&gateway, &valkey.url()), join(&gateway, &valkey.url()));
    (valkey, gateway, one, other)
}

pub trait Replica {
    /// The code of breakerd's error, or else the gateway's status.
    fn pay(&self, path: &str, key: &str) -> String;
    fn order(&self, target: &str) -> Message;
    /// Returns the open doubts of the writes that were sent. A test that probes a gap also lists its probes.
    fn doubts(&self) -> Vec<Value>;
    fn journal(&self) -> Value;
    fn wait_until_sure(&self);
    fn wait_until_connected(&self, is_connected: bool);
    /// Leaves its disk.
    fn end(self, signal: Signal) -> Folder;
}

impl Replica for Sidecar {
    fn pay(&self, path: &str, key: &str) -> String {
        let answer = self.call(payment(path, key));
        answer.header("breakerd-error").unwrap_or(answer.target()).to_owned()
    }

    fn order(&self, target: &str) -> Message {
        Client::connect(self.admin_address).call(request(&format!("POST /internal/{target}"), &[], ""))
    }

    fn doubts(&self) -> Vec<Value> {
        self.list_doubts().into_iter().filter(|row| !is_refusal(row)).collect()
    }

    fn journal(&self) -> Value {
        self.admin("/internal/circuit-breaker").json()["journal"].take()
    }

    fn wait_until_sure(&self) {
        wait_until("the replica to be sure of its keys", || {
            let journal = self.journal();
            journal["fleet_connected"] == true && journal["gap"] == false
        });
    }

    fn wait_until_connected(&self, is_connected: bool) {
        wait_until("the fleet's link to change", || self.journal()["fleet_connected"] == is_connected);
    }

    fn end(self, signal: Signal) -> Folder {
        self.process.signal(signal);
        self.process.finish();
        self.folder
    }
}

/// Its reference is its key.
pub fn payment(path: &str, key: &str) -> Vec<u8> {
    charge(path, &[&format!("Idempotency-Key: {key}"), &format!("Order: {key}")])
}
