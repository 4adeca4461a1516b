//! Whether a call gets another attempt. This is what keeps a write from being sent twice.

use std::time::Duration;

use super::Moment;
use super::outcome::Statuses;
use super::window::{Counts, Window};

const BUDGET_WINDOW: Duration = Duration::from_secs(10);
/// Ten a second, so that a quiet route can retry too.
const FREE_RETRIES: f64 = 100.0;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub max_attempts: u32,
    pub backoff: Duration,
    pub max_backoff: Duration,
    pub budget: f64,
    pub statuses: Statuses,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_attempts: 3,
            backoff: Duration::from_millis(100),
            max_backoff: Duration::from_secs(2),
            budget: 0.2,
            statuses: [502, 503, 504].into_iter().collect(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Read,
    /// A write with an idempotency key, on a route that opted in.
    KeyedWrite,
    Write,
}

impl Kind {
    /// Whether the upstream may get the request more than once.
    pub fn may_repeat(self) -> bool {
        self != Self::Write
    }
}

/// How an attempt ended.
#[derive(Clone, Copy, Debug)]
pub enum Ending {
    NoConnection,
    ConnectionLost,
    Answer {
        status: u16,
        retry_after: Option<Duration>,
        forbids_retry: bool,
    },
    /// A timeout, a broken answer or one of breakerd's own refusals: another attempt would fare no better.
    Final,
}

#[derive(Clone, Copy, Debug)]
pub struct Situation {
    pub kind: Kind,
    pub attempts: u32,
    /// Some attempt so far may have reached the upstream.
    pub maybe_sent: bool,
    pub ending: Ending,
    pub timeout: Duration,
    pub time_left: Duration,
    pub caller_waits: bool,
    pub circuit_closed: bool,
    pub budget_has_room: bool,
    /// Random, from 0 to 1.
    pub jitter: f64,
}

/// How long to wait before the next attempt, or `None` if there is to be none.
pub fn decide(settings: &Settings, call: &Situation) -> Option<Duration> {
    let is_safe = !call.maybe_sent || call.kind.may_repeat();
    let has_leave = call.caller_waits && call.circuit_closed && call.budget_has_room;
    if !is_safe || !has_leave || call.attempts >= settings.max_attempts {
        return None;
    }
    let asked = match call.ending {
        Ending::NoConnection | Ending::ConnectionLost => Duration::ZERO,
        Ending::Answer { status, retry_after, forbids_retry: false } if settings.statuses.contains(status) => {
            retry_after.unwrap_or_default()
        }
        Ending::Answer { .. } | Ending::Final => return None,
    };
    let doubled = settings.backoff.saturating_mul(2u32.saturating_pow(call.attempts.saturating_sub(1)));
    let wait = doubled.min(settings.max_backoff).mul_f64(call.jitter).max(asked);
    let has_time = call.time_left.saturating_sub(wait) > time_needed(call.kind, call.maybe_sent, call.timeout);
    (wait <= settings.max_backoff && has_time).then_some(wait)
}

/// What must be left of `timeout` when an attempt starts. A resent write that runs out of time only adds doubt.
pub fn time_needed(kind: Kind, maybe_sent: bool, timeout: Duration) -> Duration {
    if maybe_sent && kind != Kind::Read { timeout / 2 } else { Duration::ZERO }
}

/// What the answer to a resent write says about the write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resent {
    Settled,
    /// "Still running": the earlier attempt's result is the truer one.
    GivesWay,
    /// The resend was turned away, which doesn't show that the earlier attempt was.
    Doubtful,
}

impl Resent {
    pub fn of(status: u16) -> Self {
        match status {
            409 | 429 => Self::GivesWay,
            400..500 => Self::Doubtful,
            _ => Self::Settled,
        }
    }
}

/// Keeps retries from multiplying the load on an upstream in trouble.
#[derive(Debug)]
pub struct Budget(Window);

impl Default for Budget {
    fn default() -> Self {
        Self(Window::new(BUDGET_WINDOW))
    }
}

impl Budget {
    pub fn count_call(&mut self, now: Moment) {
        self.0.add(Counts { calls: 1, events: 0 }, now);
    }

