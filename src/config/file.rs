//! The shape of the file. `check` prints the settings in the order in which they are declared here.
//!
//! These are plain structs, because `flatten` and untagged enums lose the position of a mistake. Their comments are the
//! schema's descriptions, to which the schema adds each default.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hyper::Method;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::memory::LEAST_MEMORY;
use super::setting::Setting;
use super::values::{
    AccessLog, Count, Delay, EgressProxy, FieldName, FieldNames, FleetName, FleetUrl, HandlerUrl, KeyHeader, List,
    Literal, Name, OrAuto, OrOff, Password, Pattern, Period, Protocol, Reason, Repeats, Role, Share, Size, StateDir,
    StatusRange, Url, When,
};
use crate::net::Listen;
use crate::policy::breaker::{Mode, State};
use crate::policy::grpc;
use crate::policy::health::{CallOutcome, Statuses};
use crate::policy::rate::Rate;
use crate::policy::response::RuleOutcome;

type KeepKeys = Period<{ 30 * 24 * 3600 }>;

#[derive(Clone, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "breakerd's configuration", extend("required" = ["upstreams"]))]
pub struct File {
    /// The service sends its calls to this address.
    pub listen: Setting<Listen>,
    /// This many threads serve calls.
    pub workers: Setting<Count<256>>,
    /// The access log has one JSON line for each call. Write "off", "stdout" or a file's path.
    pub access_log: Setting<AccessLog>,
    /// breakerd keeps serving for this long after SIGTERM.
    pub shutdown_delay: Setting<Delay>,
    /// At most this many connections from callers are served at once. The default is what max_memory and the descriptor limit hold.
    pub max_connections: Setting<Count<1_000_000>>,
    /// This is the memory for everything together. The default is the container's limit, or else 256 MiB.
    pub max_memory: Setting<Size<LEAST_MEMORY>>,
    /// All request bodies together may take this much memory.
    pub max_buffered: Setting<Size>,
    /// If this is true, header names keep their letter case.
    pub preserve_header_case: Setting<bool>,
    /// This is the journal's folder, or "off" to keep it in memory. The default is under ~/.local/state/breakerd.
    pub state_dir: Setting<StateDir>,
    /// An idempotency key that was sent is remembered for this long. The default is 1h, and 24h where repeats are refused.
    pub keep_keys: Setting<KeepKeys>,
    /// The admin port serves state, metrics and controls.
    pub admin: Admin,
    /// Replicas share keys, doubts and holds through this Valkey.
    #[schemars(with = "Fleet")]
    pub fleet: Option<Fleet>,
    /// These are the gateways, by name.
    pub upstreams: BTreeMap<String, Upstream>,
    /// These settings apply to every route. A route overrides them key by key.
    pub defaults: Route,
    /// These are the routes, by name. Each has a breaker of its own.
    // They are boxed because a route is large, and the nodes of a map may be half empty.
    pub routes: BTreeMap<String, Box<Route>>,
    /// These holds are planned ahead, as for a gateway's maintenance.
    pub holds: Vec<Hold>,
}

#[derive(Clone, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Admin {
    /// The admin port listens on this address.
    pub listen: Setting<Listen>,
    /// This file holds the token for the controls. BREAKERD_ADMIN_TOKEN overrides it.
    pub token_file: Setting<PathBuf>,
    /// These are further tokens, by name. The log and the record of doubts say which one was used.
    pub tokens: BTreeMap<String, AdminToken>,
}

#[derive(Clone, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(extend("required" = ["role"], "oneOf" = [{ "required": ["file"] }, { "required": ["value"] }]))]
pub struct AdminToken {
    /// The token is read from the file at this path. Set either this or value.
    pub file: Setting<PathBuf>,
    /// This is the token itself, which usually comes from a variable, as in "${SUPPORT_TOKEN}".
    pub value: Setting<Password>,
    /// "read" sees doubts and tenants, "resolve" also resolves doubts and releases keys, and "operate" may do everything.
    pub role: Setting<Role>,
}

