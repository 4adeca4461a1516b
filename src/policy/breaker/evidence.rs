//! The results counted since the circuit last closed, and the two rules that open it on them: `consecutive_failures`
//! and `failure_rate`.

use super::{Auto, Reason, RecentResults, Settings};
use crate::policy::Moment;
use crate::policy::health::CallOutcome;
use crate::policy::window::{Window, WindowCounts};

#[derive(Debug)]
pub struct Evidence {
    /// The failures since the last success, in the order in which results arrived.
    pub failures_in_a_row: u32,
    /// The recent calls, and as its `events` the failures among them.
    pub window: Window,
    /// How many calls have been admitted and have no result yet.
    pub waiting: u64,
    /// The highest number of any call that has succeeded or failed.
    latest: u64,
}

impl Evidence {
    pub fn new(settings: &Settings) -> Self {
        Self { failures_in_a_row: 0, window: Window::new(settings.window), waiting: 0, latest: 0 }
    }

    pub fn count(&mut self, number: u64, outcome: CallOutcome, now: Moment) {
        self.waiting = self.waiting.saturating_sub(1);
        if let CallOutcome::Success | CallOutcome::Failure = outcome {
            self.latest = self.latest.max(number);
            let failed = outcome == CallOutcome::Failure;
            self.failures_in_a_row = if failed { self.failures_in_a_row.saturating_add(1) } else { 0 };
            self.window.add(WindowCounts { calls: 1, events: failed.into() }, now);
        }
    }

    /// Records another failure of a key that failed recently, and returns any reason to open the circuit. Only a fixed
    /// `consecutive_failures` counts such a failure.
    pub fn count_repeat(&mut self, settings: &Settings) -> Option<Reason> {
        self.waiting = self.waiting.saturating_sub(1);
        let Auto::Exactly(limit) = settings.consecutive_failures else { return None };
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        self.too_long_a_run(limit)
    }

    /// Returns a reason to open the circuit if the failures in a row have reached a fixed `consecutive_failures`.
    pub fn too_long_a_run(&self, limit: u32) -> Option<Reason> {
        let failures = self.failures_in_a_row;
        (failures >= limit).then_some(Reason::FailuresInARow { failures, usual_share: None })
    }

    /// Returns a reason to open the circuit if the window has `min_calls` calls, and `failure_rate` of them failed.
    pub fn too_high_a_rate(&mut self, settings: &Settings, results: &RecentResults, now: Moment) -> Option<Reason> {
        let threshold = settings.failure_rate?;
        let WindowCounts { calls, events: failures } = self.window.total(now);
        let reaches = |calls| failures as f64 / calls as f64 >= threshold;
        if calls < settings.min_calls.into() || !reaches(calls) {
            return None;
        }
        // Where successes are slow, the first results are all quick failures. So the calls that are still in flight,
        // although a later call has finished, count here as not failed.
        let calls = calls + self.waiting.saturating_sub(results.waiting_after(self.latest));
        reaches(calls).then_some(Reason::FailureRate { failures, calls, window: settings.window })
    }
}
