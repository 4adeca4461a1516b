//! The configuration: from the file as typed to checked types that can't be wrong.

mod file;
mod kinds;
mod pattern;
mod problem;
mod resolve;
mod routes;
mod show;
mod tls;
mod url;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hyper::Method;
pub use kinds::parse_address;
pub use pattern::{Pattern, Segment};
pub use problem::ConfigError;
use problem::Problem;
pub use routes::normalized_name;
pub use tls::Tls;
pub use url::Url;

use crate::policy::breaker;

pub const DEFAULT_FILE: &str = "proxy.toml";
pub const DEFAULT_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8480);
pub const DEFAULT_ADMIN_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8481);

#[derive(Debug)]
pub struct Config {
    pub listen: SocketAddr,
    pub admin_listen: SocketAddr,
    pub upstreams: Vec<UpstreamConfig>,
    pub routes: Vec<RouteConfig>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct UpstreamConfig {
    pub name: Arc<str>,
    pub url: Url,
    pub connect_timeout: Duration,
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
    /// `None` matches every method.
    pub methods: Option<Vec<Method>>,
    pub timeout: Duration,
    pub max_request_body: usize,
    pub breaker: breaker::Settings,
}

/// Where a configuration comes from.
#[derive(Clone, Debug)]
pub struct Source {
    pub origin: Origin,
    pub listen: Option<SocketAddr>,
    pub admin_listen: Option<SocketAddr>,
}

#[derive(Clone, Debug)]
pub enum Origin {
    File(PathBuf),
    /// One upstream and one route, both named `default`.
    Upstream(Url),
    Text(String),
}

impl Source {
    pub fn load(&self) -> Result<Config, ConfigError> {
        self.load_with(&mut Files::default())
    }

    pub fn load_with(&self, files: &mut Files) -> Result<Config, ConfigError> {
        let (path, text) = match &self.origin {
            Origin::File(path) => (path.as_path(), files.read_text(path)?),
            Origin::Text(text) => (Path::new(DEFAULT_FILE), text.clone()),
            Origin::Upstream(url) => {
                let config = resolve::config(&file::File::for_upstream(url.clone()), self, Path::new(""), files);
                return config.map_err(|problem| ConfigError::new("--upstream", None, problem.message));
            }
        };
        let folder = path.parent().unwrap_or(Path::new(""));
        let config = file::File::parse(&text).and_then(|file| resolve::config(&file, self, folder, files));
        config.map_err(|problem| problem.locate(path, &text))
    }
}

/// The admin address in a file, for the commands that talk to a sidecar and need nothing else from it.
pub fn admin_listen_in(path: &Path) -> Result<Option<SocketAddr>, ConfigError> {
    let text = Files::default().read_text(path)?;
    Ok(file::File::parse(&text).map_err(|problem| problem.locate(path, &text))?.admin.listen.0)
}

/// Reads the configuration and the files that it names.
#[derive(Debug, Default)]
pub struct Files {}

impl Files {
    const LARGEST: u64 = 8 << 20;

    fn read(&mut self, path: &Path) -> std::io::Result<Vec<u8>> {
        use std::io::Read;
        let mut bytes = Vec::new();
        std::fs::File::open(path)?.take(Self::LARGEST + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > Self::LARGEST {
            return Err(std::io::Error::other("it is larger than 8 MiB"));
        }
        Ok(bytes)
    }

    fn read_text(&mut self, path: &Path) -> Result<String, ConfigError> {
        let error = |line, message| ConfigError::new(path.display(), line, message);
        let bytes = self.read(path).map_err(|cause| error(None, format!("cannot be read: {cause}")))?;
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        if malformed || text.contains('\0') {
            let line = text.find([char::REPLACEMENT_CHARACTER, '\0']).map(|at| problem::line_at(&text, at));
            return Err(error(line, "this is not UTF-8 text: save the file as UTF-8".to_owned()));
        }
        Ok(text.into_owned())
    }

    /// Reads a file that the setting at `key` names.
    fn read_named(&mut self, path: &Path, key: &[&str]) -> Result<String, Problem> {
        self.read_text(path).map_err(|error| Problem::at(key, error.to_string()))
    }
}

/// A name as it is written in a TOML header: bare where it can be.
pub fn toml_key(name: &str) -> String {
    let bare = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if bare { name.to_owned() } else { serde_json::Value::from(name).to_string() }
}
