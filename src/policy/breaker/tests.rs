//! Stories on a virtual clock, and the rules that must hold whatever the order of events.

use proptest::prelude::*;

use super::*;
use crate::policy::outcome::Outcome::{Failure, Ignored, Success};

const fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn fixed() -> Settings {
    Settings { consecutive_failures: 3, cooldown: seconds(10), max_cooldown: seconds(10), ..Settings::default() }
}

struct Story {
    breaker: Breaker,
    now: Moment,
}

impl Story {
    fn new(settings: Settings) -> Self {
        Self { breaker: Breaker::new(settings, 1), now: Moment::ZERO }
    }

    fn opened(settings: Settings) -> Self {
        let mut story = Self::new(settings);
        while story.calls(&[Failure]) != State::Open {}
        story
    }

    fn admit(&mut self) -> Result<Ticket, Blocked> {
        self.breaker.arrive(self.now)?;
        self.breaker.admit(self.now)
    }

    fn settle(&mut self, ticket: Ticket, outcome: Outcome) -> State {
        self.breaker.settle(ticket, outcome, None, self.now);
        self.breaker.state()
    }

    fn calls(&mut self, outcomes: &[Outcome]) -> State {
        for &outcome in outcomes {
            let ticket = self.admit().unwrap();
            self.settle(ticket, outcome);
        }
        self.breaker.state()
    }

    fn wait(&mut self, time: Duration) -> State {
        self.now += time;
        self.breaker.advance(self.now);
        self.breaker.state()
    }

    /// Waits out the cooldown, and gives its length.
    fn cool(&mut self) -> Duration {
        let cooldown = self.breaker.blocked(self.now).unwrap().retry_in;
        assert_eq!(self.wait(cooldown), State::HalfOpen);
        cooldown
    }
}

fn is_about(cooldown: Duration, expected: u64) -> bool {
    (seconds(expected)..=seconds(expected).mul_f64(1.1)).contains(&cooldown)
}

#[test]
fn exactly_the_set_number_of_failures_in_a_row_opens_it() {
    let mut story = Story::new(fixed());
    assert_eq!(story.calls(&[Failure, Failure, Success, Failure, Ignored, Failure]), State::Closed);
    assert_eq!(story.calls(&[Failure]), State::Open);
    assert_eq!(story.breaker.take_changes()[0].reason.to_string(), "3 failures in a row");
}

#[test]
fn the_failure_rate_needs_enough_recent_calls() {
    let settings = Settings { failure_rate: Some(0.5), min_calls: 6, ..fixed() };
    let mut story = Story::new(settings);
    assert_eq!(story.calls(&[Failure, Success, Failure, Success, Failure]), State::Closed);
    story.wait(seconds(11));
    assert_eq!(story.calls(&[Success, Failure, Success, Failure, Success]), State::Closed);
    assert_eq!(story.calls(&[Failure]), State::Open);
}

#[test]
fn failed_probes_double_the_cooldown_up_to_its_limit_and_closing_resets_it() {
    let mut story = Story::opened(Settings { max_cooldown: seconds(30), ..fixed() });
    for expected in [10, 20, 30, 30] {
        assert!(is_about(story.cool(), expected));
        story.calls(&[Failure]);
    }
    story.cool();
    assert_eq!(story.calls(&[Success]), State::HalfOpen);
    assert_eq!(story.calls(&[Success, Failure, Failure]), State::Closed);
    story.calls(&[Failure]);
    assert!(is_about(story.cool(), 10));
}

#[test]
fn retry_after_lengthens_the_cooldown_up_to_its_limit() {
    for (asked, expected) in [(1, 10), (20, 20), (3600, 30)] {
        let mut story = Story::new(Settings { max_cooldown: seconds(30), ..fixed() });
        story.calls(&[Failure, Failure]);
        let ticket = story.admit().unwrap();
        story.breaker.settle(ticket, Failure, Some(seconds(asked)), story.now);
        assert!(is_about(story.cool(), expected));
    }
}

#[test]
fn a_probe_that_hangs_or_counts_as_nothing_makes_way_for_another() {
    let mut story = Story::opened(fixed());
    story.cool();
    let _hanging = story.admit().unwrap();
    story.wait(seconds(9));
    assert!(story.admit().is_err());
    story.wait(seconds(1));
    assert_eq!(story.calls(&[Ignored, Success, Success]), State::Closed);
}

