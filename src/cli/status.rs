//! `breakerd status` and `breakerd health`, which report on a running sidecar.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use jiff::Timestamp;

use super::client::{AdminClient, AdminUrl};
use super::output::{Failure, plain_table, say};
use crate::admin::{FleetState, Overview, RouteState, RunEnd, is_control};
use crate::journal::{JournalState, LARGE_SKEW, MAY_EVICT};
use crate::policy::breaker::{Mode, State};
use crate::units::{count, roughly, time_left};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";
const TENANTS_NAMED: usize = 3;
const OUTAGES_SHOWN: usize = 10;
/// A restart is mentioned for this long.
const RECENT: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub struct StatusArgs {
    /// Keep watching: redraw on a terminal, and elsewhere print each change
    #[arg(long, short)]
    watch: bool,
    /// Print the admin port's JSON
    #[arg(long)]
    json: bool,
    /// List the replicas of the fleet, with their routes' states
    #[arg(long)]
    fleet: bool,
    #[command(flatten)]
    admin: AdminUrl,
}

struct Reading {
    text: String,
    /// This changes between readings only when something worth printing has changed, and not when counters move.
    fingerprint: String,
}

pub async fn health(admin: &AdminUrl) -> Result<(), Failure> {
    let client = admin.client()?;
    match client.get("/readyz").await?.status() {
        status if status.is_success() => say("ready"),
        status => Err(Failure::new(format!("not ready: {}/readyz answered {status}", client.base))),
    }
}

pub async fn run(args: StatusArgs) -> Result<(), Failure> {
    // The token only adds tenants' ids, so a status works without it.
    let client = args.admin.authorized_client().await.or_else(|_| args.admin.client())?;
    let mut reading = read(&client, &args).await?;
    if !args.watch {
        return say(reading.text);
    }
    let redraws = io::stdout().is_terminal() && !args.json;
    let before = if redraws { CLEAR_SCREEN } else { "" };
    let after = if redraws || args.json { "" } else { "\n" };
    let mut shown = None;
    loop {
        let is_new = shown.as_ref() != Some(&reading.fingerprint);
        if (redraws || is_new) && writeln!(io::stdout(), "{before}{}{after}", reading.text).is_err() {
            return Ok(());
        }
        shown = Some(reading.fingerprint);
        tokio::time::sleep(Duration::from_millis(500)).await;
        // A failure doesn't end the watch, since a restart may be just what someone is watching for.
        reading = read(&client, &args).await.unwrap_or_else(|Failure { message, .. }| Reading {
            text: if args.json { serde_json::json!({ "error": message }).to_string() } else { message },
            fingerprint: String::new(),
        });
    }
}

async fn read(client: &AdminClient, args: &StatusArgs) -> Result<Reading, Failure> {
    let response = client.get(if args.fleet { "/internal/fleet" } else { "/internal/circuit-breaker" }).await?;
    let (text, fingerprint) = if args.fleet {
        let table = fleet_table(&client.parse(&response)?);
        (table.clone(), table)
    } else {
        let overview = client.parse(&response)?;
        (if args.json { String::new() } else { table(&overview) }, fingerprint(&overview))
    };
    Ok(Reading {
        text: if args.json { String::from_utf8_lossy(response.body()).into_owned() } else { text },
        fingerprint,
    })
}

fn fingerprint(Overview { routes, sidecar, journal, .. }: &Overview) -> String {
    let routes = routes.iter().map(|(name, route @ RouteState { mode, since, reason, silent, .. })| {
        // The numbers in a warning are left out, because they change with every call.
        let warnings: String =
            route.stopped.iter().chain(&route.warnings).map(|text| text.replace(char::is_numeric, "")).collect();
        format!("{name} {mode:?} {since} {reason} {silent} {:?} {warnings}\n", open_tenants(route))
    });
    routes.chain([format!("{} {:?}", sidecar.started, sidecar.reload_failed)]).chain(warnings(journal)).collect()
}

