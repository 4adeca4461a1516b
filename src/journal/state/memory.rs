//! What the journal knows. Events change it, so applying a folder's events again gives the same state.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::claims::{Claims, KeptClaim};
use super::doubts::{Doubts, KEEP_DOUBTS, MOST_DOUBTS, Row};
use super::limits::{Capacity, Limits};
use super::scopes::Scopes;
use crate::journal::clock::{JournalClock, Now};
use crate::journal::doubt::{Doubt, Outcome, Resolution};
use crate::journal::gap::{Gap, Gaps};
use crate::journal::record::{Ending, Event, Override, Roster, RouteKeeps};
use crate::journal::write::Write;
use crate::key::{Id, KeyHash};
use crate::policy::keep::Keep;
use crate::policy::recent::Loss;
use crate::policy::sent_keys::{KeyEnding, SentKeys};

/// This is more than the number of doubts that can close while one batch is on its way to Valkey.
const MOST_JUST_CLOSED: usize = 4096;
/// An override takes about this much memory, with the copies that applying it and a snapshot make.
const OVERRIDE_BYTES: usize = 900;
/// A route's keep times and its scope take about this much together.
const ROUTE_BYTES: usize = 1024;

pub struct InFlight {
    pub write: Arc<Write>,
    pub known_since: u64,
    /// A repeat has resolved this write, so it will leave no open doubt however it ends.
    pub resolved_as: Option<Outcome>,
    /// A repeat was refused because of this write, and its caller is waiting to hear how this one ends.
    pub is_awaited: bool,
}

#[derive(Default)]
pub struct State {
    pub keys: SentKeys,
    pub claims: Claims,
    pub in_flight: BTreeMap<Id, InFlight>,
    /// This index has each key of each write in flight.
    pub(super) flight_keys: BTreeSet<(KeyHash, Id)>,
    pub doubts: Doubts,
    /// This is the record of resolved doubts. Those that were made also keep their repeats from charging twice.
    pub resolved: Doubts,
    /// A resolved doubt that still mattered had to go early, and no warning has said so yet.
    pub has_forgotten_resolved: bool,
    /// Valkey may still send these doubts as open, because it hasn't yet heard that they were closed here.
    pub just_closed: BTreeSet<Id>,
    pub overrides: BTreeMap<Arc<str>, Override>,
    pub roster: Roster,
    pub scopes: Scopes,
    pub route_keeps: BTreeMap<Arc<str>, RouteKeeps>,
    pub gaps: Gaps,
    pub clock: Arc<JournalClock>,
    pub limits: Limits,
    /// This counts the events of this run. A write's `known_since` is the count when this replica first heard of it,
    /// which puts writes in order without comparing any clocks.
    pub sequence: u64,
}

impl State {
    pub fn new(limits: Limits) -> Self {
        let mut state = Self::default();
        state.set_limits(limits);
        state
    }

    pub fn set_limits(&mut self, limits: Limits) {
        self.limits = limits;
        self.fit_keep_times();
        self.make_room_in_record();
    }

    /// Gives the keys and the claims the keep times of the present routes, and of the removed ones that still have keys.
    pub fn fit_keep_times(&mut self) {
        let Limits { keys, claims, mut key_times, mut claim_times, .. } = self.limits;
        for RouteKeeps { keep, refuses_repeats, .. } in self.route_keeps.values() {
            key_times = key_times.up_to(Keep::exactly(keep.promised));
            claim_times = if *refuses_repeats { claim_times.up_to(*keep) } else { claim_times };
        }
        self.keys.set_limits(keys, key_times);
        self.claims.set_limits(claims, claim_times);
    }

