//! Each route's latest outages. Times are Unix milliseconds.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::policy::breaker::Mode;

pub(super) const MOST_A_ROUTE: usize = 50;
/// A map's nodes may be half empty, and each allocation has a header.
const ENTRY: usize = 2 * size_of::<(Key, Outage)>() + 64;

/// The route, and when the outage began.
pub(super) type Key = (Arc<str>, u64);

/// From a circuit's leaving the closed state until its return. This is the stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outage {
    pub route: Arc<str>,
    pub began: u64,
    pub ended: Option<u64>,
    pub reason: Box<str>,
    pub end_reason: Option<Box<str>>,
    /// As it began. A hold is enforced in either mode.
    pub mode: Mode,
    #[serde(flatten)]
    pub cost: Cost,
}

/// In calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cost {
    pub failed: u64,
    pub refused: u64,
    /// The writes that it put in doubt, whatever has become of them since.
    pub in_doubt: u64,
    /// Those that only shadow mode let through.
    pub would_refuse: u64,
}

#[derive(Default)]
pub struct Outages {
    pub(super) all: BTreeMap<Key, Outage>,
    /// Counts the changes.
    pub(super) version: u64,
    pub(super) bytes: usize,
    limit: usize,
}

impl Outages {
    pub(super) fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
        self.fit();
    }

    pub fn iter(&self) -> impl Iterator<Item = &Outage> {
        self.all.values()
    }

    /// Oldest first.
    pub fn of(&self, route: &Arc<str>) -> impl DoubleEndedIterator<Item = &Outage> {
        self.all.range((route.clone(), 0)..=(route.clone(), u64::MAX)).map(|(_, outage)| outage)
    }

    /// Gives its start and its cost so far. One that the last run left unfinished goes on in its place.
    pub fn begin(&mut self, mut outage: Outage) -> (u64, Cost) {
        match self.of(&outage.route).next_back() {
            Some(latest) if latest.ended.is_none() => return (latest.began, latest.cost),
            // The start is its key and its order, even within a millisecond or with the clock set back.
            Some(latest) => outage.began = outage.began.max(latest.began.saturating_add(1)),
            None => {}
        }
        let begun = (outage.began, outage.cost);
        self.insert(outage);
        begun
    }

    /// Says whether that changed it.
    pub fn set_cost(&mut self, route: &Arc<str>, began: u64, cost: Cost) -> bool {
        let Some(outage) = self.all.get_mut(&(route.clone(), began)) else { return false };
        let has_changed = std::mem::replace(&mut outage.cost, cost) != cost;
        self.version += u64::from(has_changed);
        has_changed
    }

    pub fn end(&mut self, route: &Arc<str>, began: u64, ended: u64, reason: &str) {
        if let Some(outage) = self.remove(&(route.clone(), began)) {
            self.insert(Outage { ended: Some(ended.max(began)), end_reason: Some(reason.into()), ..outage });
        }
    }

    pub fn unfinished(&self) -> Vec<Key> {
        self.all.iter().filter(|(_, outage)| outage.ended.is_none()).map(|(key, _)| key.clone()).collect()
    }

    /// An unfinished outage changes by lasting: after a kill, it ends when it was last saved. Says whether there is one.
    pub fn note_time_passing(&mut self) -> bool {
        let is_lasting = self.iter().any(|outage| outage.ended.is_none());
        self.version += u64::from(is_lasting);
        is_lasting
    }

    pub(super) fn insert(&mut self, outage: Outage) {
        let (route, began) = (outage.route.clone(), outage.began);
        self.remove(&(route.clone(), began));
        self.bytes += weight(&outage);
        self.all.insert((route.clone(), began), outage);
        let surplus = self.of(&route).nth_back(MOST_A_ROUTE).map(|oldest| oldest.began);
        surplus.and_then(|began| self.remove(&(route, began)));
        self.version += 1;
        self.fit();
    }

    fn remove(&mut self, key: &Key) -> Option<Outage> {
        self.all.remove(key).inspect(|outage| self.bytes -= weight(outage))
    }

    /// The oldest go first, but a route's latest outlasts the others' earlier ones. It frees an eighth at a time.
    fn fit(&mut self) {
        if self.bytes <= self.limit {
            return;
        }
        let next_routes = self.all.keys().skip(1).map(|(route, _)| Some(route)).chain([None]);
        let rank = |(outage, next): (&Outage, Option<&Arc<str>>)| {
            (outage.ended.is_none(), next != Some(&outage.route), outage.began, outage.route.clone())
        };
        let mut order: Vec<_> = self.all.values().zip(next_routes).map(rank).collect();
        order.sort_unstable();
        for (.., began, route) in order {
            if self.bytes <= self.limit - self.limit / 8 {
                break;
            }
            self.remove(&(route, began));
        }
    }
}

fn weight(outage: &Outage) -> usize {
    ENTRY + outage.route.len() + outage.reason.len() + outage.end_reason.as_deref().map_or(0, str::len)
}
