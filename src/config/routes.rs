//! Routes: their inherited settings, the implied ones, and ties.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use hyper::Method;
use unicode_normalization::UnicodeNormalization;

use super::problem::{Problem, closest};
use super::{Repeats, RouteConfig, Segment, UpstreamConfig, When, answers, fields, file, limits};
use crate::policy::breaker::{self, Auto};
use crate::policy::limiter::DEFAULT_MAX_IN_FLIGHT;
use crate::policy::retry;

pub fn resolve(file: &file::File, upstreams: &[UpstreamConfig]) -> Result<Vec<RouteConfig>, Problem> {
    let defaults = &file.defaults;
    if let Some((key, _)) = defaults.own_keys().into_iter().find(|&(_, given)| given) {
        return Err(Problem::at(&["defaults", key], "can't have a default: set it under [routes.NAME]"));
    }
    if defaults.retry.resend_writes_with_header.0.is_some() {
        let fix = "can't have a default, since not every endpoint honours a key: set it under [routes.NAME.retry]";
        return Err(Problem::at(&["defaults", "retry", "resend_writes_with_header"], fix));
    }
    let catch_all = route(&["defaults"], "".into(), 0, defaults, defaults)?;

    refuse_misspelt(file)?;

    let (mut routes, mut segments) = (Vec::new(), 0);
    for ((key, typed), name) in file.routes.iter().zip(checked_names("routes", file.routes.keys())?) {
        segments += typed.path.0.as_ref().map_or(0, |path| path.segments.len());
        if segments > limits::ALL_PATH_SEGMENTS {
            let message = format!("too many segments: all paths together have at most {}", limits::ALL_PATH_SEGMENTS);
            return Err(Problem::at(&["routes", key, "path"], message));
        }
        let upstream = upstream_of(key, typed, upstreams)?;
        let mut route = route(&["routes", key], name, upstream, typed, defaults)?;
        if typed.answers.is_none() {
            route.answers = catch_all.answers.clone();
        }
        routes.push(route);
    }
    refuse_ties(file, &routes, upstreams)?;

    for (index, (key, upstream)) in file.upstreams.keys().zip(upstreams).enumerate() {
        let own = || routes.iter().filter(|route| route.upstream == index);
        if upstreams.iter().filter(|other| other.address == upstream.address).count() > 1 {
            if own().next().is_none() {
                let fix = "no route leads here, and none is implied where upstreams share an address: add a route";
                return Err(Problem::at(&["upstreams", key], fix));
            }
        } else if !own().any(|route| {
            route.path.segments.is_empty() && !route.exact && route.methods.is_none() && route.when.is_none()
        }) && !routes.iter().any(|route| route.name == upstream.name)
        {
            routes.push(RouteConfig {
                name: upstream.name.clone(),
                upstream: index,
                implied: true,
                ..catch_all.clone()
            });
        }
    }
    Ok(routes)
}

/// Each route's breaker, and that of the route which an upstream may imply.
pub fn breakers(file: &file::File) -> Result<BTreeMap<Arc<str>, breaker::Settings>, Problem> {
    let defaults = &file.defaults.breaker;
    let implied = breaker(&["defaults"], defaults, defaults)?;
    let mut breakers: BTreeMap<_, _> =
        checked_names("upstreams", file.upstreams.keys())?.into_iter().map(|name| (name, implied.clone())).collect();
    for ((key, typed), name) in file.routes.iter().zip(checked_names("routes", file.routes.keys())?) {
        breakers.insert(name, breaker(&["routes", key], &typed.breaker, defaults)?);
    }
    Ok(breakers)
}

/// A name in the one form that is compared and shown, however its accents were encoded.
pub fn normalized_name(typed: &str) -> String {
    typed.nfc().collect()
}

/// Names go into URLs, metrics and terminals, so they keep out what can't be written there.
pub fn checked_names<'a>(table: &str, keys: impl Iterator<Item = &'a String>) -> Result<Vec<Arc<str>>, Problem> {
    let mut seen = HashSet::new();
    keys.map(|key| {
        let name = normalized_name(key);
        let unusable = name.contains(|letter: char| letter.is_control() || "/\\".contains(letter));
        if unusable || name.trim_matches('.').is_empty() || name.trim() != name || name.chars().count() > 100 {
            let fix = "a name has 1 to 100 characters, with no slash, control character or space at an end: rename it";
            return Err(Problem::at(&[table, key], fix));
        }
        if !seen.insert(name.clone()) {
            return Err(Problem::at(&[table, key], "this name is used twice: rename one"));
        }
        Ok(name.into())
    })
    .collect()
}

