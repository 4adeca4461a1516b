use proptest::prelude::*;

use super::*;
use crate::policy::code::Verdict;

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

type Ending = Result<UpstreamResponse, Code>;

const LOST: Ending = Err(Code::ConnectionLost);
const NO_CONNECTION: Ending = Err(Code::ConnectFailed);

fn answered(status: u16, retry_after: Option<u64>, forbids_retry: bool) -> Ending {
    Ok(UpstreamResponse {
        retry_after: retry_after.map(millis),
        forbids_retry,
        ..UpstreamResponse::with_status(status)
    })
}

fn is_sent(ending: Ending) -> bool {
    !ending.is_err_and(|code| code.verdict() == Verdict::NotSent)
}

fn attempt(delivery: &mut Delivery, ending: Ending) -> Relay {
    delivery.begin_attempt();
    if is_sent(ending) {
        delivery.about_to_send();
    }
    delivery.end_attempt(ending)
}

fn after(kind: RequestKind, endings: &[Ending]) -> Delivery {
    let mut delivery = Delivery::new(kind);
    for &ending in endings {
        attempt(&mut delivery, ending);
    }
    delivery
}

fn wait(delivery: &Delivery, conditions: Conditions) -> Option<Duration> {
    delivery.next_attempt(&retry::Settings { max_attempts: 10, ..retry::Settings::default() }, &conditions)
}

fn verdict(delivery: &Delivery) -> Option<Verdict> {
    delivery.outcome(Receipt::Received).verdict()
}

#[test]
fn the_backoff_doubles_up_to_its_limit_with_full_jitter() {
    let waits = [1, 2, 3, 6, 10].map(|attempts| wait(&after(RequestKind::Read, &vec![LOST; attempts]), ALL_CLEAR));
    assert_eq!(waits, [Some(millis(100)), Some(millis(200)), Some(millis(400)), Some(millis(2000)), None]);
    assert_eq!(wait(&after(RequestKind::Read, &[LOST]), Conditions { jitter: 0.0, ..ALL_CLEAR }), Some(Duration::ZERO));
}

#[test]
fn a_response_can_delay_or_forbid_a_retry() {
    let wait = |ending| wait(&after(RequestKind::Read, &[ending]), ALL_CLEAR);
    assert_eq!(wait(answered(503, Some(2000), false)), Some(millis(2000)));
    for ending in [answered(503, Some(3000), false), answered(503, None, true), answered(500, None, false)] {
        assert_eq!(wait(ending), None, "{ending:?}");
    }
}

#[test]
fn a_write_is_resent_only_with_half_its_time_left() {
    let wait = |ending, left| {
        wait(&after(RequestKind::ResendableWrite, &[ending]), Conditions { time_left: millis(left), ..ALL_CLEAR })
    };
    assert!(wait(LOST, 5_200).is_some());
    assert!(wait(LOST, 5_050).is_none());
    assert!(wait(NO_CONNECTION, 200).is_some());
}

#[test]
fn a_resend_ends_the_doubt_only_if_it_shows_what_became_of_the_write() {
    use CallOutcome::{Failure, Success};
    let unknown = Some(Verdict::Unknown);
    let cases = [
        (201, false, (Success, None)),
        (201, true, (Success, None)),
        (202, false, (Success, unknown)),
        (302, false, (Success, unknown)),
        (402, true, (Success, None)),
        (402, false, (Failure, unknown)),
        (422, false, (Failure, unknown)),
        (424, false, (Failure, unknown)),
        (501, false, (Failure, unknown)),
        (500, false, (Failure, None)),
        (500, true, (Failure, unknown)),
    ];
    for (status, is_replay, expected) in cases {
        let response = UpstreamResponse { is_replay, ..UpstreamResponse::with_status(status) };
        let whole = after(RequestKind::ResendableWrite, &[LOST, Ok(response)]);
        let mut streamed = after(RequestKind::ResendableWrite, &[LOST, answered(200, None, false)]);
        streamed.status_followed(response);
        for delivery in [whole, streamed] {
            assert_eq!((delivery.call_outcome(), verdict(&delivery)), expected, "{delivery:?}");
        }
    }
}

#[test]
fn a_call_that_is_cut_short_is_unknown_unless_its_request_was_not_processed() {
    let mut delivery = Delivery::new(RequestKind::Write);
    delivery.begin_attempt();
    assert_eq!(verdict(&delivery), Some(Verdict::NotSent));
    delivery.about_to_send();
    assert_eq!(verdict(&delivery), Some(Verdict::Unknown));
    delivery.not_processed();
    assert_eq!(verdict(&delivery), Some(Verdict::NotSent));
}

proptest! {
    #![proptest_config(crate::policy::seeded())]

    #[test]
    fn a_retry_needs_every_condition_and_nothing_sent_is_repeated_or_called_not_sent(
        kind in prop::sample::select(&[RequestKind::Read, RequestKind::ResendableWrite, RequestKind::Write][..]),
        endings in prop::collection::vec(prop::sample::select(vec![
            NO_CONNECTION, LOST, Err(Code::CircuitOpen), Err(Code::Timeout), answered(503, Some(1000), false),
            answered(409, None, false), answered(429, None, false),
        ]), 1..12),
        conditions in prop::array::uniform3(prop::bool::weighted(0.85)),
        (time_left, jitter) in (0..10_000u64, 0.0..1.0),
    ) {
        let [caller_waits, circuit_closed, budget_has_room] = conditions;
        let time_left = millis(time_left);
        let all = Conditions { time_left, caller_waits, circuit_closed, budget_has_room, jitter, ..ALL_CLEAR };
        let mut delivery = Delivery::new(kind);
        let mut was_sent = false;
        let mut may_have_charged = false;
        for ending in endings {
            let relay = attempt(&mut delivery, ending);
            prop_assert!(!was_sent || is_sent(ending) || relay == Relay::Earlier);
            was_sent |= is_sent(ending);
            may_have_charged |= is_sent(ending) && !ending.is_ok_and(|response| response.status == 429);
            prop_assert_eq!(verdict(&delivery) == Some(Verdict::NotSent), !was_sent);
            prop_assert_eq!(delivery.outcome(Receipt::Received).is_in_doubt(), may_have_charged);
            if let Some(wait) = wait(&delivery, all) {
                prop_assert!(!(kind == RequestKind::Write && was_sent));
                prop_assert!(conditions == [true; 3] && delivery.attempt_count() < 10);
                prop_assert!(wait < time_left && wait <= millis(2000));
            }
        }
    }
}
