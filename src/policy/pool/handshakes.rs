//! Decides when a handshake that is queued behind others has run out of time.
//!
//! A batch of payments starts many handshakes at once, and the gateway works through them roughly in order. That queue
//! is of breakerd's making, so the time spent in it doesn't count against `connect_timeout` while the queue is moving.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::policy::{Moment, halfway};

/// The handshakes with one gateway that have succeeded lately.
pub struct HandshakeProgress {
    connect_timeout: Duration,
    /// This maps the moment at which a handshake began to the moment at which it succeeded. Both rise from one entry to
    /// the next, because a success replaces those of the handshakes that began after it.
    successes: BTreeMap<Moment, Moment>,
}

impl HandshakeProgress {
    pub fn new(connect_timeout: Duration) -> Self {
        Self { connect_timeout, successes: BTreeMap::new() }
    }

    pub fn note_success(&mut self, began: Moment, now: Moment) {
        self.successes.split_off(&began);
        self.successes.insert(began, now);
        while let Some(oldest) =
            self.successes.first_entry().filter(|oldest| *oldest.get() + self.connect_timeout < now)
        {
            oldest.remove();
        }
    }

    /// Returns the present deadline of a handshake that began at `began`, for a call that has waited since `arrived`.
    ///
    /// Only the handshakes that began no later can move it. So one that is lost fails on time while newer ones succeed,
    /// and the calls that queue for a dead gateway all fail together.
    pub fn deadline(&self, arrived: Moment, began: Moment) -> Moment {
        let latest_ahead = self.successes.range(..=began).next_back().map_or(arrived, |(_, &ended)| ended);
        arrived.max(latest_ahead) + self.connect_timeout
    }

    /// Returns the moment at which a call gives up even on a queue that is moving. A payment that was sent just before
    /// `call_deadline` would end in doubt, whereas one that gives up now is known to be unsent.
    pub fn last_deadline(&self, arrived: Moment, call_deadline: Moment) -> Moment {
        halfway(call_deadline, arrived).max(arrived + self.connect_timeout).min(call_deadline)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(3);

    fn at(seconds: u64) -> Moment {
        Moment::from_secs(seconds)
    }

    #[test]
    fn only_a_handshake_that_began_earlier_moves_a_deadline() {
        let mut progress = HandshakeProgress::new(TIMEOUT);
        assert_eq!(progress.deadline(at(1), at(2)), at(4));
        progress.note_success(at(3), at(3));
        assert_eq!(progress.deadline(at(1), at(2)), at(4));
        progress.note_success(at(1), at(4));
        assert_eq!(progress.deadline(at(1), at(2)), at(7));
        assert_eq!(progress.deadline(at(5), at(5)), at(8));
    }

    #[test]
    fn a_queue_may_take_half_of_a_calls_time_or_connect_timeout_if_that_is_longer() {
        let progress = HandshakeProgress::new(TIMEOUT);
        assert_eq!([30, 14, 12].map(|due| progress.last_deadline(at(10), at(due))), [20, 13, 12].map(at));
    }

    proptest! {
        #![proptest_config(crate::policy::seeded())]

        #[test]
        fn old_successes_are_forgotten_without_changing_a_deadline_that_is_still_ahead(
            steps in prop::collection::vec((0..3u64, 0..8u64, 0..8u64, 0..8u64), 1..60),
        ) {
            let (mut progress, mut all, mut now) = (HandshakeProgress::new(TIMEOUT), Vec::new(), at(20));
            for (pause, took, age, waited) in steps {
                now += at(pause);
                progress.note_success(now - at(took), now);
                all.push((now - at(took), now));
                let began = now - at(age);
                let arrived = began - at(waited);
                let ahead = all.iter().filter(|success| success.0 <= began).map(|success| success.1);
                prop_assert_eq!(progress.deadline(arrived, began).max(now), (ahead.fold(arrived, Moment::max) + TIMEOUT).max(now));
                prop_assert!(progress.successes.values().all(|&ended| ended + TIMEOUT >= now));
            }
        }
    }
}
