//! The simulated replicas' exchanges with the store.

use super::{Arrival, Event, World};
use crate::policy::replay::Fate;
use crate::policy::{Moment, gossip};

impl<F: FnMut(&Arrival, Moment) -> Fate> World<'_, F> {
    pub(super) fn live(&self) -> usize {
        self.replicas.len() - usize::from(self.replicas.last().is_some_and(|last| !last.has_started))
    }

    pub(super) fn start(&mut self, index: usize, now: Moment) {
        self.replicas[index].has_started = true;
        if let Some((_, reports)) = self.store.as_mut().and_then(|store| store.exchange(index, None, now)) {
            self.replicas[index].breaker.join(&reports, self.setup.replicas, now);
        }
        self.exchange_by(index, now + gossip::SOONEST);
    }

    pub(super) fn spread_exchanges(&mut self) {
        let live = self.live();
        for index in 0..live {
            self.exchange_by(index, gossip::interval(false, live) * index as u32 / live as u32);
        }
    }

    pub(super) fn exchange_by(&mut self, index: usize, at: Moment) {
        if self.store.is_some() && at < self.replicas[index].exchange_at {
            self.replicas[index].exchange_at = at;
            self.schedule(at, index, Event::Exchange);
        }
    }

    pub(super) fn exchange(&mut self, index: usize, now: Moment) {
        let (live, replica) = (self.live(), &mut self.replicas[index]);
        let report = replica.breaker.report(live, now);
        let interval = gossip::interval(replica.breaker.is_urgent(now), live);
        let is_idle = replica.breaker.is_quiet() && replica.limiter.in_flight() == 0;
        (replica.exchanged_at, replica.exchange_at) = (now, Moment::MAX);
        let answer = self.store.as_mut().and_then(|store| store.exchange(index, report, now));
        // A day's log of a quiet route would be nearly all exchanges in which nothing is said.
        if !is_idle || answer.as_ref().is_none_or(|(_, reports)| !reports.is_empty()) {
            self.exchange_by(index, now + interval);
        }
        if report.is_some() {
            (0..live).for_each(|other| self.resume_exchanges(other, now));
        }
        if let Some((delay, reports)) = answer.filter(|(_, reports)| !reports.is_empty()) {
            self.schedule(now + delay, index, Event::Hear(reports));
        }
    }

    /// Takes up the rhythm again, and counts the exchanges that were skipped.
    pub(super) fn resume_exchanges(&mut self, index: usize, now: Moment) {
        let replica = &mut self.replicas[index];
        let (Some(store), Moment::MAX) = (&mut self.store, replica.exchange_at) else { return };
        let usual = gossip::interval(false, 1);
        let skipped = now.saturating_sub(replica.exchanged_at).div_duration_f64(usual).floor();
        store.exchanges += skipped as u64;
        replica.exchanged_at += usual.mul_f64(skipped);
        let next = replica.exchanged_at + usual;
        self.exchange_by(index, next.max(now));
    }
}
