//! How the others' reports move a breaker. They never open it, or make its calls wait, without trouble of its own.

use std::time::Duration;

use super::report::{Millis, Report, Run, millis, moment};
use crate::policy::Moment;
use crate::policy::breaker::history::SHORTEST_RUN;
use crate::policy::breaker::stall::{STALLED_CALLS, Stall};
use crate::policy::breaker::transitions::FORGET_AFTER;
use crate::policy::breaker::{Breaker, Outage, Phase, Reason};
use crate::policy::gossip::{EXPIRES, Heard};

/// By then a replica with a later success has heard of a failure, and has said so.
const UNCONTRADICTED: Millis = 700;
/// Sooner than that most successes go unreported, so a run has to be this many times as long.
const HASTY: u32 = 4;
/// If the replica whose turn it is gets no call, the next may probe after this share of a cooldown.
const PLACES_A_COOLDOWN: u32 = 4;
/// Long enough to hear that another has probed.
const LONGEST_STEP: Duration = Duration::from_millis(300);
const LAST_PLACE: u32 = 16;

impl Breaker {
    /// Takes all the current reports, before a new breaker's first call. `replicas` includes this one.
    pub fn join(&mut self, reports: &[Heard<Report>], replicas: usize, now: Moment) {
        self.hear(reports, now);
        let (Some(fleet), Phase::Closed, false) = (&mut self.fleet, self.phase, self.traffic.has_succeeded()) else {
            return;
        };
        let open: Vec<_> = fleet.peers.troubled(None).filter_map(|peer| peer.outage).collect();
        let others = replicas.saturating_sub(1).max(1);
        if open.len() < others.min(2) {
            return;
        }
        fleet.joined = Some((now, self.history.next()));
        // A few may share a broken network, and then this one finds out at once.
        let rest_until = open.iter().map(|outage| outage.rest_until).max().filter(|_| open.len() * 2 > others);
        self.outage = Outage::beginning(now, &self.traffic);
        self.own.rest_until = Moment::ZERO;
        let until = rest_until.map_or(now, moment).max(now);
        self.enter(Phase::Open { until }, Reason::FleetIsOpen { replicas: open.len() as u32 }, now);
        self.judge_with_fleet(now);
    }

    pub(in crate::policy::breaker) fn judge_with_fleet(&mut self, now: Moment) {
        let Some(fleet) = &mut self.fleet else { return };
        fleet.peers.expire(now);
        fleet.turn = Moment::ZERO;
        if matches!(self.phase, Phase::Closed) {
            self.follow_silence(now);
            if let Some(reason) = self.pooled_run(now) {
                self.open(reason, None, now);
            }
        }
        if let Phase::Open { .. } | Phase::HalfOpen { .. } = self.phase {
            self.follow_outage(now);
        }
    }

    pub(in crate::policy::breaker) fn is_fleet_silent(&self, now: Moment) -> bool {
        let Some(fleet) = &self.fleet else { return false };
        let own = self.own_report(now);
        let others = own.unanswered.map_or(0, |_| fleet.peers.calls(&own, calls));
        others > 0 && calls(&own) + others >= STALLED_CALLS as u32
    }

    /// Those that share the testing of a silent gateway.
    pub(in crate::policy::breaker) fn silent_peers(&self) -> u32 {
        let Some(fleet) = &self.fleet else { return 0 };
        let troubled = fleet.peers.troubled(self.own.success.map(millis));
        troubled.filter(|peer| peer.unanswered.is_some() || peer.outage.is_some()).count() as u32
    }

    /// Calls a second, over the replicas that are in trouble.
    pub(in crate::policy::breaker) fn pooled_rate(&self, own: f64) -> f64 {
        let troubled = self.fleet.iter().flat_map(|fleet| fleet.peers.reports()).filter(|peer| peer.is_troubled());
        let others: f64 = troubled.map(|peer| f64::from(peer.calls_a_second).max(0.0)).sum();
        // A rate from five arrivals is a third too high on average.
        (own + others * 0.75).min(10_000.0)
    }

    pub(in crate::policy::breaker) fn turn_to_probe(&self) -> Moment {
        self.fleet.as_ref().map_or(Moment::ZERO, |fleet| fleet.turn)
    }

    /// A replica that started in an outage tries once, and then leaves the probing to the others.
    pub(super) fn has_had_its_probe(&self, now: Moment) -> bool {
        let joined = self.fleet.as_ref().and_then(|fleet| fleet.joined);
        joined.is_some_and(|(at, first_call)| now < at + FORGET_AFTER && self.history.next() > first_call)
    }

    fn follow_silence(&mut self, now: Moment) {
        self.listen(now);
        let (Some(fleet), Some(silence)) = (&self.fleet, self.silence) else { return };
        if fleet.peers.reports().any(|peer| peer.answered_again.max(peer.recovered) > Some(millis(silence.began))) {
            self.stall.overtake(self.history.next());
            self.end_silence(now);
        }
    }

