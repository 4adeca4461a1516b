//! Each route's calls over the last hour, in buckets that widen with age and when memory is short.
//! Times are Unix seconds.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Counts;

pub const SAMPLE_EVERY: u64 = 5;
pub const HOUR: u64 = 3600;
/// Each divides the next, so that buckets merge whole.
const WIDTHS: [u64; 4] = [SAMPLE_EVERY, 30, 60, 300];
/// Older buckets have at least the second width.
const DETAILED_FOR: u64 = 600;
/// A map's nodes may be half empty, and each allocation has a header.
const ENTRY: usize = 2 * size_of::<(Arc<str>, Vec<Bucket>)>() + 48;
/// A list grows by this many buckets, since doubling would waste up to half of the memory.
const GROWTH: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "(u32, u16, Counts)", into = "(u32, u16, Counts)")]
pub struct Bucket {
    start: u32,
    seconds: u16,
    pub counts: Counts,
}

impl From<(u32, u16, Counts)> for Bucket {
    fn from((start, seconds, counts): (u32, u16, Counts)) -> Self {
        Self { start, seconds: seconds.max(1), counts }
    }
}

impl From<Bucket> for (u32, u16, Counts) {
    fn from(Bucket { start, seconds, counts }: Bucket) -> Self {
        (start, seconds, counts)
    }
}

impl Bucket {
    pub fn at(time: u64, counts: Counts) -> Self {
        Self { start: time as u32, seconds: 1, counts }.widened(SAMPLE_EVERY)
    }

    pub fn start(&self) -> u64 {
        self.start.into()
    }

    pub fn end(&self) -> u64 {
        self.start() + u64::from(self.seconds)
    }

    /// Makes each at least as wide as `width` says, and joins those that then overlap.
    pub fn merge(buckets: &mut Vec<Self>, width: impl Fn(&Self) -> u64) {
        buckets.iter_mut().for_each(|bucket| *bucket = bucket.widened(width(bucket)));
        buckets.dedup_by(|later, earlier| earlier.absorb(later));
    }

    fn widened(self, width: u64) -> Self {
        let seconds = self.seconds.max(width as u16);
        Self { start: self.start - self.start % u32::from(seconds), seconds, ..self }
    }

    /// Says whether it did. It also takes in an earlier one, as comes when the clock is set back.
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
    /// Oldest first, and only where there were calls.
    pub(super) routes: BTreeMap<Arc<str>, Vec<Bucket>>,
    /// Counts the changes.
    pub(super) version: u64,
    pub(super) bytes: usize,
    limit: usize,
    /// The index of the narrowest width that memory allows.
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
        let (bucket, mut before) = (bucket.widened(WIDTHS[self.narrowest]), 0);
        let entry = self.routes.entry(route.clone()).and_modify(|buckets| before = weight(route, buckets));
        let buckets = entry.or_default();
        if !buckets.last_mut().is_some_and(|last| last.absorb(&bucket)) {
            if buckets.len() == buckets.capacity() {
                buckets.reserve_exact(GROWTH.min(buckets.len() + 1));
            }
            buckets.push(bucket);
        }
        self.bytes += weight(route, buckets) - before;
        self.version += 1;
        if self.bytes > self.limit {
            self.tidy(now);
        }
    }

    /// Forgets what is over an hour old. What still doesn't fit loses detail, and then the quietest routes go.
    pub fn tidy(&mut self, now: u64) {
        self.compact(now);
        if self.bytes < self.limit / 8 {
            self.narrowest = self.narrowest.saturating_sub(1);
        }
        // With room to spare, or the next bucket would start all this again.
        let target = self.limit - self.limit / 8;
        while self.bytes > target && self.narrowest + 1 < WIDTHS.len() {
            self.narrowest += 1;
            self.compact(now);
        }
        if self.bytes > target {
            self.drop_quietest(target - self.limit / 8);
        }
    }

    fn compact(&mut self, now: u64) {
        let narrowest = self.narrowest;
        let width = |bucket: &Bucket| WIDTHS[narrowest.max((bucket.end() + DETAILED_FOR + WIDTHS[1] < now).into())];
        self.routes.retain(|_, buckets| {
            buckets.retain(|bucket| bucket.end() + HOUR > now && bucket.start() <= now);
            Bucket::merge(buckets, width);
            buckets.shrink_to_fit();
            !buckets.is_empty()
        });
        self.bytes = self.routes.iter().map(|(route, buckets)| weight(route, buckets)).sum();
    }

    fn drop_quietest(&mut self, target: usize) {
        let calls = |buckets: &[Bucket]| buckets.iter().map(|bucket| bucket.counts.calls()).sum::<u64>();
        let mut order: Vec<_> = self.routes.iter().map(|(route, buckets)| (calls(buckets), route.clone())).collect();
        order.sort_unstable();
        for (_, route) in order {
            if self.bytes <= target {
                break;
            }
            self.bytes -= self.routes.remove(&route).map_or(0, |buckets| weight(&route, &buckets));
        }
    }
}

fn weight(route: &str, buckets: &Vec<Bucket>) -> usize {
    ENTRY + route.len() + buckets.capacity() * size_of::<Bucket>()
}