fn table(overview: &Overview) -> String {
    let header = ["ROUTE", "STATE", "FOR", "NEXT PROBE", "IN FLIGHT", "SUCCESS", "FAILURE", "BLOCKED", "REASON"];
    let rows = overview.routes.iter().map(|(name, route)| {
        // Open and half-open alternate all through an outage, so the row shows the start of the outage instead.
        let (since, reason) = match &route.outage {
            Some(outage) if !route.forced => (&outage.since, &outage.reason),
            _ => (&route.since, &route.reason),
        };
        let numbers = [route.in_flight.into(), route.counts.success, route.counts.failure, route.counts.blocked];
        let words = [name.to_string(), state(route), age(since, &overview.time).unwrap_or_default(), next_probe(route)];
        words.into_iter().chain(numbers.map(|number| number.to_string())).chain([reason.replace(is_control, " ")])
    });
    let notes = (overview.routes.iter())
        .flat_map(|(name, route)| notes(route).map(move |note| format!("{name}: {note}")))
        .chain(sidecar_notes(overview))
        .chain(warnings(&overview.journal));
    let notes = Some(notes.collect::<Vec<_>>().join("\n")).filter(|notes| !notes.is_empty());
    let parts = [Some(plain_table(header, rows, 2..8)), present_table(overview), outage_table(overview), notes];
    parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}

/// Returns the table of present traffic, or `None` if no route has any.
fn present_table(overview: &Overview) -> Option<String> {
    let is_busy = |route: &RouteState| route.present.calls_per_second > 0.0 || route.in_flight > 0;
    let time =
        |millis: Option<f64>| millis.and_then(|millis| Duration::try_from_secs_f64(millis / 1e3).ok()).map(roughly);
    let busy = overview.routes.iter().filter(|(_, route)| is_busy(route));
    let rows = busy.map(|(name, RouteState { present, waiting, .. })| {
        let cells = [
            Some(name.to_string()),
            Some(format!("{:.1}", present.calls_per_second)),
            present.failure_share.map(|share| format!("{:.0}%", share * 100.0)),
            time(present.latency_ms),
            time(present.longest_wait_ms.map(|millis| millis as f64)),
            Some(waiting.to_string()),
        ];
        cells.map(|cell| cell.unwrap_or_else(|| "-".to_owned()))
    });
    let header = ["NOW", "CALLS/S", "FAILING", "LATENCY", "LONGEST WAIT", "WAITING UNSENT"];
    overview.routes.values().any(is_busy).then(|| plain_table(header, rows, 1..6))
}

/// Returns the table of each route's latest outage, newest first, or `None` if there has been no outage.
fn outage_table(overview: &Overview) -> Option<String> {
    let mut outages: Vec<_> = overview.routes.values().filter_map(|route| route.last_outage.as_ref()).collect();
    outages.sort_by(|one, other| other.began.cmp(&one.began));
    let rows = outages.iter().take(OUTAGES_SHOWN).map(|outage| {
        let cost = outage.cost;
        let lasted = age(&outage.began, outage.ended.as_ref().unwrap_or(&overview.time)).unwrap_or_default();
        let if_enforced = format!(" ({} if enforced)", cost.would_refuse);
        [
            outage.route.to_string(),
            outage.began.clone(),
            if outage.ended.is_some() { lasted } else { format!("{lasted} so far") },
            cost.failed.to_string(),
            cost.refused.to_string() + if outage.mode == Mode::Shadow { &if_enforced } else { "" },
            cost.in_doubt.to_string(),
            outage.reason.replace(is_control, " "),
        ]
    });
    let header = ["LAST OUTAGE", "BEGAN", "LASTED", "FAILED", "REFUSED", "IN DOUBT", "REASON"];
    (!outages.is_empty()).then(|| plain_table(header, rows, 2..6))
}

fn sidecar_notes(Overview { sidecar, time, .. }: &Overview) -> impl Iterator<Item = String> {
    let uptime = elapsed(&sidecar.started, time).filter(|&uptime| uptime < RECENT);
    let restart = sidecar.previous_run.zip(uptime).map(|(end, uptime)| {
        let cause = if end == RunEnd::Died { ", after a crash or a kill" } else { "" };
        format!("the sidecar restarted {} ago{cause}", roughly(uptime))
    });
    let failed_ago = sidecar.reload_failed.as_ref().and_then(|failed| age(failed, time));
    let reload = failed_ago
        .map(|age| format!("a reload failed {age} ago, so the file is not what is in force: the log says why"));
    restart.into_iter().chain(reload)
}

