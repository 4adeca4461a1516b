//! A breaker's part in a gossip round: deciding what to publish, and storing what the other replicas have published.

use std::time::Duration;

use super::report::{OpenCircuit, Report, Streak, millis};
use crate::policy::Moment;
use crate::policy::breaker::stall::{SHORTEST_SILENCE, SHORTEST_STALL};
use crate::policy::breaker::{Breaker, Phase, State};
use crate::policy::gossip::{EXPIRES, Heard, REPEAT};

/// After publishing news of trouble, a replica gossips faster for this long if others are in trouble too.
const URGENT_FOR: Duration = Duration::from_secs(1);
/// A replica is idle after this long with no call, or after four of its usual gaps between calls if that is longer. The
/// others don't wait for an idle replica to probe.
const IDLE: Duration = Duration::from_secs(5);

/// Roughly how many replicas publish a success in each round to contradict the others' failures.
const CONTRADICTING_REPLICAS: f64 = 8.0;

impl Breaker {
    /// Returns the report to publish in this gossip round, if one is due. `replicas` is the fleet's size, including
    /// this replica.
    pub fn report(&mut self, replicas: usize, now: Moment) -> Option<Report> {
        if !self.settings.shared {
            return None;
        }
        self.advance(now);
        self.judge_with_fleet(now);
        let mut own = self.own_report(now);
        // Until a call has succeeded the route may simply be a slow one, so its waiting calls aren't reported.
        own.unanswered.take_if(|_| !self.traffic.has_succeeded());
        if self.fleet.is_none() && !own.is_troubled() && own.answered_again.is_none() {
            return None;
        }
        let fleet = self.fleet.get_or_insert_default();
        // A replica that says nothing is taken to agree, so it must publish a success that follows two others' trouble.
        let contradicts = fleet.troubled(None).filter(|peer| peer.trouble_began() <= own.success).nth(1).is_some();
        // A few such reports are enough, so replicas publish them at random. `able` estimates how many replicas have
        // had a call in the last half second.
        let able = || replicas as f64 * (self.traffic.rate() / 2.0).min(1.0);
        let has_changed =
            contradicts && self.jitter.f64() * able() < CONTRADICTING_REPLICAS || own.differs(&fleet.published);
        if has_changed {
            fleet.changed_at = Some(now);
        }
        // Recent news and lasting trouble are repeated, since a message may be lost.
        let is_current = own.is_troubled() || fleet.changed_at.is_some_and(|at| now < at + REPEAT * 3 / 2);
        if has_changed || is_current && now >= fleet.published_at + REPEAT {
            (fleet.published, fleet.published_at) = (own, now);
            fleet.success = fleet.success.max(own.success);
            return Some(own.shifted(-millis(now)));
        }
        if !is_current && fleet.reports().next().is_none() {
            self.fleet = None;
            (self.own.answered_again, self.own.recovered) = (None, None);
        }
        None
    }

    /// Stores the other replicas' reports from one gossip round, and changes state if they call for it.
    pub fn receive_gossip(&mut self, reports: &[Heard<Report>], now: Moment) {
        if !self.settings.shared {
            return;
        }
        self.advance(now);
        for Heard { replica, age, value } in reports.iter().filter(|heard| heard.age < EXPIRES) {
            let published = millis(now) - millis(*age);
            let report = value.bounded(self.longest_cooldown()).shifted(published);
            self.fleet.get_or_insert_default().add(*replica, published, report);
        }
        self.judge_with_fleet(now);
    }

    /// Forgets the other replicas' reports, so that the breaker judges alone.
    pub fn leave_fleet(&mut self) {
        self.fleet = None;
    }

    /// Returns whether the breaker has no recent news of its own, and holds no report from another replica.
    pub(in crate::policy) fn is_quiet(&self) -> bool {
        self.fleet.is_none()
    }

    /// Returns whether the next gossip round should come sooner than usual. It should if another replica is in trouble,
    /// and this one has just reported trouble or is holding calls back.
    pub fn is_urgent(&self, now: Moment) -> bool {
        let Some(fleet) = &self.fleet else { return false };
        let is_shared = || fleet.reports().any(Report::is_troubled);
        let has_news = fleet.changed_at.is_some_and(|at| now < at + URGENT_FOR) && fleet.published.is_troubled();
        let blocks = (self.is_silent() || self.state() != State::Closed) && self.hold().is_none();
        (has_news || blocks && self.is_calling(now)) && is_shared()
    }

    /// Returns this replica's present report, with times on its own clock. A held circuit reports nothing.
    pub(super) fn own_report(&self, now: Moment) -> Report {
        let outage = |successes: u32| OpenCircuit {
            began: millis(self.outage.began),
            rest_until: millis(self.own.rest_until),
            successes: successes.try_into().unwrap_or(u16::MAX),
            probes: self.is_calling(now) && !self.has_had_its_probe(now),
        };
        let outage = match self.phase {
            Phase::Held(_) => return Report::default(),
            Phase::Closed => None,
            Phase::Open { .. } => Some(outage(0)),
            Phase::HalfOpen { successes, .. } => Some(outage(successes)),
        };
        Report {
            failures: self.own.failures,
            unanswered: self.unanswered(now),
            success: self.own.success.map(millis),
            answered_again: self.own.answered_again.map(millis),
            recovered: self.own.recovered.map(millis),
            outage,
            calls_a_second: if self.is_calling(now) { self.traffic.rate() as f32 } else { 0.0 },
        }
    }

    /// Returns the calls that are overdue here, unless they belong to only one or two tenants while others do well.
    fn unanswered(&self, now: Moment) -> Option<Streak> {
        let first = self.stall.oldest().filter(|&since| now >= since + SHORTEST_SILENCE)?;
        let overdue = match (self.is_silent(), self.traffic.has_succeeded()) {
            (true, _) => SHORTEST_SILENCE,
            (false, true) => self.traffic.unusual_latency().max(SHORTEST_SILENCE),
            (false, false) => SHORTEST_STALL,
        };
        let calls = self.stall.waited(overdue, now) as u16;
        let latest = millis(first.max(self.stall.latest_response));
        (calls > 0 && !self.is_tenants_stall(now)).then_some(Streak { calls, first: millis(first), latest, cause: 0 })
    }

    /// Returns whether the route has had a call recently enough not to count as idle.
    fn is_calling(&self, now: Moment) -> bool {
        let idle = Duration::from_secs_f64(4.0 / self.traffic.rate()).max(IDLE);
        self.traffic.latest_arrival().is_some_and(|latest| now < latest + idle)
    }
}
