//! Works out how a route is doing now, and warns of trouble that its circuit's state doesn't show. The status page and
//! `breakerd status` both display the result. "The present" means the last five to ten seconds.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::clock;
use crate::journal::Journal;
use crate::policy::breaker::State;
use crate::route::{CircuitSnapshot, Route};
use crate::telemetry::history::{CallCounts, Counter, History, SAMPLE_EVERY};
use crate::units::{self, count};

const MINUTE: u64 = 60;
/// A warning needs this many bad calls, because one or two may be chance.
const MIN_COUNT: u64 = 3;
/// A warning that rests on the present alone, and not on the whole minute, needs this many bad calls.
const MIN_COUNT_IN_PRESENT: u64 = 10;
/// A warning ends early if the present has this many calls, and none of them had the trouble.
const ALL_CLEAR: u64 = 20;
/// A wait counts as long after this time, unless the route has a `slow_call`.
const LONG_WAIT: Duration = Duration::from_secs(10);

/// A kind of trouble that is worth a warning. It is detected by the share that one counter has in a total.
struct Trouble {
    counter: Counter,
    total: fn(&CallCounts) -> u64,
    /// This names what `total` counts.
    noun: &'static str,
    min_count: u64,
    min_percent: u64,
    /// The warning ends with these words.
    predicate: &'static str,
}

const FAILING: Trouble = Trouble {
    counter: Counter::Failure,
    total: judged,
    noun: "call",
    min_count: MIN_COUNT,
    min_percent: 20,
    predicate: "failed",
};
const OVERLOADED: Trouble = Trouble {
    counter: Counter::Overloaded,
    total: CallCounts::calls,
    noun: "call",
    min_count: 1,
    min_percent: 0,
    predicate: "were refused as overloaded",
};
const RATE_LIMITED: Trouble =
    Trouble { counter: Counter::RateLimited, min_percent: 5, predicate: "were refused by rate_limit", ..OVERLOADED };
const THROTTLED: Trouble = Trouble {
    counter: Counter::Throttled,
    total: |counts| counts[Counter::Answers].into(),
    noun: "answer",
    min_count: MIN_COUNT,
    min_percent: 20,
    predicate: "were 429 (the gateway's rate limit)",
};
const DENIED: Trouble = Trouble {
    counter: Counter::Denied,
    min_percent: 50,
    predicate: "were 401 or 403 (credentials refused)",
    ..THROTTLED
};

/// A route's traffic over the last five to ten seconds.
#[derive(Default, Serialize, Deserialize)]
pub struct PresentStats {
    pub calls_per_second: f64,
    /// This is the share of failures among the calls that succeeded or failed, or `None` if there were no such calls.
    pub failure_share: Option<f64>,
    /// This is the mean latency of the calls that ended.
    pub latency_ms: Option<f64>,
    /// This is the longest wait among the calls that are still in flight.
    pub longest_wait_ms: Option<u64>,
}

/// Returns a route's present traffic, and the warnings that apply to the route.
pub fn assess(route: &Route, circuit: &CircuitSnapshot, history: &History) -> (PresentStats, Vec<String>) {
    let now = route.live.present();
    let (overdue, longest_wait) = route.live.overdue();
    let present = PresentStats {
        calls_per_second: (now.calls() as f64 / history.present_span().as_secs_f64() * 100.0).round() / 100.0,
        failure_share: (judged(&now) > 0).then(|| f64::from(now[Counter::Failure]) / judged(&now) as f64),
        latency_ms: now.mean_latency_ms(),
        longest_wait_ms: longest_wait.map(|wait| wait.as_millis() as u64),
    };
    // The history merges buckets to save memory. One that is wider than a minute would bring in older calls.
    let buckets = route.live.buckets(MINUTE).into_iter().filter(|bucket| bucket.end() - bucket.start() <= MINUTE);
    let minute = buckets.fold(CallCounts::default(), |sum, bucket| sum + bucket.counts);
    let minute = if minute.calls() < now.calls() { now } else { minute };

    let failures = match circuit.state {
        State::Open | State::HalfOpen => None,
        // The breaker's own window leaves out the failures of an outage that is over, and those of an open tenant.
        State::Closed if !circuit.is_held && (!circuit.open_tenants.is_empty() || follows_outage(route, history)) => {
            let span = units::duration(route.config.breaker.window);
            FAILING.describe(circuit.window.failures, circuit.window.calls, &span)
        }
        State::Closed => FAILING.warning(&minute, &now),
    };
    let refusals =
        [OVERLOADED, RATE_LIMITED, THROTTLED, DENIED].iter().filter_map(|trouble| trouble.warning(&minute, &now));
    let has_waited_long = longest_wait >= Some(circuit.thresholds.slow_call.unwrap_or(LONG_WAIT));
    let hang = (overdue as u64 >= MIN_COUNT && has_waited_long && now[Counter::Success] == 0)
        .then(|| format!("{overdue} calls are overdue, and none is succeeding"));
    (present, failures.into_iter().chain(refusals).chain(hang).collect())
}