/// Returns notes on what is wrong with a route or delays its calls, even though its circuit may be closed.
fn notes(route: &RouteState) -> impl Iterator<Item = String> {
    let silence = match route.waiting {
        0 => "the gateway is silent".to_owned(),
        waiting => format!("the gateway is silent, with {} waiting", count(waiting as u64, "call")),
    };
    route
        .stopped
        .iter()
        .chain(&route.warnings)
        .cloned()
        .chain(route.silent.then_some(silence))
        .chain(open_tenants(route))
}

fn open_tenants(route: &RouteState) -> Option<String> {
    // The names are quoted and escaped, because they come from callers and could hold terminal control codes.
    let names: Vec<_> = route.tenants.iter().take(TENANTS_NAMED).map(|open| format!("{:?}", open.tenant)).collect();
    let list = format!("open for {}: {}", count(route.tenants.len() as u64, "tenant"), names.join(", "));
    match route.tenants.len() - names.len() {
        _ if names.is_empty() => None,
        0 => Some(list),
        more => Some(format!("{list} and {more} more")),
    }
}

fn warnings(journal: &JournalState) -> impl Iterator<Item = String> {
    let doubts = format!("{} in doubt: `breakerd doubts` lists them", count(journal.in_doubt as u64, "write"));
    let is_skewed = journal.clock_skew_ms.is_some_and(|skew| skew.unsigned_abs() >= LARGE_SKEW);
    let warnings = [
        (journal.in_doubt > 0, &*doubts),
        (journal.disk_failing, "the journal's disk is full or stalled"),
        (journal.fleet_connected == Some(false), "the fleet can't be reached, so this replica works alone"),
        (journal.fleet_may_evict, MAY_EVICT),
        (is_skewed, "this host's clock differs from Valkey's: check the time service on both"),
        (journal.gap, "the journal can't be sure that a key is new, so refusals are key_unchecked"),
    ];
    warnings.map(|(applies, warning)| applies.then(|| warning.to_owned())).into_iter().flatten()
}

fn fleet_table(fleet: &FleetState) -> String {
    let rows = fleet.replicas.iter().flat_map(|replica| {
        let connected = if replica.in_touch { "yes" } else { "no" };
        replica.status.routes.iter().map(move |(route, status)| {
            let state = format!("{}{}", status.state.name(), if status.forced { " (forced)" } else { "" });
            [&replica.name, connected, &replica.status.version, route, &state].map(|cell| cell.replace(is_control, " "))
        })
    });
    let mut table = plain_table(["REPLICA", "IN TOUCH", "VERSION", "ROUTE", "STATE"], rows, 0..0);
    for replica in fleet.replicas.iter().filter(|replica| replica.awaited || replica.status.routes.is_empty()) {
        let name = replica.name.replace(is_control, " ");
        if replica.awaited {
            table += &format!("\nthe fleet has a gap until {name} gives back its keys, or they expire, or accept-gap");
        } else {
            table += &format!("\n{name} has not reported its routes");
        }
    }
    if fleet.name.is_none() {
        table += "\nthis sidecar is in no fleet";
    } else if !fleet.connected {
        table += &format!("\nthe fleet can't be reached: {}", fleet.error.as_deref().unwrap_or("it doesn't answer"));
    }
    table
}

fn state(route: &RouteState) -> String {
    let note = match (route.hold_ends_in_ms, route.forced, route.mode) {
        (Some(millis), ..) => &format!(" (forced, {} left)", time_left(millis)),
        (None, true, _) => " (forced)",
        (None, false, Mode::Shadow) => " (shadow)",
        (None, false, Mode::Enforce) => "",
    };
    format!("{}{note}", route.state.name())
}

/// Returns the time between two of the sidecar's timestamps, in words. This machine's clock plays no part.
fn age(since: &str, now: &str) -> Option<String> {
    elapsed(since, now).map(roughly)
}

fn elapsed(since: &str, now: &str) -> Option<Duration> {
    Some(now.parse::<Timestamp>().ok()?.duration_since(since.parse().ok()?).try_into().unwrap_or_default())
}

fn next_probe(route: &RouteState) -> String {
    match route.retry_in_ms {
        Some(millis) if !route.forced => roughly(Duration::from_millis(millis)),
        None if route.state == State::HalfOpen => "next call".to_owned(),
        _ => "-".to_owned(),
    }
}
