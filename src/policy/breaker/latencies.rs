//! A histogram of how long a route's recent successful calls took.

use std::time::Duration;

use smart_default::SmartDefault;

/// The number of buckets. There are four for each doubling of latency, from a millisecond to about four minutes.
const BUCKETS: usize = 68;
/// When the histogram holds this many latencies, every count is halved, so that recent calls weigh most.
const KEPT: u16 = 512;

#[derive(Debug, SmartDefault)]
pub struct Latencies {
    #[default([0; BUCKETS])]
    counts: [u16; BUCKETS],
    total: u16,
}

impl Latencies {
    pub fn add(&mut self, latency: Duration) {
        if self.total == KEPT {
            self.counts = self.counts.map(|count| count / 2);
            self.total = self.counts.iter().sum();
        }
        self.counts[bucket(latency)] += 1;
        self.total += 1;
    }

    /// Returns a time within which at least `share` (0 to 1) of the calls ended, rounded up to the end of a bucket.
    /// Returns `Duration::MAX` if that is the last bucket, which has no end.
    pub fn quantile(&self, share: f64) -> Duration {
        let mut left = (f64::from(self.total) * share).ceil() as u16;
        let reaches = |&count: &u16| {
            left = left.saturating_sub(count);
            left == 0
        };
        self.counts.iter().position(reaches).filter(|&index| index < BUCKETS - 1).map_or(Duration::MAX, end_of)
    }

    /// Returns how unlikely it is that healthy calls would all still have no response after these `waits`, as -ln of
    /// the probability. `waits` must come longest first.
    ///
    /// `unfinished` is the number of calls in flight divided by the number of successes so far. Those calls are assumed
    /// to be slower than any in the histogram, because a route's first responses are its quickest.
    pub fn surprise(&self, waits: impl Iterator<Item = Duration>, unfinished: f64) -> f64 {
        let total = f64::from(self.total);
        let unseen = 1.0 + total * unfinished;
        // `longer` is the number of latencies in the buckets from `index` up.
        let (mut index, mut longer) = (BUCKETS, 0);
        let mut chance = 1.0;
        for wait in waits {
            while index > bucket(wait) {
                index -= 1;
                longer += self.counts[index];
            }
            chance *= (f64::from(longer) + unseen) / (total + unseen);
        }
        -f64::ln(chance)
    }
}

/// Returns the index of a latency's bucket, which depends on the three leading bits of its milliseconds.
fn bucket(latency: Duration) -> usize {
    let millis = latency.as_secs().min(1000) as u32 * 1000 + latency.subsec_millis();
    let shift = (millis | 4).ilog2() - 2;
    ((shift * 4 + (millis >> shift)) as usize).min(BUCKETS - 1)
}

/// Returns the shortest latency that is too long for this bucket.
fn end_of(bucket: usize) -> Duration {
    let shift = (bucket / 4).saturating_sub(1);
    Duration::from_millis(((bucket - shift * 4 + 1) as u64) << shift)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_is_at_most_a_quarter_too_long() {
        for millis in (0..260_000).step_by(7) {
            let mut latencies = Latencies::default();
            latencies.add(Duration::from_millis(millis));
            let median = latencies.quantile(0.5).as_millis();
            let millis = u128::from(millis);
            assert!(median > millis && (median <= millis * 5 / 4 + 1 || millis > 229_000), "{millis}: {median}");
        }
    }
}