    pub fn apply(&mut self, event: Event) {
        self.sequence += 1;
        match event {
            Event::Began(write) => {
                self.flight_keys.extend(write.keys.iter().map(|&key| (key, write.id)));
                self.in_flight.insert(
                    write.id,
                    InFlight { write, known_since: self.sequence, resolved_as: None, is_awaited: false },
                );
            }
            Event::Ended { id, at, ending } => {
                if let Some((flight, Ending::Answered { status, frees_key })) = self.end_flight(id).zip(Some(ending)) {
                    self.remember(&flight.write, if frees_key { Outcome::NotMade } else { Outcome::Other }, status, at);
                }
            }
            Event::Doubted(doubt) => self.add_doubt(&doubt),
            Event::Resolved { id, at: 0, resolution } => self.resolve(id, resolution.time, resolution),
            Event::Resolved { id, at, resolution } => self.resolve(id, at, resolution),
            Event::Released { claim, time } => self.claims.release(claim, time),
            Event::ScopeUsed { route, scope, until } => self.scopes.insert(route, scope, until),
            Event::RouteKeeps { route, keeps } => {
                // A folder's keys follow this record, and must not be cut short while they are read.
                self.keys.allow_for(Keep::exactly(keeps.keep.promised));
                self.claims.allow_for(if keeps.refuses_repeats { keeps.keep } else { Keep::default() });
                self.route_keeps.insert(route, keeps);
            }
            Event::FlightResolved { id, outcome } => {
                self.in_flight.entry(id).and_modify(|flight| flight.resolved_as = Some(outcome));
            }
            Event::Overridden(given) => drop(self.overrides.insert(given.route.clone(), given)),
            Event::Gap { until: until @ 1.., gaps } if gaps == Gaps::default() => {
                let latest = self.latest_in_old_record(until);
                let gap = Gap { latest, until, period: (0, latest), ..Gap::default() };
                self.gaps = Gaps { keys: gap, claims: gap };
            }
            Event::Gap { gaps, .. } => self.gaps = gaps,
            Event::Roster { fleet, epoch, read_at, address } => {
                self.roster = Roster { fleet, epoch, read_at, address, members: Vec::new() };
            }
            Event::Member(member) => self.roster.members.push(member),
            Event::Keys { at, prefixes, keep } => {
                let keep = if keep == 0 { self.limits.keep } else { keep };
                for [a, b, c, d, e] in prefixes {
                    self.keys.insert(u64::from_be_bytes([a, b, c, d, e, 0, 0, 0]), at, keep);
                }
            }
            Event::Claimed { at, claim, time, status, is_in_doubt, keep } => {
                self.claims.insert(KeptClaim::new(claim, time, status, is_in_doubt), at, keep.or(self.limits.keep));
            }
            Event::Forgot { keys, claims, latest } => {
                let [keys, claims] = [(keys, latest.0), (claims, latest.1)].map(|(loss, latest)| Loss {
                    latest: if latest == 0 { self.latest_in_old_record(loss.until) } else { latest },
                    ..loss
                });
                self.keys.loss.merge(keys);
                self.claims.loss.merge(claims);
            }
            // The events of format 1 are translated as they are read.
            Event::DoubtedInFormat1(..) | Event::ResolvedInFormat1 { .. } | Event::Unknown => {}
        }
    }

    /// Returns the open doubt that must go, if the doubts don't all fit in their memory.
    pub fn surplus_doubt(&self) -> Option<Doubt> {
        let all_fit = self.doubt_bytes() <= self.limits.doubts && self.doubts.len() <= MOST_DOUBTS;
        if all_fit { None } else { self.doubts.oldest_expendable().or_else(|| self.doubts.oldest()) }
    }

    /// Returns the memory that open and resolved doubts take together.
    pub fn doubt_bytes(&self) -> usize {
        self.doubts.bytes() + self.resolved.bytes()
    }

    /// Returns the open row that has this doubt, or else the doubt's record.
    pub fn row(&self, id: Id) -> Option<Row> {
        self.doubts.row(id).or_else(|| self.resolved.row(id))
    }

    /// Returns the doubt with this id, whether it is still open or is in the record of resolved doubts.
    pub fn doubt(&self, id: Id) -> Option<Doubt> {
        self.doubts.get(id).or_else(|| self.resolved.get(id)).map(|(_, doubt)| doubt)
    }

