//! A memory of recent items. It grows with their rate up to a bound, and forgets a whole generation of them at once.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

/// A generation spans at most an eighth of `keep`, so an item is remembered for up to an eighth longer than that.
const SLICES: u64 = 8;
/// A generation is also closed once it takes a sixteenth of the memory, so that a full memory forgets little at a time.
const PARTS: usize = 16;
const BUCKETS: usize = 256;
/// A closed generation is stored in blocks of this many items, which fit the holes that earlier blocks left in the heap.
const BLOCK: usize = 1024;

/// Items in 256 buckets, grouped into generations by when they were added. Times are Unix milliseconds.
#[derive(SmartDefault)]
pub struct Generations<T> {
    /// The oldest generation comes first.
    closed: VecDeque<Closed<T>>,
    /// This is the newest generation. Its buckets are used again, because growing new ones leaves holes in the heap.
    #[default((0..BUCKETS).map(|_| Vec::new()).collect())]
    open: Vec<Vec<T>>,
    open_count: usize,
    open_latest: u64,
    /// This many generations have been forgotten, so it is also the number of the oldest one that is left.
    first_number: u64,
    bytes: usize,
    most_bytes: usize,
    pub loss: Loss,
}

struct Closed<T> {
    blocks: Vec<Vec<T>>,
    /// Bucket `n` has the items from `bounds[n]` up to `bounds[n + 1]`.
    bounds: [usize; BUCKETS + 1],
    latest: u64,
}

impl<T> Closed<T> {
    fn bucket(&self, bucket: usize) -> impl Iterator<Item = &[T]> {
        let (start, end) = (self.bounds[bucket], self.bounds[bucket + 1]);
        (start / BLOCK..end.div_ceil(BLOCK)).map(move |block| {
            let first = block * BLOCK;
            &self.blocks[block][start.saturating_sub(first)..BLOCK.min(end - first)]
        })
    }

    fn len(&self) -> usize {
        self.bounds[BUCKETS]
    }

    fn bytes(items: usize) -> usize {
        size_of::<Self>() + items * size_of::<T>() + items.div_ceil(BLOCK) * (size_of::<Vec<T>>() + 16)
    }
}

/// A record that items were forgotten early for want of room. Both times only grow, so an operator who accepted one loss has not
/// accepted a greater one that a restart with less memory brings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Loss {
    /// The lost items would have expired by this time anyway.
    pub until: u64,
    /// This is the greatest `until` that an operator has accepted.
    pub accepted: u64,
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
        *self = Self { until: self.until.max(other.until), accepted: self.accepted.max(other.accepted) };
    }
}

/// How far a memory has been read. It borrows nothing, so a slow reader keeps no item from being forgotten.
#[derive(Default)]
pub struct Cursor {
    generation: u64,
    bucket: usize,
    /// Generations that begin after the first read are left out.
    last: Option<u64>,
}

impl<T: Copy> Generations<T> {
    pub fn new(most_bytes: usize) -> Self {
        Self { most_bytes, ..Self::default() }
    }

    /// Returns how many items are sure to fit in this many bytes.
    pub fn capacity(most_bytes: usize) -> usize {
        let open = 2 * most_bytes / PARTS;
        most_bytes.saturating_sub(open + 2 * PARTS * Closed::<T>::bytes(0)) / size_of::<T>()
    }

    /// Counts a new item, and returns the bucket into which the caller must put it.
    pub fn add(&mut self, bucket: u8, at: u64, keep: u64) -> &mut Vec<T> {
        // Slices are fixed in time, or each restart, which adds a generation again at its `latest`, would stretch it.
        let slice = |time: u64| time / (keep / SLICES).max(1);
        if at > self.open_latest && slice(at) > slice(self.open_latest) || self.open_count >= self.most_open() {
            self.expire(at, keep);
            self.close(keep);
        }
        let bucket = usize::from(bucket);
        if self.open[bucket].len() == self.open[bucket].capacity() {
            // Doubling would waste up to half of the memory.
            let more = 4 + self.open[bucket].len() / 8;
            self.bytes += more * size_of::<T>();
            self.fit(keep);
            self.open[bucket].reserve_exact(more);
        }
        self.open_count += 1;
        self.open_latest = self.open_latest.max(at);
        &mut self.open[bucket]
    }

