//! The latest calls' results in the order of admission, from which `consecutive_failures = "auto"` is judged.
//!
//! Failures tend to come back sooner than successes. In the order in which results arrive, scattered failures would
//! therefore bunch together and look like a run.

use std::ops::Range;

use super::Reason;
use crate::policy::health::CallOutcome::{self, Failure, Ignored, Success};

/// How many calls are remembered. Even on a slow and busy route, some of that many have finished.
const KEPT: u64 = 4096;
/// The fewest failures in a row on which `auto` opens a circuit.
pub const SHORTEST_RUN: u32 = 5;
/// The most failures in a row that `auto` ever needs in order to open a circuit.
pub const LONGEST_RUN: u32 = 50;
/// The usual share of failures is measured over each of these numbers of calls. The largest share is used, so the
/// figure rises at once and falls slowly.
const SPANS: [u32; 3] = [10, 30, 300];
/// How many imaginary successes are added to each span, so that one failure among a few calls doesn't seem usual.
const DAMPING: u32 = 3;
/// A month in seconds. Chance alone should open the circuit less often than this.
const MONTH: f64 = 30.0 * 86_400.0;

#[derive(Debug, Default)]
pub struct RecentResults {
    /// Each call's outcome at index `number % KEPT`, or `None` while it is in flight. A forgotten call is `Ignored`.
    marks: Vec<Option<CallOutcome>>,
    /// The number that the next call gets.
    pub next: u64,
    /// One more than the highest number of any call that has succeeded.
    after_success: u64,
    /// How many calls have failed since the last success that were too old to be in `marks`.
    unmarked_failures: u32,
}

impl RecentResults {
    /// Records a new call as in flight, and returns its number.
    pub fn admit(&mut self) -> u64 {
        match self.next {
            ..KEPT => self.marks.push(None),
            number => self.set(number, None),
        }
        self.next += 1;
        self.next - 1
    }

    /// Records a call's outcome, unless the call has been forgotten.
    pub fn mark(&mut self, number: u64, outcome: CallOutcome) {
        if outcome == Success {
            self.after_success = self.after_success.max(number + 1);
            self.unmarked_failures = 0;
        }
        if self.kept().contains(&number) && self.get(number).is_none() {
            self.set(number, Some(if outcome == CallOutcome::Blocked { Ignored } else { outcome }));
        }
    }

    /// Returns whether a call that was admitted after call `number` has succeeded.
    pub fn is_overtaken(&self, number: u64) -> bool {
        number < self.after_success
    }

    /// Returns a reason to open the circuit if failed call `number` is part of a run too long to be chance. A run is
    /// over, and opens nothing, once a later call has succeeded.
    pub fn judge(&mut self, number: u64, calls_a_second: f64) -> Option<Reason> {
        if self.is_overtaken(number) {
            return None;
        }
        if !self.kept().contains(&number) {
            self.unmarked_failures += 1;
            let reason = Reason::FailuresInARow { failures: LONGEST_RUN, usual_share: None };
            return (self.unmarked_failures >= LONGEST_RUN).then_some(reason);
        }
        let is_in_run = |&number: &u64| matches!(self.get(number), Some(Failure | Ignored));
        let start = (self.kept().start..number).rev().take_while(is_in_run).last().unwrap_or(number);
        let run = (start..self.next).take_while(is_in_run);
        let failures = run.filter(|&number| self.get(number) == Some(Failure)).count() as u32;
        let share = (failures >= SHORTEST_RUN).then(|| self.share_before(start))?;
        let usual_share = (failures > SHORTEST_RUN && share >= 0.005).then_some(share);
        (failures >= run_needed(share, calls_a_second)).then_some(Reason::FailuresInARow { failures, usual_share })
    }

    /// Returns how many failures in a row would open the circuit now.
    pub fn run_needed(&self, calls_a_second: f64) -> u32 {
        run_needed(self.share_before(self.after_success), calls_a_second)
    }

    /// Returns how many of the remembered calls that were admitted after call `number` are still in flight.
    pub fn waiting_after(&self, number: u64) -> u64 {
        (self.kept().start.max(number + 1)..self.next).filter(|&later| self.get(later).is_none()).count() as u64
    }

    /// Forgets the unbroken failures before the recovery, since an outage says nothing about how the route usually
    /// does. Failures with successes among them stay, since they show a partial outage.
    pub fn forget_outage(&mut self) {
        let is_in_recovery = |&number: &u64| matches!(self.get(number), Some(Success | Ignored));
        let end = self.kept().rev().take_while(is_in_recovery).last().unwrap_or(self.next);
        let outage = (self.kept().start..end).rev().take_while(|&number| self.get(number) != Some(Success));
        for number in outage.last().unwrap_or(end)..end {
            self.set(number, Some(Ignored));
        }
        self.unmarked_failures = 0;
    }

    pub fn forget_all(&mut self) {
        self.marks.fill(Some(Ignored));
        self.unmarked_failures = 0;
    }

    /// Returns the usual share of failures among the calls before number `end`. A call in flight counts as not failed.
    fn share_before(&self, end: u64) -> f64 {
        let earlier = (self.kept().start..end).rev().map(|number| self.get(number));
        let mut earlier = earlier.filter(|&mark| mark != Some(Ignored));
        let (mut calls, mut failures, mut share) = (0, 0, 0f64);
        for span in SPANS {
            for mark in earlier.by_ref().take((span - calls) as usize) {
                calls += 1;
                failures += u32::from(mark == Some(Failure));
            }
            share = share.max(f64::from(failures) / f64::from(calls + DAMPING));
        }
        share
    }

    /// Returns the numbers of the calls that are still in `marks`.
    fn kept(&self) -> Range<u64> {
        self.next.saturating_sub(KEPT)..self.next
    }

    fn get(&self, number: u64) -> Option<CallOutcome> {
        self.marks[(number % KEPT) as usize]
    }

    fn set(&mut self, number: u64, mark: Option<CallOutcome>) {
        self.marks[(number % KEPT) as usize] = mark;
    }
}

/// Returns the shortest run that chance would bring less than once a month: the smallest n for which `usual_share`^n
/// times a month's calls is under 1.
fn run_needed(usual_share: f64, calls_a_second: f64) -> u32 {
    (((calls_a_second * MONTH).ln() / -usual_share.ln()).ceil() as u32).clamp(SHORTEST_RUN, LONGEST_RUN)
}
