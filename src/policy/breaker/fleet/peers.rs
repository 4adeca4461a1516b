//! The other replicas' latest reports on one route, and what they add up to.

use std::collections::{BTreeMap, BTreeSet};

use super::report::{Millis, Outage, Report, Run, millis};
use crate::policy::Moment;
use crate::policy::gossip::EXPIRES;

#[derive(Debug, Default)]
pub struct Peers {
    /// By replica, with when each was published. All times are on this replica's clock.
    reports: BTreeMap<u64, (Millis, Report)>,
    /// The latest that any replica has published, this one included.
    pub success: Option<Millis>,
}

impl Peers {
    pub fn add(&mut self, replica: u64, published: Millis, report: Report) {
        self.success = self.success.max(report.success);
        if self.reports.get(&replica).is_none_or(|&(known, _)| known <= published) {
            self.reports.insert(replica, (published, report));
        }
    }

    pub fn expire(&mut self, now: Moment) {
        self.reports.retain(|_, (published, _)| millis(now) - *published < millis(EXPIRES));
    }

    pub fn is_empty(&self) -> bool {
        self.reports.is_empty()
    }

    pub fn reports(&self) -> impl Iterator<Item = &Report> {
        self.reports.values().map(|(_, report)| report)
    }

    pub fn outages(&self) -> impl Iterator<Item = Outage> {
        self.reports().filter_map(|report| report.outage)
    }

    /// Those whose trouble began after every known success. Any other's trouble is its own.
    pub fn troubled(&self, own_success: Option<Millis>) -> impl Iterator<Item = &Report> {
        let success = self.success.max(own_success);
        self.reports().filter(move |report| report.since() > success)
    }

    /// The troubled replicas' calls, by `count`. It takes two replicas, the worst counts as one call, and a key or a
    /// tenant counts on one replica only: so neither one network nor one request makes a run.
    pub fn calls(&self, own: &Report, count: impl Fn(&Report) -> u32) -> u32 {
        let cause = |report: &Report| report.failures.map(|Run { cause, .. }| cause).filter(|&cause| cause != 0);
        let mut causes: BTreeSet<u64> = cause(own).into_iter().collect();
        let (mut replicas, mut sum, mut worst) = (0, 0u32, 0);
        for report in self.troubled(own.success) {
            let calls = count(report);
            if calls > 0 && cause(report).is_none_or(|cause| causes.insert(cause)) {
                (replicas, sum, worst) = (replicas + 1, sum.saturating_add(calls), worst.max(calls));
            }
        }
        if replicas < 2 { 0 } else { sum - worst + 1 }
    }
}