    /// Forgets the keys, the claims and the resolved doubts that have been kept for long enough.
    pub fn expire(&mut self, now: Now) {
        self.route_keeps.retain(|_, keeps| keeps.until >= now.steady);
        self.fit_keep_times();
        self.keys.expire(now.steady);
        self.claims.expire(now.steady);
        self.scopes.expire(now.steady);
        let is_old = |doubt: &Doubt| {
            doubt.resolutions.iter().all(|resolution| doubt.write.is_surely_older(resolution.time, KEEP_DOUBTS, now))
        };
        while let Some(oldest) = self.resolved.oldest().filter(is_old) {
            self.resolved.remove(oldest.write.id);
        }
    }

    /// Returns whether there may be a gap. This reads no clock, so a refusal in the usual case costs less.
    pub fn has_had_gap(&self) -> bool {
        self.gaps != Gaps::default() || self.keys.loss.gap_until().max(self.claims.loss.gap_until()) > 0
    }

    /// Returns the gaps because of which a key that isn't found may still have been sent. Some may have ended.
    pub fn key_gaps(&self, now: Now) -> [Gap; 2] {
        [self.gaps.keys, Gap::of_loss(self.keys.loss, now)]
    }

    /// Returns the gaps because of which a claim that isn't found may still have been taken.
    pub fn claim_gaps(&self, now: Now) -> [Gap; 2] {
        [self.gaps.claims, Gap::of_loss(self.claims.loss, now)]
    }

    /// Returns the time at which there will be room for another claim, if there is none now.
    ///
    /// A lone sidecar has the only copy of its claims. Refusing a new write loses nothing, where dropping a promised
    /// claim would stop the route until that claim had expired.
    pub fn claims_full_until(&self, now: u64) -> Option<u64> {
        let promised = || self.claims.promises().filter(|&(until, _)| until >= now);
        // Each write in flight and each doubt may yet leave a claim.
        let needed = promised().map(|(_, claims)| claims).sum::<usize>() + self.in_flight.len() + self.doubts.len();
        (needed >= Claims::capacity(self.limits.claims)).then(|| promised().map(|(until, _)| until).min())?
    }

