//! Readings of a route's counters, and the differences between readings, from which the figures are made.

use std::ops::{Add, Index};

use serde::{Deserialize, Serialize};

use crate::policy::code::Code;
use crate::policy::health::CallOutcome;
use crate::telemetry::{Count, Counters, STATUSES};

/// One of the counts in [`CallCounts`]. The files store the counts in this order, so it must not change.
#[derive(Clone, Copy)]
pub enum Counter {
    Success,
    Failure,
    Ignored,
    Blocked,
    Overloaded,
    RateLimited,
    /// The responses that the gateway sent, to all attempts.
    Answers,
    /// The responses with status 429, or with gRPC's RESOURCE_EXHAUSTED.
    Throttled,
    /// The responses with status 401 or 403, or with gRPC's UNAUTHENTICATED or PERMISSION_DENIED.
    Denied,
    /// The calls that made an attempt, and so have a latency.
    Timed,
}

/// A value for each [`Counter`], and the total duration of the timed calls in microseconds. A reading may wrap around,
/// but the difference between two readings is still right.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallCounts(pub(super) [u32; 10], pub(super) u64);

impl CallCounts {
    fn read(counters: &Counters) -> Self {
        let calls = |outcome: CallOutcome| counters.calls[outcome as usize].get();
        let errors = |code: Code| counters.errors[code as usize].get();
        let responses = |wanted: &[&str]| {
            let chosen = STATUSES.iter().zip(&counters.answers).filter(|(status, _)| wanted.contains(status));
            chosen.map(|(_, count)| count.get()).sum::<u64>()
        };
        let grpc = |code: usize| counters.grpc_answers[code].get();
        let counts = [
            calls(CallOutcome::Success),
            calls(CallOutcome::Failure),
            calls(CallOutcome::Ignored),
            calls(CallOutcome::Blocked),
            errors(Code::Overloaded),
            errors(Code::RateLimited),
            counters.answers.iter().chain(&counters.grpc_answers).map(Count::get).sum(),
            responses(&["429"]) + grpc(8),
            responses(&["401", "403"]) + grpc(7) + grpc(16),
            counters.durations.iter().map(Count::get).sum(),
        ];
        Self(counts.map(|count: u64| count as u32), counters.total_micros.get())
    }

    fn since(self, earlier: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].wrapping_sub(earlier.0[index])), self.1.wrapping_sub(earlier.1))
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn calls(&self) -> u64 {
        self.0[..CallOutcome::ALL.len()].iter().copied().map(u64::from).sum()
    }

    pub fn mean_latency_ms(&self) -> Option<f64> {
        self.1.checked_div(self[Counter::Timed].into()).map(|micros| micros as f64 / 1e3)
    }
}

impl Index<Counter> for CallCounts {
    type Output = u32;

    fn index(&self, counter: Counter) -> &u32 {
        &self.0[counter as usize]
    }
}

impl Add for CallCounts {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].saturating_add(more.0[index])), self.1.saturating_add(more.1))
    }
}

/// A route's last two readings, older first. A route that has had no call stores none, to save memory.
#[derive(Default)]
pub struct Samples(Option<Box<[CallCounts; 2]>>);

impl Samples {
    /// Takes a new reading, and returns what was counted since the previous one.
    pub fn take(&mut self, counters: &Counters) -> CallCounts {
        if self.0.is_none() && counters.calls.iter().all(|count| count.get() == 0) {
            return CallCounts::default();
        }
        let readings = self.0.get_or_insert_default();
        **readings = [readings[1], CallCounts::read(counters)];
        readings[1].since(readings[0])
    }

    /// Returns what was counted since the older reading, which is the last five to ten seconds.
    pub fn present(&self, counters: &Counters) -> CallCounts {
        self.since(0, counters)
    }

    /// Returns what the next [`Self::take`] would return.
    pub fn pending(&self, counters: &Counters) -> CallCounts {
        self.since(1, counters)
    }

    fn since(&self, index: usize, counters: &Counters) -> CallCounts {
        CallCounts::read(counters).since(self.0.as_ref().map_or_else(CallCounts::default, |readings| readings[index]))
    }
}
