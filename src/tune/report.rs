//! What `tune` prints.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use comfy_table::{CellAlignment, Table, presets};

use super::advice::{Advice, LEAST_CALLS, Trial, Verdict};
use super::calls::{Call, Calls, Kind};
use super::incidents;
use super::log::{File, Log};
use super::replay::Replicas;
use crate::config::{breaker_keys, toml_key};
use crate::policy::breaker::Settings;
use crate::policy::health::CallOutcome;
use crate::units::{count, roughly};

const TIMELINE_WIDTH: usize = 60;
const INCIDENTS_SHOWN: usize = 8;

pub struct Study<'a> {
    pub route: &'a str,
    pub calls: &'a Calls,
    /// The route is in the configuration, so its present settings are known.
    pub configured: bool,
    pub advice: Option<Advice>,
}

pub struct Report<'a> {
    pub log: &'a Log,
    pub replicas: Replicas,
    pub studies: Vec<Study<'a>>,
}

impl Report<'_> {
    pub fn summary(&self) -> String {
        let calls = self.studies.iter().map(|study| study.calls.all().len() as u64).sum();
        let mut summary = format!("Read {} on {}.", count(calls, "call"), count(self.studies.len() as u64, "route"));
        match &self.log.files[..] {
            [only] => summary += &left_out(only),
            files => {
                for file in files {
                    summary += &format!("\n  {}: {}.{}", file.name, count(file.routed, "call"), left_out(file));
                }
            }
        }
        summary
    }

    /// The settings to use on every route that has enough calls to tell.
    pub fn toml(&self) -> String {
        self.studies
            .iter()
            .map(|study| format!("# {}\n{}", study.conclusion(), study.table()))
            .collect::<Vec<_>>()
            .join("\n")
    }
}

fn left_out(file: &File) -> String {
    let mut text = String::new();
    if file.unrouted > 0 {
        text += &format!(" Left out {} that matched no route.", count(file.unrouted, "call"));
    }
    if let Some(first) = file.first_other_line {
        text += &format!(" Skipped {} (the first is line {first}).", count(file.other_lines, "other line"));
    }
    if let Some((cause, line)) = file.near_miss.filter(|(cause, _)| cause.hides_calls()) {
        text += &format!(" Line {line} {cause}.");
    }
    text
}

impl Display for Report<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        writeln!(out, "{}", self.summary())?;
        writeln!(
            out,
            "A doomed call was let through and failed. A refused call was blocked and would have succeeded."
        )?;
        match self.replicas {
            Replicas { count: 1, .. } => {
                writeln!(out, "The log is replayed as one replica. For several, give a file for each.")
            }
            Replicas { count, is_fleet: true } => writeln!(out, "The logs are replayed as a fleet of {count}."),
            Replicas { count, .. } => {
                writeln!(out, "The logs are replayed as {count} separate replicas. For a fleet, add --fleet.")
            }
        }?;
        self.studies.iter().try_for_each(|study| write!(out, "\n{study}"))?;
        writeln!(out, "\nConclusion\n")?;
        for study in &self.studies {
            writeln!(out, "# {}", study.conclusion())?;
            let changes =
                |advice: &&Advice| matches!(advice.verdict, Verdict::CandidateIsBest | Verdict::DefaultsAreBetter);
            if study.advice.as_ref().filter(changes).is_some() {
                writeln!(out, "{}", study.table())?;
            }
        }
        Ok(())
    }
}

