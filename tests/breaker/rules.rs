//! Tests the rules that must hold whatever the settings and the order of events are.

use proptest::prelude::*;

use super::*;

#[derive(Clone, Debug)]
enum Operation {
    Call,
    Confirm(prop::sample::Index),
    Finish(prop::sample::Index, CallOutcome),
    Wait(Duration),
}

fn operations() -> impl Strategy<Value = Vec<Operation>> {
    let outcome = prop::sample::select(&[Success, Failure, Failure, Ignored][..]);
    let operation = prop_oneof![
        8 => Just(Operation::Call),
        1 => any::<prop::sample::Index>().prop_map(Operation::Confirm),
        7 => (any::<prop::sample::Index>(), outcome).prop_map(|(index, outcome)| Operation::Finish(index, outcome)),
        3 => prop_oneof![8 => 0..1500u64, 3 => 0..15_000u64, 1 => 0..400_000u64]
            .prop_map(|millis| Operation::Wait(Duration::from_millis(millis))),
    ];
    prop::collection::vec(operation, 0..300)
}

/// Draws either `auto` or one of these `values`.
fn or_auto<T: std::fmt::Debug>(values: impl Strategy<Value = T>) -> impl Strategy<Value = Auto<T>> {
    prop::option::of(values).prop_map(|value| value.map_or(Auto::Fitted, Auto::Exactly))
}

prop_compose! {
    fn settings()(
        consecutive_failures in or_auto(1..6u32),
        (failure_rate, min_calls) in (prop::option::of(0.1..1.0), 1..10u32),
        slow_call in prop::option::of(or_auto((1..20u64).prop_map(seconds))),
        (cooldown, factor) in (or_auto((1..5u64).prop_map(seconds)), 1..4u32),
        successes_to_close in 1..4u32,
    ) -> Settings {
        let usual = Settings::default().with_cooldown(cooldown);
        let max_cooldown = usual.max_cooldown * factor;
        Settings { consecutive_failures, failure_rate, min_calls, slow_call, max_cooldown, successes_to_close, ..usual }
    }
}

/// A call in flight, with what the test can know about it without looking inside the breaker.
struct InFlight {
    permit: CircuitPermit,
    changes_before: usize,
    /// The time one whole cooldown after the call was admitted.
    until: Moment,
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_rules_hold_in_any_order_of_events(settings in settings(), operations in operations()) {
        let longest = settings.max_cooldown;
        let successes = settings.successes_to_close as usize;
        let mut story = Story::new(settings);
        let (mut out, mut changes) = (Vec::<InFlight>::new(), 0);
        for operation in operations {
            let before = story.wait(Duration::ZERO);
            changes += story.breaker.take_changes().len();
            let latest = out.iter().filter(|out| out.changes_before == changes).map(|out| out.until).max();
            let until = |story: &Story| story.now + story.breaker.thresholds(story.now).cooldown;
            let may_admit = match before {
                State::Closed => true,
                State::Open => false,
                State::HalfOpen => latest.is_none_or(|until| story.now >= until),
            };
            match operation {
                Operation::Call => match story.admit() {
                    Ok(permit) => {
                        prop_assert!(may_admit, "admitted while {before:?}");
                        out.push(InFlight { permit, changes_before: changes, until: until(&story) });
                    }
                    Err(_) => prop_assert_ne!(before, State::Closed),
                },
                Operation::Confirm(index) if !out.is_empty() => {
                    let call = index.get_mut(&mut out);
                    if story.breaker.confirm(&mut call.permit, story.now).is_ok() && call.changes_before != changes {
                        prop_assert!(may_admit, "confirmed while {before:?}");
                        (call.changes_before, call.until) = (changes, until(&story));
                    }
                }
                Operation::Finish(index, outcome) if !out.is_empty() => {
                    let call = out.swap_remove(index.index(out.len()));
                    let blocked = story.breaker.blocked(story.now);
                    let after = story.finish(call.permit, outcome);
                    if call.changes_before != changes {
                        prop_assert_eq!((after, story.breaker.blocked(story.now)), (before, blocked), "a stale result");
                    }
                }
                Operation::Wait(time) => drop(story.wait(time)),
                Operation::Confirm(_) | Operation::Finish(..) => {}
            }
        }
        // The circuit must never be stuck. Whatever calls are still in flight, a healthy upstream closes it one cooldown
        // after the last slow call.
        let slow_call = story.breaker.thresholds(story.now).slow_call.unwrap_or_default();
        story.wait(slow_call.max(seconds(20)) + longest.mul_f64(1.1));
        if story.breaker.state() != State::Closed {
            prop_assert_eq!(story.calls(&vec![Success; successes]), State::Closed);
        }
    }
}
