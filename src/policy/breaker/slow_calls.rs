//! Times the calls that have no response yet, when `slow_call` is a fixed duration.

use std::collections::{BTreeMap, BTreeSet};

use super::CallIdentity;
use crate::policy::Moment;

#[derive(Debug, Default)]
pub struct SlowCalls {
    /// The calls that are being timed, by number, with when each was admitted.
    waiting: BTreeMap<u64, (Moment, CallIdentity)>,
    /// The numbers of the calls that are still running, but have already been counted as failures.
    overdue: BTreeSet<u64>,
}

impl SlowCalls {
    pub fn watch(&mut self, number: u64, call: &CallIdentity, now: Moment) {
        self.waiting.insert(number, (now, call.clone()));
    }

    pub fn stop_watching(&mut self, number: u64) {
        self.waiting.remove(&number);
    }

    /// Forgets a call that has finished. Returns whether it was already counted as a failure.
    pub fn end(&mut self, number: u64) -> bool {
        self.stop_watching(number);
        self.overdue.remove(&number)
    }

    pub fn is_overdue(&self, number: u64) -> bool {
        self.overdue.contains(&number)
    }

    /// Returns when the oldest call that is being timed was admitted.
    pub fn oldest_since(&self) -> Option<Moment> {
        self.waiting.first_key_value().map(|(_, &(since, _))| since)
    }

    pub fn take_oldest_as_overdue(&mut self) -> Option<(u64, (Moment, CallIdentity))> {
        let oldest = self.waiting.pop_first()?;
        self.overdue.insert(oldest.0);
        Some(oldest)
    }
}
