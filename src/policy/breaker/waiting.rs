//! The calls that have no answer yet, for a `slow_call` duration.

use std::collections::{BTreeSet, VecDeque};

use super::CallIdentity;
use crate::policy::Moment;

/// Calls by number, oldest first, with the moment of admission.
#[derive(Debug, Default)]
pub struct Queue<T>(pub VecDeque<(u64, Moment, T)>);

impl<T> Queue<T> {
    pub fn remove(&mut self, number: u64) -> bool {
        self.0.binary_search_by_key(&number, |&(number, ..)| number).map(|index| self.0.remove(index)).is_ok()
    }
}

/// Finds the calls that outlast a `slow_call` duration.
#[derive(Debug, Default)]
pub struct SlowCalls {
    waiting: Queue<CallIdentity>,
    /// Counted as failures already, and still running.
    overdue: BTreeSet<u64>,
}

impl SlowCalls {
    pub fn watch(&mut self, number: u64, call: &CallIdentity, now: Moment) {
        self.waiting.0.push_back((number, now, call.clone()));
    }

    pub fn stop_watching(&mut self, number: u64) {
        self.waiting.remove(number);
    }

    /// Says whether the call has been counted.
    pub fn end(&mut self, number: u64) -> bool {
        self.stop_watching(number);
        !self.overdue.is_empty() && self.overdue.remove(&number)
    }

    pub fn is_overdue(&self, number: u64) -> bool {
        self.overdue.contains(&number)
    }

    pub fn oldest_since(&self) -> Option<Moment> {
        self.waiting.0.front().map(|&(_, since, _)| since)
    }

    pub fn take_oldest_as_overdue(&mut self) -> Option<(u64, Moment, CallIdentity)> {
        let oldest = self.waiting.0.pop_front()?;
        self.overdue.insert(oldest.0);
        Some(oldest)
    }
}
