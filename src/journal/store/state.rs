//! What the journal knows. Only events change it, so reading them again gives the same state.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::claims::{Answered, Claims};
use super::doubts::Doubts;
use super::entry::{Doubt, Ending, Event, OriginalRequest, Override, Roster, Write, WriteState};
use super::limits::Limits;
use crate::key::{Id, KeyHash};
use crate::policy::sent_keys::SentKeys;

pub struct InFlight {
    pub write: Arc<Write>,
    /// A repeat has had a final answer meanwhile, so however this one ends, it leaves no doubt.
    pub(super) is_settled: bool,
}

/// What a snapshot holds.
pub struct Contents {
    pub keys: SentKeys,
    pub claims: Claims,
    pub in_flight: BTreeMap<Id, InFlight>,
    pub doubts: Doubts,
    pub orders: BTreeMap<Arc<str>, Override>,
    pub roster: Roster,
    /// Until then, writes may be missing altogether.
    pub gap_until: u64,
}

pub struct State {
    pub contents: Contents,
    pub limits: Limits,
    /// The keys of the writes that are in flight or in doubt.
    open_keys: BTreeSet<(KeyHash, Id)>,
}

/// What is known of a write that is about to be refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    New,
    /// It may not be new, for all that is known.
    Unchecked,
    SentBefore,
    Duplicate(OriginalRequest),
}

impl State {
    pub fn new(limits: Limits) -> Self {
        let contents = Contents {
            keys: SentKeys::new(limits.keys),
            claims: Claims::new(limits.claims),
            in_flight: BTreeMap::new(),
            doubts: Doubts::default(),
            orders: BTreeMap::new(),
            roster: Roster::default(),
            gap_until: 0,
        };
        Self { contents, limits, open_keys: BTreeSet::new() }
    }

