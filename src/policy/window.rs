//! Counts calls over a sliding window of time, in constant time and memory.

use std::time::Duration;

use super::Moment;

/// How many buckets a window is divided into. A count expires at most one bucket early, and never late.
const BUCKETS: usize = 20;

/// A number of calls and a number of events. The breaker's events are failures, and the retry budget's are retries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, derive_more::AddAssign, derive_more::SubAssign)]
pub struct WindowCounts {
    pub calls: u64,
    pub events: u64,
}

#[derive(Debug, Default)]
pub struct Window {
    /// A ring of buckets, each covering `width` of time. `newest` is the index of the one being filled.
    buckets: [WindowCounts; BUCKETS],
    total: WindowCounts,
    width: Duration,
    newest: usize,
    newest_ends: Moment,
}

impl Window {
    pub fn new(length: Duration) -> Self {
        Self { width: length / BUCKETS as u32, ..Self::default() }
    }

    pub fn add(&mut self, counts: WindowCounts, now: Moment) {
        self.slide(now);
        self.buckets[self.newest] += counts;
        self.total += counts;
    }

    pub fn total(&mut self, now: Moment) -> WindowCounts {
        self.slide(now);
        self.total
    }

    /// Expires the buckets that have left the window by `now`.
    fn slide(&mut self, now: Moment) {
        for _ in 0..BUCKETS {
            if now < self.newest_ends {
                return;
            }
            self.newest = (self.newest + 1) % BUCKETS;
            self.newest_ends += self.width;
            self.total -= std::mem::take(&mut self.buckets[self.newest]);
        }
        // Every bucket has expired, so the newest one can simply start now.
        self.newest_ends = now + self.width;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::policy::seeded())]

        #[test]
        fn holds_what_is_recent_and_nothing_older(gaps in prop::collection::vec(prop_oneof![0..400u64, 0..15_000u64], 1..200)) {
            let mut window = Window::new(Duration::from_secs(10));
            let (mut now, mut times) = (0, Vec::new());
            for gap in gaps {
                now += gap;
                times.push(now);
                window.add(WindowCounts { calls: 1, events: 0 }, Duration::from_millis(now));
                let within = |millis| times.iter().filter(|&&time| now - time < millis).count() as u64;
                let held = window.total(Duration::from_millis(now)).calls;
                prop_assert!((within(9_500)..=within(10_000)).contains(&held));
            }
        }
    }
}
