//! The settings in effect, written as the file would have them.

use std::fmt::{self, Display, Formatter};

use super::{Config, RouteConfig, UpstreamConfig, toml_key};
use crate::policy::breaker;
use crate::units;

impl Display for Config {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        text(out, "listen", self.listen)?;
        writeln!(out, "\n[admin]")?;
        text(out, "listen", self.admin_listen)?;
        self.upstreams.iter().try_for_each(|config| upstream(out, config))?;
        self.routes.iter().try_for_each(|config| route(out, config, &self.upstreams[config.upstream]))
    }
}

fn upstream(out: &mut Formatter<'_>, upstream: &UpstreamConfig) -> fmt::Result {
    writeln!(out, "\n[upstreams.{}]", toml_key(&upstream.name))?;
    text(out, "url", &upstream.url)?;
    text(out, "connect_timeout", units::duration(upstream.connect_timeout))?;
    if let Some(path) = upstream.tls.as_ref().and_then(|tls| tls.ca_file.as_ref()) {
        text(out, "ca_file", path.display())?;
    }
    Ok(())
}

fn route(out: &mut Formatter<'_>, route: &RouteConfig, upstream: &UpstreamConfig) -> fmt::Result {
    let name = toml_key(&route.name);
    writeln!(
        out,
        "\n[routes.{name}]{}",
        if route.implied { "  # implied: for what no other route matches" } else { "" }
    )?;
    text(out, "upstream", &upstream.name)?;
    text(out, "path", &route.path)?;
    if let Some(methods) = &route.methods {
        writeln!(out, "methods = {:?}", methods.iter().map(hyper::Method::as_str).collect::<Vec<_>>())?;
    }
    text(out, "timeout", units::duration(route.timeout))?;
    text(out, "max_request_body", units::size(route.max_request_body as u64))?;
    writeln!(out, "[routes.{name}.breaker]")?;
    breaker(out, &route.breaker)
}

fn breaker(out: &mut Formatter<'_>, breaker: &breaker::Settings) -> fmt::Result {
    writeln!(out, "consecutive_failures = {}", breaker.consecutive_failures)?;
    match breaker.failure_rate {
        Some(share) => writeln!(out, "failure_rate = {share}")?,
        None => text(out, "failure_rate", "off")?,
    }
    text(out, "window", units::duration(breaker.window))?;
    writeln!(out, "min_calls = {}", breaker.min_calls)?;
    text(out, "cooldown", units::duration(breaker.cooldown))?;
    text(out, "max_cooldown", units::duration(breaker.max_cooldown))?;
    writeln!(out, "successes_to_close = {}", breaker.successes_to_close)?;
    writeln!(out, "failure_statuses = {}", breaker.failure_statuses)
}

fn text(out: &mut Formatter<'_>, key: &str, value: impl Display) -> fmt::Result {
    writeln!(out, "{key} = {}", toml::Value::from(value.to_string()))
}
