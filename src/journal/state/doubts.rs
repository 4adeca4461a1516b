//! A collection of doubts. They are many, long kept and seldom read, so they stay encoded, in under half the memory.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use crate::journal::record::{Doubt, decode, encode};
use crate::journal::write::Write;
use crate::key::{Id, KeyHash};

/// This limit holds however large `max_memory` is, because a fleet's Valkey has the doubts too.
pub const MOST_DOUBTS: usize = 100_000;
/// A doubt is kept for 30 days, in milliseconds.
pub const KEEP_DOUBTS: u64 = 30 * 86_400_000;
/// A doubt counts as at least this many bytes, so that the capacity can be stated as a number of doubts.
const ORDINARY_BYTES: usize = 320;
/// The trees and the allocator add this many bytes for a doubt, and for each of its keys.
const OVERHEAD: usize = 78;
const KEY_OVERHEAD: usize = 42;

/// The 12 bytes that an id really has. The trees are a third smaller with these than with a `u128`.
type PackedId = [u8; 12];
type IndexEntry = (u32, u32, u32, PackedId);

#[derive(Default)]
pub struct Doubts {
    /// Each doubt is encoded after its `known_since`, which [`super::State`] explains.
    all: BTreeMap<PackedId, Box<[u8]>>,
    /// A doubt has an entry for each key: 32 bits of the key's hash, its [`endpoint`], its [`row_hash`], and its id.
    index: BTreeSet<IndexEntry>,
    rows_by_route: BTreeMap<Arc<str>, usize>,
    bytes: usize,
}

/// A row of the list of doubts holds all the attempts at one payment that are in doubt.
pub struct Row {
    /// The earliest attempt gives the row its id and its details.
    pub first: Doubt,
    pub attempts: u64,
    pub got_2xx: bool,
    /// The latest attempt ended at this time, in Unix milliseconds.
    pub last_ended: u64,
}

impl Doubts {
    pub fn capacity(most_bytes: usize) -> usize {
        MOST_DOUBTS.min(most_bytes / ORDINARY_BYTES)
    }

    pub fn insert(&mut self, doubt: &Doubt, known_since: u64) {
        let write = &doubt.write;
        self.remove(write.id);
        if self.ids_in_row(write).next().is_none() {
            *self.rows_by_route.entry(write.route.clone()).or_default() += 1;
        }
        // The bytes are copied, because shrinking in place would leave a sliver of free memory behind each doubt.
        let encoded: Box<[u8]> = encode(&(known_since, doubt))[..].into();
        self.bytes += size(write, &encoded);
        self.all.insert(pack(write.id), encoded);
        self.index.extend(index_entries(write));
    }

