//! Whether a call's request may have reached the gateway, and what follows from that: which attempt's result the caller
//! gets, and whether there may be another. This is what keeps a write from being sent twice, and `not_sent` true.

use std::time::Duration;

use super::code::{Code, Verdict};
use super::health::{CallOutcome, Statuses, UpstreamResponse};
use super::retry::{self, Conditions};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Read,
    /// A write with an idempotency key, on a route that opted in.
    ResendableWrite,
    Write,
}

/// How an attempt ended.
#[derive(Clone, Copy, Debug)]
pub enum Ending {
    NoConnection,
    /// Not sent, and another attempt would fare no better.
    Refused,
    ConnectionLost,
    /// A timeout, or an answer that can't be read.
    NoAnswer,
    Answered(UpstreamResponse),
}

/// Whose result the caller gets, unless there is another attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relay {
    Latest,
    Earlier,
}

#[derive(Debug)]
pub struct Delivery {
    class: Class,
    attempts: u32,
    /// From just before an attempt's first byte until it ends. A call that is cut short in between may have been sent.
    is_sending: bool,
    sent_earlier: bool,
    /// The latest answer is to a write that may have been sent before.
    is_resend: bool,
    latest: Option<Ending>,
    /// What the result to be relayed counts as, if it is of an attempt that was sent.
    outcome: CallOutcome,
    is_answer_in_doubt: bool,
}

impl Delivery {
    pub fn new(class: Class) -> Self {
        Self {
            class,
            attempts: 0,
            is_sending: false,
            sent_earlier: false,
            is_resend: false,
            latest: None,
            outcome: CallOutcome::Failure,
            is_answer_in_doubt: false,
        }
    }

    pub fn begin_attempt(&mut self) {
        self.attempts += 1;
    }

    pub fn about_to_send(&mut self) {
        self.is_sending = true;
    }

    /// The connection gave the request back unwritten, or the gateway refused its stream, and the attempt goes on.
    pub fn handed_back(&mut self) {
        self.is_sending = false;
    }

    pub fn attempt_ended(&mut self, ending: Ending, failure_statuses: &Statuses) -> Relay {
        let is_resend = self.sent_earlier && self.is_write();
        self.latest = Some(ending);
        self.is_sending = false;
        let answer = match ending {
            // Nothing was learned, and above all a `not_sent` must not hide an attempt that was sent.
            Ending::NoConnection | Ending::Refused if self.attempts > 1 => return Relay::Earlier,
            Ending::NoConnection | Ending::Refused => return Relay::Latest,
            Ending::ConnectionLost | Ending::NoAnswer => None,
            Ending::Answered(answer) => Some(answer),
        };
        self.sent_earlier = true;
        self.is_resend = is_resend;
        match answer {
            Some(answer) if is_resend => return self.resend_answered(answer, failure_statuses),
            Some(answer) => self.outcome = answer.outcome(failure_statuses),
            None => self.outcome = CallOutcome::Failure,
        }
        self.is_answer_in_doubt = false;
        Relay::Latest
    }

    /// For the answer that is being relayed, if its status comes only at its end, as gRPC's does.
    pub fn status_followed(&mut self, answer: UpstreamResponse, failure_statuses: &Statuses) {
        if !self.is_resend {
            self.outcome = answer.outcome(failure_statuses);
            return;
        }
        self.outcome = CallOutcome::Failure;
        // It is too late to relay the earlier result.
        if self.resend_answered(answer, failure_statuses) == Relay::Earlier {
            self.is_answer_in_doubt = true;
        }
    }

    /// A resend never hides how the first attempt went, unless it shows what became of the write.
    fn resend_answered(&mut self, answer: UpstreamResponse, failure_statuses: &Statuses) -> Relay {
        // Here a replay is the first attempt's own result.
        let outcome = answer.original_outcome(failure_statuses);
        self.is_answer_in_doubt = match (answer.status, outcome) {
            // "Still running", or not looked at.
            (409 | 429, _) => return Relay::Earlier,
            (..400, CallOutcome::Success) => false,
            (_, CallOutcome::Failure) => answer.is_replay || answer.status < 500,
            // That the resend was turned away doesn't show that the first attempt was.
            _ => !answer.is_replay,
        };
        if !self.is_answer_in_doubt || outcome == CallOutcome::Failure {
            self.outcome = outcome;
        }
        Relay::Latest
    }