    fn pooled_run(&self, now: Moment) -> Option<Reason> {
        let (peers, own) = (&self.fleet.as_ref()?.peers, self.own_report(now));
        if !own.is_troubled() {
            return None;
        }
        let (stall, now) = (millis(Stall::limit(&self.traffic)), millis(now));
        // Failures come back sooner than successes, so each waits for the successes that were sent beside it.
        let latency = if self.traffic.has_succeeded() { millis(self.traffic.median()) } else { stall };
        let failed = |report: &Report, age: Millis| match report.failures {
            Some(run) if now - run.latest >= age => u32::from(run.calls),
            Some(run) if now - run.first >= age => u32::from(run.calls.div_ceil(2)),
            _ => 0,
        };
        let stalled = |report: &Report| {
            let is_stalled = |run: &Run| now - run.latest >= stall && self.traffic.has_succeeded();
            report.unanswered.filter(is_stalled).map_or(0, |run| u32::from(run.calls))
        };
        let certain = |report: &Report| {
            let is_open = report.outage.is_some_and(|outage| now - outage.began >= UNCONTRADICTED);
            (failed(report, 2 * latency + UNCONTRADICTED) + stalled(report)).max(if is_open { SHORTEST_RUN } else { 0 })
        };
        let likely = |report: &Report| failed(report, latency);
        let own_calls = failed(&own, 0) + stalled(&own);
        let replicas = peers.troubled(own.success).count() as u32 + 1;
        if own_calls == 0 || replicas < 3 {
            return None;
        }
        let needed = self.run_needed(self.traffic.rate() * f64::from(replicas));
        let run = |others: u32, needed: u32| Some(own_calls + others).filter(|&calls| others > 0 && calls >= needed);
        let calls = run(peers.calls(&own, certain), needed)
            .or_else(|| run(peers.calls(&own, likely), needed.max(SHORTEST_RUN).saturating_mul(HASTY)))?;
        Some(Reason::FleetFailures { calls, replicas })
    }

    fn follow_outage(&mut self, now: Moment) {
        let Some(fleet) = &self.fleet else { return };
        let peers = &fleet.peers;
        // What has happened since this replica last found the gateway bad.
        let since = self.latest_failure().max(millis(self.outage.began()) - UNCONTRADICTED);
        let failure = peers.reports().filter_map(|peer| peer.failures).map(|run| run.latest).fold(since, Millis::max);
        let successes: u32 = (peers.reports().filter(|peer| peer.success > Some(failure)))
            .filter_map(|peer| Some(u32::from(peer.outage?.successes)))
            .sum();
        let own = if let Phase::HalfOpen { successes, .. } = self.phase { successes } else { 0 };
        let has_recovered = |peer: &Report| !peer.is_troubled() && peer.recovered > Some(since);
        if peers.reports().any(has_recovered) || successes > 0 && successes + own >= self.settings.successes_to_close {
            self.close(Reason::FleetRecovered, now);
            // The others may have heard only some of these probes.
            self.own.recovered = self.own.success.filter(|_| own > 0);
            return;
        }
        if successes > 0 || own > 0 {
            if let Phase::Open { until } = &mut self.phase {
                *until = now.min(*until);
            }
            return;
        }
        if let Some(began) = peers.troubled(self.own.success.map(millis)).filter_map(Report::since).min() {
            self.outage.has_lasted(moment(millis(now) - began), now);
        }
        let turn = self.next_turn(now);
        if let Some(fleet) = &mut self.fleet {
            fleet.turn = turn;
        }
    }

    /// One cooldown after anybody's probe, it is the turn of the replica that has rested longest.
    fn next_turn(&self, now: Moment) -> Moment {
        let Some(fleet) = &self.fleet else { return Moment::ZERO };
        // A replica that was open while this one was well has trouble of its own.
        let shared = || fleet.peers.outages().filter(|outage| Some(outage.began) > self.own.well_at.map(millis));
        let Some(rest_until) = shared().map(|outage| outage.rest_until).max() else { return Moment::ZERO };
        let (own, cooldown) = (millis(self.own.rest_until), self.cooldown(now));
        let probers = || shared().filter(|outage| outage.probes);
        let wait = match fleet.joined {
            Some((_, first_call)) if self.history.next() == first_call => return Moment::ZERO,
            _ if self.has_had_its_probe(now) && probers().next().is_some() => LONGEST_STEP.max(cooldown) * LAST_PLACE,
            _ => {
                let place = probers().filter(|outage| outage.rest_until < own).count() as u32;
                (cooldown / PLACES_A_COOLDOWN).min(LONGEST_STEP) * place.min(LAST_PLACE)
            }
        };
        // So it holds nobody back for long after the last exchange.
        (moment(rest_until.max(own)) + wait).min(now + EXPIRES)
    }
}

/// Failed or overdue.
fn calls(report: &Report) -> u32 {
    let calls = [report.failures, report.unanswered].into_iter().flatten().map(|run| u32::from(run.calls)).sum();
    if report.outage.is_some() { SHORTEST_RUN.max(calls) } else { calls }
}
