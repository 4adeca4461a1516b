//! Items that are kept for the same time, grouped into generations so that they can be forgotten many at once.
//!
//! [`Recent`](super::recent::Recent) decides when a generation is closed and when it is forgotten.

use std::collections::VecDeque;

use smart_default::SmartDefault;

const BUCKETS: usize = 256;
/// A closed generation is stored in blocks of this many items, which fit the holes that earlier blocks left in the heap.
const BLOCK: usize = 1024;

/// Items in 256 buckets, grouped by when they were added. Times are in milliseconds.
#[derive(SmartDefault)]
pub struct Generations<T> {
    /// The oldest generation comes first.
    closed: VecDeque<Closed<T>>,
    /// This is the newest generation. Its buckets are used again, because growing new ones leaves holes in the heap.
    #[default((0..BUCKETS).map(|_| Vec::new()).collect())]
    open: Vec<Vec<T>>,
    pub open_count: usize,
    pub open_latest: u64,
    /// This many generations have been forgotten, so it is also the number of the oldest one that is left.
    first_number: u64,
    pub bytes: usize,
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

    fn bucket_mut(&mut self, bucket: usize) -> impl Iterator<Item = &mut T> {
        let (start, end) = (self.bounds[bucket], self.bounds[bucket + 1]);
        self.blocks[start / BLOCK..].iter_mut().flatten().skip(start % BLOCK).take(end - start)
    }

    fn len(&self) -> usize {
        self.bounds[BUCKETS]
    }
}

/// How far the generations have been read. It borrows nothing, so a slow reader keeps no item from being forgotten.
#[derive(Default)]
pub struct Position {
    generation: u64,
    bucket: usize,
    /// Generations that begin after the first read are left out.
    last: Option<u64>,
}

impl<T: Copy> Generations<T> {
    /// Returns the memory that a closed generation with this many items takes.
    pub fn closed_bytes(items: usize) -> usize {
        size_of::<Closed<T>>() + items * size_of::<T>() + items.div_ceil(BLOCK) * (size_of::<Vec<T>>() + 16)
    }

    /// Returns the number of items by which a bucket must grow to take one more. Doubling would waste too much.
    pub fn growth(&self, bucket: u8) -> usize {
        let bucket = &self.open[usize::from(bucket)];
        if bucket.len() == bucket.capacity() { 4 + bucket.len() / 8 } else { 0 }
    }

    /// Counts a new item, and returns the bucket into which the caller must put it.
    pub fn add(&mut self, bucket: u8, at: u64) -> &mut Vec<T> {
        let growth = self.growth(bucket);
        self.bytes += growth * size_of::<T>();
        self.open_count += 1;
        self.open_latest = self.open_latest.max(at);
        let bucket = &mut self.open[usize::from(bucket)];
        bucket.reserve_exact(growth);
        bucket
    }

    /// Returns the items of one bucket in slices, from the newest generation to the oldest.
    pub fn buckets(&self, bucket: u8) -> impl Iterator<Item = &[T]> {
        let closed = self.closed.iter().rev().flat_map(move |closed| closed.bucket(bucket.into()));
        std::iter::once(&*self.open[usize::from(bucket)]).chain(closed)
    }

    /// Returns the items of one bucket, to be changed in place.
    pub fn bucket_mut(&mut self, bucket: u8) -> impl Iterator<Item = &mut T> {
        let closed = self.closed.iter_mut().flat_map(move |closed| closed.bucket_mut(bucket.into()));
        self.open[usize::from(bucket)].iter_mut().chain(closed)
    }

    /// Returns each generation's latest time and its number of items, oldest first.
    pub fn sizes(&self) -> impl Iterator<Item = (u64, usize)> {
        let open = (self.open_count > 0).then_some((self.open_latest, self.open_count));
        self.closed.iter().map(|closed| (closed.latest, closed.len())).chain(open)
    }

    /// Returns the latest time in the oldest closed generation.
    pub fn oldest(&self) -> Option<u64> {
        self.closed.front().map(|oldest| oldest.latest)
    }

    /// Forgets the oldest closed generation, and returns how many items it had.
    pub fn forget_oldest(&mut self) -> usize {
        let Some(oldest) = self.closed.pop_front() else { return 0 };
        self.bytes -= Self::closed_bytes(oldest.len());
        self.first_number += 1;
        oldest.len()
    }

    /// Copies the next buckets of one generation until they have `enough` items, and returns those with the generation's
    /// time. Generations that ended by `since` are skipped.
    pub fn read<U>(
        &self,
        position: &mut Position,
        since: u64,
        enough: usize,
        copy: impl Fn(u8, &T) -> U,
    ) -> Option<(u64, Vec<U>)> {
        let last = *position.last.get_or_insert(self.first_number + self.closed.len() as u64);
        if position.generation < self.first_number {
            (position.generation, position.bucket) = (self.first_number, 0);
        }
        while position.generation <= last {
            let closed = self.closed.get((position.generation - self.first_number) as usize);
            let (latest, mut items) = (closed.map_or(self.open_latest, |closed| closed.latest), Vec::new());
            while latest > since && position.bucket < BUCKETS && items.len() < enough {
                let mut take = |piece: &[T]| items.extend(piece.iter().map(|item| copy(position.bucket as u8, item)));
                match closed {
                    Some(closed) => closed.bucket(position.bucket).for_each(take),
                    None => take(&self.open[position.bucket]),
                }
                position.bucket += 1;
            }
            if !items.is_empty() {
                return Some((latest, items));
            }
            (position.generation, position.bucket) = (position.generation + 1, 0);
        }
        None
    }

    /// Closes the open generation, and leaves its buckets with room for about `most_open` items.
    pub fn close(&mut self, most_open: usize) {
        let (count, latest) = (std::mem::take(&mut self.open_count), std::mem::take(&mut self.open_latest));
        if count > 0 {
            self.bytes += Self::closed_bytes(count);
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
        }
        // A snapshot fills the buckets one after another, which can leave some far above their share.
        let share = most_open / BUCKETS * 3 / 2;
        for bucket in &mut self.open {
            self.bytes -= bucket.capacity().saturating_sub(share) * size_of::<T>();
            bucket.shrink_to(share);
        }
    }
}
