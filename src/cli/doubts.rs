//! `breakerd doubts` and `breakerd resolve`, which list the writes in doubt and take them off the list.

use std::io::{self, Write};

use hyper::Method;
use serde_json::Value;

use super::client::{self, AdminUrl};
use super::output::{Failure, is_control, plain_table, say};
use crate::admin::{DoubtList, ResolvedDoubt};
use crate::units;

/// The CSV's header. Each column is named after the field of a doubt's JSON that fills it.
const CSV_HEADER: &str = "id,time,route,replica,method,cause,key_hash,reference,tenant,trace_id,upstream_request_id,\
                          status,attempts,last_ended,got_2xx";
const TABLE: [&str; 9] = ["id", "time", "route", "cause", "status", "attempts", "reference", "tenant", "key_hash"];

#[derive(clap::Args)]
#[command(after_help = client::TOKEN_HELP)]
pub struct DoubtsArgs {
    /// Only those of the last so long, as in 24h, or since a time in RFC 3339
    #[arg(long, value_name = "DURATION", value_parser = parse_since)]
    since: Option<String>,
    /// Only those of this route
    #[arg(long, value_name = "NAME")]
    route: Option<String>,
    /// Print JSON
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print CSV, for a spreadsheet
    #[arg(long)]
    csv: bool,
    #[command(flatten)]
    admin: AdminUrl,
}

/// Checks the value of `--since`. The value stays text, because a duration must be counted back on the sidecar's clock.
fn parse_since(typed: &str) -> Result<String, String> {
    if typed.parse::<jiff::Timestamp>().is_err() {
        units::parse_duration(typed)
            .map_err(|cause| format!("{cause}; or give a time with its offset, such as 2027-03-07T02:00:00Z"))?;
    }
    Ok(typed.to_owned())
}

pub async fn list(args: DoubtsArgs) -> Result<(), Failure> {
    let sidecar = args.admin.authorized_client().await?;
    let mut all = DoubtList { doubts: Vec::new(), next: None, is_current: true };
    loop {
        let after = all.next.map(|id| id.to_string());
        let query = [("since", args.since.clone()), ("route", args.route.clone()), ("after", after)];
        let page: DoubtList = sidecar.call(Method::GET, "/internal/doubts", &query).await?;
        all.doubts.extend(page.doubts);
        all.is_current &= page.is_current;
        all.next = page.next;
        if all.next.is_none() {
            break;
        }
    }
    if !all.is_current {
        let _ = writeln!(io::stderr(), "warning: the fleet could not be reached, so other replicas may have more");
    }
    let doubts = all.doubts.iter().map(|doubt| serde_json::json!(doubt));
    if args.json {
        say(serde_json::to_string(&all).map_err(Failure::new)?)
    } else if args.csv {
        say(csv(doubts).map_err(Failure::new)?.trim_end_matches('\n'))
    } else if all.doubts.is_empty() {
        say("no write is in doubt")
    } else {
        let header = TABLE.map(|column| column.replace('_', " ").to_uppercase());
        say(plain_table(header, doubts.map(|doubt| TABLE.map(|column| cell(&doubt[column]))), 0..0))
    }
}

/// Returns a field as text that is safe for a terminal, with its control characters replaced. `--json` keeps the
/// original.
fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.replace(is_control, "\u{fffd}"),
        other => other.to_string(),
    }
}

fn csv(doubts: impl Iterator<Item = Value>) -> Result<String, Box<dyn std::error::Error>> {
    let mut sheet = csv::Writer::from_writer(Vec::new());
    sheet.write_record(CSV_HEADER.split(','))?;
    for doubt in doubts {
        sheet.write_record(CSV_HEADER.split(',').map(|column| as_text(cell(&doubt[column]))))?;
    }
    Ok(String::from_utf8(sheet.into_inner()?)?)
}

/// Puts an apostrophe before a cell that a spreadsheet would misread. A spreadsheet would run a formula, round a long
/// number or drop its zeros, and take `12/2026` for a date.
fn as_text(cell: String) -> String {
    let text = cell.trim();
    let is_formula = text.starts_with(['=', '+', '-', '@', '\'', '＝', '＋', '－', '＠']);
    let is_short_integer = cell.len() <= 11 && cell.parse::<u64>().is_ok_and(|number| number.to_string() == cell);
    let is_figure = text.contains(|letter: char| letter.is_ascii_digit())
        && (!text.contains(char::is_alphabetic) || text.parse::<f64>().is_ok());
    let is_boolean = text.to_ascii_lowercase().parse::<bool>().is_ok();
    if is_formula || is_boolean || is_figure && !is_short_integer { format!("'{cell}") } else { cell }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Verdict {
    /// The gateway has the payment
    Made,
    /// It doesn't, so its key may be sent again
    #[value(alias = "not_made")]
    NotMade,
}

#[derive(clap::Args)]
#[command(after_help = client::TOKEN_HELP)]
pub struct ResolveArgs {
    /// As `breakerd doubts` lists them
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
    /// What the gateway says became of them
    #[arg(long = "as", value_name = "VERDICT")]
    verdict: Verdict,
    /// Refuse if a write doesn't have this many attempts, as when it was sent again after you listed it
    #[arg(long, value_name = "COUNT")]
    attempts: Option<u64>,
    #[command(flatten)]
    admin: AdminUrl,
}

/// Resolves each write in turn. A failure is reported at the end, and doesn't stop the others.
pub async fn resolve(args: ResolveArgs) -> Result<(), Failure> {
    let sidecar = args.admin.authorized_client().await?;
    let verdict = if let Verdict::Made = args.verdict { "made" } else { "not_made" };
    let mut failures = Vec::new();
    for id in &args.ids {
        let path = format!("/internal/doubts/{}/resolve", client::segment(id.trim_start_matches('\'')));
        let query = [("as", Some(verdict.to_owned())), ("attempts", args.attempts.map(|count| count.to_string()))];
        match sidecar.call::<ResolvedDoubt>(Method::POST, &path, &query).await {
            Ok(resolved) => say(format_args!("{} is resolved as {}", resolved.id, resolved.verdict.replace('_', " ")))?,
            Err(Failure { message, .. }) => failures.push(format!("{}: {message}", id.escape_debug())),
        }
    }
    if failures.is_empty() { Ok(()) } else { Err(Failure::new(failures.join("\nerror: "))) }
}
