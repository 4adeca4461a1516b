//! Decides for how long a call may wait for a new connection.
//!
//! A batch of payments starts many handshakes at once, and the gateway works through them roughly in order. That queue
//! is of breakerd's making, so the time spent in it doesn't count against `connect_timeout` while the queue is moving.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Moment, halfway};

/// The balance of successes and timeouts stays within these bounds, so that it follows the latest handshakes. The upper
/// one lets a working gateway lose the first handshakes of a batch, which are not in a queue and get no more time.
const LEAST_BALANCE: i8 = -8;
const MOST_BALANCE: i8 = 64;

/// The times that decide how long one attempt of a call may wait for a new connection to the gateway.
#[derive(Clone, Copy, Debug)]
pub struct ConnectWait {
    /// The call's `timeout` began to run at this moment, which is the same for all of its attempts.
    pub call_start: Moment,
    pub call_deadline: Moment,
    /// The attempt began to wait for a connection at this moment. Outside a moving queue, `connect_timeout` counts from here.
    pub arrived: Moment,
    pub connect_timeout: Duration,
    /// The call is behind many other handshakes, or has had to wait for another call's.
    pub is_queued: bool,
}

/// How the latest handshakes with one gateway have ended.
#[derive(Default)]
pub struct HandshakeProgress {
    /// This maps the moment at which a handshake began to the moment at which it succeeded. Both rise from one entry to
    /// the next, because a success replaces those of the handshakes that began after it.
    successes: BTreeMap<Moment, Moment>,
    /// Each handshake that succeeds adds one to this, and each that times out takes one away. A negative balance means
    /// that the gateway is losing handshakes. Calls then get no extra time, and their failures count against it.
    balance: i8,
}

impl HandshakeProgress {
    pub fn note_success(&mut self, wait: ConnectWait, began: Moment, now: Moment) {
        self.balance = MOST_BALANCE.min(self.balance + 1);
        self.successes.split_off(&began);
        self.successes.insert(began, now);
        while let Some(oldest) = self.successes.first_entry()
            && *oldest.get() + wait.connect_timeout <= now
        {
            oldest.remove();
        }
    }

    pub fn note_timeout(&mut self) {
        self.balance = LEAST_BALANCE.max(self.balance - 1);
    }

    /// Returns when to ask again about a handshake that began at `began`. If that is not after `now`, its time is up.
    pub fn deadline(&self, wait: ConnectWait, began: Moment, now: Moment) -> Moment {
        let usual = wait.call_deadline.min(wait.arrived + wait.connect_timeout);
        // A payment that was sent after this could end in doubt for lack of time. One that gives up is known to be unsent.
        let leaves_at = halfway(wait.call_deadline, wait.call_start);
        match self.moved_at(wait, began, now) {
            Some(moved) => leaves_at.min(moved + wait.connect_timeout),
            // The queue may have begun to move by then.
            None if wait.is_queued && now < leaves_at => usual.min(leaves_at),
            None => usual,
        }
    }

    /// Returns when the queue ahead of a handshake that began at `began` last moved, or `None` if it is not in a moving
    /// queue. A call that gives up in a moving queue doesn't count against the gateway.
    ///
    /// Newer handshakes don't count as movement, so one that is lost fails on time.
    pub fn moved_at(&self, wait: ConnectWait, began: Moment, now: Moment) -> Option<Moment> {
        let (_, &ended) = self.successes.range(..=began).next_back()?;
        let is_recent = wait.call_start < ended && now < ended + wait.connect_timeout;
        (wait.is_queued && is_recent && self.balance >= 0).then_some(ended)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(3);
    /// These handshakes begin before second 10, and succeed after it.
    const MOVING: [(u64, u64); 5] = [(5, 11), (6, 13), (7, 15), (8, 17), (9, 19)];

    fn at(seconds: u64) -> Moment {
        Moment::from_secs(seconds)
    }

    /// Returns the wait of a call that joins a queue at second 10, and whose `timeout` runs between the given seconds.
    fn queued(start: u64, deadline: u64) -> ConnectWait {
        let (call_start, call_deadline) = (at(start), at(deadline));
        ConnectWait { call_start, call_deadline, arrived: at(10), connect_timeout: TIMEOUT, is_queued: true }
    }

    /// Plays a handshake that never ends, after some have timed out, and beside others that begin and succeed at the
    /// given seconds. Returns the second at which the call gives up, and whether its queue was moving.
    fn give_up(wait: ConnectWait, timeouts: usize, successes: &[(u64, u64)]) -> (u64, bool) {
        let (mut progress, mut due, mut now) = (HandshakeProgress::default(), wait.arrived, Moment::ZERO);
        for _ in 0..timeouts {
            progress.note_timeout();
        }
        while now < due {
            now += at(1);
            for &(began, _) in successes.iter().filter(|&&(_, ended)| at(ended) == now) {
                progress.note_success(wait, at(began), now);
            }
            if now == due {
                due = progress.deadline(wait, wait.arrived, now);
            }
        }
        (now.as_secs(), progress.moved_at(wait, wait.arrived, now).is_some())
    }

    #[test]
    fn a_call_outside_a_queue_has_connect_timeout_whatever_other_handshakes_do() {
        assert_eq!(give_up(ConnectWait { is_queued: false, ..queued(10, 40) }, 0, &MOVING), (13, false));
        assert_eq!(give_up(ConnectWait { is_queued: false, ..queued(10, 12) }, 0, &MOVING), (12, false));
    }

    #[test]
    fn a_queued_call_waits_until_the_handshakes_ahead_of_it_stop_succeeding() {
        assert_eq!(give_up(queued(10, 40), 0, &MOVING), (22, false));
        assert_eq!(give_up(queued(10, 40), 0, &[(11, 12), (12, 14)]), (13, false));
    }

    #[test]
    fn a_call_leaves_a_moving_queue_halfway_through_its_timeout_even_on_a_retry() {
        assert_eq!(give_up(queued(10, 22), 0, &MOVING), (16, true));
        assert_eq!(give_up(queued(10, 14), 0, &MOVING), (12, true));
        assert_eq!(give_up(queued(4, 14), 0, &[(8, 9)]), (10, true));
    }

    #[test]
    fn a_gateway_that_has_died_or_loses_most_handshakes_gets_the_blame() {
        assert_eq!(give_up(queued(10, 12), 0, &[(8, 9)]), (12, false));
        assert_eq!(give_up(queued(10, 14), 0, &[]), (13, false));
        assert_eq!(give_up(queued(10, 22), 300, &MOVING), (13, false));
        assert_eq!(give_up(queued(10, 22), 1, &MOVING), (16, true));
    }

    proptest! {
        #![proptest_config(crate::policy::seeded())]

        #[test]
        fn only_successes_that_no_longer_matter_are_forgotten(
            steps in prop::collection::vec((0..3u64, 0..8u64, 0..8u64), 1..60),
        ) {
            let (mut progress, mut all, mut now) = (HandshakeProgress::default(), Vec::new(), at(20));
            for (pause, took, age) in steps {
                now += at(pause);
                progress.note_success(queued(0, 999), now - at(took), now);
                all.push((now - at(took), now));
                let ahead = all.iter().filter(|&&(began, ended)| began <= now - at(age) && now < ended + TIMEOUT);
                prop_assert_eq!(progress.moved_at(queued(0, 999), now - at(age), now), ahead.map(|&(_, ended)| ended).max());
                prop_assert!(progress.successes.values().all(|&ended| now < ended + TIMEOUT));
            }
        }
    }
}
