//! How the other replicas' reports change a breaker's state. Once a replica is running, they never open its circuit or
//! make its calls wait unless it has a failed or overdue call of its own.

use std::time::Duration;

use super::report::{Millis, Report, Streak, millis, moment};
use crate::policy::Moment;
use crate::policy::breaker::cooldown::FORGET_AFTER;
use crate::policy::breaker::results::SHORTEST_RUN;
use crate::policy::breaker::stall::{STALLED_CALLS, Stall};
use crate::policy::breaker::{Breaker, OngoingOutage, Phase, Reason};
use crate::policy::gossip::{EXPIRES, Heard};

/// How long a replica with a later success needs to hear of a failure and contradict it, in milliseconds.
const UNCONTRADICTED: Millis = 700;
/// Before [`UNCONTRADICTED`] has passed most successes are unreported, so a run must be this many times as long.
const EARLY_RUN_FACTOR: u32 = 4;
/// The replica whose turn it is to probe may get no call, so the next in line may probe a cooldown divided by this
/// number later.
const TURNS_A_COOLDOWN: u32 = 4;
/// The longest gap between two replicas' turns to probe. It is long enough to hear that the other has probed.
const LONGEST_STEP: Duration = Duration::from_millis(300);
/// The most gaps that a replica waits for its turn, however many replicas are ahead of it.
const LAST_RANK: u32 = 16;

impl Breaker {
    /// Stores the fleet's current reports in a new breaker, and opens it if other replicas are in an outage. `replicas`
    /// is the fleet's size, including this replica.
    pub fn join(&mut self, reports: &[Heard<Report>], replicas: usize, now: Moment) {
        self.receive_gossip(reports, now);
        let is_new = matches!(self.phase, Phase::Closed) && !self.traffic.has_succeeded();
        let Some(fleet) = self.fleet.as_mut().filter(|_| is_new) else { return };
        let open: Vec<_> = fleet.troubled(None).filter_map(|peer| peer.outage).collect();
        let others = replicas.saturating_sub(1).max(1);
        if open.len() < others.min(2) {
            return;
        }
        fleet.joined = Some((now, self.results.next));
        // If only a minority is open, they may share a broken network, so this replica probes at once.
        let rest_until = open.iter().map(|outage| outage.rest_until).max().filter(|_| open.len() * 2 > others);
        self.outage = OngoingOutage::beginning(now, &self.traffic);
        self.own.rest_until = Moment::ZERO;
        let until = rest_until.map_or(now, moment).max(now);
        self.enter(Phase::Open { until }, Reason::FleetIsOpen { replicas: open.len() as u32 }, now);
        self.judge_with_fleet(now);
    }

    /// Acts on the stored reports: they may start or end a silence, open or close the circuit, or delay its next probe.
    pub(in crate::policy::breaker) fn judge_with_fleet(&mut self, now: Moment) {
        let Some(fleet) = &mut self.fleet else { return };
        fleet.expire(now);
        fleet.turn = Moment::ZERO;
        if matches!(self.phase, Phase::Closed) {
            self.follow_silence(now);
            if let Some(reason) = self.fleet_reason_to_open(now) {
                self.open(reason, None, now);
            }
        }
        if let Phase::Open { .. } | Phase::HalfOpen { .. } = self.phase {
            self.follow_outage(now);
        }
    }

    /// Returns whether a call is overdue here, and the fleet as a whole has enough failed or overdue calls for a
    /// silence.
    pub(in crate::policy::breaker) fn is_fleet_silent(&self, now: Moment) -> bool {
        let Some(fleet) = &self.fleet else { return false };
        let own = self.own_report(now);
        let others = own.unanswered.map_or(0, |_| fleet.calls(&own, calls));
        others > 0 && calls(&own) + others >= STALLED_CALLS as u32
    }

