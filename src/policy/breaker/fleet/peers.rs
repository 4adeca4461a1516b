//! The other replicas' latest reports on one route, and what they add up to.

use std::collections::{BTreeMap, BTreeSet};

use super::report::{Millis, Report, Streak, millis};
use crate::policy::Moment;
use crate::policy::gossip::EXPIRES;

/// A breaker's gossip state. It exists only while this replica or another has something to report on the route.
#[derive(Debug, Default)]
pub struct FleetView {
    /// The other replicas' reports, by replica id, with when each was published. Times are on this replica's clock.
    reports: BTreeMap<u64, (Millis, Report)>,
    /// The latest success that any replica has published, including this one.
    pub success: Option<Millis>,
    /// The report that this replica last published, with times on its own clock.
    pub published: Report,
    pub published_at: Moment,
    /// When this replica last had something new to publish.
    pub changed_at: Option<Moment>,
    /// When it is this replica's turn to probe. It sends no probe earlier.
    pub turn: Moment,
    /// When this replica started, and the number of its first call, if it started during the fleet's outage.
    pub joined: Option<(Moment, u64)>,
}

impl FleetView {
    /// Stores a replica's report, unless a newer one from that replica is known.
    pub fn add(&mut self, replica: u64, published: Millis, report: Report) {
        self.success = self.success.max(report.success);
        if self.reports.get(&replica).is_none_or(|&(known, _)| known <= published) {
            self.reports.insert(replica, (published, report));
        }
    }

    pub fn expire(&mut self, now: Moment) {
        self.reports.retain(|_, (published, _)| millis(now) - *published < millis(EXPIRES));
    }

    pub fn reports(&self) -> impl Iterator<Item = &Report> {
        self.reports.values().map(|(_, report)| report)
    }

    /// Returns the reports whose trouble began after every known success. If any call has succeeded since a replica's
    /// trouble began, that trouble is the replica's own and not the gateway's.
    pub fn troubled(&self, own_success: Option<Millis>) -> impl Iterator<Item = &Report> {
        let success = self.success.max(own_success);
        self.reports().filter(move |report| report.trouble_began() > success)
    }

    /// Adds up the troubled replicas' bad calls, where `count` gives the number in one report.
    ///
    /// The sum is 0 unless two replicas contribute, the worst replica counts as one call, and a key or a tenant counts
    /// on one replica only. So neither one broken network nor one bad request can make a run.
    pub fn calls(&self, own: &Report, count: impl Fn(&Report) -> u32) -> u32 {
        let cause = |report: &Report| report.failures.map(|Streak { cause, .. }| cause).filter(|&cause| cause != 0);
        let mut causes: BTreeSet<u64> = cause(own).into_iter().collect();
        let (mut replicas, mut sum, mut worst) = (0, 0u32, 0);
        for report in self.troubled(own.success) {
            let calls = count(report);
            if calls > 0 && cause(report).is_none_or(|cause| causes.insert(cause)) {
                replicas += 1;
                sum = sum.saturating_add(calls);
                worst = worst.max(calls);
            }
        }
        if replicas < 2 { 0 } else { sum - worst + 1 }
    }
}
