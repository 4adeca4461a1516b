//! What the journal knows. Events change it, so applying a folder's events again gives the same state.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::claims::{Claims, KeptClaim};
use super::doubts::{Doubts, KEEP_DOUBTS, MOST_DOUBTS};
use super::limits::Limits;
use crate::journal::record::{Doubt, Ending, Event, Outcome, Override, Resolution, Roster};
use crate::journal::write::Write;
use crate::key::{Id, KeyHash};
use crate::policy::sent_keys::SentKeys;

/// This is more than the number of doubts that can close while one batch is on its way to Valkey.
const MOST_JUST_CLOSED: usize = 4096;

pub struct InFlight {
    pub write: Arc<Write>,
    pub known_since: u64,
    /// A repeat has resolved this write, so it will leave no doubt however it ends.
    pub is_resolved: bool,
}

#[derive(Default)]
pub struct State {
    pub keys: SentKeys,
    pub claims: Claims,
    pub in_flight: BTreeMap<Id, InFlight>,
    /// This index has each key of each write in flight.
    pub(super) flight_keys: BTreeSet<(KeyHash, Id)>,
    pub doubts: Doubts,
    /// These doubts were resolved as made, so their repeats could charge twice. They use the room that `doubts` leaves.
    pub made: Doubts,
    /// Some of `made` had to go early, and no warning has said so yet.
    pub has_forgotten_made: bool,
    /// Valkey may still send these doubts as open, because it hasn't yet heard that they were closed here.
    pub just_closed: BTreeSet<Id>,
    pub overrides: BTreeMap<Arc<str>, Override>,
    pub roster: Roster,
    /// Whole writes may be missing from the journal, and their keys would have been kept until this time.
    pub gap_until: u64,
    pub limits: Limits,
    /// This counts the events of this run. A write's `known_since` is the count when this replica first heard of it,
    /// which puts writes in order without comparing any clocks.
    pub sequence: u64,
}

impl State {
    pub fn new(limits: Limits) -> Self {
        Self { keys: SentKeys::new(limits.keys), claims: Claims::new(limits.claims), limits, ..Self::default() }
    }

    pub fn set_limits(&mut self, limits: Limits) {
        self.limits = limits;
        self.keys.set_limit(limits.keys, limits.keep);
        self.claims.set_limit(limits.claims, limits.keep);
        self.make_room_among_made();
    }

    pub fn apply(&mut self, event: Event) {
        self.sequence += 1;
        match event {
            Event::Began(write) => {
                self.flight_keys.extend(write.keys.iter().map(|&key| (key, write.id)));
                self.in_flight.insert(write.id, InFlight { write, known_since: self.sequence, is_resolved: false });
            }
            Event::Ended { id, at, ending } => {
                if let Some((flight, Ending::Answered { status, frees_key })) = self.end_flight(id).zip(Some(ending)) {
                    self.remember(&flight.write, if frees_key { Outcome::NotMade } else { Outcome::Other }, status, at);
                }
            }
            Event::Doubted(doubt) => self.add_doubt(&doubt),
            Event::Resolved { id, resolution } => self.resolve(id, resolution),
            Event::FlightResolved { id } => {
                self.in_flight.entry(id).and_modify(|flight| flight.is_resolved = true);
            }
            Event::Overridden(given) => drop(self.overrides.insert(given.route.clone(), given)),
            Event::Gap { until } => self.gap_until = until,
            Event::Roster { fleet, epoch } => self.roster = Roster { fleet, epoch, members: Vec::new() },
            Event::Member(member) => self.roster.members.push(member),
            Event::Keys { at, prefixes } => {
                for [a, b, c, d, e] in prefixes {
                    self.keys.insert(u64::from_be_bytes([a, b, c, d, e, 0, 0, 0]), at, self.limits.keep);
                }
            }
            Event::Claimed { at, claim, time, status, is_in_doubt } => {
                self.claims.insert(KeptClaim::new(claim, time, status, is_in_doubt), at, self.limits.keep);
            }
            Event::Forgot { keys, claims } => {
                self.keys.loss.merge(keys);
                self.claims.loss.merge(claims);
            }
            // The events of format 1 are translated as they are read.
            Event::DoubtedInFormat1(..) | Event::ResolvedInFormat1 { .. } | Event::Unknown => {}
        }
    }

    /// Returns the oldest doubt if the doubts don't all fit in their memory.
    pub fn surplus_doubt(&self) -> Option<Doubt> {
        let all_fit = self.doubts.bytes() <= self.limits.doubts && self.doubts.len() <= MOST_DOUBTS;
        if all_fit { None } else { self.doubts.oldest() }
    }

    /// Forgets the keys, the claims and the resolved doubts that have been kept for long enough.
    pub fn expire(&mut self, now: u64) {
        self.keys.expire(now, self.limits.keep);
        self.claims.expire(now, self.limits.keep);
        let is_old = |resolution: &Resolution| now.saturating_sub(resolution.time) > KEEP_DOUBTS;
        while let Some(oldest) = self.made.oldest().filter(|doubt| doubt.resolutions.iter().all(is_old)) {
            self.made.remove(oldest.write.id);
        }
    }

    /// Returns the time until which a key that isn't found may still have been sent.
    pub fn key_gap_until(&self) -> u64 {
        self.gap_until.max(self.keys.loss.gap_until())
    }

    /// Returns the time until which a claim that isn't found may still have been taken.
    pub fn claim_gap_until(&self) -> u64 {
        self.gap_until.max(self.claims.loss.gap_until())
    }

    /// Returns the memory in use. Writes in flight are left out, because their calls have reserved that memory.
    pub fn bytes(&self) -> usize {
        self.keys.bytes() + self.claims.bytes() + self.doubts.bytes() + self.made.bytes()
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
        match doubt.resolutions.last() {
            None => self.doubts.insert(doubt, known_since.unwrap_or(self.sequence)),
            Some(resolution) => {
                self.resolve(id, resolution.clone());
                if resolution.outcome == Outcome::Made {
                    self.made.insert(doubt, 0);
                }
            }
        }
        self.make_room_among_made();
    }

    fn resolve(&mut self, id: Id, resolution: Resolution) {
        let Some(mut doubt) = self.doubts.remove(id) else { return };
        self.remember(&doubt.write, resolution.outcome, doubt.grounds.status, resolution.time);
        if self.just_closed.len() == MOST_JUST_CLOSED {
            self.just_closed.pop_first();
        }
        self.just_closed.insert(id);
        if resolution.outcome == Outcome::Made {
            doubt.resolutions.push(resolution);
            self.made.insert(&doubt, 0);
            self.make_room_among_made();
        }
    }

    fn make_room_among_made(&mut self) {
        while self.doubts.bytes() + self.made.bytes() > self.limits.doubts
            && let Some(oldest) = self.made.oldest()
        {
            self.made.remove(oldest.write.id);
            self.has_forgotten_made = true;
        }
    }

    /// Keeps a write's keys for `keep_keys`, and its claim too unless no payment was made.
    fn remember(&mut self, write: &Write, outcome: Outcome, status: Option<u16>, at: u64) {
        for key in &write.keys {
            self.keys.insert(key.0, at, self.limits.keep);
        }
        if let Some(claim) = write.claim.filter(|_| outcome != Outcome::NotMade) {
            let is_in_doubt = matches!(outcome, Outcome::Expired | Outcome::Dropped);
            self.claims.insert(KeptClaim::new(claim, write.id.millis(), status, is_in_doubt), at, self.limits.keep);
        }
    }
}