#[derive(Clone, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Fleet {
    /// This is a redis://, rediss:// or redis+sentinel:// URL, or "" for no fleet. BREAKERD_FLEET_URL overrides it.
    pub url: Setting<FleetUrl>,
    /// Replicas with the same name are one fleet. BREAKERD_FLEET_NAME overrides it.
    pub name: Setting<FleetName>,
    /// This is the replica's own name. The default is the host's name and the listen port.
    pub replica: Setting<FleetName>,
    /// A call waits for Valkey for at most this long. Where repeats are refused, it may wait for 2s.
    pub timeout: Setting<Period<5>>,
    /// The PEM certificates in this file are trusted instead of the system's roots.
    pub ca_file: Setting<PathBuf>,
    /// The PEM certificate chain in this file is presented to Valkey.
    pub client_cert: Setting<PathBuf>,
    /// This file holds the PEM private key of client_cert, unless client_cert holds the key too.
    pub client_key: Setting<PathBuf>,
    /// This is the Sentinels' own password. The password in the URL is the primary's.
    pub sentinel_password: Setting<Password>,
}

#[derive(Clone, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(extend("required" = ["url"]))]
pub struct Upstream {
    /// This is the gateway's address, with its base path if it has one. It is required.
    pub url: Setting<Url>,
    /// "auto" follows the caller where the gateway offers HTTP/2. "http1" and "http2" fix the version.
    pub protocol: Setting<Protocol>,
    /// DNS, TCP and TLS together may take this long.
    pub connect_timeout: Setting<Period>,
    /// A connection may wait in the pool for this long.
    pub idle_timeout: Setting<Delay>,
    /// A connection is used for at most this long, so that a change in DNS takes effect.
    pub max_connection_age: Setting<Delay>,
    /// For an hour after a call, connections are opened ahead of need, so that no call waits for a handshake.
    pub keep_warm: Setting<bool>,
    /// This limits the attempts of all its routes together, as in "100/s". A fleet's replicas share the limit.
    pub rate_limit: Setting<Rate>,
    /// The gateway honours an idempotency key for this long. After that, a repeat of a write in doubt is refused.
    pub key_lifetime: Setting<Period>,
    /// Calls to this address go to this upstream alone.
    pub listen: Setting<Listen>,
    /// The PEM certificates in this file are trusted instead of the system's roots.
    pub ca_file: Setting<PathBuf>,
    /// The PEM certificate chain in this file is presented to the gateway.
    pub client_cert: Setting<PathBuf>,
    /// This file holds the PEM private key of client_cert, unless client_cert holds the key too.
    pub client_key: Setting<PathBuf>,
    /// The gateway is reached through this HTTP proxy, with CONNECT. The URL may carry credentials.
    pub egress_proxy: Setting<EgressProxy>,
}

#[derive(Clone, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Route {
    /// This is the upstream's name. It may be left out where there is only one upstream.
    pub upstream: Setting<Name>,
    /// The route matches this prefix of whole segments. {name} matches any one segment.
    pub path: Setting<Pattern>,
    /// If this is true, the route matches its path alone, and nothing below it.
    pub exact: Setting<bool>,
    /// The route matches these methods. The default is all of them.
    pub methods: Setting<List<Method>>,
    /// The route matches only if this holds, as in { header = "SOAPAction", contains = "Query" }.
    pub when: Setting<When>,
    /// If this is true, the matched prefix is removed before the request is relayed.
    pub strip_prefix: Setting<bool>,
    /// If this is true, the route's POSTs change nothing, so they are retried like GETs. Never set it for a payment.
    pub read_only: Setting<bool>,
    /// If this is true, the route's GETs move money, so they are treated as writes.
    pub get_is_write: Setting<bool>,
    /// This limits the time from the whole request's arrival to the response's head, and any silence in a body.
    pub timeout: Setting<Period>,
    /// A request's body may be this large.
    pub max_request_body: Setting<Size>,
    /// At most this many calls may be in flight at once. The default is what max_memory and max_connections hold.
    pub max_in_flight: Setting<Count<1_000_000>>,
    /// This limits the attempts on the route, as in "25/s". A fleet's replicas share the limit.
    pub rate_limit: Setting<OrOff<Rate>>,
    /// This field, or the first one present in a list, holds a write's key. It doesn't opt in to resends.
    pub idempotency_key: Setting<OrOff<FieldNames>>,
    /// This field, or the first one present in a list, holds your id for the payment. It is kept and logged in clear.
    pub reference: Setting<OrOff<FieldNames>>,
    /// This field, or the first one present in a list, names the call's account. It is kept and logged in clear.
    pub tenant: Setting<OrOff<FieldNames>>,
    /// "refuse" sends no write twice, for a gateway that honours no key.
    pub repeats: Setting<Repeats>,
    /// The route's keys are remembered for this long. The default is the keep_keys at the top of the file.
    pub keep_keys: Setting<KeepKeys>,
    /// These settings say when the circuit opens and closes.
    pub breaker: Breaker,
    /// These settings say when a call gets another attempt.
    pub retry: Retry,
    /// These settings name the service's handler, which breakerd asks about each write in doubt.
    pub reconcile: Reconcile,
    /// These rules say what a response means, where its status and failure_statuses don't.
    #[schemars(with = "Vec<Answer>")]
    pub answers: Option<Arc<[Answer]>>,
}