    pub fn remove(&mut self, id: Id) -> Option<Doubt> {
        let encoded = self.all.remove(&pack(id))?;
        let (_, doubt): (u64, Doubt) = decode(&encoded)?;
        self.bytes -= size(&doubt.write, &encoded);
        for entry in index_entries(&doubt.write) {
            self.index.remove(&entry);
        }
        if self.ids_in_row(&doubt.write).next().is_none() {
            match self.rows_by_route.get_mut(&doubt.write.route) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(self.rows_by_route.remove(&doubt.write.route)),
            }
        }
        Some(doubt)
    }

    /// Returns a doubt after its `known_since`.
    pub fn get(&self, id: Id) -> Option<(u64, Doubt)> {
        decode(self.all.get(&pack(id))?)
    }

    pub fn oldest(&self) -> Option<Doubt> {
        decode::<(u64, _)>(self.all.values().next()?).map(|(_, doubt)| doubt)
    }

    /// Returns the doubts whose ids are greater than `id`, oldest first.
    pub fn after(&self, id: Id, route: Option<&str>) -> impl Iterator<Item = Doubt> {
        let later = self.all.range((Excluded(pack(id)), Unbounded)).map(|(_, encoded)| encoded);
        let chosen = later.filter(move |encoded| route.is_none() || route == route_of(encoded));
        chosen.filter_map(|encoded| decode::<(u64, _)>(encoded)).map(|(_, doubt)| doubt)
    }

    /// Returns the doubts that have this key, each after its `known_since`.
    ///
    /// With `like`, it leaves out those known to have another method or path. A key such as a refund's number can be
    /// shared by thousands of doubts, and a call must not decode them all.
    pub fn with_key(&self, key: KeyHash, like: Option<&Write>) -> impl Iterator<Item = (u64, Doubt)> + use<'_> {
        let endpoints = match like.map_or(0, endpoint) {
            0 => [Some((0, u32::MAX)), None],
            own => [Some((0, 0)), Some((own, own))],
        };
        let entries = endpoints.into_iter().flatten().flat_map(move |(first, last)| {
            self.index.range((key.0 as u32, first, 0, [0; 12])..=(key.0 as u32, last, u32::MAX, [255; 12]))
        });
        entries.filter_map(|entry| self.get(unpack(entry.3))).filter(move |(_, doubt)| doubt.write.keys.contains(&key))
    }

    /// Returns the ids of the doubts that would share a row with this write, oldest first.
    pub fn ids_in_row(&self, write: &Write) -> impl Iterator<Item = Id> + use<'_> {
        let start = index_entries(write).next().filter(|&(_, _, row, _)| row != 0);
        let row = |(key, endpoint, row, _)| (key, endpoint, row, [0; 12])..=(key, endpoint, row, [255; 12]);
        start.into_iter().flat_map(move |start| self.index.range(row(start))).map(|entry| unpack(entry.3))
    }

    /// Returns the row that begins with this doubt, or `None` if the doubt belongs to an earlier attempt's row.
    pub fn row_of(&self, first: Doubt) -> Option<Row> {
        let mut ids = self.ids_in_row(&first.write);
        if ids.next().is_some_and(|id| id != first.write.id) {
            return None;
        }
        let mut row = Row { first: first.clone(), attempts: 0, got_2xx: false, last_ended: 0 };
        for doubt in ids.filter_map(|id| self.get(id)).map(|(_, doubt)| doubt).chain([first]) {
            row.attempts = row.attempts.saturating_add(doubt.attempts());
            row.got_2xx |= doubt.got_2xx();
            row.last_ended = row.last_ended.max(doubt.write.id.millis().saturating_add(doubt.ended_after));
        }
        Some(row)
    }

    pub fn rows_by_route(&self) -> &BTreeMap<Arc<str>, usize> {
        &self.rows_by_route
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// Returns a hash that the attempts at one payment have in common. Zero means that the write shares no row.
///
/// A write with another reference gets another row, because the list must lead to every order that is in doubt.
fn row_hash(write: &Write) -> u32 {
    let Some(fingerprint) = write.fingerprint.filter(|_| write.claim.is_none()) else { return 0 };
    let identity = (write.keys.first(), fingerprint, &write.route, write.upstream, &write.reference);
    (BuildHasherDefault::<DefaultHasher>::new().hash_one(identity) as u32).max(1)
}

/// Returns the hash of a write's method and path, or zero if the previous release stored the write without them.
fn endpoint(write: &Write) -> u32 {
    write.fingerprint.map_or(0, |fingerprint| fingerprint.endpoint)
}

fn index_entries(write: &Write) -> impl Iterator<Item = IndexEntry> {
    let row = row_hash(write);
    write
        .keys
        .iter()
        .map(move |key| (key.0 as u32, endpoint(write), if *key == write.keys[0] { row } else { 0 }, pack(write.id)))
}

fn size(write: &Write, encoded: &[u8]) -> usize {
    ORDINARY_BYTES.max(encoded.len() + OVERHEAD + KEY_OVERHEAD * write.keys.len())
}

/// Reads a doubt's route without decoding the rest. Its `known_since`, its write's length and its id come before.
fn route_of(encoded: &[u8]) -> Option<&str> {
    postcard::from_bytes::<(u64, usize, Id, &str)>(encoded).ok().map(|(.., route)| route)
}

fn pack(id: Id) -> PackedId {
    let [_, _, _, _, packed @ ..] = id.0.to_be_bytes();
    packed
}

fn unpack(packed: PackedId) -> Id {
    Id(packed.into_iter().fold(0, |number, byte| number << 8 | u128::from(byte)))
}
