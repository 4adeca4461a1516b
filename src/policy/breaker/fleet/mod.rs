//! Pooled judgement: what a breaker tells the other replicas, and hears from them. There is no leader.

mod judge;
mod peers;
mod report;

use std::time::Duration;

use peers::Peers;
pub use report::Report;
use report::{Millis, Outage, Run, millis};

use super::stall::{SHORTEST_SILENCE, SHORTEST_STALL};
use super::{Breaker, Phase, State};
use crate::policy::Moment;
use crate::policy::gossip::{EXPIRES, Heard, REPEAT};

/// After news of its own, a replica listens closely for this long.
const ALERT: Duration = Duration::from_secs(1);
/// A replica with no call for this long, or for a few of its usual gaps, isn't waited for to probe.
const IDLE: Duration = Duration::from_secs(5);

const VOICES: f64 = 8.0;

/// What a breaker notes for its report, in a fleet or not.
#[derive(Debug, Default)]
pub(super) struct Own {
    failures: Option<Run>,
    success: Option<Moment>,
    /// The latest success before the circuit opened.
    well_at: Option<Moment>,
    pub answered_again: Option<Moment>,
    pub recovered: Option<Moment>,
    pub rest_until: Moment,
}

/// It exists only while this replica or another has something to say.
#[derive(Debug, Default)]
pub(super) struct Fleet {
    peers: Peers,
    published: Report,
    published_at: Moment,
    changed_at: Option<Moment>,
    /// No probe goes out before this.
    turn: Moment,
    /// When it started in the fleet's outage, and the number of its first call.
    joined: Option<(Moment, u64)>,
}

impl Own {
    pub fn count_success(&mut self, sent: Moment) {
        self.success = self.success.max(Some(sent));
        self.failures.take_if(|run| run.first <= millis(sent));
    }

    pub fn count_failure(&mut self, sent: Moment, cause: u64) {
        if self.success.is_some_and(|success| success > sent) {
            return;
        }
        let sent = millis(sent);
        self.failures = Some(self.failures.map_or(Run { calls: 1, first: sent, latest: sent, cause }, |run| Run {
            calls: run.calls.saturating_add(1),
            first: run.first.min(sent),
            latest: run.latest.max(sent),
            cause: if run.cause == cause { cause } else { 0 },
        }));
    }

    pub fn begin_outage(&mut self) {
        self.well_at = self.success;
    }

    pub fn forget_failures(&mut self) {
        self.failures = None;
    }
}

impl Breaker {
    /// What to publish in this exchange, if anything. `replicas` is the latest count, with this one.
    pub fn report(&mut self, replicas: usize, now: Moment) -> Option<Report> {
        if !self.settings.shared {
            return None;
        }
        self.advance(now);
        self.judge_with_fleet(now);
        let mut own = self.own_report(now);
        // A route with no success yet may be a slow one.
        own.unanswered.take_if(|_| !self.traffic.has_succeeded());
        if self.fleet.is_none() && !own.is_troubled() && own.answered_again.is_none() {
            return None;
        }
        let fleet = self.fleet.get_or_insert_default();
        // Silence is taken for agreement, so a success after others' failures has to be told.
        let contradicts = fleet.peers.troubled(None).filter(|peer| peer.since() <= own.success).nth(1).is_some();
        // A few voices are enough, of the replicas that have had a call in the last half second.
        let able = || replicas as f64 * (self.traffic.rate() / 2.0).min(1.0);
        let has_changed = contradicts && self.jitter.f64() * able() < VOICES || own.differs(&fleet.published);
        if has_changed {
            fleet.changed_at = Some(now);
        }
        // Said again, since a message may be lost.
        let is_current = own.is_troubled() || fleet.changed_at.is_some_and(|at| now < at + REPEAT * 3 / 2);
        if has_changed || is_current && now >= fleet.published_at + REPEAT {
            (fleet.published, fleet.published_at) = (own, now);
            fleet.peers.success = fleet.peers.success.max(own.success);
            return Some(own.shifted(-millis(now)));
        }
        if !is_current && fleet.peers.is_empty() {
            (self.fleet, self.own.answered_again, self.own.recovered) = (None, None, None);
        }
        None
    }

    /// Takes the other replicas' reports from one exchange.
    pub fn hear(&mut self, reports: &[Heard<Report>], now: Moment) {
        if !self.settings.shared {
            return;
        }
        self.advance(now);
        for Heard { replica, age, value } in reports.iter().filter(|heard| heard.age < EXPIRES) {
            let published = millis(now) - millis(*age);
            let report = value.bounded(self.longest_cooldown()).shifted(published);
            self.fleet.get_or_insert_default().peers.add(*replica, published, report);
        }
        self.judge_with_fleet(now);
    }

    pub fn leave_fleet(&mut self) {
        self.fleet = None;
    }

    /// It has said all that it has to say, and remembers nothing of the others.
    pub(in crate::policy) fn is_quiet(&self) -> bool {
        self.fleet.is_none()
    }

    /// Whether the next exchange should come sooner than usual.
    pub fn is_urgent(&self, now: Moment) -> bool {
        let Some(fleet) = &self.fleet else { return false };
        let is_shared = || fleet.peers.reports().any(Report::is_troubled);
        let has_news = fleet.changed_at.is_some_and(|at| now < at + ALERT) && fleet.published.is_troubled();
        let blocks = (self.is_silent() || self.state() != State::Closed) && self.hold().is_none();
        (has_news || blocks && self.is_calling(now)) && is_shared()
    }

    pub(super) fn leave_outage(&mut self) {
        if let Some(fleet) = &mut self.fleet {
            (fleet.turn, fleet.joined) = (Moment::ZERO, None);
        }
    }

    fn own_report(&self, now: Moment) -> Report {
        let outage = |successes: u32| Outage {
            began: millis(self.outage.began()),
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

    fn unanswered(&self, now: Moment) -> Option<Run> {
        let first = self.stall.oldest().filter(|&since| now >= since + SHORTEST_SILENCE)?;
        let overdue = match (self.is_silent(), self.traffic.has_succeeded()) {
            (true, _) => SHORTEST_SILENCE,
            (false, true) => self.traffic.beyond_usual().max(SHORTEST_SILENCE),
            (false, false) => SHORTEST_STALL,
        };
        let (calls, latest) = (self.stall.waited(overdue, now) as u16, millis(self.stall.quiet_since()?));
        (calls > 0 && !self.is_tenants_stall(now)).then_some(Run { calls, first: millis(first), latest, cause: 0 })
    }

    fn is_calling(&self, now: Moment) -> bool {
        let idle = Duration::from_secs_f64(4.0 / self.traffic.rate()).max(IDLE);
        self.traffic.latest_arrival().is_some_and(|latest| now < latest + idle)
    }

    fn latest_failure(&self) -> Millis {
        self.own.failures.map_or(Millis::MIN, |run| run.latest)
    }
}
