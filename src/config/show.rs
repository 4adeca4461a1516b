//! The settings in effect, written as the file would have them.

use std::fmt::{self, Display, Formatter};
use std::ops::RangeInclusive;

use super::answers::{AnswerRule, Test};
use super::holds::Target;
use super::variables::Variables;
use super::{
    AccessLog, Config, FleetConfig, LogFile, Pattern, PlannedHold, RouteConfig, StateDir, UpstreamConfig,
    default_state_dir, toml_key,
};
use crate::http::fields::Field;
use crate::policy::breaker::{self, Auto};
use crate::policy::retry;
use crate::units;

impl Display for Config {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let out = &mut Printer { out, variables: &self.variables, table: Vec::new() };
        out.text("listen", self.addresses[0])?;
        out.value("workers", self.workers)?;
        match &self.access_log {
            AccessLog::Off => out.text("access_log", "off")?,
            AccessLog::Stdout => out.text("access_log", "stdout")?,
            AccessLog::File(file) => out.text("access_log", file)?,
        }
        out.text("shutdown_delay", units::duration(self.shutdown_delay))?;
        out.value("max_connections", self.max_connections)?;
        out.text("max_memory", units::size(self.max_memory as u64))?;
        out.text("max_buffered", units::size(self.max_buffered as u64))?;
        out.value("preserve_header_case", self.preserve_header_case)?;
        state_dir(out, self)?;
        out.text("keep_keys", units::duration(self.keep_keys))?;
        out.table(&["admin"], "")?;
        out.text("listen", self.admin_listen)?;
        let token = if self.admin_token.is_some() {
            "need the token"
        } else {
            "have no token, so they work only over loopback"
        };
        writeln!(out.out, "# The controls {token}.")?;
        self.fleet.iter().try_for_each(|config| fleet(out, config, self))?;
        self.upstreams.iter().try_for_each(|config| upstream(out, config, self))?;
        self.routes.iter().try_for_each(|config| route(out, config, &self.upstreams[config.upstream]))?;
        self.holds.iter().enumerate().try_for_each(|(index, (target, planned))| hold(out, index, target, planned))
    }
}

impl Display for LogFile {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match &self.stand_in {
            Some(stand_in) => stand_in.fmt(out),
            None => self.path.display().fmt(out),
        }
    }
}

/// Every setting is written through this, so that none can show what a variable gave.
struct Printer<'a, 'out> {
    out: &'a mut Formatter<'out>,
    variables: &'a Variables,
    table: Vec<String>,
}

impl Printer<'_, '_> {
    fn table(&mut self, key: &[&str], comment: &str) -> fmt::Result {
        self.table = key.iter().map(|&part| part.to_owned()).collect();
        let gap = if key.len() < 3 { "\n" } else { "" };
        writeln!(self.out, "{gap}[{}]{comment}", key.iter().map(|part| toml_key(part)).collect::<Vec<_>>().join("."))
    }

    fn value(&mut self, key: &str, toml: impl Display) -> fmt::Result {
        match self.stand_in(&[key]) {
            Some(stand_in) => writeln!(self.out, "{key} = \"{stand_in}\""),
            None => writeln!(self.out, "{key} = {toml}"),
        }
    }

    fn text(&mut self, key: &str, text: impl Display) -> fmt::Result {
        self.value(key, quoted(text))
    }

    fn fields(&mut self, key: &str, fields: &[Field], path: &Pattern) -> fmt::Result {
        let shown: Vec<_> = fields.iter().map(|field| format!("{{ {} }}", self.field(key, field, path))).collect();
        match &shown[..] {
            [] => Ok(()),
            [only] => self.value(key, only),
            _ => self.value(key, format_args!("[{}]", shown.join(", "))),
        }
    }

    fn field(&self, key: &str, field: &Field, path: &Pattern) -> String {
        let (kind, name) = field.parts();
        let placeholder = path.placeholders().find(|&(index, _)| *field == Field::Path(index));
        let name = placeholder.map_or(&*name, |(_, name)| name);
        format!("{kind} = {}", self.stand_in(&[key, kind]).map_or_else(|| quoted(name), toml::Value::from))
    }

    fn when(&mut self, when: &super::When, path: &Pattern) -> fmt::Result {
        let (test, value) = match &when.test {
            Test::Equals(values) => ("equals", toml::Value::Array(values.iter().map(quoted).collect())),
            Test::Contains(part) => ("contains", quoted(part)),
        };
        let hidden =
            super::header_names::is_credential(&when.field.parts().1.to_lowercase()).then(|| "(hidden)".into());
        let value = self.stand_in(&["when", test]).or(hidden).map_or(value, toml::Value::from);
        self.value("when", format!("{{ {}, {test} = {value} }}", self.field("when", &when.field, path)))
    }

