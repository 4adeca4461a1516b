//! The configuration that the rest of the program uses: checked, and with every default filled in.
//!
//! A field that has the name of a setting means what docs/configuration.md says of that setting.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use hyper::Method;
use hyper::header::HeaderName;
use jiff::Timestamp;

use super::tls::Tls;
use super::token::{NamedToken, Token};
use super::values::{
    AccessLog, EgressProxy, FleetUrl, HandlerUrl, Pattern, Protocol, Repeats, StateDir, Test, Url, When,
};
use super::variables::Variables;
use crate::http::fields::{Field, Message};
use crate::key::KeyHash;
use crate::net::Listen;
use crate::policy::keep::Keep;
use crate::policy::memory::Plan;
use crate::policy::rate::Rate;
use crate::policy::response::Rule;
use crate::policy::{breaker, retry};

/// A stop takes this much longer than its last call, to send the last responses and write the logs.
const STOP_MARGIN: Duration = Duration::from_secs(2);

/// The whole configuration. It has no `Debug`, nor has any part that holds a password, so none can be logged.
pub struct Config {
    /// This is the text that was loaded. `--upstream` has none.
    pub text: Option<String>,
    /// The text came from this file.
    pub path: Option<PathBuf>,
    /// Calls arrive at these addresses. The first is `listen`, and the others are upstreams' own.
    pub addresses: Vec<Listen>,
    pub admin_listen: Listen,
    pub admin_tokens: Vec<NamedToken>,
    pub workers: usize,
    pub access_log: AccessLog,
    pub shutdown_delay: Duration,
    /// With `None`, it follows from `max_memory` and the descriptor limit.
    pub max_connections: Option<usize>,
    pub max_memory: usize,
    pub max_buffered: usize,
    pub preserve_header_case: bool,
    pub state_dir: StateDir,
    pub keep_keys: Duration,
    pub fleet: Option<FleetConfig>,
    pub upstreams: Vec<UpstreamConfig>,
    pub routes: Vec<RouteConfig>,
    /// The configuration and its routes take about this much memory while they are in force.
    pub bytes: usize,
    pub(super) variables: Variables,
}

impl Config {
    /// Returns the text that a message must show in place of a top-level setting, if a variable gave its value.
    pub fn set_by(&self, key: &str) -> Option<String> {
        self.variables.set_by(&[key])
    }

    /// Returns whether the file has a variable at exactly this key. What a route inherits is under `defaults`.
    pub fn is_from_variable(&self, key: &[&str]) -> bool {
        self.variables.set_by(key).is_some()
    }

    pub fn memory_plan(&self) -> Plan {
        Plan { max_memory: self.max_memory, workers: self.workers, routes: self.routes.len() }
    }

    pub fn longest_timeout(&self) -> Duration {
        self.routes.iter().map(|route| route.timeout).max().unwrap_or_default()
    }

    /// Returns the longest time from SIGTERM to the exit.
    pub fn stop_grace(&self) -> Duration {
        self.shutdown_delay + self.longest_timeout() + STOP_MARGIN
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct FleetConfig {
    pub url: FleetUrl,
    pub name: String,
    pub replica: Option<String>,
    pub timeout: Duration,
    /// These are the PEM certificates in `ca_file`.
    pub ca: Option<Vec<u8>>,
    /// These are the PEM texts of `client_cert` and of its key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
    pub sentinel_password: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct UpstreamConfig {
    pub name: Arc<str>,
    /// This is an index into [`Config::addresses`].
    pub address: usize,
    pub url: Url,
    pub protocol: Protocol,
    pub connect_timeout: Duration,
    pub idle_timeout: Duration,
    pub max_connection_age: Duration,
    pub keep_warm: bool,
    pub preserve_header_case: bool,
    pub egress_proxy: Option<EgressProxy>,
    /// The gateway honours an idempotency key for this long.
    pub key_lifetime: Option<Duration>,
    pub rate_limit: Option<Rate>,
    /// This is present if the URL is `https`.
    pub tls: Option<Tls>,
}

impl UpstreamConfig {
    /// Returns the hash by which the journal and the fleet know this upstream.
    pub fn url_hash(&self) -> KeyHash {
        KeyHash::of(self.url.to_string().as_bytes())
    }
}

#[derive(Clone, Debug)]
pub struct RouteConfig {
    pub name: Arc<str>,
    /// This is an index into [`Config::upstreams`].
    pub upstream: usize,
    /// The route is not in the file. It was added to catch the requests that no other route matches.
    pub implied: bool,
    pub path: Pattern,
    /// `path` matches only itself, and nothing below it.
    pub exact: bool,
    /// `None` matches every method.
    pub methods: Option<Vec<Method>>,
    pub when: Option<When>,
    pub strip_prefix: bool,
    /// A POST on this route is a read. Every other method keeps its meaning.
    pub read_only: bool,
    /// A GET on this route moves money, so it is treated as a write.
    pub get_is_write: bool,
    pub timeout: Duration,
    pub max_request_body: usize,
    /// With `None`, only the limit that all routes share applies.
    pub max_in_flight: Option<u32>,
    pub rate_limit: Option<Rate>,
    pub breaker: breaker::Settings,
    pub retry: retry::Settings,
    pub resend_writes_with_header: Option<HeaderName>,
    /// The first of these fields that a request has holds its key. `reference` and `tenant` are read in the same way.
    pub idempotency_key: Vec<Field>,
    pub reference: Vec<Field>,
    pub tenant: Vec<Field>,
    pub repeats: Repeats,
    pub keep: Keep,
    /// The holds are sorted by `from`. Holds that overlap have the same state.
    pub holds: Vec<PlannedHold>,
    pub answers: Arc<[AnswerRule]>,
    pub reconcile: Option<Arc<ReconcileConfig>>,
}

/// The service's handler for a route's doubts, and the rules for asking it.
#[derive(Debug, PartialEq)]
pub struct ReconcileConfig {
    pub url: HandlerUrl,
    pub token: Option<Token>,
    pub not_made_after: Duration,
    pub rate_limit: Rate,
    pub timeout: Duration,
    /// This is present if the URL is `https`.
    pub tls: Option<Tls>,
}

/// A period in which a route's circuit is held open or closed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlannedHold {
    pub open: bool,
    pub from: Timestamp,
    pub until: Timestamp,
    pub reason: Option<Arc<str>>,
}

/// A rule in `answers`, which says what a response means where its status doesn't.
#[derive(Clone, Debug, PartialEq)]
pub struct AnswerRule {
    /// An empty list covers every status.
    pub statuses: Vec<RangeInclusive<u16>>,
    pub field: Option<(Field, Test)>,
    pub says: Rule,
}

impl AnswerRule {
    pub fn matches(&self, status: u16, response: &Message<'_>) -> bool {
        let passes = |(field, test): &(Field, Test)| response.all(field).any(|value| test.passes(&value));
        self.covers(status) && self.field.as_ref().is_none_or(passes)
    }

    /// Returns whether the rule has to see the body of a response with this status.
    pub fn needs_body(&self, status: u16) -> bool {
        self.covers(status) && self.field.as_ref().is_some_and(|(field, _)| field.is_in_body())
    }

    fn covers(&self, status: u16) -> bool {
        self.statuses.is_empty() || self.statuses.iter().any(|range| range.contains(&status))
    }
}