    /// Returns how full the memories of keys, of claims and of doubts are, each as a share of what is sure to fit.
    pub fn used_ratios(&self) -> [(&'static str, f64); 3] {
        let capacity = Capacity::within(&self.limits);
        let ratio = |used: usize, most: usize| (used as f64 / most.max(1) as f64).min(1.0);
        let doubts = ratio(self.doubts.bytes(), self.limits.doubts).max(ratio(self.doubts.len(), MOST_DOUBTS));
        [
            ("keys", ratio(self.keys.len(), capacity.keys)),
            ("claims", ratio(self.claims.len(), capacity.claims)),
            ("doubts", doubts),
        ]
    }

    /// Returns whether this journal knows of any write.
    pub fn has_history(&self) -> bool {
        !self.keys.is_empty() || !self.claims.is_empty() || self.in_flight.len() + self.doubts.len() > 0
    }

    /// Returns when a loss ended at the latest. The previous release stored only the end of its gap, as `until`.
    fn latest_in_old_record(&self, until: u64) -> u64 {
        until.min(self.clock.steady())
    }

    /// Returns the memory in use. Writes in flight are left out, because their calls have reserved that memory.
    pub fn bytes(&self) -> usize {
        let routes = self.overrides.len() * OVERRIDE_BYTES + self.route_keeps.len() * ROUTE_BYTES;
        self.keys.bytes() + self.claims.bytes() + self.doubt_bytes() + routes
    }

    fn end_flight(&mut self, id: Id) -> Option<InFlight> {
        let flight = self.in_flight.remove(&id)?;
        for &key in &flight.write.keys {
            self.flight_keys.remove(&(key, id));
        }
        Some(flight)
    }

    fn add_doubt(&mut self, doubt: &Doubt) {
        let id = doubt.write.id;
        let known_since = self.end_flight(id).map(|flight| flight.known_since).or_else(|| Some(self.doubts.get(id)?.0));
        let earlier = self.resolved.get(id).and_then(|(_, record)| record.outcome());
        match doubt.resolutions.last() {
            // A snapshot may already have the record of a doubt that its log makes again.
            None if earlier.is_some() => {}
            None => self.doubts.insert(doubt, known_since.unwrap_or(self.sequence)),
            Some(resolution @ &Resolution { outcome, .. }) => {
                self.close(id);
                if known_since.is_some()
                    || earlier.is_some_and(|earlier| earlier != outcome) && outcome != Outcome::NotMade
                {
                    self.remember_doubt(doubt, resolution, self.clock.steady());
                }
                let is_correction = doubt.resolutions.len() > 1 || earlier.is_some();
                if let Some(claim) = doubt.write.claim.filter(|_| is_correction && outcome == Outcome::NotMade) {
                    self.claims.release(claim, id.millis());
                }
                if outcome.is_recorded() {
                    self.resolved.insert(doubt, 0);
                }
            }
        }
        self.make_room_in_record();
    }

    /// Ends an open doubt of which only the outcome is known.
    fn resolve(&mut self, id: Id, at: u64, resolution: Resolution) {
        let Some(mut doubt) = self.close(id) else { return };
        self.remember_doubt(&doubt, &resolution, at);
        if resolution.outcome.is_recorded() {
            // A handler that has been asked about the doubt is waiting to hear this.
            doubt.must_deliver = resolution.outcome == Outcome::NotMade && doubt.follow_up.last_check.is_some();
            doubt.resolutions.push(resolution);
            doubt.changed_at = at;
            self.resolved.insert(&doubt, 0);
        }
        self.make_room_in_record();
    }

    fn close(&mut self, id: Id) -> Option<Doubt> {
        let doubt = self.doubts.remove(id)?;
        if self.just_closed.len() == MOST_JUST_CLOSED {
            self.just_closed.pop_first();
        }
        self.just_closed.insert(id);
        Some(doubt)
    }

    /// Drops resolved doubts until the open ones fit. One that guards a key, or that the handler has yet to hear of,
    /// is worth more than the row of a write that was never sent, so it stays while there is such a row to drop.
    fn make_room_in_record(&mut self) {
        while (self.doubt_bytes() > self.limits.doubts || self.resolved.len() > MOST_DOUBTS)
            && let Some(oldest) = self.resolved.oldest_expendable()
        {
            self.resolved.remove(oldest.write.id);
        }
        while self.doubt_bytes() > self.limits.doubts
            && !self.doubts.has_expendable()
            && let Some(oldest) = self.resolved.oldest()
        {
            self.resolved.remove(oldest.write.id);
            self.has_forgotten_resolved = true;
        }
    }

    fn remember_doubt(&mut self, doubt: &Doubt, Resolution { outcome, time, .. }: &Resolution, at: u64) {
        // A requeued order must not be taken for a repeat once its key would have been forgotten anyway.
        let is_past = time.saturating_sub(doubt.ended()) > doubt.write.keep.or(self.limits.keep).promised;
        if !(doubt.is_refusal() || *outcome == Outcome::NotMade && is_past) {
            self.remember(&doubt.write, *outcome, doubt.grounds.status, at);
        }
    }

    /// Keeps a write's keys for `keep_keys`, and its claim too unless no payment was made.
    fn remember(&mut self, write: &Write, outcome: Outcome, status: Option<u16>, at: u64) {
        let keep = write.keep.or(self.limits.keep);
        for key in &write.keys {
            self.keys.insert(key.0, at, keep.promised);
        }
        let ending = match (outcome, status) {
            (Outcome::Made, _) | (Outcome::Other, Some(200..300)) => KeyEnding::Got2xx,
            (Outcome::Other | Outcome::Declined, _) => KeyEnding::Answered,
            (Outcome::NotMade | Outcome::Merged | Outcome::Expired | Outcome::Dropped, _) => KeyEnding::Unanswered,
        };
        if let Some(mark) = write.keys.first().and_then(|key| ending.mark(key.0)) {
            self.keys.insert(mark, at, keep.promised);
        }
        if let Some(claim) = write.claim.filter(|_| outcome != Outcome::NotMade) {
            let is_in_doubt = matches!(outcome, Outcome::Expired | Outcome::Dropped);
            self.claims.insert(KeptClaim::new(claim, write.id.millis(), status, is_in_doubt), at, keep);
        }
    }
}
