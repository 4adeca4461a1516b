//! A memory of recent items, each kept for its own time. It grows with their rate up to a bound.

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use super::generations::{Generations, Position};
use super::keep::{Keep, KeepRange};

/// A generation spans at most an eighth of its keep time, so an item is remembered for up to an eighth longer.
pub const SLICES: u64 = 8;
/// The open generations take at most a sixteenth of the memory, so that a full memory forgets little at a time.
const PARTS: usize = 16;

/// Recent items in 256 buckets. Times are in milliseconds, on a clock that never steps.
#[derive(SmartDefault)]
pub struct Recent<T> {
    /// There is one series of generations for each keep time that items were added with, in the order of those times.
    series: Vec<(Keep, Generations<T>)>,
    range: KeepRange,
    most_bytes: usize,
    pub loss: Loss,
    /// This many items were forgotten for want of room, whether or not they were still promised.
    pub dropped: u64,
}

/// A record that items were forgotten early for want of room. Its times only grow, so an operator who accepted one loss
/// has not accepted a greater one that a restart with less memory brings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Loss {
    /// The lost items were promised until this time.
    pub until: u64,
    /// This is the greatest `until` that an operator has accepted.
    pub accepted: u64,
    /// The latest lost item was added at this time. A record stores it apart, because format 1 has no place for it.
    #[serde(skip)]
    pub latest: u64,
}

impl Loss {
    /// Returns the time until which an item that isn't found may have been lost, or zero.
    pub fn gap_until(self) -> u64 {
        if self.until > self.accepted { self.until } else { 0 }
    }

    pub fn accept(self) -> Self {
        Self { accepted: self.until, ..self }
    }

    pub fn merge(&mut self, other: Self) {
        self.until = self.until.max(other.until);
        self.accepted = self.accepted.max(other.accepted);
        self.latest = self.latest.max(other.latest);
    }
}

/// A reader's place in a `Recent`, so that it can take the items in batches and go on where it stopped.
#[derive(Default)]
pub struct Cursor {
    keep: Keep,
    position: Position,
}

/// Some items of one generation.
pub struct Batch<U> {
    /// The generation's latest item was added at this time.
    pub at: u64,
    pub keep: Keep,
    pub items: Vec<U>,
}

impl<T: Copy> Recent<T> {
    /// Returns how many items are sure to fit in this many bytes.
    pub fn capacity(most_bytes: usize) -> usize {
        let open = 2 * most_bytes / PARTS;
        most_bytes.saturating_sub(open + 2 * PARTS * Generations::<T>::closed_bytes(0)) / size_of::<T>()
    }

    pub fn set_limits(&mut self, most_bytes: usize, range: KeepRange) {
        let is_lower = most_bytes < self.most_bytes;
        (self.most_bytes, self.range) = (most_bytes, range);
        if is_lower {
            self.close_all();
            self.make_room(0);
        }
    }

    /// Lets the items that have this keep time stay for as long, until the limits are set again.
    pub fn allow_for(&mut self, keep: Keep) {
        self.range = self.range.up_to(keep);
    }

    /// Counts a new item, and returns the bucket into which the caller must put it.
    pub fn add(&mut self, bucket: u8, at: u64, keep: Keep) -> &mut Vec<T> {
        let index = self.series.binary_search_by_key(&keep, |(keep, _)| *keep).unwrap_or_else(|index| {
            self.series.insert(index, (keep, Generations::default()));
            self.close_all();
            index
        });
        // Slices are fixed in time, or each restart, which adds a generation again at its latest time, would stretch it.
        let slice = |time: u64| time / (self.range.apply(keep).wanted / SLICES).max(1);
        let Generations { open_latest, open_count, .. } = self.series[index].1;
        if at > open_latest && slice(at) > slice(open_latest) || open_count >= self.most_open() {
            self.forget_expired(at);
            self.close(index);
        }
        let growth = self.series[index].1.growth(bucket);
        if growth > 0 {
            self.make_room(growth * size_of::<T>());
        }
        self.series[index].1.add(bucket, at)
    }

