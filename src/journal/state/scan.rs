//! Reads the whole state a piece at a time, so that neither a snapshot nor a restore copies it or holds up a call.

use std::ops::Deref;

use super::claims::{KeptClaim, OriginalRequest, WriteState};
use super::memory::State;
use crate::journal::record::{Doubt, Event};
use crate::key::Id;
use crate::policy::generations::Cursor;
use crate::policy::sent_keys::SentKeys;

const DOUBTS_PER_PIECE: usize = 100;
const ITEMS_PER_PIECE: usize = 500;
const KEYS_PER_RECORD: usize = 4096;

/// A reader that misses nothing that was in the state when it began and is still there.
///
/// Open doubts are read first, because one that is resolved meanwhile leaves its traces in the parts that are read later.
pub struct Scan {
    /// These are the last ids read of the open doubts and of those that were made. `None` means that all have been read.
    doubts_after: [Option<Id>; 2],
    since: u64,
    claims: Cursor,
    keys: Cursor,
}

pub enum Piece {
    Doubts(Vec<Doubt>),
    Claims { at: u64, claims: Vec<KeptClaim> },
    Keys { at: u64, hashes: Vec<u64> },
}

impl Scan {
    /// Starts a scan that reads no doubts if `doubts_after` is `None`, and may skip claims and keys older than `since`.
    pub fn new(doubts_after: Option<Id>, since: u64) -> Self {
        Self { doubts_after: [doubts_after; 2], since, claims: Cursor::default(), keys: Cursor::default() }
    }

    pub fn next(&mut self, state: &State) -> Option<Piece> {
        for (after, doubts) in self.doubts_after.iter_mut().zip([&state.doubts, &state.made]) {
            let piece: Vec<_> = after.iter().flat_map(|&id| doubts.after(id, None)).take(DOUBTS_PER_PIECE).collect();
            *after = piece.last().map(|doubt| doubt.write.id);
            if !piece.is_empty() {
                return Some(Piece::Doubts(piece));
            }
        }
        if let Some((at, claims)) = state.claims.read(&mut self.claims, self.since, ITEMS_PER_PIECE, |_, &item| item) {
            return Some(Piece::Claims { at, claims });
        }
        let (at, hashes) = state.keys.read(&mut self.keys, self.since, ITEMS_PER_PIECE, SentKeys::hash)?;
        Some(Piece::Keys { at, hashes })
    }
}

impl Piece {
    fn events(self) -> Vec<Event> {
        match self {
            Self::Doubts(doubts) => doubts.into_iter().map(Event::Doubted).collect(),
            Self::Claims { at, claims } => {
                let event = |kept: &KeptClaim| {
                    let OriginalRequest { time, status, state } = kept.original();
                    Event::Claimed { at, claim: kept.claim(), time, status, is_in_doubt: state == WriteState::InDoubt }
                };
                claims.iter().map(event).collect()
            }
            Self::Keys { at, hashes } => {
                hashes.chunks(KEYS_PER_RECORD).map(|hashes| Event::keys(at, hashes.iter().copied())).collect()
            }
        }
    }
}

/// The small parts of the state, copied as a new log begins.
///
/// The large parts are read later, so they may already include some of the new log's events. Applying those twice does no harm.
pub struct Snapshot {
    start: Vec<Event>,
    gap_until: u64,
}

impl Snapshot {
    pub fn begin(state: &State) -> Self {
        let resolved = state.in_flight.iter().filter(|(_, flight)| flight.is_resolved);
        let start = (state.overrides.values().cloned().map(Event::Overridden))
            .chain(state.roster.events())
            .chain(state.in_flight.values().map(|flight| Event::Began(flight.write.clone())))
            .chain(resolved.map(|(&id, _)| Event::FlightResolved { id }));
        Self { start: start.collect(), gap_until: state.gap_until }
    }

    /// Returns the snapshot's events. `Gap` is always the last, so a file that lacks it is known to be cut off.
    pub fn events<S: Deref<Target = State>>(self, lock: impl Fn() -> S + Copy) -> impl Iterator<Item = Event> {
        let mut scan = Scan::new(Some(Id(0)), 0);
        let losses = |state: S| Event::Forgot { keys: state.keys.loss, claims: state.claims.loss };
        (self.start.into_iter())
            .chain(std::iter::from_fn(move || scan.next(&lock())).flat_map(Piece::events))
            .chain(std::iter::once_with(move || losses(lock())))
            .chain([Event::Gap { until: self.gap_until }])
    }
}