    /// Returns the items of one bucket in slices, from the newest generation to the oldest.
    pub fn buckets(&self, bucket: u8) -> impl Iterator<Item = &[T]> {
        let closed = self.closed.iter().rev().flat_map(move |closed| closed.bucket(bucket.into()));
        std::iter::once(&*self.open[usize::from(bucket)]).chain(closed)
    }

    /// Forgets what is older than `keep`.
    pub fn expire(&mut self, now: u64, keep: u64) {
        if self.open_latest.saturating_add(keep) < now {
            self.close(keep);
        }
        while self.closed.front().is_some_and(|oldest| oldest.latest.saturating_add(keep) < now) {
            self.forget_oldest();
        }
    }

    pub fn set_limit(&mut self, most_bytes: usize, keep: u64) {
        let is_lower = most_bytes < self.most_bytes;
        self.most_bytes = most_bytes;
        if is_lower {
            self.close(keep);
            self.trim_open();
            self.fit(keep);
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn len(&self) -> usize {
        self.open_count + self.closed.iter().map(Closed::len).sum::<usize>()
    }

    pub fn is_empty(&self) -> bool {
        self.open_count == 0 && self.closed.is_empty()
    }

    /// Copies the next buckets of one generation until they have `enough` items, and returns those with the generation's
    /// time. Generations that ended by `since` are skipped.
    pub fn read<U>(
        &self,
        cursor: &mut Cursor,
        since: u64,
        enough: usize,
        copy: impl Fn(u8, &T) -> U,
    ) -> Option<(u64, Vec<U>)> {
        let last = *cursor.last.get_or_insert(self.first_number + self.closed.len() as u64);
        if cursor.generation < self.first_number {
            (cursor.generation, cursor.bucket) = (self.first_number, 0);
        }
        while cursor.generation <= last {
            let closed = self.closed.get((cursor.generation - self.first_number) as usize);
            let (latest, mut items) = (closed.map_or(self.open_latest, |closed| closed.latest), Vec::new());
            while latest > since && cursor.bucket < BUCKETS && items.len() < enough {
                let mut take = |piece: &[T]| items.extend(piece.iter().map(|item| copy(cursor.bucket as u8, item)));
                match closed {
                    Some(closed) => closed.bucket(cursor.bucket).for_each(take),
                    None => take(&self.open[cursor.bucket]),
                }
                cursor.bucket += 1;
            }
            if !items.is_empty() {
                return Some((latest, items));
            }
            (cursor.generation, cursor.bucket) = (cursor.generation + 1, 0);
        }
        None
    }

    fn most_open(&self) -> usize {
        self.most_bytes / PARTS / size_of::<T>()
    }

    fn close(&mut self, keep: u64) {
        let (count, latest) = (std::mem::take(&mut self.open_count), std::mem::take(&mut self.open_latest));
        if count == 0 {
            return;
        }
        self.bytes += Closed::<T>::bytes(count);
        self.fit(keep);
        let block = |first| Vec::with_capacity(BLOCK.min(count - first));
        let mut blocks: Vec<_> = (0..count).step_by(BLOCK).map(block).collect();
        let (mut bounds, mut moved) = ([0; BUCKETS + 1], 0);
        for (bucket, end) in self.open.iter_mut().zip(&mut bounds[1..]) {
            let mut rest = &bucket[..];
            while let Some(piece) =
                rest.split_off(..rest.len().min(BLOCK - moved % BLOCK)).filter(|piece| !piece.is_empty())
            {
                blocks[moved / BLOCK].extend_from_slice(piece);
                moved += piece.len();
            }
            bucket.clear();
            *end = moved;
        }
        self.closed.push_back(Closed { blocks, bounds, latest });
        self.trim_open();
    }

    /// Shrinks the open buckets. A snapshot fills them one after another, which can leave some far above their share.
    fn trim_open(&mut self) {
        let share = self.most_open() / BUCKETS * 3 / 2;
        for bucket in &mut self.open {
            self.bytes -= bucket.capacity().saturating_sub(share) * size_of::<T>();
            bucket.shrink_to(share);
        }
    }

    fn fit(&mut self, keep: u64) {
        while self.bytes > self.most_bytes
            && let Some(oldest) = self.closed.front()
        {
            self.loss.until = self.loss.until.max(oldest.latest.saturating_add(keep));
            self.forget_oldest();
        }
    }

    fn forget_oldest(&mut self) {
        self.bytes -= self.closed.pop_front().map_or(0, |oldest| Closed::<T>::bytes(oldest.len()));
        self.first_number += 1;
    }
}