    /// Returns every item in one of the 256 buckets. They come as several slices, because each generation stores its own.
    pub fn buckets(&self, bucket: u8) -> impl Iterator<Item = &[T]> {
        self.series.iter().flat_map(move |(_, generations)| generations.buckets(bucket))
    }

    /// Returns every item in one of the 256 buckets, to be changed in place.
    pub fn bucket_mut(&mut self, bucket: u8) -> impl Iterator<Item = &mut T> {
        self.series.iter_mut().flat_map(move |(_, generations)| generations.bucket_mut(bucket))
    }

    /// Forgets what has been kept for long enough.
    pub fn expire(&mut self, now: u64) {
        for index in 0..self.series.len() {
            let (keep, generations) = &self.series[index];
            if generations.open_latest.saturating_add(self.range.apply(*keep).wanted) < now {
                self.close(index);
            }
        }
        self.forget_expired(now);
        self.series.retain(|(_, generations)| generations.sizes().next().is_some());
    }

    pub fn bytes(&self) -> usize {
        self.series.iter().map(|(_, generations)| generations.bytes).sum()
    }

    pub fn len(&self) -> usize {
        self.promises().map(|(_, items)| items).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.promises().next().is_none()
    }

    /// Returns the time until which each generation is promised, and its number of items.
    pub fn promises(&self) -> impl Iterator<Item = (u64, usize)> {
        self.series.iter().flat_map(|(keep, generations)| {
            let promised = self.range.apply(*keep).promised;
            generations.sizes().map(move |(latest, items)| (latest.saturating_add(promised), items))
        })
    }

    /// Copies the next items, about `enough` of them. Generations that ended by `since` are skipped.
    pub fn read<U>(
        &self,
        cursor: &mut Cursor,
        since: u64,
        enough: usize,
        copy: impl Fn(u8, &T) -> U,
    ) -> Option<Batch<U>> {
        for (keep, generations) in &self.series {
            if *keep > cursor.keep {
                *cursor = Cursor { keep: *keep, position: Position::default() };
            }
            if *keep == cursor.keep
                && let Some((at, items)) = generations.read(&mut cursor.position, since, enough, &copy)
            {
                return Some(Batch { at, keep: self.range.apply(*keep), items });
            }
        }
        None
    }

    fn most_open(&self) -> usize {
        self.most_bytes / PARTS / size_of::<T>() / self.series.len().max(1)
    }

    fn close(&mut self, index: usize) {
        let (count, most_open) = (self.series[index].1.open_count, self.most_open());
        if count > 0 {
            self.make_room(Generations::<T>::closed_bytes(count));
        }
        self.series[index].1.close(most_open);
    }

    /// Closes the open generations, because each may now be above its share of the memory.
    fn close_all(&mut self) {
        for index in 0..self.series.len() {
            self.close(index);
        }
    }

    fn forget_expired(&mut self, now: u64) {
        for (keep, generations) in &mut self.series {
            let wanted = self.range.apply(*keep).wanted;
            while generations.oldest().is_some_and(|latest| latest.saturating_add(wanted) < now) {
                generations.forget_oldest();
            }
        }
    }

    /// Forgets the generations whose promises end first, until `more` bytes fit. A promise that has ended leaves no gap.
    fn make_room(&mut self, more: usize) {
        while self.bytes() + more > self.most_bytes {
            let oldest = self.series.iter_mut().filter_map(|(keep, generations)| {
                let latest = generations.oldest()?;
                Some((latest.saturating_add(self.range.apply(*keep).promised), latest, generations))
            });
            let Some((until, latest, generations)) = oldest.min_by_key(|(until, ..)| *until) else { return };
            self.dropped += generations.forget_oldest() as u64;
            self.loss.merge(Loss { until, accepted: 0, latest });
        }
    }
}
