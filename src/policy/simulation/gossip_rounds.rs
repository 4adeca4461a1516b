//! Schedules and runs the simulated replicas' gossip rounds.

use super::{Action, Arrival, World};
use crate::policy::replay::Fate;
use crate::policy::{Moment, gossip};

impl<F: FnMut(&Arrival, Moment) -> Fate> World<'_, F> {
    /// Returns how many replicas have started.
    pub(super) fn live(&self) -> usize {
        self.replicas.len() - usize::from(self.replicas.last().is_some_and(|last| !last.has_started))
    }

    /// Starts a late replica, which reads the fleet's reports before it takes its first call.
    pub(super) fn start(&mut self, index: usize, now: Moment) {
        self.replicas[index].has_started = true;
        if let Some((_, reports)) = self.valkey.as_mut().and_then(|valkey| valkey.exchange(index, None, now)) {
            self.replicas[index].breaker.join(&reports, self.setup.replicas, now);
        }
        self.gossip_by(index, now + gossip::SOONEST);
    }

    /// Schedules the replicas' first rounds, spread evenly over one interval.
    pub(super) fn stagger_gossip(&mut self) {
        let live = self.live();
        for index in 0..live {
            self.gossip_by(index, gossip::interval(false, live) * index as u32 / live as u32);
        }
    }

    /// Schedules the replica's next round at `at`, unless one is due by then already.
    pub(super) fn gossip_by(&mut self, index: usize, at: Moment) {
        if self.valkey.is_some() && at < self.replicas[index].next_round {
            self.replicas[index].next_round = at;
            self.schedule(at, index, Action::Gossip);
        }
    }

    /// Runs one gossip round for the replica, and schedules the arrival of the reports that it reads.
    pub(super) fn exchange(&mut self, index: usize, now: Moment) {
        let live = self.live();
        let replica = &mut self.replicas[index];
        let report = replica.breaker.report(live, now);
        let interval = gossip::interval(replica.breaker.is_urgent(now), live);
        let is_idle = replica.breaker.is_quiet() && replica.limiter.in_flight() == 0;
        (replica.latest_round, replica.next_round) = (now, Moment::MAX);
        let response = self.valkey.as_mut().and_then(|valkey| valkey.exchange(index, report, now));
        // An idle replica's rounds are skipped, or replaying a quiet route would be nearly all empty rounds.
        if !is_idle || response.as_ref().is_none_or(|(_, reports)| !reports.is_empty()) {
            self.gossip_by(index, now + interval);
        }
        if report.is_some() {
            for other in 0..live {
                self.resume_gossip(other, now);
            }
        }
        if let Some((delay, reports)) = response.filter(|(_, reports)| !reports.is_empty()) {
            self.schedule(now + delay, index, Action::Hear(reports));
        }
    }

    /// Schedules an idle replica's rounds again, and counts the ones that were skipped as if they had run.
    pub(super) fn resume_gossip(&mut self, index: usize, now: Moment) {
        let replica = &mut self.replicas[index];
        let (Some(valkey), Moment::MAX) = (&mut self.valkey, replica.next_round) else { return };
        let usual = gossip::interval(false, 1);
        let skipped = now.saturating_sub(replica.latest_round).div_duration_f64(usual).floor();
        valkey.rounds += skipped as u64;
        replica.latest_round += usual.mul_f64(skipped);
        let next = replica.latest_round + usual;
        self.gossip_by(index, next.max(now));
    }
}