    /// How long to wait before the next attempt, or `None` if there is to be none.
    pub fn next_attempt(&self, settings: &retry::Settings, conditions: &Conditions) -> Option<Duration> {
        if self.maybe_sent() && !self.may_be_repeated(settings) || self.attempts >= settings.max_attempts {
            return None;
        }
        let asked = match self.latest? {
            Ending::NoConnection | Ending::ConnectionLost => Duration::ZERO,
            Ending::Answered(answer) if settings.statuses.contains(answer.status) && !answer.forbids_retry => {
                answer.retry_after.unwrap_or_default()
            }
            Ending::Answered(_) | Ending::NoAnswer | Ending::Refused => return None,
        };
        let wait = retry::backoff(settings, conditions, self.attempts, asked)?;
        (conditions.time_left.saturating_sub(wait) > self.time_needed(conditions.timeout)).then_some(wait)
    }

    /// Whether the upstream may get the request again after this attempt. If not, no copy of it is kept.
    pub fn may_be_repeated(&self, settings: &retry::Settings) -> bool {
        self.class != Class::Write && self.attempts < settings.max_attempts
    }

    /// What must be left of `timeout` when an attempt starts. A resent write that runs out of time only adds doubt.
    pub fn time_needed(&self, timeout: Duration) -> Duration {
        if self.maybe_sent() && self.is_write() { timeout / 2 } else { Duration::ZERO }
    }

    pub fn is_write(&self) -> bool {
        self.class != Class::Read
    }

    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    pub fn maybe_sent(&self) -> bool {
        self.is_sending || self.sent_earlier
    }

    /// What the answer to be relayed counts as, and the verdict that goes with it.
    pub fn of_answer(&self) -> (CallOutcome, Option<Verdict>) {
        (self.outcome, self.is_answer_in_doubt.then_some(Verdict::Unknown))
    }

    /// For a call that ends with no answer.
    pub fn verdict(&self) -> Verdict {
        if self.maybe_sent() { Verdict::Unknown } else { Verdict::NotSent }
    }

