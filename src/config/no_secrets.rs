//! Checks a file where the certificates, tokens and variables that it names are not to be had.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;

use super::kinds::Kind;
use super::pattern::Pattern;
use super::problem::{ConfigError, Problem, dotted};
use super::variables::{self, Variables};
use super::{Files, Source, document, file, fleet, resolve, tls};
use crate::net::Listen;

/// Where one of these is left out, other settings may seem wrong although they are right.
const INTERDEPENDENT: [&str; 15] = [
    "when",
    "get_is_write",
    "upstream",
    "path",
    "exact",
    "methods",
    "repeats",
    "idempotency_key",
    "reference",
    "tenant",
    "slow_call",
    "cooldown",
    "max_cooldown",
    "backoff",
    "max_backoff",
];

/// A route's settings that the stop grace depends on. What routes match decides whether another is implied.
const IN_STOP_GRACE: [&str; 6] = ["when", "timeout", "upstream", "path", "exact", "methods"];

pub struct PartialCheck {
    /// A line for each thing that it could not check.
    pub unchecked: Vec<String>,
    /// Unless it depends on one of those.
    pub stop_grace: Option<Duration>,
}

impl Source {
    /// Variables that are set are used.
    pub fn check_without_secrets(&self, path: &Path) -> Result<PartialCheck, ConfigError> {
        let (text, mut variables) = (Files::default().read_text(path)?, Variables::default());
        let (mut left_out, mut unchecked) = (Vec::new(), Vec::new());
        let mut keep = |key: &[String], typed: &[&str]| {
            let unset: BTreeSet<_> = typed.iter().flat_map(|typed| variables::unset(typed)).collect();
            if !unset.is_empty() {
                unchecked.push(format!("{}: needs the variable {}", dotted(key), Vec::from_iter(unset).join(" and ")));
                left_out.push(key.to_vec());
                return false;
            }
            true
        };
        let file = document::read(&text, &mut keep, &mut variables).and_then(file::File::from_document);
        let mut file = file.map_err(|problem| problem.locate(path, &text, &variables))?;

        unchecked.extend(named_files(&file).map(|key| format!("{}: the file that it names", dotted(&key))));
        for key in &left_out {
            put_placeholder(&mut file, key);
        }
        if file.fleet.as_ref().is_some_and(|fleet| fleet.url.0.is_none()) {
            unchecked.push(format!("fleet.url: needs the variable {}", fleet::VARIABLE));
            put_placeholder(&mut file, &["fleet".to_owned(), "url".to_owned()]);
        }

        let locate = |problem: Problem| problem.locate(path, &text, &variables);
        let error = match resolve::config(&file, self, Path::new(""), None) {
            Ok(config) => {
                let stop_grace = (!left_out.iter().any(|key| is_in_stop_grace(key))).then(|| config.stop_grace());
                return Ok(PartialCheck { unchecked, stop_grace });
            }
            Err(problem) => locate(problem),
        };
        left_out.retain(|key| is_interdependent(key));
        let Some(first) = left_out.first() else { return Err(error) };

        // A mistake that remains without the incomplete routes and holds is none of theirs.
        for (index, key) in left_out.iter().enumerate() {
            set_aside(&mut file, key, index);
        }
        if let Err(problem) = resolve::config(&file, self, Path::new(""), None)
            && !left_out.iter().any(|key| may_still_cause(key, problem.key()))
        {
            return Err(locate(problem));
        }
        unchecked.push(format!("how the settings fit together: with {} left out, it stops at {error}", dotted(first)));
        Ok(PartialCheck { unchecked, stop_grace: None })
    }
}

fn parts(key: &[String]) -> Vec<&str> {
    key.iter().map(String::as_str).collect()
}

/// Replaces the route, hold or rules that lack `key` with ones that conflict with nothing. Names and places stay.
fn set_aside(file: &mut file::File, key: &[String], index: usize) {
    let any_upstream = file.upstreams.keys().next().cloned();
    match parts(key)[..] {
        ["routes", name, setting, ..] => {
            let Some(route) = file.routes.get_mut(name) else { return };
            let upstream = std::mem::take(route).upstream.0;
            route.upstream.0 = if setting == "upstream" { any_upstream } else { upstream };
            route.path.0 = Pattern::read(&format!("/unknown.invalid/{index}").into()).ok();
            for field in [&mut route.idempotency_key, &mut route.reference, &mut route.tenant] {
                field.0 = Some(None);
            }
        }
        ["holds", place, _] => {
            let Some(hold) = place.parse().ok().and_then(|place: usize| file.holds.get_mut(place)) else { return };
            *hold = file::Hold::default();
            hold.upstream.0 = any_upstream;
            (hold.from.0, hold.until.0) = (Some(Timestamp::MIN), Some(Timestamp::UNIX_EPOCH));
        }
        ["defaults", "answers", ..] => file.defaults.answers = None,
        _ => {}
    }
}

/// What [`set_aside`] leaves: an upstream that it guessed, and defaults that every route inherits.
fn may_still_cause(left_out: &[String], mistake: &[String]) -> bool {
    match (&parts(left_out)[..], &parts(mistake)[..]) {
        (["routes", _, "upstream"], ["upstreams", _] | ["holds", _, "from"]) => true,
        (["defaults", table, _], ["defaults", other, _] | ["routes", _, other, _]) => table == other,
        _ => false,
    }
}

fn is_in_stop_grace(key: &[String]) -> bool {
    match parts(key)[..] {
        ["shutdown_delay"] => true,
        ["defaults", setting] | ["routes", _, setting] => IN_STOP_GRACE.contains(&setting),
        _ => false,
    }
}

fn named_files(file: &file::File) -> impl Iterator<Item = Vec<String>> {
    let token = file.admin.token_file.0.as_ref().map(|_| vec!["admin", "token_file"]);
    let fleet = file.fleet.as_ref().and_then(|fleet| fleet.ca_file.0.as_ref()).map(|_| vec!["fleet", "ca_file"]);
    let upstreams = file.upstreams.iter().flat_map(|(name, upstream)| {
        tls::named_files(upstream).into_iter().flatten().map(move |(key, _)| vec!["upstreams", name, key])
    });
    token.into_iter().chain(fleet).chain(upstreams).map(|key| key.into_iter().map(str::to_owned).collect())
}

/// For the settings that most often have a variable, a value that suits any other setting, so that those are checked.
fn put_placeholder(file: &mut file::File, key: &[String]) {
    let any_port = Some(Listen::only(SocketAddr::from((Ipv4Addr::LOCALHOST, 0))));
    match parts(key)[..] {
        ["listen"] => file.listen.0 = any_port,
        ["admin", "listen"] => file.admin.listen.0 = any_port,
        ["fleet", "url"] => {
            file.fleet.get_or_insert_default().url.0 = Some("rediss+sentinel://unknown.invalid/primary".parse().ok());
        }
        ["upstreams", name, setting] => match (file.upstreams.get_mut(name), setting) {
            (Some(upstream), "url") => upstream.url.0 = "https://unknown.invalid".parse().ok(),
            (Some(upstream), "listen") => upstream.listen.0 = any_port,
            (Some(upstream), "client_cert") => upstream.client_cert.0 = Some(PathBuf::new()),
            _ => {}
        },
        _ => {}
    }
}

fn is_interdependent(key: &[String]) -> bool {
    match &parts(key)[..] {
        ["holds", _, setting] => *setting != "reason",
        [.., "answers", index, _] if index.parse::<usize>().is_ok() => true,
        ["routes" | "defaults", .., setting] => INTERDEPENDENT.contains(setting),
        _ => false,
    }
}