/// `[routes.chrage.breaker]` would make a new route that matches everything, and leave `charge` as it was.
fn refuse_misspelt(file: &file::File) -> Result<(), Problem> {
    let says_what_it_matches = |route: &file::Route| {
        route.path.0.is_some() || route.methods.0.is_some() || route.upstream.0.is_some() || route.when.0.is_some()
    };
    let others = || file.routes.iter().filter(|(_, other)| says_what_it_matches(other)).map(|(name, _)| name.as_str());
    let unclear =
        (file.routes.iter()).filter(|(key, typed)| !says_what_it_matches(typed) && !file.upstreams.contains_key(*key));
    // Any more than a few tie with each other, and comparing them all would take minutes.
    for (key, _) in unclear.take(10) {
        if let Some(near) = closest(key, others()) {
            let fix =
                format!("has no path: did you mean the route {near:?}? If it is to match everything, add path = \"/\"");
            return Err(Problem::at(&["routes", key], fix));
        }
    }
    Ok(())
}

fn upstream_of(key: &str, typed: &file::Route, upstreams: &[UpstreamConfig]) -> Result<usize, Problem> {
    let problem = |message| Problem::at(&["routes", key, "upstream"], message);
    let names = || upstreams.iter().map(|upstream| &*upstream.name);
    let choices = || names().map(|name| format!("{name:?}")).collect::<Vec<_>>().join(", ");
    match typed.upstream.0.as_deref().map(normalized_name) {
        None if upstreams.len() == 1 => Ok(0),
        None => Err(problem(format!("is missing, and there are several upstreams: set it to one of {}", choices()))),
        Some(wanted) => names().position(|name| name == wanted).ok_or_else(|| {
            problem(match closest(&wanted, names()) {
                Some(near) => format!("there is no such upstream: did you mean {near:?}?"),
                None => format!("there is no such upstream: set it to one of {}", choices()),
            })
        }),
    }
}

fn route(
    table: &[&str],
    name: Arc<str>,
    upstream: usize,
    typed: &file::Route,
    defaults: &file::Route,
) -> Result<RouteConfig, Problem> {
    let resend_writes_with_header = typed.retry.resend_writes_with_header.get();
    if resend_writes_with_header.is_some() && typed.methods.0.is_none() {
        let fix = "needs the route to name its methods: add methods = [\"POST\"] to the route";
        return Err(Problem::at(&[table, &["retry", "resend_writes_with_header"]].concat(), fix));
    }
    let mut route = RouteConfig {
        name,
        upstream,
        implied: false,
        path: typed.path.get().unwrap_or_default(),
        exact: typed.exact.0.unwrap_or(false),
        methods: typed.methods.get(),
        read_only: typed.read_only.0.unwrap_or(false),
        get_is_write: typed.get_is_write.0.unwrap_or(false),
        when: typed.when.get(),
        strip_prefix: typed.strip_prefix.0.unwrap_or(false),
        timeout: typed.timeout.or(&defaults.timeout).unwrap_or(Duration::from_secs(60)),
        max_request_body: typed.max_request_body.or(&defaults.max_request_body).unwrap_or(16 << 20),
        max_in_flight: typed.max_in_flight.or(&defaults.max_in_flight).unwrap_or(DEFAULT_MAX_IN_FLIGHT),
        rate_limit: typed.rate_limit.or(&defaults.rate_limit).flatten(),
        breaker: breaker(table, &typed.breaker, &defaults.breaker)?,
        retry: retry(table, &typed.retry, &defaults.retry)?,
        resend_writes_with_header,
        idempotency_key: Vec::new(),
        reference: Vec::new(),
        tenant: Vec::new(),
        repeats: typed.repeats.or(&defaults.repeats).unwrap_or_default(),
        holds: Vec::new(),
        answers: typed.answers.as_deref().map_or(Ok(Arc::default()), |rules| answers::resolve(table, rules))?,
    };
    fields::resolve(table, &mut route, typed, defaults)?;
    refuse_unsafe_read_only(table, &route)?;
    refuse_unclear_get(table, &route, typed)?;
    Ok(route)
}

fn refuse_unclear_get(table: &[&str], route: &RouteConfig, typed: &file::Route) -> Result<(), Problem> {
    let names_get = route.methods.as_ref().map(|methods| methods.contains(&Method::GET));
    let fix = match typed.get_is_write.0 {
        None if route.repeats == Repeats::Refuse && names_get == Some(true) => {
            "is missing, and the route names GET and refuses repeats: add get_is_write = true if a GET here moves \
             money, or get_is_write = false if it only reads"
        }
        Some(true) if names_get == Some(false) => {
            "has no effect, since methods leaves out GET: add GET, or remove this"
        }
        Some(true) if route.read_only => "says that this route moves money, and read_only that it doesn't: remove one",
        _ => return Ok(()),
    };
    Err(Problem::at(&[table, &["get_is_write"]].concat(), fix))
}

/// A payment that is taken for a read would be sent again.
fn refuse_unsafe_read_only(table: &[&str], route: &RouteConfig) -> Result<(), Problem> {
    let refuse = |fix| Err(Problem::at(&[table, &["read_only"]].concat(), fix));
    if !route.read_only {
        Ok(())
    } else if !route.exact && route.when.is_none() && route.path.segments.iter().all(|segment| *segment == Segment::Any)
    {
        refuse("would cover every path, so payments would be made twice: set path to the endpoint that only reads")
    } else if route.resend_writes_with_header.is_some() {
        refuse("says that this route's POSTs are reads, and resend_writes_with_header that they are writes: remove one")
    } else {
        Ok(())
    }
}