    /// Returns how many other replicas have overdue calls or an open circuit, and so share the testing of the gateway.
    pub(in crate::policy::breaker) fn silent_peers(&self) -> u32 {
        let Some(fleet) = &self.fleet else { return 0 };
        let troubled = fleet.troubled(self.own.success.map(millis));
        troubled.filter(|peer| peer.unanswered.is_some() || peer.outage.is_some()).count() as u32
    }

    /// Returns the calls a second of this replica (`own`) and of all the others that are in trouble.
    pub(in crate::policy::breaker) fn fleet_rate(&self, own: f64) -> f64 {
        let troubled = self.fleet.iter().flat_map(|fleet| fleet.reports()).filter(|peer| peer.is_troubled());
        let others: f64 = troubled.map(|peer| f64::from(peer.calls_a_second).max(0.0)).sum();
        // A rate that is measured over five arrivals is a third too high on average.
        (own + others * 0.75).min(10_000.0)
    }

    /// Returns the earliest time at which the fleet lets this replica probe.
    pub(in crate::policy::breaker) fn turn_to_probe(&self) -> Moment {
        self.fleet.as_ref().map_or(Moment::ZERO, |fleet| fleet.turn)
    }

    /// Returns whether this replica started during the outage and has sent its one probe. It then leaves the probing to
    /// the others, until five minutes after its start.
    pub(super) fn has_had_its_probe(&self, now: Moment) -> bool {
        let joined = self.fleet.as_ref().and_then(|fleet| fleet.joined);
        joined.is_some_and(|(at, first_call)| now < at + FORGET_AFTER && self.results.next > first_call)
    }

    /// Starts a silence, in which new calls wait unsent, if the gateway has stopped responding. Ends it if another
    /// replica has seen the gateway come back since it began.
    fn follow_silence(&mut self, now: Moment) {
        self.check_for_silence(now);
        let (Some(fleet), Some(silence)) = (&self.fleet, self.silence) else { return };
        if fleet.reports().any(|peer| peer.answered_again.max(peer.recovered) > Some(millis(silence.began))) {
            self.stall.overtake(self.results.next);
            self.end_silence(now);
        }
    }

    /// Returns a reason to open the circuit if the failed and stalled calls of three or more replicas, including this
    /// one, make a long enough run.
    fn fleet_reason_to_open(&self, now: Moment) -> Option<Reason> {
        let fleet = self.fleet.as_ref()?;
        let own = self.own_report(now);
        if !own.is_troubled() {
            return None;
        }
        let stall = millis(Stall::limit(&self.traffic));
        let now = millis(now);
        // Failures come back sooner than successes, so a failure counts only once the calls sent with it have had time
        // to succeed.
        let latency = if self.traffic.has_succeeded() { millis(self.traffic.median()) } else { stall };
        // This counts a report's failures that are at least `age` old. If only the first is, half are assumed to be.
        let failed = |report: &Report, age: Millis| match report.failures {
            Some(run) if now - run.latest >= age => u32::from(run.calls),
            Some(run) if now - run.first >= age => u32::from(run.calls.div_ceil(2)),
            _ => 0,
        };
        let stalled = |report: &Report| {
            let is_stalled = |run: &Streak| now - run.latest >= stall && self.traffic.has_succeeded();
            report.unanswered.filter(is_stalled).map_or(0, |run| u32::from(run.calls))
        };
        // `certain` counts the calls that there has been time to contradict, and `likely` counts newer failures too.
        let certain = |report: &Report| {
            let is_open = report.outage.is_some_and(|outage| now - outage.began >= UNCONTRADICTED);
            (failed(report, 2 * latency + UNCONTRADICTED) + stalled(report)).max(if is_open { SHORTEST_RUN } else { 0 })
        };
        let likely = |report: &Report| failed(report, latency);
        let own_calls = failed(&own, 0) + stalled(&own);
        let replicas = fleet.troubled(own.success).count() as u32 + 1;
        if own_calls == 0 || replicas < 3 {
            return None;
        }
        let needed = self.run_needed(self.traffic.rate() * f64::from(replicas));
        let run = |others: u32, needed: u32| Some(own_calls + others).filter(|&calls| others > 0 && calls >= needed);
        let calls = run(fleet.calls(&own, certain), needed)
            .or_else(|| run(fleet.calls(&own, likely), needed.max(SHORTEST_RUN).saturating_mul(EARLY_RUN_FACTOR)))?;
        Some(Reason::FleetFailures { calls, replicas })
    }