#[derive(Clone, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Breaker {
    /// "shadow" moves through the states and reports them, but blocks nothing.
    pub mode: Setting<Mode>,
    /// This many failed calls in a row open the circuit.
    pub consecutive_failures: Setting<OrAuto<Count>>,
    /// This share of failures within the window opens the circuit.
    pub failure_rate: Setting<OrOff<Share<false>>>,
    /// failure_rate is measured over a sliding window of this length.
    pub window: Setting<Period>,
    /// The window must hold this many calls before failure_rate applies.
    pub min_calls: Setting<Count>,
    /// A call with no response after this long counts as a failure. "auto" opens the circuit on a stall.
    pub slow_call: Setting<OrOff<OrAuto<Period>>>,
    /// With slow_call = "auto", new calls wait unsent while the gateway is silent.
    pub wait_on_silence: Setting<bool>,
    /// If this is true, a fleet's replicas judge the gateway together.
    pub shared: Setting<bool>,
    /// The circuit stays open for this long before a probe.
    pub cooldown: Setting<OrAuto<Period>>,
    /// The cooldown grows to at most this. Where cooldown is a duration, that duration is the default instead.
    pub max_cooldown: Setting<Period>,
    /// This many successful probes close the circuit.
    pub successes_to_close: Setting<Count>,
    /// Responses with these statuses count as failures.
    pub failure_statuses: Setting<Statuses>,
    /// Responses with these gRPC statuses count as failures.
    pub failure_grpc_statuses: Setting<grpc::Statuses>,
}

#[derive(Clone, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Retry {
    /// A call may make this many attempts. 1 switches retries off.
    pub max_attempts: Setting<Count<100>>,
    /// This is the longest wait before the first retry. It doubles with each retry.
    pub backoff: Setting<Delay>,
    /// This is the longest wait before any retry.
    pub max_backoff: Setting<Delay>,
    /// Retries may be this share of the last 10 s of calls, on top of 10 a second.
    pub budget: Setting<Share<true>>,
    /// Responses with these statuses are worth another attempt.
    pub statuses: Setting<Statuses>,
    /// A write that carries this header may be sent again. Set it only where the gateway honours the key.
    pub resend_writes_with_header: Setting<KeyHeader>,
}

#[derive(Clone, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Reconcile {
    /// breakerd POSTs each doubt to this URL. "off" leaves a route's doubts to people.
    pub url: Setting<OrOff<HandlerUrl>>,
    /// This is sent to the handler as a bearer token.
    pub token: Setting<Password>,
    /// The handler's "not_made" is believed only once this time has passed since the last write with the key.
    pub not_made_after: Setting<Period<{ 29 * 24 * 3600 }, true>>,
    /// This limits the POSTs of the whole fleet. Routes that have the same limit share it.
    pub rate_limit: Setting<Rate>,
    /// The handler may take this long to answer.
    pub timeout: Setting<Period<300>>,
    /// The PEM certificates in this file are trusted instead of the system's roots.
    pub ca_file: Setting<PathBuf>,
    /// The PEM certificate chain in this file is presented to the handler.
    pub client_cert: Setting<PathBuf>,
    /// This file holds the PEM private key of client_cert, unless client_cert holds the key too.
    pub client_key: Setting<PathBuf>,
}

