//! What the closed state has seen, and whether it is enough to open on.

use super::history::{History, Run, SHORTEST_RUN};
use super::{Auto, Reason, Settings, Traffic};
use crate::policy::Moment;
use crate::policy::health::CallOutcome;
use crate::policy::window::{Counts, Window};

#[derive(Debug)]
pub struct Evidence {
    /// In the order of results.
    pub failures_in_a_row: u32,
    pub window: Window,
    /// Calls that were admitted and have no result yet.
    pub waiting: u64,
    /// The number of the latest call to have a result.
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
            self.window.add(Counts { calls: 1, events: failed.into() }, now);
        }
    }

    /// Only a set `consecutive_failures` counts a repeat.
    pub fn count_repeat(&mut self, settings: &Settings) -> Option<Reason> {
        self.waiting = self.waiting.saturating_sub(1);
        let Auto::Exactly(limit) = settings.consecutive_failures else { return None };
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        let failures = self.failures_in_a_row;
        (failures >= limit).then_some(Reason::FailuresInARow { failures, usual_share: None })
    }

    pub fn too_long_a_run(
        &self,
        number: u64,
        settings: &Settings,
        history: &mut History,
        traffic: &Traffic,
    ) -> Option<Reason> {
        match settings.consecutive_failures {
            Auto::Exactly(failures) => (self.failures_in_a_row >= failures)
                .then_some(Reason::FailuresInARow { failures: self.failures_in_a_row, usual_share: None }),
            Auto::Fitted => history.judge(number, traffic.rate()).map(|Run { failures, usual_share }| {
                let usual_share = Some(usual_share).filter(|&share| failures > SHORTEST_RUN && share >= 0.005);
                Reason::FailuresInARow { failures, usual_share }
            }),
        }
    }

    pub fn too_high_a_rate(&mut self, settings: &Settings, history: &History, now: Moment) -> Option<Reason> {
        let (threshold, Counts { calls, events: failures }) = (settings.failure_rate?, self.window.total(now));
        let reaches = |calls| failures as f64 / calls as f64 >= threshold;
        if calls < settings.min_calls.into() || !reaches(calls) {
            return None;
        }
        // Where successes are slow, the first results are all quick failures. The calls that they overtook count too.
        let calls = calls + self.waiting.saturating_sub(history.waiting_after(self.latest));
        reaches(calls).then_some(Reason::FailureRate { failures, calls, window: settings.window })
    }
}
