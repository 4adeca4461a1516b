//! When breakerd asks the service about a doubt, and when it believes that a payment was not made.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Moment;
use super::rate::Rate;

/// The first question waits this long, because an SDK's own retry often resolves the doubt at once.
pub const FIRST_QUESTION_AFTER: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_secs(5);
pub const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

/// What came of one POST to the handler. The order of the variants is a stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantArray)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum CheckResult {
    Made,
    Declined,
    NotMade,
    /// The handler said `not_made`, which could not be believed.
    NotMadeTooEarly,
    /// The handler gave no usable answer.
    Failed,
    /// The handler was told how the doubt was resolved, and answered 200, so it needn't be told again.
    Delivered,
    /// A `not_made` was not delivered, because another attempt at the payment has yet to end.
    Postponed,
    #[serde(other)]
    Unknown,
}

/// What is known of all the writes that have a doubt's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyHistory {
    pub is_in_flight: bool,
    /// One of them has a row of its own that is open, or is resolved as made and has yet to be delivered.
    pub has_other_doubt: bool,
    /// The gateway began a 2xx response to one of them, or another of them was resolved as made.
    pub got_2xx: bool,
    /// The latest of them ended at this time, in Unix milliseconds.
    pub last_ended: u64,
    /// At least this many milliseconds have passed since then. It is negative while a lost write may still be running.
    pub quiet_for: i64,
}

impl KeyHistory {
    /// Returns how long it is until no write will have been running for `wait`. Returns `None` if waiting won't help.
    pub fn until_quiet_for(self, wait: Duration) -> Option<Duration> {
        let left = (wait.as_millis() as i64).saturating_sub(self.quiet_for).max(0);
        (!self.is_in_flight && !self.got_2xx).then(|| Duration::from_millis(left as u64))
    }

    /// Returns whether "the gateway doesn't have it" may be believed, if that takes `wait` after the last write.
    pub fn may_be_not_made(self, wait: Duration) -> bool {
        self.until_quiet_for(wait) == Some(Duration::ZERO)
    }

    /// Returns whether a handler's `not_made` stands. `asked` is the history when the question was sent.
    pub fn confirms_not_made(self, asked: Self, not_made_after: Duration) -> bool {
        let has_no_new_attempt = self.last_ended == asked.last_ended;
        asked.may_be_not_made(not_made_after) && self.may_be_not_made(not_made_after) && has_no_new_attempt
    }

    /// Returns whether the service may be told to requeue the order. An earlier attempt's `not_made` says nothing of
    /// a later attempt, and the service can't tell the two apart.
    pub fn may_requeue(self) -> bool {
        !self.is_in_flight && !self.has_other_doubt
    }

    /// Returns the pause after the question with this number. It is cut short when `not_made` becomes believable,
    /// because an order waits for that.
    pub fn pause_after_question(self, count: u32, not_made_after: Duration) -> Duration {
        let until_believable = self.until_quiet_for(not_made_after).filter(|left| !left.is_zero());
        pause_after(count).min(until_believable.unwrap_or(LONGEST_PAUSE))
    }
}

/// Returns the pause after the POST with this number, which counts from 1.
pub fn pause_after(count: u32) -> Duration {
    FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(count.saturating_sub(1))).min(LONGEST_PAUSE)
}

/// The even spacing that keeps POSTs within a `rate_limit`. The fleet's script applies the same two numbers.
#[derive(Clone, Copy, Debug)]
pub struct Spacing {
    /// This is a tenth longer than the limit allows, so that uneven delays on the way can't bunch POSTs past the limit.
    pub interval: Duration,
    /// A POST that was up to this late lets the next one go sooner, or a timer's grain would cap a high rate.
    pub catch_up: Duration,
}

impl Spacing {
    /// Returns the spacing for each of this many senders that share the rate without telling each other.
    pub fn of(Rate { attempts, per }: Rate, senders: u32) -> Self {
        Self { interval: ((per + per / 10) / attempts.get()).saturating_mul(senders.max(1)), catch_up: per / 50 }
    }

    /// Returns when the next turn begins, after the one that began at `turn` was taken `now`.
    pub fn after_turn(self, turn: Moment, now: Moment) -> Moment {
        turn.max(now.saturating_sub(self.catch_up)).saturating_add(self.interval)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);
    const QUIET: KeyHistory = KeyHistory {
        is_in_flight: false,
        has_other_doubt: false,
        got_2xx: false,
        last_ended: 7,
        quiet_for: 86_400_000,
    };

    #[test]
    fn pauses_double_up_to_an_hour_and_end_when_not_made_can_be_believed() {
        let pauses = [1, 2, 3, 10, 11, u32::MAX].map(|count| QUIET.pause_after_question(count, DAY).as_secs());
        assert_eq!(pauses, [5, 10, 20, 2560, 3600, 3600]);
        let nearly = KeyHistory { quiet_for: QUIET.quiet_for - 9000, ..QUIET };
        assert_eq!([1, 11].map(|count| nearly.pause_after_question(count, DAY).as_secs()), [5, 9]);
        assert_eq!(KeyHistory { got_2xx: true, ..nearly }.pause_after_question(11, DAY), LONGEST_PAUSE);
    }

    #[test]
    fn not_made_stands_only_if_it_could_be_believed_both_before_and_after_the_question() {
        assert!(QUIET.confirms_not_made(QUIET, DAY));
        for other in [
            KeyHistory { is_in_flight: true, ..QUIET },
            KeyHistory { got_2xx: true, ..QUIET },
            KeyHistory { quiet_for: QUIET.quiet_for - 1, ..QUIET },
            KeyHistory { last_ended: 8, ..QUIET },
        ] {
            assert!(!QUIET.confirms_not_made(other, DAY) && !other.confirms_not_made(QUIET, DAY), "{other:?}");
        }
        assert!(!KeyHistory { quiet_for: -1, ..QUIET }.may_be_not_made(Duration::ZERO));
    }

    proptest! {
        #![proptest_config(crate::policy::seeded())]

        #[test]
        fn no_period_has_more_posts_than_the_limit_and_a_backlog_gets_most_of_it(attempts in 1_u32..500, seed: u64) {
            let (per, mut rng) = (Duration::from_secs(1), fastrand::Rng::with_seed(seed));
            let spacing = Spacing::of(Rate { attempts: attempts.try_into().unwrap(), per }, 1);
            let (mut next, mut now, mut arrivals) = (Moment::ZERO, per, Vec::new());
            while now < 6 * per {
                arrivals.push(now + Duration::from_millis(rng.u64(..70)));
                next = spacing.after_turn(next, now);
                if next > now {
                    now = next + Duration::from_millis(rng.u64(..3));
                }
            }
            arrivals.sort();
            prop_assert!(arrivals.windows(attempts as usize + 1).all(|run| run[run.len() - 1] - run[0] > per));
            prop_assert!(arrivals.len() as f64 >= 4.5 * f64::from(attempts));
        }
    }
}
