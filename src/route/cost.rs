//! Counts what a route's outage costs, from the failures that opened it to the calls that hung in it and fail later.
//! A call that goes well never comes here.

use crate::policy::Moment;
use crate::policy::breaker::Reason;
use crate::policy::health::CallOutcome;
use crate::telemetry::Counters;
use crate::telemetry::history::OutageCost;

#[derive(Default)]
pub struct CostMeter {
    /// A tenant's own circuit refuses calls too, so a refusal after the end may not be the outage's.
    pub has_tenants: bool,
    lead_in: LeadIn,
    latest: Option<Metered>,
}

/// The failures since the last outage.
#[derive(Default)]
struct LeadIn {
    failures: u32,
    /// A bit for each of the latest, set if it put a write in doubt.
    doubts: u64,
    /// The failures and doubts since the latest success, and the route's successes at that time.
    run: (u32, u32),
    successes: u64,
}

struct Metered {
    began: u64,
    ended: Option<Moment>,
    cost: OutageCost,
    /// The route's counters, as far as the cost has them.
    refusals: [u64; 2],
}

impl CostMeter {
    /// For a call that failed, or put a write in doubt.
    pub fn count(&mut self, started: Moment, has_failed: bool, is_in_doubt: bool, counters: &Counters) {
        match self.latest.as_mut().filter(|outage| outage.ended.is_none_or(|ended| started < ended)) {
            Some(Metered { cost, .. }) => {
                cost.failed = cost.failed.saturating_add(has_failed.into());
                cost.in_doubt = cost.in_doubt.saturating_add(is_in_doubt.into());
            }
            None => self.lead_in.count(has_failed, is_in_doubt, counters),
        }
    }

    /// What an outage that opens for this reason has cost already.
    pub fn take_lead_in(&mut self, reason: Reason, counters: &Counters) -> OutageCost {
        let mut lead_in = std::mem::take(&mut self.lead_in);
        lead_in.end_run_after_success(counters);
        let blamed = match reason {
            Reason::Control(..) | Reason::PlannedHold => return OutageCost::default(),
            Reason::FailuresInARow { failures, .. } => failures.into(),
            Reason::FailureRate { failures, .. } => failures,
            _ => 0,
        };
        let (failed, in_doubt) = match blamed.min(lead_in.failures.into()) {
            failed if failed <= lead_in.run.0.into() => (lead_in.run.0.into(), lead_in.run.1.into()),
            // Successes came between them. Past the bits that are kept, the same share is taken to be in doubt.
            failed => {
                let known = failed.min(u64::BITS.into());
                (failed, u64::from((lead_in.doubts << (u64::from(u64::BITS) - known)).count_ones()) * failed / known)
            }
        };
        OutageCost { failed, in_doubt, ..OutageCost::default() }
    }

    pub fn begin(&mut self, began: u64, cost: OutageCost, counters: &Counters) {
        // From where the last one stopped counting, so that no refusal falls between the two.
        let counted = self.latest.as_ref().filter(|_| !self.has_tenants).map(|latest| latest.refusals);
        self.latest =
            Some(Metered { began, ended: None, cost, refusals: counted.unwrap_or_else(|| refusals(counters)) });
    }

    pub fn end(&mut self, at: Moment) {
        self.latest.iter_mut().for_each(|outage| outage.ended = Some(at));
    }

    /// The latest outage's start and cost. A refusal is counted when its call ends, which may be after the outage.
    pub fn read(&mut self, counters: &Counters) -> Option<(u64, OutageCost)> {
        let outage = self.latest.as_mut()?;
        if outage.ended.is_none() || !self.has_tenants {
            let (cost, [refused, would_refuse]) = (&mut outage.cost, refusals(counters));
            cost.refused = cost.refused.saturating_add(refused - outage.refusals[0]);
            cost.would_refuse = cost.would_refuse.saturating_add(would_refuse - outage.refusals[1]);
            outage.refusals = [refused, would_refuse];
        }
        Some((outage.began, outage.cost))
    }
}

impl LeadIn {
    fn count(&mut self, has_failed: bool, is_in_doubt: bool, counters: &Counters) {
        self.end_run_after_success(counters);
        self.run = (self.run.0.saturating_add(has_failed.into()), self.run.1.saturating_add(is_in_doubt.into()));
        if has_failed {
            self.failures = self.failures.saturating_add(1);
            self.doubts = self.doubts << 1 | u64::from(is_in_doubt);
        }
    }

    fn end_run_after_success(&mut self, counters: &Counters) {
        let successes = counters.calls[CallOutcome::Success as usize].get();
        if std::mem::replace(&mut self.successes, successes) != successes {
            self.run = (0, 0);
        }
    }
}

fn refusals(counters: &Counters) -> [u64; 2] {
    [counters.calls[CallOutcome::Blocked as usize].get(), counters.would_block.get()]
}