    pub fn count_retry(&mut self, now: Moment) {
        self.0.add(Counts { calls: 0, events: 1 }, now);
    }

    pub fn has_room(&mut self, share: f64, now: Moment) -> bool {
        let Counts { calls, events: retries } = self.0.total(now);
        (retries + 1) as f64 <= share * calls as f64 + FREE_RETRIES
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const fn millis(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    const LOST_READ: Situation = Situation {
        kind: Kind::Read,
        attempts: 1,
        maybe_sent: true,
        ending: Ending::ConnectionLost,
        timeout: millis(10_000),
        time_left: millis(9_000),
        caller_waits: true,
        circuit_closed: true,
        budget_has_room: true,
        jitter: 1.0,
    };

    fn wait(call: Situation) -> Option<Duration> {
        decide(&Settings { max_attempts: 10, ..Settings::default() }, &call)
    }

    fn answered(status: u16, retry_after: Option<u64>, forbids_retry: bool) -> Situation {
        Situation {
            ending: Ending::Answer { status, retry_after: retry_after.map(millis), forbids_retry },
            ..LOST_READ
        }
    }

    #[test]
    fn the_backoff_doubles_up_to_its_limit_with_full_jitter() {
        let waits = [1, 2, 3, 6, 10].map(|attempts| wait(Situation { attempts, ..LOST_READ }));
        assert_eq!(waits, [Some(millis(100)), Some(millis(200)), Some(millis(400)), Some(millis(2000)), None]);
        assert_eq!(wait(Situation { jitter: 0.0, ..LOST_READ }), Some(Duration::ZERO));
    }

    #[test]
    fn an_answer_has_its_say() {
        assert_eq!(wait(answered(503, Some(2000), false)), Some(millis(2000)));
        for call in [answered(503, Some(3000), false), answered(503, None, true), answered(500, None, false)] {
            assert_eq!(wait(call), None, "{call:?}");
        }
    }

    #[test]
    fn a_write_is_resent_only_with_half_its_time_left() {
        let write = Situation { kind: Kind::KeyedWrite, ..LOST_READ };
        assert!(wait(Situation { time_left: millis(5_200), ..write }).is_some());
        assert!(wait(Situation { time_left: millis(5_050), ..write }).is_none());
        assert!(wait(Situation { time_left: millis(200), maybe_sent: false, ..write }).is_some());
    }

    #[test]
    fn the_budget_is_a_share_of_recent_calls_and_ten_a_second() {
        let mut budget = Budget::default();
        (0..1000).for_each(|_| budget.count_call(millis(0)));
        let mut retries = 0;
        while budget.has_room(0.2, millis(1)) {
            budget.count_retry(millis(1));
            retries += 1;
        }
        assert_eq!(retries, 300);
        assert!(budget.has_room(0.2, millis(10_500)));
    }

    proptest! {
        #![proptest_config(crate::policy::seeded())]

        #[test]
        fn a_retry_needs_every_leave_and_never_repeats_a_plain_write(
            kind in prop::sample::select(&[Kind::Read, Kind::KeyedWrite, Kind::Write][..]),
            ending in prop::sample::select(vec![
                Ending::NoConnection, Ending::ConnectionLost, Ending::Final, answered(503, Some(1000), false).ending,
            ]),
            leaves in prop::array::uniform3(prop::bool::weighted(0.85)),
            (maybe_sent, attempts, time_left, jitter) in (any::<bool>(), 1..12u32, 0..10_000u64, 0.0..1.0),
        ) {
            let ([caller_waits, circuit_closed, budget_has_room], time_left) = (leaves, millis(time_left));
            let call = Situation {
                kind, attempts, maybe_sent, ending, time_left, caller_waits, circuit_closed, budget_has_room, jitter,
                ..LOST_READ
            };
            if let Some(wait) = wait(call) {
                prop_assert!(!(kind == Kind::Write && maybe_sent));
                prop_assert!(leaves == [true; 3] && attempts < 10 && wait < time_left && wait <= millis(2000));
            }
        }
    }
}
