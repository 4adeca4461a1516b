//! Reads all that is remembered a piece at a time, so that neither a snapshot nor a restore copies it or holds up a call.

use std::ops::Deref;

use super::claims::Answered;
use super::entry::{Doubt, Event, OriginalRequest};
use super::state::State;
use crate::key::Id;
use crate::policy::generations::Cursor;
use crate::policy::sent_keys::SentKeys;

const DOUBTS_A_PIECE: usize = 100;
const ITEMS_A_PIECE: usize = 500;
const KEYS_A_RECORD: usize = 4096;

/// It misses nothing that was there at its start and stays. The order matters: a doubt that is resolved before its turn
/// leaves a claim and keys, which are read later.
pub struct Scan {
    doubts_after: Option<Id>,
    since: u64,
    claims: Cursor,
    keys: Cursor,
}

pub enum Piece {
    Doubts(Vec<Doubt>),
    Claims { at: u64, claims: Vec<Answered> },
    Keys { at: u64, hashes: Vec<u64> },
}

impl Scan {
    /// With no `doubts_after` it reads no doubts. It may leave out claims and keys from before `since`.
    pub fn new(doubts_after: Option<Id>, since: u64) -> Self {
        Self { doubts_after, since, claims: Cursor::default(), keys: Cursor::default() }
    }

    pub fn next(&mut self, state: &State) -> Option<Piece> {
        let contents = &state.contents;
        if let Some(after) = self.doubts_after {
            let doubts: Vec<_> = contents.doubts.after(after, None).take(DOUBTS_A_PIECE).collect();
            self.doubts_after = doubts.last().map(|doubt| doubt.write.id);
            if !doubts.is_empty() {
                return Some(Piece::Doubts(doubts));
            }
        }
        if let Some((at, claims)) = contents.claims.read(&mut self.claims, self.since, ITEMS_A_PIECE, |_, &item| item) {
            return Some(Piece::Claims { at, claims });
        }
        let (at, hashes) = contents.keys.read(&mut self.keys, self.since, ITEMS_A_PIECE, SentKeys::hash)?;
        Some(Piece::Keys { at, hashes })
    }
}

impl Piece {
    fn events(self) -> Vec<Event> {
        match self {
            Self::Doubts(doubts) => doubts.into_iter().map(Event::Doubted).collect(),
            Self::Claims { at, claims } => {
                let event = |answered: &Answered| {
                    let OriginalRequest { time, status, .. } = answered.first();
                    Event::Claimed { at, claim: answered.claim(), time, status }
                };
                claims.iter().map(event).collect()
            }
            Self::Keys { at, hashes } => {
                hashes.chunks(KEYS_A_RECORD).map(|hashes| Event::keys(at, hashes.iter().copied())).collect()
            }
        }
    }
}

/// The small part of the state as it is when a new log begins. The rest is read later, and so may already have some of
/// what that log says, which does no harm when it is said again.
pub struct Snapshot {
    start: Vec<Event>,
    gap_until: u64,
}

impl Snapshot {
    pub fn begin(state: &State) -> Self {
        let contents = &state.contents;
        let settled = contents.in_flight.iter().filter(|(_, flight)| flight.is_settled);
        let start = (contents.orders.values().cloned().map(Event::Overridden))
            .chain(contents.roster.events())
            .chain(contents.in_flight.values().map(|flight| Event::Began(flight.write.clone())))
            .chain(settled.map(|(&id, _)| Event::Settled { id }));
        Self { start: start.collect(), gap_until: contents.gap_until }
    }

    /// The gap is the last, so that a snapshot without it is known to be cut off.
    pub fn events<S: Deref<Target = State>>(self, lock: impl Fn() -> S + Copy) -> impl Iterator<Item = Event> {
        let mut scan = Scan::new(Some(Id(0)), 0);
        let losses = move || {
            let contents = &lock().contents;
            Event::Forgot { keys: contents.keys.loss, claims: contents.claims.loss }
        };
        (self.start.into_iter())
            .chain(std::iter::from_fn(move || scan.next(&lock())).flat_map(Piece::events))
            .chain(std::iter::once_with(losses))
            .chain([Event::Gap { until: self.gap_until }])
    }
}