/// Returns how many POSTs in a row the route's reconcile handler has failed, or zero if nothing waits for it any more.
pub fn handler_failures(route: &Route, journal: &Journal) -> u64 {
    let failures = route.live.counters.failed_checks_in_a_row.get();
    let is_needed = || journal.has_work_for_handler(&(route.config.name.clone(), route.upstream_hash));
    if failures > 0 && route.config.reconcile.is_some() && is_needed() { failures } else { 0 }
}

pub fn handler_warning(route: &Route, journal: &Journal) -> Option<String> {
    let failures = handler_failures(route, journal);
    (failures >= MIN_COUNT)
        .then(|| format!("the reconcile handler has failed {failures} times in a row (a doubt's last check says how)"))
}

/// Returns whether the last minute's counts may include calls from an outage that has ended.
fn follows_outage(route: &Route, history: &History) -> bool {
    let ended = history.outages.lock().of(&route.config.name).next_back().and_then(|outage| outage.ended);
    ended.is_some_and(|ended| ended / 1000 + MINUTE + SAMPLE_EVERY >= clock::unix_millis() / 1000)
}

impl Trouble {
    /// Returns the warning for this trouble, if the counts of the last minute or of the present call for one.
    fn warning(&self, minute: &CallCounts, now: &CallCounts) -> Option<String> {
        let over = |counts: &CallCounts, span| self.describe(counts[self.counter].into(), (self.total)(counts), span);
        match u64::from(now[self.counter]) {
            0 if (self.total)(now) >= ALL_CLEAR => None,
            ..MIN_COUNT_IN_PRESENT => over(minute, "minute"),
            _ => over(minute, "minute").or_else(|| over(now, "few seconds")),
        }
    }

    /// Returns the warning's text, if `affected` reaches both thresholds.
    fn describe(&self, affected: u64, total: u64, span: &str) -> Option<String> {
        (affected >= self.min_count && affected * 100 >= total * self.min_percent)
            .then(|| format!("{affected} of {} in the last {span} {}", count(total, self.noun), self.predicate))
    }
}

/// Counts the calls that the breaker judged as a success or a failure.
fn judged(counts: &CallCounts) -> u64 {
    u64::from(counts[Counter::Success]) + u64::from(counts[Counter::Failure])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::health::CallOutcome;
    use crate::telemetry::Counters;
    use crate::telemetry::history::Samples;

    fn calls(failures: u64, successes: u64) -> CallCounts {
        let counters = Counters::default();
        counters.calls[CallOutcome::Failure as usize].add(failures);
        counters.calls[CallOutcome::Success as usize].add(successes);
        Samples::default().present(&counters)
    }

    #[test]
    fn on_a_busy_route_a_warning_starts_and_ends_with_the_present() {
        let starting = FAILING.warning(&calls(50, 950), &calls(50, 50));
        assert_eq!(starting.as_deref(), Some("50 of 100 calls in the last few seconds failed"));
        assert_eq!(FAILING.warning(&calls(400, 600), &calls(0, 100)), None);
    }

    #[test]
    fn on_a_quiet_route_it_takes_the_minute_and_more_than_chance() {
        let lasting = FAILING.warning(&calls(6, 6), &calls(0, 1));
        assert_eq!(lasting.as_deref(), Some("6 of 12 calls in the last minute failed"));
        assert_eq!(FAILING.warning(&calls(2, 1), &calls(2, 0)), None);
        assert_eq!(FAILING.warning(&calls(3, 97), &calls(3, 7)), None);
    }
}
