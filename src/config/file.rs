//! The file as typed. Plain structs only, since `flatten` and untagged enums lose the position of a mistake.
//!
//! The comments are the schema's descriptions. It adds each default itself.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::answers::{AnyStatuses, Literal, Literals};
use super::document::Document;
use super::fields::{TypedField, TypedFields};
use super::fleet::{Name, Password};
use super::holds::{IsOpen, Reason, RouteNames, Time};
use super::kinds::{
    Address, Count, Delay, FailureRate, FilePath, Flag, Header, Key, Methods, OrAuto, OrOff, Period, PeriodUpTo, Share,
    Size, StatusList, Text,
};
use super::memory::MaxMemory;
use super::problem::{Problem, closest};
use super::{AccessLog, EgressProxy, FleetUrl, Pattern, Protocol, Repeats, StateDir, Url, When};
use crate::policy::breaker::Mode;
use crate::policy::grpc;
use crate::policy::health::CallOutcome;
use crate::policy::rate::Rate;
use crate::policy::response::RuleOutcome;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct File {
    /// The address that the service sends its calls to.
    pub listen: Key<Address>,
    /// The threads that serve calls.
    pub workers: Key<Count<256>>,
    /// "off", "stdout" or a file's path: one JSON line a call.
    pub access_log: Key<AccessLog>,
    /// How long to keep serving after SIGTERM.
    pub shutdown_delay: Key<Delay>,
    /// The callers' connections that are served at once.
    pub max_connections: Key<Count<1_000_000>>,
    /// The memory for everything together. Without it, the container's limit, or else 256 MiB.
    pub max_memory: Key<MaxMemory>,
    /// The memory for all request bodies together.
    pub max_buffered: Key<Size>,
    /// Keep the letter case of header names.
    pub preserve_header_case: Key<Flag>,
    /// The journal's folder, or "off" to keep it in memory. Without it, a folder under ~/.local/state/breakerd.
    pub state_dir: Key<StateDir>,
    /// How long a sent key is remembered.
    pub keep_keys: Key<PeriodUpTo<{ 30 * 24 * 3600 }>>,
    /// The port for state and metrics.
    pub admin: Admin,
    /// The Valkey through which replicas share keys, doubts and holds.
    #[schemars(with = "Fleet")]
    pub fleet: Option<Fleet>,
    /// The gateways, by name.
    pub upstreams: BTreeMap<String, Upstream>,
    /// Settings for every route, which a route overrides key by key.
    pub defaults: Route,
    /// The routes, by name. Each has a breaker of its own.
    pub routes: BTreeMap<String, Route>,
    /// Holds that are planned ahead, as for a gateway's maintenance.
    pub holds: Vec<Hold>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Fleet {
    /// redis://, rediss:// or redis+sentinel://, with any password. Empty for no fleet. BREAKERD_FLEET_URL beats it.
    pub url: Key<FleetUrl>,
    /// Replicas with one name are one fleet.
    pub name: Key<Name>,
    /// This replica's name. Without it, the host's name and the listen port.
    pub replica: Key<Name>,
    /// The longest that a call waits for Valkey.
    pub timeout: Key<PeriodUpTo<5>>,
    /// PEM certificates to trust instead of the system's roots.
    pub ca_file: Key<FilePath>,
    /// The Sentinels' own password. The one in the URL is the primary's.
    pub sentinel_password: Key<Password>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a hold")]
#[schemars(extend("required" = ["from", "until"], "oneOf" = [{ "required": ["upstream"] }, { "required": ["routes"] }]))]
pub struct Hold {
    /// Holds every route of this upstream.
    pub upstream: Key<Text>,
    /// Holds these routes.
    pub routes: Key<RouteNames>,
    /// "open" refuses every call, and "closed" lets every call through.
    pub state: Key<IsOpen>,
    /// When it begins, with an offset from UTC.
    pub from: Key<Time>,
    /// When it ends, with an offset from UTC.
    pub until: Key<Time>,
    /// Shown with the hold.
    pub reason: Key<Reason>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Admin {
    /// The admin address.
    pub listen: Key<Address>,
    /// A file that holds the token for the controls. BREAKERD_ADMIN_TOKEN beats it.
    pub token_file: Key<FilePath>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
#[schemars(extend("required" = ["url"]))]
pub struct Upstream {
    /// The gateway's address, with a base path if it has one. Required.
    pub url: Key<Url>,
    /// "auto" follows the caller, where the gateway offers HTTP/2; "http1" and "http2" fix the version.
    pub protocol: Key<Protocol>,
    /// The limit for DNS, TCP and TLS together.
    pub connect_timeout: Key<Period>,
    /// How long a connection may wait in the pool.
    pub idle_timeout: Key<Delay>,
    /// How long a connection is used, so that a change in DNS takes effect.
    pub max_connection_age: Key<Delay>,
    /// An address for this upstream alone.
    pub listen: Key<Address>,
    /// PEM certificates to trust instead of the system's roots.
    pub ca_file: Key<FilePath>,
    /// A PEM certificate chain to present to the gateway.
    pub client_cert: Key<FilePath>,
    /// The PEM private key of client_cert, unless that file holds it.
    pub client_key: Key<FilePath>,
    /// An HTTP proxy to reach the gateway through, with CONNECT. May carry credentials.
    pub egress_proxy: Key<EgressProxy>,
    /// The most attempts of all its routes together, such as "100/s". In a fleet, of all replicas together.
    pub rate_limit: Key<Rate>,
    /// How long the gateway honours an idempotency key. After that, a repeat of a write in doubt is refused.
    pub key_lifetime: Key<Period>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Route {
    /// The upstream's name. May be left out where there is only one.
    pub upstream: Key<Text>,
    /// A prefix of whole segments; {name} matches any one segment.
    pub path: Key<Pattern>,
    /// Match the path alone, and nothing below it.
    pub exact: Key<Flag>,
    /// The methods to match. Without it, all match.
    pub methods: Key<Methods>,
    /// A condition on a header or a query parameter, such as { header = "SOAPAction", contains = "Query" }.
    pub when: Key<When>,
    /// Remove the matched prefix before relaying.
    pub strip_prefix: Key<Flag>,
    /// This route's POSTs change nothing, so they are retried like GETs. Never set it for a payment.
    pub read_only: Key<Flag>,
    /// This route's GETs move money, so they are treated as writes.
    pub get_is_write: Key<Flag>,
    /// The limit from the whole request's arrival to the answer's head, and for a silence in a body.
    pub timeout: Key<Period>,
    /// The largest request body.
    pub max_request_body: Key<Size>,
    /// The calls that may be in flight at once.
    pub max_in_flight: Key<Count<1_000_000>>,
    /// The most attempts on this route, such as "25/s". In a fleet, of all replicas together.
    pub rate_limit: Key<OrOff<Rate>>,
    /// Where a write's key is, besides the usual headers. It doesn't opt in to resends.
    pub idempotency_key: Key<OrOff<TypedFields>>,
    /// Where your own id for the payment is. It is kept and logged in clear.
    pub reference: Key<OrOff<TypedFields>>,
    /// Where the account that a call is made for is named. It is kept and logged in clear.
    pub tenant: Key<OrOff<TypedFields>>,
    /// "refuse" sends no write twice, for a gateway that honours no key.
    pub repeats: Key<Repeats>,
    /// What answers count as. The first rule that matches decides; with none, failure_statuses does.
    #[schemars(with = "Vec<Answer>")]
    pub answers: Option<Vec<Answer>>,
    /// When the circuit opens and closes.
    pub breaker: Breaker,
    /// When a call gets another attempt.
    pub retry: Retry,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a rule")]
#[schemars(extend("anyOf" = [{ "required": ["counts_as"] }, { "required": ["outcome"] }]))]
pub struct Answer {
    /// The statuses that the rule is for. Without it, any.
    pub status: Key<AnyStatuses>,
    /// The part of the answer to look at.
    pub field: Key<TypedField>,
    /// The rule matches if the field is one of these.
    pub equals: Key<Literals>,
    /// The rule matches if the field has this in it.
    pub contains: Key<Literal>,
    /// What the answer then counts as.
    pub counts_as: Key<CallOutcome>,
    /// What became of a write that got this answer. "not_made" frees its key.
    pub outcome: Key<RuleOutcome>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Retry {
    /// The attempts that a call may make; 1 switches retries off.
    pub max_attempts: Key<Count<100>>,
    /// The longest wait before the first retry. It doubles with each.
    pub backoff: Key<Delay>,
    /// The longest wait before any retry.
    pub max_backoff: Key<Delay>,
    /// Retries as a share of the last 10 s of calls, on top of 10 a second.
    pub budget: Key<Share>,
    /// The answers that are worth another attempt.
    pub statuses: Key<StatusList>,
    /// Lets a write that carries this header be sent again. Set it only where the gateway honours the key.
    pub resend_writes_with_header: Key<Header>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Breaker {
    /// "shadow" moves through the states and reports them, but blocks nothing.
    pub mode: Key<Mode>,
    /// This many failed calls in a row open the circuit.
    pub consecutive_failures: Key<OrAuto<Count>>,
    /// This share of failures within the window opens the circuit.
    pub failure_rate: Key<OrOff<FailureRate>>,
    /// The sliding window of failure_rate.
    pub window: Key<Period>,
    /// The calls that the window must hold before failure_rate applies.
    pub min_calls: Key<Count>,
    /// A call with no answer after this long counts as a failure; "auto" opens on a stall.
    pub slow_call: Key<OrOff<OrAuto<Period>>>,
    /// With slow_call = "auto", new calls wait unsent while the gateway is silent.
    pub wait_on_silence: Key<Flag>,
    /// In a fleet, judge together with the other replicas.
    pub shared: Key<Flag>,
    /// How long the circuit stays open before a probe.
    pub cooldown: Key<OrAuto<Period>>,
    /// The longest cooldown. Where cooldown is a duration, that is the default instead.
    pub max_cooldown: Key<Period>,
    /// The successful probes that close the circuit.
    pub successes_to_close: Key<Count>,
    /// The answers that count as failures.
    pub failure_statuses: Key<StatusList>,
    /// The gRPC statuses that count as failures.
    pub failure_grpc_statuses: Key<grpc::Statuses>,
}

impl File {
    pub fn from_document(document: Document<'_>) -> Result<Self, Problem> {
        Self::deserialize(toml::de::Deserializer::from(document)).map_err(|error| {
            let message = explain(error.message());
            Problem::at_offset(error.span().map_or(0, |span| span.start), message)
        })
    }

    pub fn for_upstream(url: Url) -> Self {
        let upstream = Upstream { url: Key(Some(url)), ..Upstream::default() };
        Self { upstreams: [("default".to_owned(), upstream)].into(), ..Self::default() }
    }
}

impl Route {
    /// The keys that can't have a default, and whether each is set.
    pub fn own_keys(&self) -> [(&'static str, bool); 8] {
        [
            ("upstream", self.upstream.0.is_some()),
            ("path", self.path.0.is_some()),
            ("exact", self.exact.0.is_some()),
            ("methods", self.methods.0.is_some()),
            ("when", self.when.0.is_some()),
            ("get_is_write", self.get_is_write.0.is_some()),
            ("strip_prefix", self.strip_prefix.0.is_some()),
            ("read_only", self.read_only.0.is_some()),
        ]
    }
}

/// Rewrites the parser's message to name the fix. Values are left out, since one may be a credential.
fn explain(message: &str) -> String {
    if let Some((key, known)) = unknown_key(message) {
        if ["retries", "max_retries"].contains(&key) {
            return "unknown key: set max_attempts, which counts the first attempt too, under [routes.NAME.retry]"
                .into();
        }
        let homes = [
            ("at the top of the file, above the first table", keys_of::<File>()),
            ("under [admin]", keys_of::<Admin>()),
            ("under [upstreams.NAME]", keys_of::<Upstream>()),
            ("under [routes.NAME] or [defaults]", keys_of::<Route>()),
            ("under [routes.NAME.breaker] or [defaults.breaker]", keys_of::<Breaker>()),
            ("under [routes.NAME.retry] or [defaults.retry]", keys_of::<Retry>()),
            ("under [[routes.NAME.answers]] or [[defaults.answers]]", keys_of::<Answer>()),
            ("under [fleet]", keys_of::<Fleet>()),
            ("under [[holds]]", keys_of::<Hold>()),
        ];
        let home = homes.iter().find(|(_, keys)| keys.iter().any(|other| other == key));
        let near = closest(key, known.iter().copied());
        return match (near, home) {
            (Some(near), None) => format!("unknown key: did you mean `{near}`?"),
            (Some(near), Some((home, _))) => format!("unknown key here: did you mean `{near}`? `{key}` belongs {home}"),
            (None, Some((home, _))) => format!("unknown key here: it belongs {home}"),
            (None, None) => format!("unknown key: the keys here are {}", known.join(", ")),
        };
    }
    if ["expected a sequence", "expected a hold", "expected a rule"].iter().any(|end| message.trim_end().ends_with(end))
    {
        return "expected a list of tables, each under a header in double brackets: write [[holds]] or [[routes.NAME.answers]]".into();
    }
    if message.starts_with("invalid type") || message.starts_with("invalid length") {
        return "expected a table, under a header in single brackets such as [routes.charge] or [routes.charge.retry]"
            .into();
    }
    message.trim().to_owned()
}

/// The key and the known keys in serde's message about an unknown field.
fn unknown_key(message: &str) -> Option<(&str, Vec<&str>)> {
    let (key, known) = message.strip_prefix("unknown field `")?.rsplit_once("`, expected ")?;
    Some((key, known.split('`').skip(1).step_by(2).collect()))
}

/// A table's keys, which serde lists when it meets an unknown one.
fn keys_of<T: DeserializeOwned>() -> Vec<String> {
    let error = toml::from_str::<T>("'?' = 0").err();
    let known = error.as_ref().and_then(|error| unknown_key(error.message()));
    known.into_iter().flat_map(|(_, known)| known).map(str::to_owned).collect()
}
