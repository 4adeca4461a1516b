//! The writes in doubt. They are many, long kept and seldom read, so they stay encoded, in under half the memory.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use super::entry::Doubt;
use crate::key::Id;

/// Whatever the memory, since a fleet's Valkey has them too.
pub const MOST_DOUBTS: usize = 100_000;
pub const KEEP_DOUBTS: u64 = 30 * 86_400_000;
/// In bytes. A smaller doubt counts as this much too, so that the bound can be stated as a number.
const ORDINARY: usize = 320;
/// What the trees and the allocator add for a doubt, and for each of its keys.
const OVERHEAD: usize = 88;
const KEY_OVERHEAD: usize = 56;

#[derive(Default)]
pub struct Doubts {
    all: BTreeMap<Id, Box<[u8]>>,
    by_route: BTreeMap<Arc<str>, usize>,
    bytes: usize,
}

impl Doubts {
    pub fn capacity(most_bytes: usize) -> usize {
        MOST_DOUBTS.min(most_bytes / ORDINARY)
    }

    pub fn insert(&mut self, doubt: &Doubt) {
        self.remove(doubt.write.id);
        // Copied, since shrinking in place would leave a sliver of free memory behind each.
        let encoded: Box<[u8]> = postcard::to_stdvec(doubt).unwrap_or_default()[..].into();
        self.bytes += size(doubt, &encoded);
        self.all.insert(doubt.write.id, encoded);
        *self.by_route.entry(doubt.write.route.clone()).or_default() += 1;
    }

    pub fn remove(&mut self, id: Id) -> Option<Doubt> {
        let encoded = self.all.remove(&id)?;
        let doubt = decode(&encoded)?;
        self.bytes -= size(&doubt, &encoded);
        match self.by_route.get_mut(&doubt.write.route) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.by_route.remove(&doubt.write.route)),
        }
        Some(doubt)
    }

    pub fn get(&self, id: Id) -> Option<Doubt> {
        decode(self.all.get(&id)?)
    }

    pub fn oldest(&self) -> Option<Id> {
        self.all.keys().next().copied()
    }

    /// Oldest first.
    pub fn after(&self, id: Id, route: Option<&str>) -> impl Iterator<Item = Doubt> {
        let later = self.all.range((Excluded(id), Unbounded)).map(|(_, encoded)| encoded);
        later.filter(move |encoded| route.is_none() || route == route_of(encoded)).filter_map(|encoded| decode(encoded))
    }

    pub fn by_route(&self) -> &BTreeMap<Arc<str>, usize> {
        &self.by_route
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn fit_in(&self, most_bytes: usize) -> bool {
        self.bytes <= most_bytes && self.len() <= MOST_DOUBTS
    }
}

fn size(doubt: &Doubt, encoded: &[u8]) -> usize {
    ORDINARY.max(encoded.len() + OVERHEAD + KEY_OVERHEAD * doubt.write.keys.len())
}

fn decode(encoded: &[u8]) -> Option<Doubt> {
    postcard::from_bytes(encoded).ok()
}

/// A write begins with its id and its route.
fn route_of(encoded: &[u8]) -> Option<&str> {
    postcard::from_bytes::<(Id, &str)>(encoded).ok().map(|(_, route)| route)
}
