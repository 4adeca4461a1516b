//! A route's counters. They live with the route, so that they go when it goes, and they take no more memory unscraped.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::CallRecord;
use crate::policy::breaker::State;
use crate::policy::code::Code;
use crate::policy::grpc;
use crate::policy::health::CallOutcome;

/// The upper bounds of the duration histogram, in milliseconds.
pub const BUCKETS: [u64; 14] = [1, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 60_000];

/// The gateway's statuses are counted under these: those that an operator must act on by number, and the rest by class.
pub const STATUSES: [&str; 8] = ["2xx", "3xx", "401", "403", "409", "429", "4xx", "5xx"];

#[derive(Debug, Default)]
pub struct Count(AtomicU64);

impl Count {
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// Each array is indexed by its enum.
#[derive(Debug, Default)]
pub struct Counters {
    pub calls: [Count; CallOutcome::ALL.len()],
    pub errors: [Count; Code::ALL.len()],
    pub transitions: [Count; State::ALL.len()],
    pub answers: [Count; STATUSES.len()],
    pub grpc_answers: [Count; grpc::Status::COUNT],
    pub would_block: Count,
    pub would_wait: Count,
    pub waited: Count,
    pub retries: Count,
    pub unheard_writes: Count,
    /// The calls in each of [`BUCKETS`] alone, and then those beyond the last.
    pub durations: [Count; BUCKETS.len() + 1],
    pub total_micros: Count,
}

impl Counters {
    pub fn count_answer(&self, status: u16) {
        let index = match status {
            ..300 => 0,
            300..400 => 1,
            401 => 2,
            403 => 3,
            409 => 4,
            429 => 5,
            400..500 => 6,
            500.. => 7,
        };
        self.answers[index].add(1);
    }

    /// Under the HTTP status that means the same too, so that the alerts on 401 and 429 cover gRPC.
    pub fn count_grpc_answer(&self, status: grpc::Status) {
        self.grpc_answers[usize::from(status.code())].add(1);
        self.count_answer(status.as_http());
    }

    pub fn count(&self, record: &CallRecord) {
        self.calls[record.outcome as usize].add(1);
        if let Some(code) = record.error {
            self.errors[code as usize].add(1);
        }
        if record.would_block {
            self.would_block.add(1);
        }
        if record.would_wait {
            self.would_wait.add(1);
        }
        if record.waited.is_some() {
            self.waited.add(1);
        }
        if record.attempts > 1 {
            self.retries.add((record.attempts - 1).into());
        }
        if record.is_unheard_write {
            self.unheard_writes.add(1);
        }
        // Instant refusals would make an outage look like an improvement.
        if record.attempts > 0 {
            let micros = record.duration.as_micros() as u64;
            self.durations[BUCKETS.partition_point(|millis| millis * 1000 < micros)].add(1);
            self.total_micros.add(micros);
        }
    }
}
