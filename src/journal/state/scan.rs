//! Reads the whole state a piece at a time, so that neither a snapshot nor a restore copies it or holds up a call.

use std::ops::Deref;
use std::sync::Arc;

use super::claims::{KeptClaim, OriginalRequest, WriteState};
use super::memory::State;
use crate::journal::doubt::Doubt;
use crate::journal::gap::Gaps;
use crate::journal::record::Event;
use crate::key::Id;
use crate::policy::recent::{Batch, Cursor};
use crate::policy::sent_keys::SentKeys;

const DOUBTS_PER_PIECE: usize = 100;
/// A piece ends after this many doubts even if it skips them all, so that it holds the lock only briefly.
const DOUBTS_SEEN_PER_PIECE: usize = 2000;
const ITEMS_PER_PIECE: usize = 500;
const KEYS_PER_RECORD: usize = 4096;

/// A reader that misses nothing that was in the state when it began and is still there.
///
/// Open doubts are read first, because one that is resolved meanwhile leaves its traces in the parts that are read later.
pub struct Scan {
    /// These are the last ids read of the open doubts and of the resolved ones. `None` means that all have been read.
    doubts_after: [Option<Id>; 2],
    since: u64,
    claims: Cursor,
    keys: Cursor,
}

pub enum Piece {
    Doubts(Vec<Doubt>),
    Claims(Batch<KeptClaim>),
    Keys(Batch<u64>),
}

impl Scan {
    /// Starts a scan that reads no doubts if `doubts_after` is `None`, and may skip whatever is older than `since`.
    pub fn new(doubts_after: Option<Id>, since: u64) -> Self {
        Self { doubts_after: [doubts_after; 2], since, claims: Cursor::default(), keys: Cursor::default() }
    }

    pub fn has_read_doubts(&self) -> bool {
        self.doubts_after == [None; 2]
    }

    pub fn next(&mut self, state: &State) -> Option<Piece> {
        for (after, doubts) in self.doubts_after.iter_mut().zip([&state.doubts, &state.resolved]) {
            let Some(from) = after.take() else { continue };
            let mut piece = Vec::new();
            for (id, doubt) in doubts.changed_since(from, self.since).take(DOUBTS_SEEN_PER_PIECE) {
                *after = Some(id);
                piece.extend(doubt);
                if piece.len() == DOUBTS_PER_PIECE {
                    break;
                }
            }
            if after.is_some() {
                return Some(Piece::Doubts(piece));
            }
        }
        if let Some(mut claims) = state.claims.read(&mut self.claims, self.since, ITEMS_PER_PIECE, |_, &item| item) {
            claims.items.retain(|kept| !kept.is_released());
            return Some(Piece::Claims(claims));
        }
        state.keys.read(&mut self.keys, self.since, ITEMS_PER_PIECE, SentKeys::hash).map(Piece::Keys)
    }
}

impl Piece {
    fn events(self) -> Vec<Event> {
        match self {
            Self::Doubts(doubts) => doubts.into_iter().map(Event::Doubted).collect(),
            Self::Claims(Batch { at, keep, items }) => {
                let event = |kept: &KeptClaim| {
                    let OriginalRequest { time, status, state, .. } = kept.original();
                    Event::Claimed {
                        at,
                        claim: kept.claim(),
                        time,
                        status,
                        is_in_doubt: state == WriteState::InDoubt,
                        keep,
                    }
                };
                items.iter().map(event).collect()
            }
            Self::Keys(Batch { at, keep, items }) => {
                let event = |hashes: &[u64]| Event::keys(at, keep.wanted, hashes.iter().copied());
                items.chunks(KEYS_PER_RECORD).map(event).collect()
            }
        }
    }
}

/// The small parts of the state, copied as a new log begins.
///
/// The large parts are read later, so they may already include some of the new log's events. Applying those twice does no harm.
pub struct Snapshot {
    start: Vec<Event>,
    gaps: Gaps,
}

impl Snapshot {
    pub fn begin(state: &State) -> Self {
        let resolved = state.in_flight.iter().filter_map(|(&id, flight)| Some((id, flight.resolved_as?)));
        let scope_event =
            |(route, scope, until)| Event::ScopeUsed { route: Arc::clone(route), scope: Arc::clone(scope), until };
        let start = (state.overrides.values().cloned().map(Event::Overridden))
            .chain(state.route_keeps.iter().map(|(route, &keeps)| Event::RouteKeeps { route: route.clone(), keeps }))
            .chain(state.roster.events())
            .chain(state.scopes.all().map(scope_event))
            .chain(state.in_flight.values().map(|flight| Event::Began(flight.write.clone())))
            .chain(resolved.map(|(id, outcome)| Event::FlightResolved { id, outcome }));
        Self { start: start.collect(), gaps: state.gaps }
    }

    /// Returns the snapshot's events. `Gap` is always the last, so a file that lacks it is known to be cut off.
    pub fn events<S: Deref<Target = State>>(self, lock: impl Fn() -> S + Copy) -> impl Iterator<Item = Event> {
        let mut scan = Scan::new(Some(Id(0)), 0);
        let losses = |state: S| Event::forgot(state.keys.loss, state.claims.loss);
        (self.start.into_iter())
            .chain(std::iter::from_fn(move || scan.next(&lock())).flat_map(Piece::events))
            .chain(std::iter::once_with(move || losses(lock())))
            .chain([Event::gaps(self.gaps)])
    }
}