    /// Whether the caller may be given this error.
    pub fn allows(&self, code: Code) -> bool {
        code.verdict() == Verdict::Unknown || !self.maybe_sent()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::policy::breaker;

    const fn millis(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    const ALL_CLEAR: Conditions = Conditions {
        timeout: millis(10_000),
        time_left: millis(9_000),
        caller_waits: true,
        circuit_closed: true,
        budget_has_room: true,
        jitter: 1.0,
    };
    const LOST: Ending = Ending::ConnectionLost;

    fn answered(status: u16, retry_after: Option<u64>, forbids_retry: bool) -> Ending {
        Ending::Answered(UpstreamResponse {
            retry_after: retry_after.map(millis),
            forbids_retry,
            ..UpstreamResponse::of(status)
        })
    }

    fn attempt(delivery: &mut Delivery, ending: Ending) -> Relay {
        delivery.begin_attempt();
        delivery.about_to_send();
        delivery.attempt_ended(ending, &breaker::Settings::default().failure_statuses)
    }

    fn after(class: Class, endings: &[Ending]) -> Delivery {
        let mut delivery = Delivery::new(class);
        for &ending in endings {
            attempt(&mut delivery, ending);
        }
        delivery
    }

    fn wait(delivery: &Delivery, conditions: Conditions) -> Option<Duration> {
        delivery.next_attempt(&retry::Settings { max_attempts: 10, ..retry::Settings::default() }, &conditions)
    }

    #[test]
    fn the_backoff_doubles_up_to_its_limit_with_full_jitter() {
        let waits = [1, 2, 3, 6, 10].map(|attempts| wait(&after(Class::Read, &vec![LOST; attempts]), ALL_CLEAR));
        assert_eq!(waits, [Some(millis(100)), Some(millis(200)), Some(millis(400)), Some(millis(2000)), None]);
        assert_eq!(wait(&after(Class::Read, &[LOST]), Conditions { jitter: 0.0, ..ALL_CLEAR }), Some(Duration::ZERO));
    }

    #[test]
    fn an_answer_has_its_say() {
        let wait = |ending| wait(&after(Class::Read, &[ending]), ALL_CLEAR);
        assert_eq!(wait(answered(503, Some(2000), false)), Some(millis(2000)));
        for ending in [answered(503, Some(3000), false), answered(503, None, true), answered(500, None, false)] {
            assert_eq!(wait(ending), None, "{ending:?}");
        }
    }

    #[test]
    fn a_write_is_resent_only_with_half_its_time_left() {
        let wait = |ending, left| {
            wait(&after(Class::ResendableWrite, &[ending]), Conditions { time_left: millis(left), ..ALL_CLEAR })
        };
        assert!(wait(LOST, 5_200).is_some());
        assert!(wait(LOST, 5_050).is_none());
        assert!(wait(Ending::NoConnection, 200).is_some());
    }

    #[test]
    fn a_resend_settles_a_write_only_if_it_shows_what_became_of_it() {
        use CallOutcome::{Failure, Success};
        let unknown = Some(Verdict::Unknown);
        let cases = [
            (201, false, (Success, None)),
            (201, true, (Success, None)),
            (402, true, (Success, None)),
            (402, false, (Failure, unknown)),
            (422, false, (Failure, unknown)),
            (424, false, (Failure, unknown)),
            (501, false, (Failure, unknown)),
            (500, false, (Failure, None)),
            (500, true, (Failure, unknown)),
        ];
        for (status, is_replay, expected) in cases {
            let resend = Ending::Answered(UpstreamResponse { is_replay, ..UpstreamResponse::of(status) });
            assert_eq!(after(Class::ResendableWrite, &[LOST, resend]).of_answer(), expected, "{resend:?}");
            let mut streamed = after(Class::ResendableWrite, &[LOST, answered(200, None, false)]);
            streamed.status_followed(
                UpstreamResponse { is_replay, ..UpstreamResponse::of(status) },
                &breaker::Settings::default().failure_statuses,
            );
            assert_eq!(streamed.of_answer(), expected, "{resend:?}, at the end of a stream");
        }
    }

    #[test]
    fn a_call_that_is_cut_short_is_unknown_unless_its_request_was_handed_back() {
        let mut delivery = Delivery::new(Class::Write);
        delivery.begin_attempt();
        assert_eq!(delivery.verdict(), Verdict::NotSent);
        delivery.about_to_send();
        assert_eq!(delivery.verdict(), Verdict::Unknown);
        delivery.handed_back();
        assert_eq!(delivery.verdict(), Verdict::NotSent);
    }

    proptest! {
        #![proptest_config(crate::policy::seeded())]

        #[test]
        fn a_retry_needs_every_condition_and_nothing_sent_is_repeated_or_called_not_sent(
            class in prop::sample::select(&[Class::Read, Class::ResendableWrite, Class::Write][..]),
            endings in prop::collection::vec(prop::sample::select(vec![
                Ending::NoConnection, LOST, Ending::Refused, Ending::NoAnswer, answered(503, Some(1000), false),
                answered(409, None, false),
            ]), 1..12),
            conditions in prop::array::uniform3(prop::bool::weighted(0.85)),
            (time_left, jitter) in (0..10_000u64, 0.0..1.0),
        ) {
            let ([caller_waits, circuit_closed, budget_has_room], time_left) = (conditions, millis(time_left));
            let all = Conditions { time_left, caller_waits, circuit_closed, budget_has_room, jitter, ..ALL_CLEAR };
            let (mut delivery, mut was_sent) = (Delivery::new(class), false);
            for ending in endings {
                let is_sent = !matches!(ending, Ending::NoConnection | Ending::Refused);
                let relay = attempt(&mut delivery, ending);
                prop_assert!(!was_sent || is_sent || relay == Relay::Earlier);
                was_sent |= is_sent;
                prop_assert_eq!(delivery.allows(Code::ConnectFailed), !was_sent);
                if let Some(wait) = wait(&delivery, all) {
                    prop_assert!(!(class == Class::Write && was_sent));
                    prop_assert!(conditions == [true; 3] && delivery.attempts() < 10);
                    prop_assert!(wait < time_left && wait <= millis(2000));
                }
            }
        }
    }
}
