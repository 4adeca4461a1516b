//! The three replicas and their Valkey. A replica that is killed comes back at the same address.

use std::net::SocketAddr;
use std::time::Duration;

use serde_json::Value;

use super::super::replica::{PATIENT, Replica};
use super::super::valkey::Valkey;
use super::Setup;
use crate::support::{Folder, Port, Sidecar, Signal};

pub const COUNT: usize = 3;
pub const TIMEOUT: Duration = Duration::from_secs(1);

pub struct Replicas {
    /// A replica's place is empty from its kill to its restart.
    running: [Option<Sidecar>; COUNT],
    ports: [Port; COUNT],
    config: String,
    _valkey: Valkey,
}

impl Replicas {
    pub fn start(setup: Setup, gateway: SocketAddr, handler_url: &str) -> Self {
        let valkey = Valkey::start();
        let (upstream_keys, route_keys) = if setup.honours_keys {
            ("key_lifetime = '24h'", "retry.resend_writes_with_header = 'Idempotency-Key'")
        } else {
            ("", "repeats = 'refuse'")
        };
        let config = format!(
            "state_dir = 'journal'\nworkers = 1\n[fleet]\nurl = '{}'\n{PATIENT}\n\
             [upstreams.gateway]\nurl = 'http://{gateway}'\n{upstream_keys}\n\
             [routes.charge]\npath = '/v1/charges'\nmethods = ['POST']\nreference = {{ form = 'order_id' }}\n{route_keys}\n\
             timeout = '{TIMEOUT:?}'\nbreaker.cooldown = '300ms'\n\
             [routes.charge.reconcile]\nurl = '{handler_url}'\nrate_limit = '100/s'\nnot_made_after = '{:?}'\n",
            valkey.url(),
            setup.not_made_after,
        );
        let ports = [(); COUNT].map(|()| Port::reserve());
        let mut replicas = Self { running: Default::default(), ports, config, _valkey: valkey };
        for index in 0..COUNT {
            replicas.launch(index, None);
        }
        for replica in replicas.running() {
            replica.wait_until_sure();
        }
        replicas
    }

    pub fn addresses(&self) -> [SocketAddr; COUNT] {
        self.ports.each_ref().map(|port| port.address)
    }

    pub fn running(&self) -> impl Iterator<Item = &Sidecar> {
        self.running.iter().flatten()
    }

    /// Sends SIGKILL, and returns the replica's folder.
    pub fn kill(&mut self, index: usize) -> Folder {
        self.running[index].take().unwrap().end(Signal::KILL)
    }

    /// Starts a replica in the folder that it left, or in a new one as a replaced pod does.
    pub fn launch(&mut self, index: usize, folder: Option<Folder>) {
        let folder = folder.unwrap_or_else(|| Folder::with_config(&self.config));
        let listen = self.ports[index].lend();
        let mut command = folder.command(&["run", "--listen", &listen, "--admin-listen", "127.0.0.1:0"]);
        self.running[index] = Some(Sidecar::spawn(&mut command, folder));
    }

    pub fn are_circuits_closed(&self) -> bool {
        self.running().all(|replica| replica.route("charge")["state"] == "closed")
    }

    /// Returns the most doubts that any replica lists as open.
    pub fn open_doubts(&self) -> u64 {
        let total = |replica: &Sidecar| replica.admin("/internal/doubts?limit=1").json()["total"].as_u64().unwrap();
        self.running().map(total).max().unwrap()
    }
}

/// Returns an order's doubts, open and resolved, as support would search for them.
pub fn doubts_of(replica: &Sidecar, order: &str) -> Vec<Value> {
    let mut page = replica.admin(&format!("/internal/doubts?reference={order}&state=all")).json();
    serde_json::from_value(page["doubts"].take()).unwrap()
}
