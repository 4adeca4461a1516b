//! Counts what a route's outage costs. The cost includes the failures that opened the circuit, and the calls that began
//! during the outage and failed after it.
//! Successful calls never reach this code.

use crate::policy::Moment;
use crate::policy::breaker::Reason;
use crate::policy::health::CallOutcome;
use crate::telemetry::Counters;
use crate::telemetry::history::OutageCost;

#[derive(Default)]
pub struct CostMeter {
    /// A tenant's own circuit refuses calls too, so with tenants a refusal after an outage's end isn't added to its
    /// cost.
    pub has_tenants: bool,
    earlier: EarlierFailures,
    latest: Option<MeteredOutage>,
}

/// The failures since the last outage. Those that open the circuit become part of the next outage's cost.
#[derive(Default)]
struct EarlierFailures {
    failures: u32,
    /// Each of the latest 64 failures has a bit here, which is set if that failure put a write in doubt.
    doubt_bits: u64,
    /// These are the numbers of failures and of doubts since the latest success.
    run: (u32, u32),
    /// This is the route's count of successes when `run` was last updated. A different count means that the run has
    /// ended.
    successes: u64,
}

struct MeteredOutage {
    began: u64,
    ended: Option<Moment>,
    cost: OutageCost,
    /// These are the values of [`refusals`] when `cost` was last updated.
    refusals: [u64; 2],
}

impl CostMeter {
    /// Counts a call that failed or put a write in doubt.
    pub fn count(&mut self, started: Moment, has_failed: bool, is_in_doubt: bool, counters: &Counters) {
        match self.latest.as_mut().filter(|outage| outage.ended.is_none_or(|ended| started < ended)) {
            Some(MeteredOutage { cost, .. }) => {
                cost.failed = cost.failed.saturating_add(has_failed.into());
                cost.in_doubt = cost.in_doubt.saturating_add(is_in_doubt.into());
            }
            None => self.earlier.count(has_failed, is_in_doubt, counters),
        }
    }

    /// Returns what a new outage has already cost when the circuit opens for `reason`, and forgets the earlier
    /// failures.
    pub fn take_initial_cost(&mut self, reason: Reason, counters: &Counters) -> OutageCost {
        let mut earlier = std::mem::take(&mut self.earlier);
        earlier.end_run_after_success(counters);
        let blamed = match reason {
            Reason::Control(..) | Reason::PlannedHold => return OutageCost::default(),
            Reason::FailuresInARow { failures, .. } => failures.into(),
            Reason::FailureRate { failures, .. } => failures,
            _ => 0,
        };
        let (failed, in_doubt) = match blamed.min(earlier.failures.into()) {
            failed if failed <= earlier.run.0.into() => (earlier.run.0.into(), earlier.run.1.into()),
            // Successes came between these failures. Failures older than the 64 bits are assumed to have the same share
            // of doubts.
            failed => {
                let known = failed.min(u64::BITS.into());
                (
                    failed,
                    u64::from((earlier.doubt_bits << (u64::from(u64::BITS) - known)).count_ones()) * failed / known,
                )
            }
        };
        OutageCost { failed, in_doubt, ..OutageCost::default() }
    }

    pub fn begin(&mut self, began: u64, cost: OutageCost, counters: &Counters) {
        // Counting continues from where the previous outage stopped, so that no refusal is lost between the two.
        let counted = self.latest.as_ref().filter(|_| !self.has_tenants).map(|latest| latest.refusals);
        let refusals = counted.unwrap_or_else(|| refusals(counters));
        self.latest = Some(MeteredOutage { began, ended: None, cost, refusals });
    }

    pub fn end(&mut self, at: Moment) {
        if let Some(outage) = &mut self.latest {
            outage.ended = Some(at);
        }
    }

    /// Returns the latest outage's start and its cost so far. A refusal is counted when its call ends, which may be
    /// after the outage.
    pub fn read(&mut self, counters: &Counters) -> Option<(u64, OutageCost)> {
        let outage = self.latest.as_mut()?;
        if outage.ended.is_none() || !self.has_tenants {
            let [refused, would_refuse] = refusals(counters);
            outage.cost.refused = outage.cost.refused.saturating_add(refused - outage.refusals[0]);
            outage.cost.would_refuse = outage.cost.would_refuse.saturating_add(would_refuse - outage.refusals[1]);
            outage.refusals = [refused, would_refuse];
        }
        Some((outage.began, outage.cost))
    }
}

impl EarlierFailures {
    fn count(&mut self, has_failed: bool, is_in_doubt: bool, counters: &Counters) {
        self.end_run_after_success(counters);
        self.run = (self.run.0.saturating_add(has_failed.into()), self.run.1.saturating_add(is_in_doubt.into()));
        if has_failed {
            self.failures = self.failures.saturating_add(1);
            self.doubt_bits = self.doubt_bits << 1 | u64::from(is_in_doubt);
        }
    }

    fn end_run_after_success(&mut self, counters: &Counters) {
        let successes = counters.calls[CallOutcome::Success as usize].get();
        if std::mem::replace(&mut self.successes, successes) != successes {
            self.run = (0, 0);
        }
    }
}

/// Returns how many calls the route has refused, and how many it would have refused but for shadow mode.
fn refusals(counters: &Counters) -> [u64; 2] {
    [counters.calls[CallOutcome::Blocked as usize].get(), counters.would_block.get()]
}
