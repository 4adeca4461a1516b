//! Each route's counts over the last hour, in buckets of time. Buckets are merged into wider ones as they age, and when
//! memory is short. Times are in Unix seconds.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::CallCounts;

/// The seconds between two samples of the routes' counters.
pub const SAMPLE_EVERY: u64 = 5;
pub const HOUR: u64 = 3600;
/// The widths that a bucket can have, in seconds. Each divides the next, so that buckets merge without being split.
const WIDTHS: [u64; 4] = [SAMPLE_EVERY, 30, 60, 300];
/// A bucket that is older than this many seconds is widened to at least the second of [`WIDTHS`].
const DETAILED_FOR: u64 = 600;
/// The estimated memory of a route's entry in the map. The map's nodes may be half empty, and each allocation has a
/// header.
const ENTRY_BYTES: usize = 2 * size_of::<(Arc<str>, Vec<Bucket>)>() + 48;
/// The most buckets by which a route's list grows at a time. Doubling could waste half of the memory.
const GROWTH: usize = 4;

/// One route's counts over one stretch of time. It is stored as an array of its fields, which serde reads in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Into)]
#[serde(into = "(u32, u16, CallCounts)")]
pub struct Bucket {
    start: u32,
    seconds: u16,
    pub counts: CallCounts,
}

impl Bucket {
    /// Returns a bucket of the narrowest width that contains the second `time`.
    pub fn at(time: u64, counts: CallCounts) -> Self {
        Self { start: time as u32, seconds: 1, counts }.widened(SAMPLE_EVERY)
    }

    pub fn start(&self) -> u64 {
        self.start.into()
    }

    pub fn end(&self) -> u64 {
        self.start() + u64::from(self.seconds)
    }

    /// Widens each bucket to at least the seconds that `width` returns for it, and merges the buckets that then
    /// overlap.
    pub fn merge(buckets: &mut Vec<Self>, width: impl Fn(&Self) -> u64) {
        for bucket in buckets.iter_mut() {
            *bucket = bucket.widened(width(bucket));
        }
        buckets.dedup_by(|later, earlier| earlier.absorb(later));
    }

    fn widened(self, width: u64) -> Self {
        let seconds = self.seconds.max(width as u16);
        Self { start: self.start - self.start % u32::from(seconds), seconds, ..self }
    }

    /// Adds `next` to this bucket if it starts before this one ends, and returns whether it did. That includes an
    /// earlier bucket, which can come after the system clock is set back.
    fn absorb(&mut self, next: &Self) -> bool {
        let overlaps = next.start() < self.end();
        if overlaps {
            self.counts = self.counts + next.counts;
        }
        overlaps
    }
}

#[derive(Default)]
pub struct Figures {
    /// Each route's buckets, oldest first. A stretch of time with no calls has no bucket.
    pub(super) routes: BTreeMap<Arc<str>, Vec<Bucket>>,
    /// A number that grows with each addition, so that the saver can tell when the file is out of date.
    pub(super) version: u64,
    /// The estimated memory in use, which is kept within `limit`.
    pub(super) bytes: usize,
    limit: usize,
    /// This is the index in [`WIDTHS`] of the shortest time that a bucket may span, given the memory limit.
    narrowest: usize,
}

impl Figures {
    pub(super) fn set_limit(&mut self, limit: usize, now: u64) {
        self.limit = limit;
        self.tidy(now);
    }

    pub fn of(&self, route: &str) -> &[Bucket] {
        self.routes.get(route).map_or(&[], Vec::as_slice)
    }

    pub fn add(&mut self, route: &Arc<str>, bucket: Bucket, now: u64) {
        let bucket = bucket.widened(WIDTHS[self.narrowest]);
        let mut before = 0;
        let entry = self.routes.entry(route.clone()).and_modify(|buckets| before = memory_of(route, buckets));
        let buckets = entry.or_default();
        if !buckets.last_mut().is_some_and(|last| last.absorb(&bucket)) {
            if buckets.len() == buckets.capacity() {
                buckets.reserve_exact(GROWTH.min(buckets.len() + 1));
            }
            buckets.push(bucket);
        }
        self.bytes += memory_of(route, buckets) - before;
        self.version += 1;
        if self.bytes > self.limit {
            self.tidy(now);
        }
    }

    /// Forgets what is over an hour old. If the rest doesn't fit in memory, widens the buckets, and as a last resort
    /// drops the routes with the fewest calls.
    pub fn tidy(&mut self, now: u64) {
        self.compact(now);
        if self.bytes < self.limit / 8 {
            self.narrowest = self.narrowest.saturating_sub(1);
        }
        // Aim below the limit, or the very next bucket would need another tidying.
        let target = self.limit - self.limit / 8;
        while self.bytes > target && self.narrowest + 1 < WIDTHS.len() {
            self.narrowest += 1;
            self.compact(now);
        }
        if self.bytes > target {
            self.drop_quietest(target - self.limit / 8);
        }
    }

    /// Drops the buckets that are too old or in the future, merges the rest to their proper widths, and recounts the
    /// memory.
    fn compact(&mut self, now: u64) {
        let narrowest = self.narrowest;
        let width = |bucket: &Bucket| WIDTHS[narrowest.max((bucket.end() + DETAILED_FOR + WIDTHS[1] < now).into())];
        self.routes.retain(|_, buckets| {
            buckets.retain(|bucket| bucket.end() + HOUR > now && bucket.start() <= now);
            Bucket::merge(buckets, width);
            buckets.shrink_to_fit();
            !buckets.is_empty()
        });
        self.bytes = self.routes.iter().map(|(route, buckets)| memory_of(route, buckets)).sum();
    }

    fn drop_quietest(&mut self, target: usize) {
        let calls = |buckets: &[Bucket]| buckets.iter().map(|bucket| bucket.counts.calls()).sum::<u64>();
        let mut order: Vec<_> = self.routes.iter().map(|(route, buckets)| (calls(buckets), route.clone())).collect();
        order.sort_unstable();
        for (_, route) in order {
            if self.bytes <= target {
                break;
            }
            self.bytes -= self.routes.remove(&route).map_or(0, |buckets| memory_of(&route, &buckets));
        }
    }
}

fn memory_of(route: &str, buckets: &Vec<Bucket>) -> usize {
    ENTRY_BYTES + route.len() + buckets.capacity() * size_of::<Bucket>()
}