impl Study<'_> {
    fn conclusion(&self) -> String {
        let sentence =
            match (self.advice.as_ref().map(|advice| advice.verdict), incidents::find(self.calls.all()).len()) {
                (None, _) => format!("too little data: it takes {LEAST_CALLS} calls that succeeded or failed"),
                (Some(Verdict::DefaultsAreAsGood), 0) => {
                    "the defaults are as good, though no incident has tested them".into()
                }
                (Some(Verdict::DefaultsAreAsGood), _) => {
                    "the defaults are as good: nothing that was tried is clearly better".into()
                }
                (Some(Verdict::TooFewIncidents), _) => {
                    "the defaults are as good as this log can show: too few incidents to trust a candidate".into()
                }
                (Some(Verdict::DefaultsAreBetter), _) => {
                    "the defaults would have done better than the present settings".into()
                }
                (Some(Verdict::PresentIsBest), _) => {
                    "keep the present settings: they did better than the defaults".into()
                }
                (Some(Verdict::CandidateIsBest), incidents) => {
                    format!("these would have done best, on the evidence of {}", count(incidents as u64, "incident"))
                }
            };
        format!("{}: {sentence}", toml_key(self.route))
    }

    /// With every tuned key, so that it means the same whatever `[defaults.breaker]` holds.
    fn table(&self) -> String {
        let Some(advice) = &self.advice else { return String::new() };
        // These are not tuned, and their defaults written here would undo a team's own in `[defaults.breaker]`.
        let keys = breaker_keys(advice.recommended()).into_iter().zip(breaker_keys(&Settings::default()));
        let keys = keys.filter(|(key, usual)| {
            key != usual || !matches!(key.0, "mode" | "failure_statuses" | "wait_on_silence" | "shared")
        });
        let keys: Vec<_> = keys.map(|((key, value), _)| format!("{key} = {value}\n")).collect();
        format!("[routes.{}.breaker]\n{}", toml_key(self.route), keys.concat())
    }

    fn traffic(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let calls = self.calls.all();
        let (seen, span) = (Seen::among(calls), span(calls));
        write!(out, "  traffic    {} over {}", count(calls.len() as u64, "call"), roughly(span))?;
        match calls.len() as f64 / span.as_secs_f64() {
            _ if span.is_zero() => writeln!(out)?,
            rate if rate >= 1.0 => writeln!(out, ", {rate:.1} a second")?,
            rate if rate >= 1.0 / 60.0 => writeln!(out, ", {:.1} a minute", rate * 60.0)?,
            rate => writeln!(out, ", {:.1} a day", rate * 86_400.0)?,
        }
        writeln!(out, "  failures   {} ({:.2}%)", seen.failures, 100.0 * seen.share())?;
        match calls.iter().filter(|call| call.kind == Kind::Unsent).count() {
            0 => {}
            unsent => {
                writeln!(out, "  unsent     {unsent} ended in breakerd, not by the circuit, and are not replayed")?
            }
        }
        if let Some([median, p99, most]) = percentiles(calls, CallOutcome::Success, [0.5, 0.99, 1.0]) {
            writeln!(out, "  successes  median {median}, p99 {p99}, slowest {most}")?;
        }
        Ok(())
    }

    fn timeline(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let calls = self.calls.all();
        let step = span(calls).as_micros() / TIMELINE_WIDTH as u128 + 1;
        let mut columns = [Seen::default(); TIMELINE_WIDTH];
        calls.iter().for_each(|call| columns[(call.since(&calls[0]).as_micros() / step) as usize].add(call));
        let busiest = columns.iter().map(|seen| seen.calls).max().unwrap_or(1) as f64;
        let mut row = |name: &str, height: &dyn Fn(&Seen) -> f64| {
            let bar =
                |seen| [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][((height(seen) * 8.0).ceil() as usize).min(8)];
            writeln!(out, "  {name:<10} |{}|", columns.iter().map(bar).collect::<String>())
        };
        row("calls", &|seen| seen.calls as f64 / busiest)?;
        row("% failed", &Seen::share)?;
        if columns.iter().any(|seen| seen.blocked > 0) {
            row("% blocked", &|seen| seen.blocked as f64 / seen.calls.max(1) as f64)?;
        }
        writeln!(out, "{:13}{:<31}{:>31}", "", time(&calls[0]), time(&calls[calls.len() - 1]))
    }

    fn incidents(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let mut found = incidents::find(self.calls.all());
        let total = found.len();
        let more = if total > INCIDENTS_SHOWN { format!(", the largest {INCIDENTS_SHOWN}") } else { String::new() };
        writeln!(out, "  {}{more}", count(total as u64, "incident"))?;
        found.sort_by_key(|calls| std::cmp::Reverse(calls.len()));
        found.truncate(INCIDENTS_SHOWN);
        found.sort_by_key(|calls| calls[0].time());
        for calls in found {
            let Seen { successes, failures, blocked, .. } = Seen::among(calls);
            write!(
                out,
                "    {} for {}: {failures} of {} calls failed",
                time(&calls[0]),
                roughly(span(calls)),
                successes + failures
            )?;
            if let Some([median]) = percentiles(calls, CallOutcome::Failure, [0.5]) {
                write!(out, ", typically after {median}")?;
            }
            writeln!(out, "{}", if blocked > 0 { format!("; {blocked} more were blocked") } else { String::new() })?;
        }
        Ok(())
    }

    fn costs(&self, out: &mut Formatter<'_>, advice: &Advice) -> fmt::Result {
        let mut table = Table::new();
        table.load_style(presets::NOTHING).set_header(["settings", "doomed", "refused", "opened"]);
        let mut row = |name: String, Trial { cost, .. }: &Trial| {
            let cell = |calls: u64, guessed| {
                if guessed > 0 { format!("{calls} ({guessed} guessed)") } else { calls.to_string() }
            };
            let (doomed, refused) = (cell(cost.doomed, cost.guessed_doomed), cell(cost.refused, cost.guessed_refused));
            table.add_row([name, doomed, refused, cost.openings.to_string()]);
        };
        if self.configured {
            row("present".to_owned(), &advice.present);
        }
        row("defaults".to_owned(), &advice.defaults);
        for trial in &advice.candidates {
            let keys = breaker_keys(&trial.settings).into_iter().zip(breaker_keys(&advice.defaults.settings));
            let changed = keys.filter(|(new, usual)| new != usual && new.0 != "max_cooldown");
            row(changed.map(|((key, value), _)| format!("{key} = {value}")).collect::<Vec<_>>().join(", "), trial);
        }
        table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        table.lines().try_for_each(|line| writeln!(out, " {}", line.trim_end()))
    }
}

