//! The idempotency keys that were sent lately, in four bytes each. This memory may report a key that it never
//! saw, but it never forgets one early without recording that loss.

use super::keep::Keep;
use super::recent::Recent;

/// The memory uses the first 40 bits of a key's hash: 8 choose the bucket, and 32 are kept in it.
pub type SentKeys = Recent<u32>;

/// How a request with some key ended, from the least that it may have done to the most.
///
/// Most requests get a 2xx, so only the other two endings are stored. Each is a second entry beside the key's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyEnding {
    /// No caller has had a result for the payment, as after a read, a 429, or a doubt that was not made.
    Unanswered,
    Answered,
    Got2xx,
}

impl KeyEnding {
    /// Returns the hash under which this ending of a key is stored. It is in the key's own bucket, so a snapshot has
    /// both entries or neither.
    pub fn mark(self, hash: u64) -> Option<u64> {
        match self {
            Self::Unanswered => Some(hash ^ (1 << 24)),
            Self::Answered => Some(hash ^ (2 << 24)),
            Self::Got2xx => None,
        }
    }
}

impl SentKeys {
    pub fn insert(&mut self, hash: u64, at: u64, keep: u64) {
        let (bucket, rest) = split(hash);
        self.add(bucket, at, Keep::exactly(keep)).push(rest);
    }

    pub fn contains(&self, hash: u64) -> bool {
        let (bucket, rest) = split(hash);
        self.buckets(bucket).any(|rests| rests.contains(&rest))
    }

    /// Returns the greatest ending of the requests with this key, or `None` if there was none.
    pub fn ending(&self, hash: u64) -> Option<KeyEnding> {
        let count = |hash| {
            let (bucket, rest) = split(hash);
            self.buckets(bucket).map(|rests| rests.iter().filter(|&&other| other == rest).count()).sum::<usize>()
        };
        let all = Some(count(hash)).filter(|&all| all > 0)?;
        let [unanswered, answered] =
            [KeyEnding::Unanswered, KeyEnding::Answered].map(|ending| ending.mark(hash).map_or(0, count));
        Some(if all > unanswered + answered {
            KeyEnding::Got2xx
        } else if answered > 0 {
            KeyEnding::Answered
        } else {
            KeyEnding::Unanswered
        })
    }

    /// Rebuilds the first 40 bits of a kept key's hash. The other bits are zero.
    pub fn hash(bucket: u8, rest: &u32) -> u64 {
        u64::from(bucket) << 56 | u64::from(*rest) << 24
    }
}