    pub fn set_limits(&mut self, limits: Limits) {
        self.limits = limits;
        self.contents.keys.set_limit(limits.keys, limits.keep);
        self.contents.claims.set_limit(limits.claims, limits.keep);
    }

    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Began(write) => {
                self.open_keys.extend(write.keys.iter().map(|&key| (key, write.id)));
                self.contents.in_flight.insert(write.id, InFlight { write, is_settled: false });
            }
            Event::Ended { id, at, ending } => self.end(id, at, ending),
            Event::Doubted(doubt) => self.add_doubt(doubt),
            Event::Resolved { id, at, was_made } => self.resolve(id, at, was_made),
            Event::Overridden(order) => drop(self.contents.orders.insert(order.route.clone(), order)),
            Event::Gap { until } => self.contents.gap_until = until,
            Event::Roster { fleet, epoch } => self.contents.roster = Roster { fleet, epoch, members: Vec::new() },
            Event::Member(member) => self.contents.roster.members.push(member),
            Event::Keys { at, prints } => {
                for [a, b, c, d, e] in prints {
                    self.contents.keys.insert(u64::from_be_bytes([a, b, c, d, e, 0, 0, 0]), at, self.limits.keep);
                }
            }
            Event::Claimed { at, claim, time, status } => {
                self.contents.claims.insert(Answered::new(claim, time, status), at, self.limits.keep);
            }
            Event::Settled { id } => {
                self.contents.in_flight.entry(id).and_modify(|flight| flight.is_settled = true);
            }
            Event::Forgot { keys, claims } => {
                self.contents.keys.loss.merge(keys);
                self.contents.claims.loss.merge(claims);
            }
        }
    }

    /// Says nothing of gaps. The write itself, if it has been entered, is left out.
    pub fn look_up(&self, write: &Write) -> Lookup {
        if let Some(first) = self.first_with_claim(write) {
            return Lookup::Duplicate(first);
        }
        let is_known =
            |&key: &KeyHash| self.open_with(key).any(|id| id != write.id) || self.contents.keys.contains(key.0);
        if write.keys.iter().any(is_known) { Lookup::SentBefore } else { Lookup::New }
    }

    pub fn first_with_claim(&self, write: &Write) -> Option<OriginalRequest> {
        let (claim, &key) = write.claim.zip(write.keys.first())?;
        let Contents { in_flight, doubts, claims, .. } = &self.contents;
        let open = self.open_with(key).filter(|&id| id != write.id).find_map(|id| {
            let (other, state, status) = match doubts.get(id) {
                Some(doubt) => (doubt.write, WriteState::InDoubt, doubt.grounds.status),
                None => (in_flight.get(&id)?.write.clone(), WriteState::InFlight, None),
            };
            write.is_duplicate_of(&other).then_some(OriginalRequest { time: id.millis(), state, status })
        });
        open.or_else(|| claims.get(claim))
    }

    pub fn doubts_by_route(&self) -> &BTreeMap<Arc<str>, usize> {
        self.contents.doubts.by_route()
    }

    /// The oldest, while they don't all fit.
    pub fn surplus_doubt(&self) -> Option<Doubt> {
        let doubts = &self.contents.doubts;
        if doubts.fit_in(self.limits.doubts) { None } else { doubts.get(doubts.oldest()?) }
    }

    pub fn expire_keys(&mut self, now: u64) {
        self.contents.keys.expire(now, self.limits.keep);
        self.contents.claims.expire(now, self.limits.keep);
    }

    /// Until when a key that is missing may have been sent.
    pub fn key_gap_until(&self) -> u64 {
        self.contents.gap_until.max(self.contents.keys.loss.gap_until())
    }

    /// Until when a claim that is missing may have been taken.
    pub fn claim_gap_until(&self) -> u64 {
        self.contents.gap_until.max(self.contents.claims.loss.gap_until())
    }

    /// But for the writes in flight, which are their calls'.
    pub fn bytes(&self) -> usize {
        self.contents.keys.bytes() + self.contents.claims.bytes() + self.contents.doubts.bytes()
    }

    fn open_with(&self, key: KeyHash) -> impl Iterator<Item = Id> {
        self.open_keys.range((key, Id(0))..).take_while(move |&&(other, _)| other == key).map(|&(_, id)| id)
    }

    fn end(&mut self, id: Id, at: u64, ending: Ending) {
        let Some(InFlight { write, is_settled }) = self.contents.in_flight.remove(&id) else { return };
        let status = match ending {
            Ending::InDoubt(grounds) if !is_settled => return self.add_doubt(Doubt { write, grounds }),
            Ending::InDoubt(ref grounds) => grounds.status,
            Ending::Answered { status, .. } => Some(status),
            Ending::NotSent => None,
        };
        self.close(&write);
        if ending != Ending::NotSent {
            self.remember(&write, !ending.frees_claim(), status, at);
        }
        if let (Ending::Answered { is_final: true, .. }, Some(&key)) = (ending, write.keys.first()) {
            for earlier in self.open_with(key).collect::<Vec<_>>() {
                if let Some(flight) = self.contents.in_flight.get_mut(&earlier) {
                    flight.is_settled |= write.repeats(&flight.write);
                } else if self.contents.doubts.get(earlier).is_some_and(|doubt| write.repeats(&doubt.write)) {
                    self.resolve(earlier, at, true);
                }
            }
        }
    }

    fn add_doubt(&mut self, doubt: Doubt) {
        self.open_keys.extend(doubt.write.keys.iter().map(|&key| (key, doubt.write.id)));
        self.contents.doubts.insert(&doubt);
    }

    fn resolve(&mut self, id: Id, at: u64, was_made: bool) {
        let Some(doubt) = self.contents.doubts.remove(id) else { return };
        self.close(&doubt.write);
        self.remember(&doubt.write, was_made, doubt.grounds.status, at);
    }

    fn close(&mut self, write: &Write) {
        for &key in &write.keys {
            self.open_keys.remove(&(key, write.id));
        }
    }

    fn remember(&mut self, write: &Write, keeps_claim: bool, status: Option<u16>, at: u64) {
        write.keys.iter().for_each(|key| self.contents.keys.insert(key.0, at, self.limits.keep));
        if let Some(claim) = write.claim.filter(|_| keeps_claim) {
            self.contents.claims.insert(Answered::new(claim, write.id.millis(), status), at, self.limits.keep);
        }
    }
}

impl Roster {
    pub fn events(&self) -> impl Iterator<Item = Event> {
        let start = Event::Roster { fleet: self.fleet.clone(), epoch: self.epoch.clone() };
        std::iter::once(start).chain(self.members.iter().cloned().map(Event::Member))
    }
}
