//! The configuration: from the file as typed to checked types that can't be wrong.

mod answers;
mod document;
mod egress;
mod fields;
mod file;
mod files;
mod fleet;
mod fleet_url;
mod header_names;
mod holds;
mod kinds;
mod limits;
mod memory;
mod needs;
mod no_secrets;
mod pattern;
mod problem;
mod protocol;
mod rate;
mod resolve;
mod routes;
mod schema;
mod show;
mod state_dir;
mod tls;
mod token;
mod url;
mod variables;
mod when;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use answers::AnswerRule;
pub use egress::EgressProxy;
pub use fields::Repeats;
pub use files::Files;
pub use fleet::FleetConfig;
pub use fleet_url::FleetUrl;
pub use holds::{PlannedHold, parse_reason};
use hyper::Method;
use hyper::header::HeaderName;
pub use kinds::parse_address;
pub use pattern::{Pattern, Segment};
use problem::Problem;
pub use problem::{ConfigError, closest};
pub use protocol::Protocol;
pub use routes::normalized_name;
pub use schema::schema;
pub use show::breaker_keys;
pub use state_dir::{StateDir, default_state_dir};
pub use tls::Tls;
pub use token::Token;
pub use url::Url;
use variables::Variables;
pub use when::{When, WhenMatch};

use crate::http::fields::Field;
use crate::net::Listen;
use crate::policy::rate::Rate;
use crate::policy::{breaker, retry};

pub const DEFAULT_FILE: &str = "proxy.toml";
pub const DEFAULT_LISTEN: Listen = Listen::only(SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8480));
pub const DEFAULT_ADMIN_LISTEN: Listen = Listen::only(SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8481));

