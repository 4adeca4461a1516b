//! Counts over a sliding window, in constant time and space.

use std::time::Duration;

use super::Moment;

/// A count leaves the window at most a twentieth of its length early, and never late.
const BUCKETS: usize = 20;

/// Calls, and the events among them that a rule is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub calls: u64,
    pub events: u64,
}

#[derive(Debug)]
pub struct Window {
    buckets: [Counts; BUCKETS],
    total: Counts,
    width: Duration,
    newest: usize,
    newest_ends: Moment,
}

impl Window {
    pub fn new(length: Duration) -> Self {
        Self {
            buckets: [Counts::default(); BUCKETS],
            total: Counts::default(),
            width: length / BUCKETS as u32,
            newest: 0,
            newest_ends: Moment::ZERO,
        }
    }

    pub fn add(&mut self, counts: Counts, now: Moment) {
        self.slide(now);
        for sum in [&mut self.buckets[self.newest], &mut self.total] {
            sum.calls += counts.calls;
            sum.events += counts.events;
        }
    }

    pub fn total(&mut self, now: Moment) -> Counts {
        self.slide(now);
        self.total
    }

    fn slide(&mut self, now: Moment) {
        for _ in 0..BUCKETS {
            if now < self.newest_ends {
                return;
            }
            self.newest = (self.newest + 1) % BUCKETS;
            self.newest_ends += self.width;
            let expired = std::mem::take(&mut self.buckets[self.newest]);
            self.total.calls -= expired.calls;
            self.total.events -= expired.events;
        }
        // Everything has expired, so the buckets may start anywhere.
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
                window.add(Counts { calls: 1, events: 0 }, Duration::from_millis(now));
                let within = |millis| times.iter().filter(|&&time| now - time < millis).count() as u64;
                let held = window.total(Duration::from_millis(now)).calls;
                prop_assert!((within(9_500)..=within(10_000)).contains(&held));
            }
        }
    }
}
