//! Counts the attempts of the latest period, so that no period has more than its limit.

use std::collections::VecDeque;
use std::time::Duration;

use crate::policy::Moment;

/// Times are rounded up to this fraction of the period, so that a limit of millions needs no more memory than this.
const STEPS: u32 = 1024;

/// The times at which attempts were sent or are booked to be, oldest first, each with a count.
#[derive(Debug, Default)]
pub struct SendWindow {
    times: VecDeque<(Moment, u32)>,
    total: u64,
}

impl SendWindow {
    /// Returns the earliest moment at which another attempt keeps every `period` within `most` attempts.
    pub fn next_free(&mut self, most: u32, period: Duration, now: Moment) -> Moment {
        while let Some((_, count)) = self.times.pop_front_if(|(time, _)| *time + period <= now) {
            self.total -= u64::from(count);
        }
        let mut left = self.total;
        let mut free_at = now;
        for &(time, count) in &self.times {
            if left < u64::from(most) {
                break;
            }
            left -= u64::from(count);
            free_at = time + period;
        }
        free_at
    }

    pub fn book(&mut self, at: Moment, period: Duration) {
        let step = (period / STEPS).as_nanos().max(1);
        let time = Duration::from_nanos((at.as_nanos().div_ceil(step) * step) as u64);
        self.total += 1;
        match self.times.binary_search_by_key(&time, |&(time, _)| time) {
            Ok(index) => self.times[index].1 += 1,
            Err(index) => self.times.insert(index, (time, 1)),
        }
    }
}