#[derive(Debug)]
pub struct Config {
    /// What it was read from, if that was a file.
    pub text: Option<String>,
    /// Where calls arrive: `listen`, and then upstreams' own addresses.
    pub addresses: Vec<Listen>,
    pub admin_listen: Listen,
    pub admin_token: Option<Token>,
    pub workers: usize,
    pub access_log: AccessLog,
    pub shutdown_delay: Duration,
    pub max_connections: usize,
    pub max_memory: usize,
    pub max_buffered: usize,
    pub preserve_header_case: bool,
    pub state_dir: StateDir,
    pub keep_keys: Duration,
    pub fleet: Option<FleetConfig>,
    pub upstreams: Vec<UpstreamConfig>,
    pub routes: Vec<RouteConfig>,
    /// For showing, like `holds`: the fleet has its contents, and each route its own holds.
    fleet_ca_file: Option<PathBuf>,
    holds: Vec<(holds::Target, PlannedHold)>,
    /// The settings that must not be shown.
    variables: Variables,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AccessLog {
    Off,
    Stdout,
    File(LogFile),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogFile {
    pub path: PathBuf,
    /// What messages say instead, where a variable gave the path.
    stand_in: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct UpstreamConfig {
    pub name: Arc<str>,
    /// An index into [`Config::addresses`].
    pub address: usize,
    pub url: Url,
    pub protocol: Protocol,
    pub connect_timeout: Duration,
    pub idle_timeout: Duration,
    pub max_connection_age: Duration,
    pub preserve_header_case: bool,
    pub egress_proxy: Option<EgressProxy>,
    /// The gateway honours an idempotency key for this long.
    pub key_lifetime: Option<Duration>,
    pub rate_limit: Option<Rate>,
    /// Present for an `https` URL.
    pub tls: Option<Tls>,
}

#[derive(Clone, Debug)]
pub struct RouteConfig {
    pub name: Arc<str>,
    /// An index into [`Config::upstreams`].
    pub upstream: usize,
    /// Not in the file: it catches what no other route matches.
    pub implied: bool,
    pub path: Pattern,
    /// `path` matches only itself, and nothing below it.
    pub exact: bool,
    /// `None` matches every method.
    pub methods: Option<Vec<Method>>,
    pub when: Option<When>,
    pub strip_prefix: bool,
    /// Its POSTs are reads. Every other method keeps its meaning.
    pub read_only: bool,
    /// A GET on this route moves money, so it is treated as a write.
    pub get_is_write: bool,
    pub timeout: Duration,
    pub max_request_body: usize,
    pub max_in_flight: u32,
    pub rate_limit: Option<Rate>,
    pub breaker: breaker::Settings,
    pub retry: retry::Settings,
    pub resend_writes_with_header: Option<HeaderName>,
    /// Where the key is, besides the usual headers.
    pub idempotency_key: Vec<Field>,
    pub reference: Vec<Field>,
    pub tenant: Vec<Field>,
    pub repeats: Repeats,
    /// Sorted by `from`. Those that overlap have the same state.
    pub holds: Vec<PlannedHold>,
    pub answers: Arc<[AnswerRule]>,
}

/// Where a configuration comes from.
#[derive(Clone, Debug)]
pub struct Source {
    pub origin: Origin,
    pub listen: Option<Listen>,
    pub admin_listen: Option<Listen>,
    pub state_dir: Option<StateDir>,
    /// Joins no fleet and exports no traces, whatever the file and the environment say.
    pub alone: bool,
}

#[derive(Clone, Debug)]
pub enum Origin {
    File(PathBuf),
    /// One upstream and one route, both named `default`.
    Upstream(Url),
    Text(String),
}

impl Config {
    /// What messages say instead of a setting at the top of the file, if a variable gave it.
    pub fn stand_in(&self, key: &str) -> Option<String> {
        self.variables.stand_in(&[key.to_owned()])
    }

    pub fn is_from_variable(&self, key: &[&str]) -> bool {
        self.variables.stand_in(&key.iter().map(|&part| part.to_owned()).collect::<Vec<_>>()).is_some()
    }
}

impl Source {
    pub fn new(origin: Origin) -> Self {
        Self { origin, listen: None, admin_listen: None, state_dir: None, alone: false }
    }

    pub fn load(&self) -> Result<Config, ConfigError> {
        self.load_with(&mut Files::default())
    }

    /// Notes in `files` what it has read, whether or not it succeeds.
    pub fn load_with(&self, files: &mut Files) -> Result<Config, ConfigError> {
        match &self.origin {
            Origin::File(path) => self.load_text(&files.read_text(path)?, files),
            Origin::Text(text) => self.load_text(text, files),
            Origin::Upstream(url) => {
                resolve::config(&file::File::for_upstream(url.clone()), self, Path::new(""), Some(files))
                    .map_err(|problem| ConfigError::new("--upstream", None, problem.message))
            }
        }
    }

    /// Loads as if the file held `text`.
    pub fn load_text(&self, text: &str, files: &mut Files) -> Result<Config, ConfigError> {
        let path = if let Origin::File(path) = &self.origin { path } else { Path::new(DEFAULT_FILE) };
        let folder = path.parent().unwrap_or(Path::new(""));
        let mut variables = Variables::default();
        let file = document::read(text, &mut |_, _| true, &mut variables).and_then(file::File::from_document);
        let overrides = [
            (self.listen.is_some(), &["listen"][..]),
            (self.admin_listen.is_some(), &["admin", "listen"]),
            (self.state_dir.is_some(), &["state_dir"]),
            (fleet::url_in_environment().is_some(), &["fleet", "url"]),
        ];
        for (is_overridden, key) in overrides {
            if is_overridden && file.is_ok() {
                variables.forget(key);
            }
        }
        let config = file.and_then(|file| resolve::config(&file, self, folder, Some(files)));
        let mut config = config.map_err(|problem| problem.locate(path, text, &variables))?;
        if let AccessLog::File(file) = &mut config.access_log {
            file.stand_in = variables.stand_in(&["access_log".to_owned()]);
        }
        Ok(Config { text: Some(text.to_owned()), variables, ..config })
    }
}

/// The breakers in a file, by route. Its other variables, and the files that it names, may be on another machine.
pub fn breakers_in(path: &Path) -> Result<BTreeMap<Arc<str>, breaker::Settings>, ConfigError> {
    let mut needed = |key: &[String], _: &[&str]| match key {
        [table, setting, ..] if table == "defaults" => setting == "breaker",
        [table, _, setting, ..] => table == "routes" && setting == "breaker",
        _ => false,
    };
    let (text, mut variables) = (Files::default().read_text(path)?, Variables::default());
    let file = document::read(&text, &mut needed, &mut variables).and_then(file::File::from_document);
    file.and_then(|file| routes::breakers(&file)).map_err(|problem| problem.locate(path, &text, &variables))
}

/// The file that was named, or else the default one if it exists.
pub fn file_if_any(named: Option<&Path>) -> Option<&Path> {
    named.or(Some(Path::new(DEFAULT_FILE)).filter(|file| file.exists()))
}

/// The admin address in a file.
pub fn admin_listen_in(path: &Path) -> Result<Option<Listen>, ConfigError> {
    Ok(admin_key_in(path, "listen")?.and_then(|address| parse_address(&address).ok()))
}

/// The admin token that a sidecar started with this file, or with none, would have.
pub fn admin_token_for(path: Option<&Path>) -> Result<Option<Token>, ConfigError> {
    let path = path.filter(|_| !Token::is_in_environment());
    let named = path.map(|path| admin_key_in(path, "token_file")).transpose()?.flatten();
    let file = path.and_then(Path::parent).zip(named).map(|(folder, name)| folder.join(name.trim()));
    Token::find(file.as_deref(), &mut Files::default())
        .map_err(|problem| ConfigError::new("the admin token", None, problem.message))
}

/// Reads it whatever else is wrong with the file: a sidecar that has refused a reload is still running.
fn admin_key_in(path: &Path, key: &str) -> Result<Option<String>, ConfigError> {
    let unreadable = |cause| ConfigError::new(path.display(), None, format!("cannot be read: {cause}"));
    let text = Files::default().read_lossy(path).map_err(unreadable)?;
    document::admin_key(&text, key).map_err(|problem| problem.locate(path, &text, &Variables::default()))
}

/// A name as it is written in a TOML header: bare where it can be.
pub fn toml_key(name: &str) -> String {
    let bare = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if bare { name.to_owned() } else { serde_json::Value::from(name).to_string() }
}