#[test]
fn five_minutes_without_a_call_close_it() {
    let mut story = Story::opened(fixed());
    story.cool();
    assert_eq!(story.wait(seconds(299)), State::HalfOpen);
    assert_eq!(story.wait(seconds(1)), State::Closed);
}

#[test]
fn a_call_that_connected_slowly_is_held_back_by_an_open_circuit() {
    let mut story = Story::new(fixed());
    let mut connecting = story.admit().unwrap();
    story.calls(&[Failure; 3]);
    assert!(story.breaker.confirm(&mut connecting, story.now).is_err());
    story.cool();
    assert!(story.breaker.confirm(&mut connecting, story.now).is_ok());
    assert!(story.admit().is_err(), "it took the probe's place");
}

#[derive(Clone, Debug)]
enum Step {
    Call,
    Confirm(prop::sample::Index),
    Settle(prop::sample::Index, Outcome),
    Wait(Duration),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let outcome = prop::sample::select(&[Success, Failure, Failure, Ignored][..]);
    let step = prop_oneof![
        8 => Just(Step::Call),
        1 => any::<prop::sample::Index>().prop_map(Step::Confirm),
        7 => (any::<prop::sample::Index>(), outcome).prop_map(|(index, outcome)| Step::Settle(index, outcome)),
        3 => prop_oneof![8 => 0..1500u64, 3 => 0..15_000u64, 1 => 0..400_000u64]
            .prop_map(|millis| Step::Wait(Duration::from_millis(millis))),
    ];
    prop::collection::vec(step, 0..300)
}

fn settings() -> impl Strategy<Value = Settings> {
    (1..6u32, prop::option::of(0.1..1.0), 1..10u32, 1..5u64, 1..4u32, 1..4u32).prop_map(
        |(consecutive_failures, failure_rate, min_calls, cooldown, factor, successes_to_close)| Settings {
            consecutive_failures,
            failure_rate,
            min_calls,
            cooldown: seconds(cooldown),
            max_cooldown: seconds(cooldown) * factor,
            successes_to_close,
            ..Settings::default()
        },
    )
}

/// A ticket, with what an outsider can know about it.
struct Out {
    ticket: Ticket,
    changes_before: usize,
    since: Moment,
}

proptest! {
    #![proptest_config(crate::policy::seeded())]

    #[test]
    fn the_rules_hold_in_any_order_of_events(settings in settings(), steps in steps()) {
        let (shortest_cooldown, longest) = (settings.cooldown, settings.max_cooldown);
        let successes = settings.successes_to_close as usize;
        let mut story = Story::new(settings);
        let (mut out, mut changes) = (Vec::<Out>::new(), 0);
        for step in steps {
            let before = story.wait(Duration::ZERO);
            changes += story.breaker.take_changes().len();
            let latest = out.iter().filter(|out| out.changes_before == changes).map(|out| out.since).max();
            let may_admit = match before {
                State::Closed => true,
                State::Open => false,
                State::HalfOpen => latest.is_none_or(|since| story.now >= since + shortest_cooldown),
            };
            match step {
                Step::Call => match story.admit() {
                    Ok(ticket) => {
                        prop_assert!(may_admit, "admitted while {before:?}");
                        out.push(Out { ticket, changes_before: changes, since: story.now });
                    }
                    Err(_) => prop_assert_ne!(before, State::Closed),
                },
                Step::Confirm(index) if !out.is_empty() => {
                    let call = index.get_mut(&mut out);
                    if story.breaker.confirm(&mut call.ticket, story.now).is_ok() && call.changes_before != changes {
                        prop_assert!(may_admit, "confirmed while {before:?}");
                        (call.changes_before, call.since) = (changes, story.now);
                    }
                }
                Step::Settle(index, outcome) if !out.is_empty() => {
                    let call = out.swap_remove(index.index(out.len()));
                    let blocked = story.breaker.blocked(story.now);
                    let after = story.settle(call.ticket, outcome);
                    if call.changes_before != changes {
                        prop_assert_eq!((after, story.breaker.blocked(story.now)), (before, blocked), "a stale result");
                    }
                }
                Step::Wait(time) => drop(story.wait(time)),
                Step::Confirm(_) | Step::Settle(..) => {}
            }
        }
        // Never stuck: whatever is still out, a healthy upstream closes it after one cooldown.
        story.wait(longest.mul_f64(1.1));
        if story.breaker.state() != State::Closed {
            prop_assert_eq!(story.calls(&vec![Success; successes]), State::Closed);
        }
    }
}
