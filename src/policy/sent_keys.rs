//! The idempotency keys that were sent lately, in fixed memory. It may know a key that it never saw, and never
//! forgets one early.

use std::time::Duration;

use super::Moment;

const KEEP: Duration = Duration::from_secs(15 * 60);
/// Of each generation: 512 KiB.
const WORDS: usize = 1 << 16;
/// A key's bits all lie in one word, so that it costs one cache miss.
const BITS_PER_KEY: u32 = 7;
const BATCH: usize = 32;

/// Two Bloom filters. Keys go into the newer; every 15 minutes the older is emptied and takes its place.
pub struct SentKeys {
    newer: Vec<u64>,
    older: Vec<u64>,
    newer_ends: Moment,
    /// Keys on their way into the newer filter. Entered together, their cache misses overlap.
    latest: Vec<u64>,
}

impl Default for SentKeys {
    fn default() -> Self {
        Self { newer: vec![0; WORDS], older: vec![0; WORDS], newer_ends: KEEP, latest: Vec::new() }
    }
}

impl SentKeys {
    pub fn insert(&mut self, hash: u64, now: Moment) {
        self.age(now);
        self.latest.push(hash);
        if self.latest.len() == BATCH {
            self.enter_latest();
        }
    }

    pub fn contains(&mut self, hash: u64, now: Moment) -> bool {
        self.age(now);
        self.enter_latest();
        let (word, bits) = place(hash);
        self.newer[word] & bits == bits || self.older[word] & bits == bits
    }

    fn enter_latest(&mut self) {
        for (word, bits) in self.latest.drain(..).map(place) {
            self.newer[word] |= bits;
        }
    }

    fn age(&mut self, now: Moment) {
        if now < self.newer_ends {
            return;
        }
        self.enter_latest();
        std::mem::swap(&mut self.newer, &mut self.older);
        self.newer.fill(0);
        self.newer_ends += KEEP;
        if now >= self.newer_ends {
            self.older.fill(0);
            self.newer_ends = now + KEEP;
        }
    }
}

fn place(hash: u64) -> (usize, u64) {
    let bits = (0..BITS_PER_KEY).fold(0, |bits, index| bits | 1 << (hash >> (6 * index) & 63));
    ((hash >> (6 * BITS_PER_KEY)) as usize % WORDS, bits)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The share of new keys taken for known ones, just before the older generation is emptied.
    fn mistaken_share(keys_a_second: u32) -> f64 {
        let (mut keys, mut hashes, mut now) = (SentKeys::default(), fastrand::Rng::with_seed(1), Moment::ZERO);
        for index in 0..keys_a_second * 1800 {
            now = Duration::from_secs((index / keys_a_second).into());
            keys.insert(hashes.u64(..), now);
        }
        (0..200_000).filter(|_| keys.contains(hashes.u64(..), now)).count() as f64 / 200_000.0
    }

    #[test]
    fn new_keys_are_seldom_taken_for_known_ones() {
        for (keys_a_second, most) in [(100, 0.0005), (300, 0.015), (1000, 0.4)] {
            let share = mistaken_share(keys_a_second);
            assert!(share < most, "{share} at {keys_a_second} a second");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..crate::policy::seeded() })]

        #[test]
        fn a_key_is_known_for_fifteen_minutes_and_gone_after_thirty(
            sends in prop::collection::vec((any::<u64>(), prop_oneof![9 => 0..400u64, 1 => 0..4000u64]), 1..40),
        ) {
            let (mut keys, mut now, mut sent) = (SentKeys::default(), Moment::ZERO, Vec::new());
            for (hash, gap) in sends {
                now += Duration::from_secs(gap);
                keys.insert(hash, now);
                sent.push((hash, now));
                for &(hash, at) in &sent {
                    let known = keys.contains(hash, now);
                    let is_right = if known { now - at < 2 * KEEP } else { now - at > KEEP };
                    prop_assert!(is_right);
                }
            }
        }
    }
}
