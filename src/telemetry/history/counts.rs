//! Readings of a route's counters, and the differences between them.

use std::ops::{Add, Index};

use serde::{Deserialize, Serialize};

use crate::policy::code::Code;
use crate::policy::health::CallOutcome;
use crate::telemetry::{Count, Counters, STATUSES};

/// In the stored order.
#[derive(Clone, Copy)]
pub enum Counter {
    Success,
    Failure,
    Ignored,
    Blocked,
    Overloaded,
    RateLimited,
    /// The gateway's answers to attempts.
    Answers,
    /// Those with status 429, or gRPC's RESOURCE_EXHAUSTED.
    Throttled,
    /// Those with 401 or 403, or gRPC's UNAUTHENTICATED or PERMISSION_DENIED.
    Denied,
    /// The calls that made an attempt, and so have a latency.
    Timed,
}

/// Each [`Counter`], and the microseconds of the timed calls. A reading wraps, which a difference undoes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts(pub(super) [u32; 10], pub(super) u64);

impl Counts {
    fn read(counters: &Counters) -> Self {
        let [success, failure, ignored, blocked] =
            CallOutcome::ALL.map(|outcome| counters.calls[outcome as usize].get());
        let errors = |code: Code| counters.errors[code as usize].get();
        let answers = |wanted: &[&str]| {
            let chosen = STATUSES.iter().zip(&counters.answers).filter(|(status, _)| wanted.contains(status));
            chosen.map(|(_, count)| count.get()).sum::<u64>()
        };
        let grpc = |code: usize| counters.grpc_answers[code].get();
        let counts = [
            success,
            failure,
            ignored,
            blocked,
            errors(Code::Overloaded),
            errors(Code::RateLimited),
            counters.answers.iter().chain(&counters.grpc_answers).map(Count::get).sum(),
            answers(&["429"]) + grpc(8),
            answers(&["401", "403"]) + grpc(7) + grpc(16),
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

impl Index<Counter> for Counts {
    type Output = u32;

    fn index(&self, counter: Counter) -> &u32 {
        &self.0[counter as usize]
    }
}

impl Add for Counts {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].saturating_add(more.0[index])), self.1.saturating_add(more.1))
    }
}

/// A route's last two readings, older first. A route that has had no call holds none.
#[derive(Default)]
pub struct Samples(Option<Box<[Counts; 2]>>);

impl Samples {
    /// Gives what was counted since the last time.
    pub fn take(&mut self, counters: &Counters) -> Counts {
        if self.0.is_none() && counters.calls.iter().all(|count| count.get() == 0) {
            return Counts::default();
        }
        let readings = self.0.get_or_insert_default();
        **readings = [readings[1], Counts::read(counters)];
        readings[1].since(readings[0])
    }

    /// What was counted since the older reading: the last five to ten seconds.
    pub fn present(&self, counters: &Counters) -> Counts {
        self.since(0, counters)
    }

    /// What the next [`Self::take`] would give.
    pub fn pending(&self, counters: &Counters) -> Counts {
        self.since(1, counters)
    }

    fn since(&self, index: usize, counters: &Counters) -> Counts {
        Counts::read(counters).since(self.0.as_ref().map_or_else(Counts::default, |readings| readings[index]))
    }
}
