//! Finds doubts, open and resolved.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;
use parking_lot::MutexGuard;
use serde::{Deserialize, Serialize};

use super::open::Journal;
use super::state::{Filter, RouteRows, Row};
use crate::key::Id;

/// A search looks at this many doubts each time that it has the store's lock, so that no call waits for long.
const DOUBTS_PER_LOCK: usize = 1000;

/// The doubts that a search covers.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, strum::EnumString, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum DoubtState {
    #[default]
    Open,
    Resolved,
    All,
}

impl Journal {
    /// Returns the open row that has this doubt, or else the doubt's record.
    pub fn row(&self, id: Id) -> Option<Row> {
        self.store.lock().row(id)
    }

    /// Returns the ids of the rows after this id that match, oldest first.
    pub fn search(&self, after: Id, state: DoubtState, filter: &Filter) -> impl Iterator<Item = Id> {
        let mut after = Some(after);
        let next_piece = move || {
            let (from, store) = (after?, self.store.lock());
            let [open, resolved] = [(DoubtState::Open, &store.doubts), (DoubtState::Resolved, &store.resolved)]
                .map(|(kind, doubts)| [kind, DoubtState::All].contains(&state).then(|| doubts.search(from, filter)))
                .map(|found| found.into_iter().flatten());
            let piece: Vec<_> = open.merge(resolved).take(DOUBTS_PER_LOCK).collect();
            MutexGuard::unlock_fair(store.inner);
            after = piece.get(DOUBTS_PER_LOCK - 1).map(|&(id, _)| id);
            Some(piece)
        };
        std::iter::from_fn(next_piece).flatten().filter_map(|(id, is_match)| is_match.then_some(id))
    }

    /// Returns the open rows of each route that has any.
    pub fn doubts_by_route(&self) -> BTreeMap<Arc<str>, RouteRows> {
        self.store.lock().doubts.rows_by_route().clone()
    }

    pub fn doubts_on_route(&self, route: &str) -> Option<RouteRows> {
        self.store.lock().doubts.rows_by_route().get(route).copied()
    }

    /// Returns whether a route has any doubt, open or resolved.
    pub fn knows_route(&self, route: &str) -> bool {
        let store = self.store.lock();
        [&store.doubts, &store.resolved].iter().any(|doubts| doubts.rows_by_route().contains_key(route))
    }

    /// Returns how many doubts this run has dropped for want of room, and how many have expired.
    pub fn forgotten_doubts(&self) -> (u64, u64) {
        (self.store.dropped_doubts.get(), self.store.expired_doubts.get())
    }
}
