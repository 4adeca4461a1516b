//! A small HTTP client, for the commands that talk to a running sidecar.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::header::AUTHORIZATION;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;

use super::Failure;
use crate::admin::Overview;
use crate::config::{self, Url, parse_address};
use crate::http::causes;
use crate::net::Listen;

pub const TOKEN_HELP: &str =
    "The admin token comes from BREAKERD_ADMIN_TOKEN, or from the configuration's admin.token_file.";
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct AdminUrl {
    /// The sidecar's admin port [default: where `breakerd run` would listen, started here]
    #[arg(long, env = "BREAKERD_ADMIN_URL", value_name = "URL", hide_env_values = true)]
    admin_url: Option<String>,
    /// The configuration file to take the admin address from [default: proxy.toml, if there is one]
    #[arg(long, short, env = "BREAKERD_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

impl AdminUrl {
    /// With no slash at its end.
    pub fn resolve(&self) -> Result<String, Failure> {
        let Some(typed) = &self.admin_url else {
            return Ok(format!("http://{}", reachable(self.configured()?.address)));
        };
        let typed = if typed.contains("://") { typed.clone() } else { format!("http://{typed}") };
        match typed.parse::<Url>() {
            Ok(url) if url.is_https() => Err(Failure::usage("--admin-url: the admin port speaks http://")),
            Ok(url) => Ok(url.to_string()),
            Err(cause) => Err(Failure::usage(format!("--admin-url: {cause}"))),
        }
    }

    pub async fn guarded(&self) -> Result<Guarded, Failure> {
        let base = self.resolve()?;
        // At a wrong port, such as the one that relays to the gateway, the token and a POST would reach a stranger.
        json::<Overview>(&base, &get(&base, "/internal/circuit-breaker").await?)?;
        Ok(Guarded { base, token: config::admin_token_for(self.file())? })
    }

    /// With BREAKERD_UPSTREAM, `run` doesn't read a proxy.toml that happens to be here.
    fn file(&self) -> Option<&Path> {
        let has_upstream = std::env::var_os("BREAKERD_UPSTREAM").is_some_and(|url| !url.is_empty());
        if has_upstream { self.config.as_deref() } else { config::file_if_any(self.config.as_deref()) }
    }

    fn configured(&self) -> Result<Listen, Failure> {
        if let Some(address) = std::env::var("BREAKERD_ADMIN_LISTEN").ok().filter(|address| !address.is_empty()) {
            return parse_address(&address).map_err(|cause| Failure::usage(format!("BREAKERD_ADMIN_LISTEN: {cause}")));
        }
        let file = self.file();
        Ok(file.map(config::admin_listen_in).transpose()?.flatten().unwrap_or(config::DEFAULT_ADMIN_LISTEN))
    }
}

/// An admin port that is known to be one, and the token for what it guards.
pub struct Guarded {
    base: String,
    token: Option<config::Token>,
}

/// Parameters with no value are left out.
type Query<'a> = &'a [(&'a str, Option<String>)];

impl Guarded {
    pub async fn get<T: DeserializeOwned>(&self, path: &str, query: Query<'_>) -> Result<T, Failure> {
        self.ask(Method::GET, path, query).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, query: Query<'_>) -> Result<T, Failure> {
        self.ask(Method::POST, path, query).await
    }

    async fn ask<T: DeserializeOwned>(&self, method: Method, path: &str, query: Query<'_>) -> Result<T, Failure> {
        let given = query.iter().filter_map(|(name, value)| Some((name, value.as_ref()?)));
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
        let mut request = Request::builder().method(method).uri(format!("{}{path}?{query}", self.base));
        if let Some(token) = &self.token {
            request = request.header(AUTHORIZATION, token.as_bearer());
        }
        let reply = send(request.body(Bytes::new())).await.map_err(|cause| no_sidecar(&self.base, &cause))?;
        if reply.status() == StatusCode::UNAUTHORIZED {
            return Err(Failure::new(
                "the admin token is missing or wrong (401): put it in BREAKERD_ADMIN_TOKEN, or name the sidecar's file with --config",
            ));
        }
        json(&self.base, &reply)
    }
}

pub fn segment(text: &str) -> impl std::fmt::Display {
    utf8_percent_encode(text, NON_ALPHANUMERIC)
}

/// Where to connect to reach a listener, which may be on every interface.
pub fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    address
}

/// Sends a request to a full URL. The error is the cause alone, for the command to put in its own sentence.
pub async fn send(request: Result<Request<Bytes>, hyper::http::Error>) -> Result<Response<Bytes>, String> {
    let exchange = async {
        let client = Client::builder(TokioExecutor::new()).build_http();
        let (head, body) = client.request(request?.map(Full::new)).await?.into_parts();
        Ok::<_, Box<dyn std::error::Error + Send + Sync>>(Response::from_parts(head, body.collect().await?.to_bytes()))
    };
    match tokio::time::timeout(PATIENCE, exchange).await {
        Ok(result) => result.map_err(|error| causes(&*error).last().map(ToString::to_string).unwrap_or_default()),
        Err(_) => Err(format!("no answer within {} seconds", PATIENCE.as_secs())),
    }
}

/// Reads a page of the admin port at `base`.
pub async fn get(base: &str, path: &str) -> Result<Response<Bytes>, Failure> {
    send(Request::get(format!("{base}{path}")).body(Bytes::new())).await.map_err(|cause| no_sidecar(base, &cause))
}

/// What the admin port answered, or its reason for refusing.
pub fn json<T: DeserializeOwned>(base: &str, reply: &Response<Bytes>) -> Result<T, Failure> {
    let status = reply.status();
    let refusal = serde_json::from_slice::<serde_json::Value>(reply.body()).unwrap_or_default();
    match (serde_json::from_slice(reply.body()), refusal["error"].as_str()) {
        (Ok(answer), _) if status.is_success() => Ok(answer),
        (_, Some(reason)) => {
            Err(Failure::new(format!("{} ({})", reason.replace(super::is_control, " "), status.as_u16())))
        }
        _ => Err(Failure::new(format!(
            "{base} answered {status}, but not as breakerd's admin port does: check --admin-url"
        ))),
    }
}

pub fn no_sidecar(base: &str, cause: &str) -> Failure {
    Failure::new(format!("no sidecar answers at {base}: {cause}. Is it running? --admin-url names another address"))
}
