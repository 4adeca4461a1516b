//! The latest calls' results in the order of admission, for `consecutive_failures = "auto"`.
//!
//! Failures tend to come back sooner than successes, so in the order of results they bunch into runs that never were.

use std::ops::Range;

use crate::policy::health::CallOutcome;

/// Enough for a slow, busy route to have settled calls among them.
const KEPT: u64 = 4096;
pub const SHORTEST_RUN: u32 = 5;
pub const LONGEST_RUN: u32 = 50;
/// The usual share of failures is the largest over these numbers of calls, so it rises at once and falls slowly.
const SPANS: [u32; 3] = [10, 30, 300];
/// Successes added to each span, so that one failure among a few calls isn't taken for a habit.
const DAMPING: u32 = 3;
/// Chance alone should bring a run long enough to open the circuit less than once in this many seconds.
const MONTH: f64 = 30.0 * 86_400.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mark {
    Waiting,
    Success,
    Failure,
    Nothing,
}

#[derive(Debug, Default)]
pub struct History {
    /// A ring, once it has grown to its length.
    marks: Vec<Mark>,
    next: u64,
    /// One past the number of the latest call to have succeeded.
    after_success: u64,
    /// Failures in a row that came too late to be marked.
    unmarked_failures: u32,
}

/// A run of failures that is too long to be chance.
pub struct Run {
    pub failures: u32,
    pub usual_share: f64,
}

impl History {
    /// The number that the next call gets.
    pub fn next(&self) -> u64 {
        self.next
    }

    pub fn admit(&mut self) -> u64 {
        match self.next {
            ..KEPT => self.marks.push(Mark::Waiting),
            number => self.set(number, Mark::Waiting),
        }
        self.next += 1;
        self.next - 1
    }

    pub fn mark(&mut self, number: u64, outcome: CallOutcome) {
        let mark = match outcome {
            CallOutcome::Success => Mark::Success,
            CallOutcome::Failure => Mark::Failure,
            CallOutcome::Ignored | CallOutcome::Blocked => Mark::Nothing,
        };
        if mark == Mark::Success {
            (self.after_success, self.unmarked_failures) = (self.after_success.max(number + 1), 0);
        }
        if self.kept().contains(&number) && self.get(number) == Mark::Waiting {
            self.set(number, mark);
        }
    }

    /// Whether a later call has succeeded.
    pub fn is_overtaken(&self, number: u64) -> bool {
        number < self.after_success
    }

    /// Judges the run that the failure of call `number` is part of. A run that a later call has outlived is over.
    pub fn judge(&mut self, number: u64, calls_a_second: f64) -> Option<Run> {
        if self.is_overtaken(number) {
            return None;
        }
        if !self.kept().contains(&number) {
            self.unmarked_failures += 1;
            return (self.unmarked_failures >= LONGEST_RUN).then_some(Run { failures: LONGEST_RUN, usual_share: 0.0 });
        }
        let is_in_run = |&number: &u64| matches!(self.get(number), Mark::Failure | Mark::Nothing);
        let start = (self.kept().start..number).rev().take_while(is_in_run).last().unwrap_or(number);
        let run = (start..self.next).take_while(is_in_run);
        let failures = run.filter(|&number| self.get(number) == Mark::Failure).count() as u32;
        let usual_share = (failures >= SHORTEST_RUN).then(|| self.share_before(start))?;
        (failures >= run_needed(usual_share, calls_a_second)).then_some(Run { failures, usual_share })
    }

    /// The run that would open the circuit now.
    pub fn run_needed(&self, calls_a_second: f64) -> u32 {
        run_needed(self.share_before(self.after_success), calls_a_second)
    }

    /// How many calls admitted after `number` are known to have no result yet.
    pub fn waiting_after(&self, number: u64) -> u64 {
        (self.kept().start.max(number + 1)..self.next).filter(|&later| self.get(later) == Mark::Waiting).count() as u64
    }

    /// Drops the unbroken failures before the recovery: an outage says nothing of how the route usually does.
    /// Failures with successes among them stay, since they show a partial outage.
    pub fn forget_outage(&mut self) {
        let recovery =
            self.kept().rev().take_while(|&number| matches!(self.get(number), Mark::Success | Mark::Nothing));
        let end = recovery.last().unwrap_or(self.next);
        let outage = (self.kept().start..end).rev().take_while(|&number| self.get(number) != Mark::Success);
        (outage.last().unwrap_or(end)..end).for_each(|number| self.set(number, Mark::Nothing));
        self.unmarked_failures = 0;
    }

    pub fn forget_all(&mut self) {
        self.marks.fill(Mark::Nothing);
        self.unmarked_failures = 0;
    }

    /// A call that is still waiting has not failed.
    fn share_before(&self, end: u64) -> f64 {
        let mut earlier =
            (self.kept().start..end).rev().map(|number| self.get(number)).filter(|&mark| mark != Mark::Nothing);
        let (mut calls, mut failures, mut share) = (0, 0, 0f64);
        for span in SPANS {
            for mark in earlier.by_ref().take((span - calls) as usize) {
                calls += 1;
                failures += u32::from(mark == Mark::Failure);
            }
            share = share.max(f64::from(failures) / f64::from(calls + DAMPING));
        }
        share
    }

    fn kept(&self) -> Range<u64> {
        self.next.saturating_sub(KEPT)..self.next
    }

    fn get(&self, number: u64) -> Mark {
        self.marks[(number % KEPT) as usize]
    }

    fn set(&mut self, number: u64, mark: Mark) {
        self.marks[(number % KEPT) as usize] = mark;
    }
}

/// The smallest n for which share^n, over a month's calls, is under one.
fn run_needed(usual_share: f64, calls_a_second: f64) -> u32 {
    (((calls_a_second * MONTH).ln() / -usual_share.ln()).ceil() as u32).clamp(SHORTEST_RUN, LONGEST_RUN)
}