impl Display for Study<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let note = if self.configured { "" } else { " (its present settings are unknown: see --config)" };
        writeln!(out, "Route {}{note}\n", toml_key(self.route))?;
        self.traffic(out)?;
        let Some(advice) = &self.advice else { return Ok(()) };
        for part in [Self::timeline, Self::incidents] {
            writeln!(out)?;
            part(self, out)?;
        }
        writeln!(out)?;
        self.costs(out, advice)?;
        if advice.present.cost.delayed > 0 {
            let settings = if self.configured { "present settings" } else { "defaults" };
            let delayed = count(advice.present.cost.delayed, "call");
            writeln!(
                out,
                "\n  With the {settings}, {delayed} would have waited over 0.25 s on a silence before being sent."
            )?;
        }
        match Seen::among(self.calls.all()).blocked {
            0 => Ok(()),
            blocked => writeln!(
                out,
                "\n  A blocked call has no outcome, and this log has {blocked}. Each is guessed to have ended like the nearest\n  \
                 call that was made. A log taken with mode = \"shadow\" needs no guesses."
            ),
        }
    }
}

/// What the log itself says, with no guess in it.
#[derive(Clone, Copy, Default)]
struct Seen {
    calls: u64,
    successes: u64,
    failures: u64,
    blocked: u64,
}

impl Seen {
    fn among(calls: &[Call]) -> Self {
        let mut seen = Self::default();
        calls.iter().for_each(|call| seen.add(call));
        seen
    }

    fn add(&mut self, call: &Call) {
        self.calls += 1;
        match call.outcome {
            _ if call.is_guessed() => self.blocked += 1,
            CallOutcome::Success => self.successes += 1,
            CallOutcome::Failure => self.failures += 1,
            CallOutcome::Ignored | CallOutcome::Blocked => {}
        }
    }

    fn share(&self) -> f64 {
        self.failures as f64 / (self.successes + self.failures).max(1) as f64
    }
}

fn percentiles<const N: usize>(calls: &[Call], outcome: CallOutcome, shares: [f64; N]) -> Option<[String; N]> {
    let mut millis: Vec<f32> =
        calls.iter().filter(|call| !call.is_guessed() && call.outcome == outcome).map(|call| call.millis).collect();
    millis.sort_unstable_by(f32::total_cmp);
    let last = millis.len().checked_sub(1)?;
    Some(shares.map(|share| roughly(Duration::from_secs_f32(millis[(last as f64 * share).round() as usize] / 1000.0))))
}

fn span(calls: &[Call]) -> Duration {
    calls.first().zip(calls.last()).map_or(Duration::ZERO, |(first, last)| last.since(first))
}

fn time(call: &Call) -> String {
    format!("{:.0}", call.time())
}