    fn stand_in(&self, key: &[&str]) -> Option<String> {
        let key = self.table.iter().cloned().chain(key.iter().map(|&part| part.to_owned()));
        self.variables.stand_in(&key.collect::<Vec<_>>())
    }
}

fn quoted(text: impl Display) -> toml::Value {
    text.to_string().replace("${", "$${").into()
}

fn state_dir(out: &mut Printer<'_, '_>, config: &Config) -> fmt::Result {
    match &config.state_dir {
        StateDir::Off => out.text("state_dir", "off"),
        StateDir::Named(path) => out.text("state_dir", path.display()),
        StateDir::Default => match (default_state_dir(config.addresses[0].address), out.stand_in(&["listen"])) {
            (None, _) => writeln!(out.out, "# state_dir has no default with port 0 or no home: nothing is stored."),
            (Some(path), None) => writeln!(out.out, "# state_dir is its default, {path:?}."),
            // The folder is named for the address.
            (Some(path), Some(listen)) => {
                writeln!(out.out, "# state_dir is its default, {:?}.", path.with_file_name(listen))
            }
        },
    }
}

fn fleet(out: &mut Printer<'_, '_>, fleet: &FleetConfig, config: &Config) -> fmt::Result {
    out.table(&["fleet"], "")?;
    let has_credentials = fleet.url.username.is_some() || fleet.url.password.is_some();
    out.value("url", format_args!("\"{}\"{}", fleet.url, if has_credentials { "  # with credentials" } else { "" }))?;
    out.text("name", &fleet.name)?;
    fleet.replica.iter().try_for_each(|name| out.text("replica", name))?;
    out.text("timeout", units::duration(fleet.timeout))?;
    config.fleet_ca_file.iter().try_for_each(|path| out.text("ca_file", path.display()))?;
    fleet.sentinel_password.iter().try_for_each(|_| out.text("sentinel_password", "(hidden)"))
}

fn hold(out: &mut Printer<'_, '_>, index: usize, target: &Target, hold: &PlannedHold) -> fmt::Result {
    out.table = vec!["holds".to_owned(), index.to_string()];
    let comment = if hold.until <= jiff::Timestamp::now() { "  # past: it can be removed" } else { "" };
    writeln!(out.out, "\n[[holds]]{comment}")?;
    match target {
        Target::Upstream(name) => out.text("upstream", name)?,
        Target::Routes(names) => out.value("routes", toml::Value::Array(names.iter().map(quoted).collect()))?,
    }
    out.text("state", if hold.open { "open" } else { "closed" })?;
    out.value("from", hold.from)?;
    out.value("until", hold.until)?;
    hold.reason.iter().try_for_each(|reason| out.text("reason", reason))
}

fn upstream(out: &mut Printer<'_, '_>, upstream: &UpstreamConfig, config: &Config) -> fmt::Result {
    out.table(&["upstreams", &upstream.name], "")?;
    out.text("url", &upstream.url)?;
    out.text("protocol", upstream.protocol.name())?;
    out.text("connect_timeout", units::duration(upstream.connect_timeout))?;
    out.text("idle_timeout", units::duration(upstream.idle_timeout))?;
    out.text("max_connection_age", units::duration(upstream.max_connection_age))?;
    upstream.rate_limit.iter().try_for_each(|&limit| out.text("rate_limit", super::rate::show(limit)))?;
    upstream.key_lifetime.iter().try_for_each(|&time| out.text("key_lifetime", units::duration(time)))?;
    if upstream.address > 0 {
        out.text("listen", config.addresses[upstream.address])?;
    }
    for (key, path) in upstream.tls.iter().flat_map(|tls| &tls.files) {
        out.text(key, path.display())?;
    }
    if let Some(proxy) = &upstream.egress_proxy {
        let note = if proxy.authorization.is_some() { "  # with credentials" } else { "" };
        out.value("egress_proxy", format_args!("\"{proxy}\"{note}"))?;
    }
    Ok(())
}

