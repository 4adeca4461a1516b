//! A running sidecar, seen as its users see it: two ports and a log.

use std::net::SocketAddr;
use std::process::Command;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::{Authority, Client, Folder, Message, Process, request, wait_for};

/// The arguments that run a sidecar on ports of the system's choosing.
pub const ANY_PORTS: [&str; 5] = ["run", "--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"];

/// A configuration with one upstream, `gateway`, which is also the name of its implied route.
/// `rest` follows the `url` line: more keys for the upstream, then other tables.
pub fn upstream(url: &str, rest: &str) -> String {
    format!("[upstreams.gateway]\nurl = \"{url}\"\n{rest}\n")
}

pub struct Sidecar {
    pub address: SocketAddr,
    pub admin_address: SocketAddr,
    pub process: Process,
    pub folder: Folder,
}

impl Sidecar {
    /// Runs the configuration that [`upstream`] gives.
    pub fn start(url: &str, rest: &str) -> Self {
        Self::start_in(Folder::with_config(upstream(url, rest)))
    }

    /// Like [`Self::start`], with the authority as the upstream's `ca_file`.
    pub fn trusting(authority: &Authority, url: &str, rest: &str) -> Self {
        let config = upstream(url, &format!("ca_file = 'ca.pem'\n{rest}"));
        Self::start_in(Folder::with_config(config).with("ca.pem", authority.pem()))
    }

    pub fn start_in(folder: Folder) -> Self {
        Self::spawn(&mut folder.command(&ANY_PORTS), folder)
    }

    /// Runs any command that starts a sidecar, and returns once it is listening.
    pub fn spawn(command: &mut Command, folder: Folder) -> Self {
        let process = Process::spawn(command);
        let started = wait_for("the sidecar to start", || {
            assert!(!process.has_ended(), "the sidecar ended instead of starting");
            json_lines(&process.stderr()).find(|line| line["message"] == "started")
        });
        let address = |field: &str| started[field].as_str().unwrap().parse().unwrap();
        Self { address: address("listen"), admin_address: address("admin_listen"), process, folder }
    }

    pub fn connect(&self) -> Client {
        Client::connect(self.address)
    }

    /// Sends bytes on a new connection, and leaves the answer to be read.
    pub fn begin(&self, request: impl AsRef<[u8]>) -> Client {
        let mut client = self.connect();
        client.send(request);
        client
    }

    /// One call on a new connection. The answer must be whole.
    #[track_caller]
    pub fn call(&self, request: impl AsRef<[u8]>) -> Message {
        self.connect().call(request)
    }

    #[track_caller]
    pub fn post(&self, target: &str) -> Message {
        self.call(request(&format!("POST {target}"), &[], "amount=100"))
    }

    #[track_caller]
    pub fn admin(&self, target: &str) -> Message {
        Client::connect(self.admin_address).call(request(&format!("GET {target}"), &[], ""))
    }

    /// A route's JSON.
    #[track_caller]
    pub fn route(&self, name: &str) -> Value {
        let reply = self.admin(&format!("/internal/circuit-breaker/{}", utf8_percent_encode(name, NON_ALPHANUMERIC)));
        assert_eq!(reply.status(), 200, "{reply:?}");
        reply.json()
    }

    /// A route's calls so far: success, failure, ignored and blocked.
    #[track_caller]
    pub fn counts(&self, route: &str) -> [u64; 4] {
        let counts = &self.route(route)["counts"];
        ["success", "failure", "ignored", "blocked"].map(|outcome| counts[outcome].as_u64().unwrap())
    }

    /// The value of one series, written as /metrics writes it.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let page = self.admin("/metrics");
        let value = page.text().lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("{series} is missing from:\n{}", page.text())).parse().unwrap()
    }

    /// The log so far. It is written in the background, so wait for a line before counting on it.
    pub fn logs(&self) -> Vec<Value> {
        json_lines(&self.process.stderr()).collect()
    }

    /// A route's logged changes of state, once there are at least `count`. Waiting doesn't touch the sidecar.
    #[track_caller]
    pub fn wait_for_changes(&self, route: &str, count: usize) -> Vec<Value> {
        wait_for("changes of state in the log", || {
            let mut lines = self.logs();
            lines.retain(|line| line["route"] == route && line["to"].is_string());
            (lines.len() >= count).then_some(lines)
        })
    }
}

fn json_lines(text: &str) -> impl Iterator<Item = Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("a log line is not JSON: {line}")))
}
