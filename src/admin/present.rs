//! How a route is doing now, and the trouble that its circuit's state doesn't show. The page and `status` both say this.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::clock;
use crate::policy::breaker::State;
use crate::route::{Route, View};
use crate::telemetry::history::{CallCounts, Counter, History, SAMPLE_EVERY};
use crate::units::{self, count};

const MINUTE: u64 = 60;
/// One or two may be chance.
const FEWEST: u64 = 3;
/// The present is short, so it takes more to start a warning that the minute doesn't bear out yet.
const FEWEST_IN_PRESENT: u64 = 10;
/// A warning ends before its minute does once this many calls in the present have been free of its trouble.
const ALL_CLEAR: u64 = 20;
/// For a route with no `slow_call`.
const LONG_WAIT: Duration = Duration::from_secs(10);

/// A kind of trouble: `counter` has reached `fewest`, and `percent` of `among`.
struct Trouble {
    counter: Counter,
    among: fn(&CallCounts) -> u64,
    noun: &'static str,
    fewest: u64,
    percent: u64,
    what: &'static str,
}

const FAILING: Trouble =
    Trouble { counter: Counter::Failure, among: judged, noun: "call", fewest: FEWEST, percent: 20, what: "failed" };
const REFUSALS: [Trouble; 4] = [
    Trouble {
        counter: Counter::Overloaded,
        among: CallCounts::calls,
        noun: "call",
        fewest: 1,
        percent: 0,
        what: "were refused as overloaded",
    },
    Trouble {
        counter: Counter::RateLimited,
        among: CallCounts::calls,
        noun: "call",
        fewest: 1,
        percent: 5,
        what: "were refused by rate_limit",
    },
    Trouble {
        counter: Counter::Throttled,
        among: answers,
        noun: "answer",
        fewest: FEWEST,
        percent: 20,
        what: "were 429 (the gateway's rate limit)",
    },
    Trouble {
        counter: Counter::Denied,
        among: answers,
        noun: "answer",
        fewest: FEWEST,
        percent: 50,
        what: "were 401 or 403 (credentials refused)",
    },
];

/// Over the last five to ten seconds.
#[derive(Default, Serialize, Deserialize)]
pub struct Present {
    pub calls_per_second: f64,
    /// Of the calls that succeeded or failed. `None` if there were none.
    pub failure_share: Option<f64>,
    /// The mean of the calls that ended.
    pub latency_ms: Option<f64>,
    /// Of those that have not.
    pub longest_wait_ms: Option<u64>,
}

pub fn assess(route: &Route, view: &View, history: &History) -> (Present, Vec<String>) {
    let (now, (overdue, longest_wait)) = (route.live.present(), route.live.overdue());
    let present = Present {
        calls_per_second: (now.calls() as f64 / history.present_span().as_secs_f64() * 100.0).round() / 100.0,
        failure_share: (judged(&now) > 0).then(|| f64::from(now[Counter::Failure]) / judged(&now) as f64),
        latency_ms: now.mean_latency_ms(),
        longest_wait_ms: longest_wait.map(|wait| wait.as_millis() as u64),
    };
    // A bucket that memory has made wider than the minute would bring in older calls.
    let buckets = route.live.buckets(MINUTE).into_iter().filter(|bucket| bucket.end() - bucket.start() <= MINUTE);
    let minute = buckets.fold(CallCounts::default(), |sum, bucket| sum + bucket.counts);
    let minute = if minute.calls() < now.calls() { now } else { minute };

    let failures = match view.state {
        State::Open | State::HalfOpen => None,
        // The breaker's own window leaves out the failures of an outage that is over, and those of an open tenant.
        State::Closed if !view.is_held && (!view.open_tenants.is_empty() || follows_outage(route, history)) => {
            FAILING.tell(view.window.1, view.window.0, &units::duration(route.config.breaker.window))
        }
        State::Closed => FAILING.warning(&minute, &now),
    };
    let refusals = REFUSALS.iter().filter_map(|trouble| trouble.warning(&minute, &now));
    let has_waited_long = longest_wait >= Some(view.thresholds.slow_call.unwrap_or(LONG_WAIT));
    let hang = (overdue as u64 >= FEWEST && has_waited_long && now[Counter::Success] == 0)
        .then(|| format!("{overdue} calls are overdue, and none is succeeding"));
    (present, failures.into_iter().chain(refusals).chain(hang).collect())
}

fn follows_outage(route: &Route, history: &History) -> bool {
    let ended = history.outages.lock().of(&route.config.name).next_back().and_then(|outage| outage.ended);
    ended.is_some_and(|ended| ended / 1000 + MINUTE + SAMPLE_EVERY >= clock::unix_millis() / 1000)
}

impl Trouble {
    fn warning(&self, minute: &CallCounts, now: &CallCounts) -> Option<String> {
        let over = |counts: &CallCounts, span| self.tell(counts[self.counter].into(), (self.among)(counts), span);
        match u64::from(now[self.counter]) {
            0 if (self.among)(now) >= ALL_CLEAR => None,
            ..FEWEST_IN_PRESENT => over(minute, "minute"),
            _ => over(minute, "minute").or_else(|| over(now, "few seconds")),
        }
    }

    fn tell(&self, some: u64, all: u64, span: &str) -> Option<String> {
        (some >= self.fewest && some * 100 >= all * self.percent)
            .then(|| format!("{some} of {} in the last {span} {}", count(all, self.noun), self.what))
    }
}

fn judged(counts: &CallCounts) -> u64 {
    u64::from(counts[Counter::Success]) + u64::from(counts[Counter::Failure])
}

fn answers(counts: &CallCounts) -> u64 {
    counts[Counter::Answers].into()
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