fn route(out: &mut Printer<'_, '_>, route: &RouteConfig, upstream: &UpstreamConfig) -> fmt::Result {
    let comment = if route.implied { "  # implied: for what no other route matches" } else { "" };
    out.table(&["routes", &route.name], comment)?;
    out.text("upstream", &upstream.name)?;
    out.text("path", &route.path)?;
    out.value("exact", route.exact)?;
    if let Some(methods) = &route.methods {
        out.value("methods", format_args!("{:?}", methods.iter().map(hyper::Method::as_str).collect::<Vec<_>>()))?;
    }
    route.when.iter().try_for_each(|when| out.when(when, &route.path))?;
    out.value("strip_prefix", route.strip_prefix)?;
    out.value("read_only", route.read_only)?;
    out.value("get_is_write", route.get_is_write)?;
    out.text("timeout", units::duration(route.timeout))?;
    out.text("max_request_body", units::size(route.max_request_body as u64))?;
    out.value("max_in_flight", route.max_in_flight)?;
    route.rate_limit.iter().try_for_each(|&limit| out.text("rate_limit", super::rate::show(limit)))?;
    let fields =
        [("idempotency_key", &route.idempotency_key), ("reference", &route.reference), ("tenant", &route.tenant)];
    for (key, field) in fields {
        out.fields(key, field, &route.path)?;
    }
    out.text("repeats", route.repeats.name())?;
    out.table(&["routes", &route.name, "breaker"], "")?;
    let wait_on_silence = route.breaker.wait_on_silence && super::routes::breaker_can_wait(route.breaker.slow_call);
    let in_effect = breaker::Settings { wait_on_silence, ..route.breaker.clone() };
    breaker_keys(&in_effect).iter().try_for_each(|(key, value)| out.value(key, value))?;
    out.table(&["routes", &route.name, "retry"], "")?;
    retry(out, &route.retry)?;
    route.resend_writes_with_header.iter().try_for_each(|name| out.text("resend_writes_with_header", name))?;
    route.answers.iter().enumerate().try_for_each(|(index, rule)| answer_rule(out, route, index, rule))
}

fn answer_rule(out: &mut Printer<'_, '_>, route: &RouteConfig, index: usize, rule: &AnswerRule) -> fmt::Result {
    out.table = ["routes", &route.name, "answers", &index.to_string()].map(str::to_owned).into();
    writeln!(out.out, "[[routes.{}.answers]]", toml_key(&route.name))?;
    if !rule.statuses.is_empty() {
        let status = |range: &RangeInclusive<u16>| match *range.start() {
            status if status == *range.end() => toml::Value::from(i64::from(status)),
            first => format!("{}xx", first / 100).into(),
        };
        out.value("status", toml::Value::Array(rule.statuses.iter().map(status).collect()))?;
    }
    if let Some((field, test)) = &rule.field {
        out.fields("field", std::slice::from_ref(field), &route.path)?;
        match test {
            Test::Equals(values) => out.value("equals", toml::Value::Array(values.iter().map(quoted).collect()))?,
            Test::Contains(part) => out.text("contains", part)?,
        }
    }
    rule.says.counts_as.iter().try_for_each(|counts_as| out.text("counts_as", counts_as.name()))?;
    let outcome = super::answers::OUTCOMES.into_iter().find(|&(_, outcome)| Some(outcome) == rule.says.outcome);
    outcome.iter().try_for_each(|(word, _)| out.text("outcome", word))
}

fn retry(out: &mut Printer<'_, '_>, retry: &retry::Settings) -> fmt::Result {
    out.value("max_attempts", retry.max_attempts)?;
    out.text("backoff", units::duration(retry.backoff))?;
    out.text("max_backoff", units::duration(retry.max_backoff))?;
    out.value("budget", retry.budget)?;
    out.value("statuses", retry.statuses)
}

/// Each key of a breaker's table, with its value as TOML.
pub fn breaker_keys(breaker: &breaker::Settings) -> [(&'static str, String); 13] {
    let (auto, off) = (|| "\"auto\"".to_owned(), || "\"off\"".to_owned());
    let duration = |duration| format!("\"{}\"", units::duration(duration));
    let fitted = |setting| if let Auto::Exactly(exactly) = setting { duration(exactly) } else { auto() };
    let failures =
        if let Auto::Exactly(failures) = breaker.consecutive_failures { failures.to_string() } else { auto() };
    [
        ("mode", format!("\"{}\"", breaker.mode.name())),
        ("consecutive_failures", failures),
        ("failure_rate", breaker.failure_rate.map_or_else(off, |share| share.to_string())),
        ("window", duration(breaker.window)),
        ("min_calls", breaker.min_calls.to_string()),
        ("slow_call", breaker.slow_call.map_or_else(off, fitted)),
        ("wait_on_silence", breaker.wait_on_silence.to_string()),
        ("shared", breaker.shared.to_string()),
        ("cooldown", fitted(breaker.cooldown)),
        ("max_cooldown", duration(breaker.max_cooldown)),
        ("successes_to_close", breaker.successes_to_close.to_string()),
        ("failure_statuses", breaker.failure_statuses.to_string()),
        ("failure_grpc_statuses", breaker.failure_grpc_statuses.to_string()),
    ]
}
