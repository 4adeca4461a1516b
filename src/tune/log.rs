//! Reads an access log, wherever it was collected: out of order, prefixed, and mixed with other lines.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufRead, Read};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::calls::{Call, Calls, Kind};
use super::near_miss::NearMiss;
use crate::policy::breaker::Settings;
use crate::policy::health::CallOutcome;

/// No line of an access log is near this long, so the rest of a longer one is skipped unread.
const LONGEST_LINE: u64 = 16 << 10;
/// Looking for a cause parses a line again, so only this many are looked at.
const LINES_EXPLAINED: u64 = 10_000;
const LONGEST_CALL_MS: f32 = 365.0 * 86_400_000.0;
pub const MOST_FILES: usize = 1000;

#[derive(Default)]
pub struct Log {
    pub routes: BTreeMap<String, Calls>,
    /// One for each replica.
    pub files: Vec<File>,
}

#[derive(Default)]
pub struct File {
    pub name: String,
    pub routed: u64,
    /// Calls that matched no route.
    pub unrouted: u64,
    pub other_lines: u64,
    /// The number of the first of them.
    pub first_other_line: Option<u64>,
    /// The best explanation of any of them, with the first line that it fits.
    pub near_miss: Option<(NearMiss, u64)>,
}

#[derive(Deserialize)]
struct Line<'a> {
    time: Timestamp,
    #[serde(borrow)]
    route: Option<Cow<'a, str>>,
    duration_ms: f32,
    outcome: CallOutcome,
    status: Option<u16>,
    attempts: Option<u32>,
    waited_ms: Option<f32>,
    error: Option<String>,
    key_hash: Option<String>,
    tenant: Option<String>,
    /// The warning for an unheard write repeats its call's fields.
    level: Option<IgnoredAny>,
}

impl Log {
    /// Adds one replica's calls.
    pub fn read(&mut self, name: String, mut input: impl BufRead) -> io::Result<()> {
        let (mut file, mut line) = (File { name, ..File::default() }, Vec::new());
        for number in 1.. {
            line.clear();
            if input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? == 0 {
                break;
            }
            if line.len() as u64 == LONGEST_LINE && !line.ends_with(b"\n") {
                input.skip_until(b'\n')?;
            }
            if self.add(&line, &mut file).is_none() && !line.trim_ascii().is_empty() {
                file.other_lines += 1;
                file.first_other_line.get_or_insert(number);
                if file.other_lines <= LINES_EXPLAINED {
                    file.near_miss =
                        NearMiss::of(&line).map(|cause| (cause, number)).into_iter().chain(file.near_miss).min();
                }
            }
        }
        self.files.push(file);
        Ok(())
    }

    /// Once every file has been read.
    pub fn finish(&mut self, breakers: &BTreeMap<Arc<str>, Settings>) {
        self.routes.iter_mut().for_each(|(route, calls)| calls.finish(breakers.get(route.as_str())));
    }

    fn add(&mut self, text: &[u8], file: &mut File) -> Option<()> {
        // `docker compose logs` and `kubectl logs --prefix` put their own words first.
        let start = text.iter().position(|&byte| byte == b'{')?;
        let line: Line<'_> = serde_json::from_slice(&text[start..]).ok()?;
        if line.level.is_some() || !(0.0..=LONGEST_CALL_MS).contains(&line.duration_ms) {
            return None;
        }
        let Some(route) = &line.route else {
            file.unrouted += 1;
            return Some(());
        };
        let calls = match self.routes.get_mut(&**route) {
            Some(calls) => calls,
            // No route has such a name, and a terminal would obey it.
            None if route.contains(char::is_control) => return None,
            None => self.routes.entry(route.to_string()).or_default(),
        };
        calls.push(line.call(self.files.len() as u16));
        if line.error.as_deref() == Some("timeout") && line.outcome == CallOutcome::Failure {
            calls.timeout = calls.timeout.max(Some(Duration::from_secs_f32(line.duration_ms / 1000.0)));
        }
        file.routed += 1;
        Some(())
    }
}

impl Line<'_> {
    fn call(&self, replica: u16) -> Call {
        let (kind, outcome) = match (self.outcome, self.error.as_deref()) {
            (CallOutcome::Blocked, _) | (_, Some("circuit_open")) => (Kind::Blocked, CallOutcome::Ignored),
            // The last three stand in for another refusal, and keep its outcome.
            (CallOutcome::Failure, Some("connect_failed" | "duplicate" | "sent_before" | "key_unchecked")) => {
                (Kind::NotConnected, CallOutcome::Failure)
            }
            (_, Some("rate_limited" | "duplicate" | "sent_before" | "key_unchecked")) => {
                (Kind::Unsent, CallOutcome::Ignored)
            }
            (CallOutcome::Ignored, _) if self.attempts == Some(0) => (Kind::Unsent, CallOutcome::Ignored),
            (CallOutcome::Failure, None) if matches!(self.status, Some(200..300 | 402 | 422)) => {
                (Kind::GoodStatus, CallOutcome::Failure)
            }
            (outcome, _) => (Kind::Sent, outcome),
        };
        Call {
            micros: self.time.as_microsecond(),
            millis: self.duration_ms - self.waited_ms.unwrap_or(0.0).clamp(0.0, self.duration_ms),
            outcome,
            kind,
            replica,
            key: self.key_hash.as_deref().map(short_hash),
            tenant: self.tenant.as_deref().map(short_hash),
        }
    }
}

fn short_hash(text: &str) -> NonZeroU32 {
    let mut hasher = DefaultHasher::new();
    hasher.write(text.as_bytes());
    NonZeroU32::new(hasher.finish() as u32).unwrap_or(NonZeroU32::MIN)
}

impl File {
    /// Why it gave no call to replay.
    pub fn why_empty(&self) -> String {
        match (self.near_miss, self.unrouted, self.other_lines) {
            (Some((cause, line)), unrouted, _) if cause.hides_calls() || unrouted == 0 => {
                format!("line {line} {cause}")
            }
            (_, 0, 0) => "it is empty".to_owned(),
            (_, 0, _) => "no line is a call".to_owned(),
            _ => "none of its calls has a route".to_owned(),
        }
    }
}
