//! A running sidecar, seen as its users see it: two ports and a log.

use std::net::{SocketAddr, TcpStream};
use std::process::Command;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::{
    Authority, Client, Finished, Folder, Message, Port, Process, Signal, charge, get, request, wait_for, wait_until,
};

/// These arguments run a sidecar on ports that the system chooses.
pub const ANY_PORTS: [&str; 5] = ["run", "--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"];

/// These settings keep every circuit closed, for tests that aren't about the breaker.
pub const NEVER_OPENS: &str = "[defaults.breaker]\nconsecutive_failures = 1000000\nfailure_rate = 'off'\n";
pub const OPENS_AT_ONCE: &str = "[defaults.breaker]\nconsecutive_failures = 1\ncooldown = '10m'\n";

/// This setting suits a test that counts connections, because a busy machine can take seconds over a first handshake.
pub const PATIENT: &str = "connect_timeout = '20s'\n";

/// This setting suits a test that counts the connections of its own calls, or scripts them one by one.
pub const NO_SPARES: &str = "keep_warm = false\n";

/// Returns a configuration with one upstream, `gateway`, which is also the name of its implied route.
/// `rest` follows the `url` line, so it may have more keys for the upstream and then other tables.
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
    /// Starts a sidecar with the configuration that [`upstream`] returns.
    pub fn start(url: &str, rest: &str) -> Self {
        Self::start_in(Folder::with_config(upstream(url, rest)))
    }

    /// Starts a sidecar as [`Self::start`] does, with the authority as the upstream's `ca_file`.
    pub fn trusting(authority: &Authority, url: &str, rest: &str) -> Self {
        let config = upstream(url, &format!("ca_file = 'ca.pem'\n{rest}"));
        Self::start_in(Folder::with_config(config).with("ca.pem", authority.pem()))
    }

    pub fn start_in(folder: Folder) -> Self {
        Self::spawn(&mut folder.command(&ANY_PORTS), folder)
    }

    /// Starts a sidecar that logs at `debug` or `trace`. A level that hides the addresses needs [`Self::start_quiet`].
    pub fn start_verbose(level: &str, config: &str) -> Self {
        let folder = Folder::with_config(config);
        Self::spawn(folder.command(&ANY_PORTS).args(["--log-level", level]), folder)
    }

    /// Starts a sidecar without reading its log.
    pub fn start_quiet(config: &str, spawn: impl FnOnce(&mut Command) -> Process) -> Self {
        let (folder, calls, admin) = (Folder::with_config(config), Port::reserve(), Port::reserve());
        let process = spawn(&mut folder.command(&["run", "--listen", &calls.lend(), "--admin-listen", &admin.lend()]));
        wait_until("the sidecar to listen", || TcpStream::connect(calls.address).is_ok());
        Self { address: calls.address, admin_address: admin.address, process, folder }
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

    /// Sends bytes on a new connection, and leaves the response to be read.
    pub fn begin(&self, request: impl AsRef<[u8]>) -> Client {
        let mut client = self.connect();
        client.send(request);
        client
    }

    /// Makes one call on a new connection. Panics if the response is cut off.
    #[track_caller]
    pub fn call(&self, request: impl AsRef<[u8]>) -> Message {
        self.connect().call(request)
    }

    #[track_caller]
    pub fn post(&self, target: &str) -> Message {
        self.call(charge(target, &[]))
    }

    #[track_caller]
    pub fn admin(&self, target: &str) -> Message {
        Client::connect(self.admin_address).call(get(target))
    }

    /// Posts to one of a route's controls. `rest` is the end of the target, as in `"gateway/force-open?for=1m"`.
    #[track_caller]
    pub fn control(&self, rest: &str, headers: &[&str]) -> Message {
        Client::connect(self.admin_address).call(request(
            &format!("POST /internal/circuit-breaker/{rest}"),
            headers,
            "",
        ))
    }

    /// Returns a command, such as `breakerd status`, that talks to this sidecar and runs in its folder.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.folder.command(arguments);
        command.args(["--admin-url", &self.admin_address.to_string()]);
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> Finished {
        Process::spawn(&mut self.command(arguments)).finish()
    }

    /// Returns a route's JSON from the admin port.
    #[track_caller]
    pub fn route(&self, name: &str) -> Value {
        let reply = self.admin(&format!("/internal/circuit-breaker/{}", utf8_percent_encode(name, NON_ALPHANUMERIC)));
        assert_eq!(reply.status(), 200, "{reply:?}");
        reply.json()
    }

    /// Returns every row of the list of doubts, from all its pages.
    #[track_caller]
    pub fn list_doubts(&self) -> Vec<Value> {
        self.find_doubts("")
    }

    /// Returns every row that matches a query such as `state=all`, from all pages.
    #[track_caller]
    pub fn find_doubts(&self, filter: &str) -> Vec<Value> {
        let mut rows = Vec::new();
        let mut query = String::new();
        loop {
            let page = self.admin(&format!("/internal/doubts?{filter}{query}")).json();
            rows.extend_from_slice(page["doubts"].as_array().unwrap());
            let Some(next) = page["next"].as_str() else { return rows };
            query = format!("&after={next}");
        }
    }

    /// Returns a route's counts of calls so far, in the order success, failure, ignored and blocked.
    #[track_caller]
    pub fn counts(&self, route: &str) -> [u64; 4] {
        let counts = &self.route(route)["counts"];
        ["success", "failure", "ignored", "blocked"].map(|outcome| counts[outcome].as_u64().unwrap())
    }

    /// Returns the value of one series. `series` must be spelled as /metrics spells it.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let page = self.admin("/metrics");
        let value = page.text().lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("{series} is missing from:\n{}", page.text())).parse().unwrap()
    }

    #[track_caller]
    pub fn wait_for_metric(&self, series: &str, value: usize) {
        wait_until(&format!("{series} to be {value}"), || self.metric(series) == value as f64);
    }

    /// Replaces proxy.toml, sends SIGHUP, and returns whether the sidecar accepted the new file.
    #[track_caller]
    pub fn reload(&self, config: &str) -> bool {
        let count = |result| self.metric(&format!("breakerd_reloads_total{{result=\"{result}\"}}"));
        let reloads = || count("success") + count("failure");
        let before = reloads();
        self.folder.write("proxy.toml", config);
        self.process.signal(Signal::HUP);
        wait_until("the reload", || reloads() > before);
        self.metric("breakerd_reload_failed") == 0.0
    }

    /// Stops the sidecar with SIGINT, and returns its exit status and all that it printed.
    #[track_caller]
    pub fn stop(self) -> Finished {
        self.process.signal(Signal::INT);
        self.process.finish()
    }

    /// Waits for a line of the log that contains `part`, and returns the first such line.
    #[track_caller]
    pub fn wait_for_log(&self, part: &str) -> Value {
        wait_for(&format!("{part:?} in the log"), || {
            self.logs().into_iter().find(|line| line.to_string().contains(part))
        })
    }

    /// Returns the log so far. The log is written in the background, so wait for a line before relying on it.
    pub fn logs(&self) -> Vec<Value> {
        json_lines(&self.process.stderr()).collect()
    }

    /// Returns a route's logged changes of state, once there are at least `count`. It sends the sidecar no request.
    #[track_caller]
    pub fn wait_for_changes(&self, route: &str, count: usize) -> Vec<Value> {
        wait_for("changes of state in the log", || {
            let mut lines = self.logs();
            lines.retain(|line| line["route"] == route && line["to"].is_string());
            (lines.len() >= count).then_some(lines)
        })
    }
}

/// Returns whether a row of the list of doubts is for a write that was refused, and so never sent.
pub fn is_refusal(row: &Value) -> bool {
    row["cause"] == "key_unchecked" || row["cause"] == "sent_before"
}

pub fn json_lines(text: &str) -> impl Iterator<Item = Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("a log line is not JSON: {line}")))
}