#[derive(Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(extend("anyOf" = [{ "required": ["counts_as"] }, { "required": ["outcome"] }]))]
pub struct Answer {
    /// The rule is for these statuses. The default is all of them.
    pub status: Setting<List<StatusRange>>,
    /// The rule looks at this part of the response.
    pub field: Setting<FieldName>,
    /// The rule matches if the field is one of these values.
    pub equals: Setting<List<Literal>>,
    /// The rule matches if the field contains this text.
    pub contains: Setting<Literal>,
    /// The breaker counts a matching response as this.
    pub counts_as: Setting<CallOutcome>,
    /// This is what became of a write that got a matching response. "not_made" frees its key.
    pub outcome: Setting<RuleOutcome>,
}

#[derive(Clone, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(extend("required" = ["from", "until"], "oneOf" = [{ "required": ["upstream"] }, { "required": ["routes"] }]))]
pub struct Hold {
    /// The hold covers every route of this upstream.
    pub upstream: Setting<Name>,
    /// The hold covers these routes.
    pub routes: Setting<List<Name>>,
    /// "open" refuses every call, and "closed" lets every call through.
    pub state: Setting<State>,
    /// The hold begins at this time, which needs an offset from UTC.
    pub from: Setting<Timestamp>,
    /// The hold ends at this time, which needs an offset from UTC.
    pub until: Setting<Timestamp>,
    /// This text is shown with the hold.
    pub reason: Setting<Reason>,
}

impl File {
    /// Makes every relative path start from `folder`, which is the configuration file's own.
    pub fn put_paths_under(&mut self, folder: &Path) {
        let mut settings = vec![&mut self.admin.token_file];
        settings.extend(self.admin.tokens.values_mut().map(|token| &mut token.file));
        for Route { reconcile, .. } in self.routes.values_mut().map(Box::as_mut).chain([&mut self.defaults]) {
            settings.extend([&mut reconcile.ca_file, &mut reconcile.client_cert, &mut reconcile.client_key]);
        }
        if let Some(fleet) = &mut self.fleet {
            settings.extend([&mut fleet.ca_file, &mut fleet.client_cert, &mut fleet.client_key]);
        }
        for upstream in self.upstreams.values_mut() {
            settings.extend([&mut upstream.ca_file, &mut upstream.client_cert, &mut upstream.client_key]);
        }
        for path in settings.into_iter().filter_map(|setting| setting.value.as_mut()) {
            *path = folder.join(&path);
        }
        if let Some(StateDir::Named(path)) = &mut self.state_dir.value {
            *path = folder.join(&path);
        }
        if let Some(AccessLog::File(log)) = &mut self.access_log.value {
            log.path = folder.join(&log.path);
            log.set_by = self.access_log.set_by.clone();
        }
    }
}

/// A table of the configuration that can name files for TLS, in `ca_file`, `client_cert` and `client_key`.
pub trait HasTlsFiles {
    fn tls_files(&self) -> [&Setting<PathBuf>; 3];

    /// Returns the keys that name a file for TLS, among those that are set.
    fn tls_keys(&self) -> impl Iterator<Item = &'static str> {
        let settings = ["ca_file", "client_cert", "client_key"].into_iter().zip(self.tls_files());
        settings.filter(|(_, setting)| setting.is_set()).map(|(key, _)| key)
    }
}

impl HasTlsFiles for Fleet {
    fn tls_files(&self) -> [&Setting<PathBuf>; 3] {
        [&self.ca_file, &self.client_cert, &self.client_key]
    }
}

impl HasTlsFiles for Upstream {
    fn tls_files(&self) -> [&Setting<PathBuf>; 3] {
        [&self.ca_file, &self.client_cert, &self.client_key]
    }
}

impl HasTlsFiles for Reconcile {
    fn tls_files(&self) -> [&Setting<PathBuf>; 3] {
        [&self.ca_file, &self.client_cert, &self.client_key]
    }
}

impl Route {
    /// Returns the keys that `[defaults]` can't have, and whether each is set.
    pub fn own_keys(&self) -> [(&'static str, bool); 8] {
        [
            ("upstream", self.upstream.is_set()),
            ("path", self.path.is_set()),
            ("exact", self.exact.is_set()),
            ("methods", self.methods.is_set()),
            ("when", self.when.is_set()),
            ("strip_prefix", self.strip_prefix.is_set()),
            ("read_only", self.read_only.is_set()),
            ("get_is_write", self.get_is_write.is_set()),
        ]
    }
}