fn retry(table: &[&str], typed: &file::Retry, defaults: &file::Retry) -> Result<retry::Settings, Problem> {
    let usual = retry::Settings::default();
    let (backoff, max_backoff) = (typed.backoff.or(&defaults.backoff), typed.max_backoff.or(&defaults.max_backoff));
    if backoff.zip(max_backoff).is_some_and(|(backoff, most)| backoff > most) {
        let key = if typed.max_backoff.0.is_some() { "max_backoff" } else { "backoff" };
        return Err(Problem::at(
            &[table, &["retry", key]].concat(),
            "backoff is longer than max_backoff: raise max_backoff",
        ));
    }
    Ok(retry::Settings {
        max_attempts: typed.max_attempts.or(&defaults.max_attempts).unwrap_or(usual.max_attempts),
        backoff: backoff.unwrap_or(usual.backoff),
        max_backoff: max_backoff.unwrap_or(usual.max_backoff.max(backoff.unwrap_or_default())),
        budget: typed.budget.or(&defaults.budget).unwrap_or(usual.budget),
        statuses: typed.statuses.or(&defaults.statuses).unwrap_or(usual.statuses),
    })
}

pub fn breaker_can_wait(slow_call: Option<Auto<Duration>>) -> bool {
    slow_call.is_some_and(|slow_call| !matches!(slow_call, Auto::Exactly(_)))
}

fn breaker(table: &[&str], typed: &file::Breaker, defaults: &file::Breaker) -> Result<breaker::Settings, Problem> {
    let cooldown = typed.cooldown.or(&defaults.cooldown).unwrap_or(breaker::Settings::default().cooldown);
    let usual = breaker::Settings::default().with_cooldown(cooldown);
    let max_cooldown = typed.max_cooldown.or(&defaults.max_cooldown).unwrap_or(usual.max_cooldown);
    if let Auto::Exactly(cooldown) = cooldown
        && max_cooldown < cooldown
    {
        let key = if typed.max_cooldown.0.is_some() { "max_cooldown" } else { "cooldown" };
        let message = "cooldown is longer than max_cooldown: raise max_cooldown";
        return Err(Problem::at(&[table, &["breaker", key]].concat(), message));
    }
    let slow_call = typed.slow_call.or(&defaults.slow_call).unwrap_or(usual.slow_call);
    // One that is inherited may be meant for other routes.
    if typed.wait_on_silence.0 == Some(true) && !breaker_can_wait(slow_call) {
        let message = "has no effect unless slow_call is \"auto\": set that, or remove this";
        return Err(Problem::at(&[table, &["breaker", "wait_on_silence"]].concat(), message));
    }
    Ok(breaker::Settings {
        mode: typed.mode.or(&defaults.mode).unwrap_or(usual.mode),
        consecutive_failures: (typed.consecutive_failures.or(&defaults.consecutive_failures))
            .unwrap_or(usual.consecutive_failures),
        failure_rate: typed.failure_rate.or(&defaults.failure_rate).unwrap_or(usual.failure_rate),
        window: typed.window.or(&defaults.window).unwrap_or(usual.window),
        min_calls: typed.min_calls.or(&defaults.min_calls).unwrap_or(usual.min_calls),
        slow_call,
        cooldown,
        max_cooldown,
        successes_to_close: typed
            .successes_to_close
            .or(&defaults.successes_to_close)
            .unwrap_or(usual.successes_to_close),
        failure_statuses: typed.failure_statuses.or(&defaults.failure_statuses).unwrap_or(usual.failure_statuses),
        failure_grpc_statuses: (typed.failure_grpc_statuses.or(&defaults.failure_grpc_statuses))
            .unwrap_or(usual.failure_grpc_statuses),
        wait_on_silence: typed.wait_on_silence.or(&defaults.wait_on_silence).unwrap_or(usual.wait_on_silence),
        shared: typed.shared.or(&defaults.shared).unwrap_or(usual.shared),
    })
}

/// Two routes on one address tie when their paths have the same shape, both or neither is exact, and they share a
/// method or neither names any.
fn refuse_ties(file: &file::File, routes: &[RouteConfig], upstreams: &[UpstreamConfig]) -> Result<(), Problem> {
    let mut claimed = HashMap::new();
    for (key, route) in file.routes.keys().zip(routes) {
        let methods = route.methods.as_ref().map_or(vec![None], |methods| methods.iter().map(Some).collect());
        for method in methods {
            let other = *claimed
                .entry((
                    upstreams[route.upstream].address,
                    &route.path.segments,
                    route.exact,
                    method,
                    route.when.as_ref().map(When::canonical),
                ))
                .or_insert(&route.name);
            if *other != route.name {
                let method = method.map_or("every method", |method| method.as_str());
                let message =
                    format!("ties with route {other:?} for {method}: give one a different path, methods or when");
                return Err(Problem::at(&["routes", key, "path"], message));
            }
        }
    }
    Ok(())
}