    /// Closes an open or half-open circuit if the fleet's probes have succeeded. Otherwise decides when it may probe.
    fn follow_outage(&mut self, now: Moment) {
        let Some(fleet) = &self.fleet else { return };

        // Only what has happened since this replica last found the gateway failing counts.
        let latest_failure = self.own.failures.map_or(Millis::MIN, |run| run.latest);
        let since = latest_failure.max(millis(self.outage.began) - UNCONTRADICTED);
        let failure = fleet.reports().filter_map(|peer| peer.failures).map(|run| run.latest).fold(since, Millis::max);
        let successes: u32 = (fleet.reports().filter(|peer| peer.success > Some(failure)))
            .filter_map(|peer| Some(u32::from(peer.outage?.successes)))
            .sum();
        let own = if let Phase::HalfOpen { successes, .. } = self.phase { successes } else { 0 };
        let has_recovered = |peer: &Report| !peer.is_troubled() && peer.recovered > Some(since);
        if fleet.reports().any(has_recovered) || successes > 0 && successes + own >= self.settings.successes_to_close {
            self.close(Reason::FleetRecovered, now);
            // The others may have missed some of these probes, so a replica that made one of them announces the
            // recovery.
            self.own.recovered = self.own.success.filter(|_| own > 0);
            return;
        }
        // One successful probe anywhere lets every replica probe at once.
        if successes > 0 || own > 0 {
            if let Phase::Open { until } = &mut self.phase {
                *until = now.min(*until);
            }
            return;
        }
        if let Some(began) = fleet.troubled(self.own.success.map(millis)).filter_map(Report::trouble_began).min() {
            self.outage.has_lasted(moment(millis(now) - began), now);
        }
        let turn = self.next_turn(now);
        if let Some(fleet) = &mut self.fleet {
            fleet.turn = turn;
        }
    }

    /// Returns when this replica may next probe. One cooldown after any replica's probe, it is the turn of the replica
    /// that has gone longest without probing, and the others follow at short gaps.
    fn next_turn(&self, now: Moment) -> Moment {
        let Some(fleet) = &self.fleet else { return Moment::ZERO };
        // A replica that was already open while this one had a success has trouble of its own, and is left out.
        let outages = || fleet.reports().filter_map(|peer| peer.outage);
        let shared = || outages().filter(|outage| Some(outage.began) > self.own.well_at.map(millis));
        let Some(rest_until) = shared().map(|outage| outage.rest_until).max() else { return Moment::ZERO };
        let own = millis(self.own.rest_until);
        let cooldown = self.cooldown(now);
        let probers = || shared().filter(|outage| outage.probes);
        let wait = match fleet.joined {
            Some((_, first_call)) if self.results.next == first_call => return Moment::ZERO,
            _ if self.has_had_its_probe(now) && probers().next().is_some() => LONGEST_STEP.max(cooldown) * LAST_RANK,
            _ => {
                let rank = probers().filter(|outage| outage.rest_until < own).count() as u32;
                (cooldown / TURNS_A_COOLDOWN).min(LONGEST_STEP) * rank.min(LAST_RANK)
            }
        };
        // The cap ensures that old reports can't hold a probe back for long if gossip stops.
        (moment(rest_until.max(own)) + wait).min(now + EXPIRES)
    }
}

/// Returns how many failed or overdue calls a report stands for. An open circuit stands for at least five.
fn calls(report: &Report) -> u32 {
    let calls = [report.failures, report.unanswered].into_iter().flatten().map(|run| u32::from(run.calls)).sum();
    if report.outage.is_some() { SHORTEST_RUN.max(calls) } else { calls }
}
