//! Decides for how long a call may wait for a new connection.
//!
//! A batch of payments starts many handshakes at once, and the gateway works through them roughly in order. That queue
//! is of breakerd's making, so the time spent in it doesn't count against `connect_timeout` while the queue is moving.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::policy::Moment;

/// One call's wait for a connection.
#[derive(Clone, Copy, Debug)]
pub struct ConnectWait {
    pub arrived: Moment,
    /// The call's `timeout` ends at this moment.
    pub call_deadline: Moment,
    /// If the call is behind many other handshakes, it gives up at this moment even while they succeed. A payment that
    /// was sent later could end in doubt for lack of time, whereas one that gives up is known to be unsent.
    pub leaves_queue_at: Option<Moment>,
}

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
        while let Some(oldest) = self.successes.first_entry()
            && *oldest.get() + self.connect_timeout <= now
        {
            oldest.remove();
        }
    }

    /// Returns whether a handshake that began at `began` is in a moving queue. If it gives up, the gateway is not to blame.
    pub fn is_moving(&self, wait: ConnectWait, began: Moment, now: Moment) -> bool {
        wait.leaves_queue_at.is_some() && self.recent_success_ahead(began, now).is_some()
    }

    /// Returns when to ask again about a handshake that began at `began`. If that is not after `now`, its time is up.
    pub fn deadline(&self, wait: ConnectWait, began: Moment, now: Moment) -> Moment {
        let usual = wait.call_deadline.min(wait.arrived + self.connect_timeout);
        let Some(leaves_at) = wait.leaves_queue_at else { return usual };
        match self.recent_success_ahead(began, now) {
            Some(ended) => leaves_at.min(ended + self.connect_timeout),
            // The queue may have begun to move by then.
            None if now < leaves_at => usual.min(leaves_at),
            None => usual,
        }
    }

    /// Returns the latest success within `connect_timeout` of a handshake that began no later than `began`. Newer
    /// handshakes don't count, so one that is lost fails on time.
    fn recent_success_ahead(&self, began: Moment, now: Moment) -> Option<Moment> {
        let (_, &ended) = self.successes.range(..=began).next_back()?;
        (now < ended + self.connect_timeout).then_some(ended)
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

    /// Plays a call that starts a handshake at second 10, beside others that begin and succeed at the given seconds.
    /// Returns the second at which it gives up, and whether its queue was moving.
    fn give_up(call_deadline: u64, leaves_queue_at: Option<u64>, successes: &[(u64, u64)]) -> (u64, bool) {
        let wait =
            ConnectWait { arrived: at(10), call_deadline: at(call_deadline), leaves_queue_at: leaves_queue_at.map(at) };
        let (mut progress, mut due) = (HandshakeProgress::new(TIMEOUT), wait.arrived);
        for now in (0..).map(at) {
            for &(began, _) in successes.iter().filter(|&&(_, ended)| at(ended) == now) {
                progress.note_success(at(began), now);
            }
            if now >= due {
                due = progress.deadline(wait, wait.arrived, now);
            }
            if now >= due {
                return (now.as_secs(), progress.is_moving(wait, wait.arrived, now));
            }
        }
        unreachable!()
    }

    const MOVING: [(u64, u64); 5] = [(5, 11), (6, 13), (7, 15), (8, 17), (9, 19)];

    #[test]
    fn a_call_outside_a_queue_has_connect_timeout_whatever_other_handshakes_do() {
        assert_eq!(give_up(40, None, &MOVING), (13, false));
        assert_eq!(give_up(12, None, &MOVING), (12, false));
    }

    #[test]
    fn a_queued_call_waits_until_the_handshakes_ahead_of_it_stop_succeeding() {
        assert_eq!(give_up(40, Some(25), &MOVING), (22, false));
        assert_eq!(give_up(40, Some(25), &[(8, 9)]), (13, false));
        assert_eq!(give_up(40, Some(25), &[(11, 12), (12, 14)]), (13, false));
    }

    #[test]
    fn a_call_leaves_a_moving_queue_at_its_limit_and_a_dead_gateway_still_gets_the_blame() {
        assert_eq!(give_up(22, Some(16), &MOVING), (16, true));
        assert_eq!(give_up(14, Some(12), &MOVING), (12, true));
        assert_eq!(give_up(14, Some(12), &[]), (13, false));
        // A retry may arrive after the limit.
        assert_eq!(give_up(14, Some(9), &[(8, 9)]), (10, true));
    }

    proptest! {
        #![proptest_config(crate::policy::seeded())]

        #[test]
        fn only_successes_that_no_longer_matter_are_forgotten(
            steps in prop::collection::vec((0..3u64, 0..8u64, 0..8u64), 1..60),
        ) {
            let (mut progress, mut all, mut now) = (HandshakeProgress::new(TIMEOUT), Vec::new(), at(20));
            for (pause, took, age) in steps {
                now += at(pause);
                progress.note_success(now - at(took), now);
                all.push((now - at(took), now));
                let ahead = all.iter().filter(|&&(began, ended)| began <= now - at(age) && now < ended + TIMEOUT);
                prop_assert_eq!(progress.recent_success_ahead(now - at(age), now), ahead.map(|&(_, ended)| ended).max());
                prop_assert!(progress.successes.values().all(|&ended| now < ended + TIMEOUT));
            }
        }
    }
}