fn split(hash: u64) -> (u8, u32) {
    ((hash >> 56) as u8, (hash >> 24) as u32)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::policy::keep::KeepRange;
    use crate::policy::recent::Cursor;

    const HOUR: u64 = 3_600_000;
    const MIB: usize = 1 << 20;

    fn memory(most_bytes: usize) -> SentKeys {
        let mut keys = SentKeys::default();
        keys.set_limits(most_bytes, KeepRange::default());
        keys
    }

    #[test]
    fn a_key_has_the_greatest_of_its_endings_in_any_order() {
        use KeyEnding::*;
        for (endings, greatest) in [
            (&[][..], None),
            (&[Unanswered, Unanswered], Some(Unanswered)),
            (&[Answered, Unanswered], Some(Answered)),
            (&[Unanswered, Got2xx, Answered], Some(Got2xx)),
        ] {
            let mut keys = memory(MIB);
            for hash in endings.iter().flat_map(|ending| [Some(7 << 50), ending.mark(7 << 50)]).flatten() {
                keys.insert(hash, 0, HOUR);
            }
            assert_eq!(keys.ending(7 << 50), greatest);
        }
    }

    #[test]
    fn each_key_lasts_for_its_own_time_and_follows_a_changed_setting() {
        let (short, long) = (1 << 56, 2 << 56);
        let known_after = |hours: u64, configured: &[u64]| {
            let mut keys = memory(MIB);
            keys.insert(short, 0, 2 * HOUR);
            keys.insert(long, 0, 8 * HOUR);
            keys.set_limits(MIB, KeepRange::of(configured.iter().map(|hours| Keep::exactly(hours * HOUR))));
            keys.expire(hours * HOUR);
            [short, long].map(|hash| keys.contains(hash))
        };
        assert_eq!([2, 3, 9].map(|hours| known_after(hours, &[2, 8])), [[true; 2], [false, true], [false; 2]]);
        assert_eq!([known_after(3, &[2]), known_after(9, &[24])], [[false; 2], [true; 2]]);
        assert_eq!(known_after(7, &[1, 24]), [false, true]);
    }

    #[test]
    fn at_a_thousand_keys_a_second_under_one_new_key_in_a_thousand_is_mistaken() {
        let (mut keys, mut hashes) = (memory(18 * MIB), fastrand::Rng::with_seed(1));
        for now in 0..HOUR + HOUR / 8 {
            keys.insert(hashes.u64(..), now, HOUR);
        }
        assert!(keys.loss.gap_until() == 0 && keys.len() > 3_600_000);
        assert!((0..5000).filter(|_| keys.contains(hashes.u64(..))).count() < 5);
    }

    #[test]
    fn it_holds_its_stated_number_and_past_its_bound_says_until_when_it_may_lack_keys() {
        let (mut keys, mut rng) = (memory(MIB), fastrand::Rng::with_seed(1));
        let hashes: Vec<u64> = (0..MIB / 4).map(|_| rng.u64(..)).collect();
        for (number, &hash) in hashes.iter().enumerate() {
            assert!(number > SentKeys::capacity(MIB) || keys.loss.gap_until() == 0);
            keys.insert(hash, number as u64, HOUR);
        }
        let last_lost = (keys.loss.gap_until() - HOUR) as usize;
        assert_eq!([last_lost, last_lost + 1].map(|number| keys.contains(hashes[number])), [false, true]);
        assert_eq!(keys.len(), hashes.len() - last_lost - 1);
    }

    #[test]
    fn a_reader_gets_all_that_stays_while_the_memory_moves_on() {
        let (mut keys, mut cursor, mut read) = (memory(MIB), Cursor::default(), Vec::new());
        let hash = |slice: u64, bucket: u64| bucket << 56 | slice << 24;
        let fill = |keys: &mut SentKeys, slice| (0..256).for_each(|n| keys.insert(hash(slice, n), slice * 10, 80));
        (1..=9).for_each(|slice| fill(&mut keys, slice));
        keys.read(&mut cursor, 0, 100, SentKeys::hash).unwrap();
        (10..=11).for_each(|slice| fill(&mut keys, slice));
        while let Some(batch) = keys.read(&mut cursor, 0, 100, SentKeys::hash) {
            read.extend(batch.items);
        }
        assert!(read.into_iter().eq((3..=9).flat_map(|slice| (0..256).map(move |bucket| hash(slice, bucket)))));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..crate::policy::seeded() })]

        #[test]
        fn a_key_is_known_for_as_long_as_asked_and_gone_an_eighth_later(
            sends in prop::collection::vec((any::<u64>(), prop_oneof![9 => 0..HOUR / 9, 1 => 0..2 * HOUR]), 1..40),
        ) {
            let (mut keys, mut now, mut sent) = (memory(MIB), 0, Vec::new());
            for (hash, gap) in sends {
                now += gap;
                keys.insert(hash, now, HOUR);
                sent.push((hash, now));
                keys.expire(now);
                prop_assert_eq!(keys.loss.gap_until(), 0);
                for &(hash, at) in &sent {
                    let is_right = if keys.contains(hash) { now - at <= HOUR + HOUR / 8 } else { now - at > HOUR };
                    prop_assert!(is_right);
                }
            }
        }
    }
}
