//! What must hold whatever the settings and the order of events.

use proptest::prelude::*;

use super::*;

#[derive(Clone, Debug)]
enum Step {
    CallIdentity,
    Confirm(prop::sample::Index),
    Settle(prop::sample::Index, CallOutcome),
    Wait(Duration),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let outcome = prop::sample::select(&[Success, Failure, Failure, Ignored][..]);
    let step = prop_oneof![
        8 => Just(Step::CallIdentity),
        1 => any::<prop::sample::Index>().prop_map(Step::Confirm),
        7 => (any::<prop::sample::Index>(), outcome).prop_map(|(index, outcome)| Step::Settle(index, outcome)),
        3 => prop_oneof![8 => 0..1500u64, 3 => 0..15_000u64, 1 => 0..400_000u64]
            .prop_map(|millis| Step::Wait(Duration::from_millis(millis))),
    ];
    prop::collection::vec(step, 0..300)
}

fn settings() -> impl Strategy<Value = Settings> {
    let or_auto = |range: std::ops::Range<u32>| {
        prop::option::of(range).prop_map(|value| value.map_or(Auto::Fitted, Auto::Exactly))
    };
    let time =
        |value| if let Auto::Exactly(value) = value { Auto::Exactly(seconds(u64::from(value))) } else { Auto::Fitted };
    let opening =
        (or_auto(1..6), prop::option::of(0.1..1.0), 1..10u32, prop::option::of(or_auto(1..20).prop_map(time)));
    (opening, or_auto(1..5).prop_map(time), 1..4u32, 1..4u32).prop_map(
        |((consecutive_failures, failure_rate, min_calls, slow_call), cooldown, factor, successes_to_close)| {
            let usual = Settings::default().with_cooldown(cooldown);
            let max_cooldown = usual.max_cooldown * factor;
            Settings {
                consecutive_failures,
                failure_rate,
                min_calls,
                slow_call,
                max_cooldown,
                successes_to_close,
                ..usual
            }
        },
    )
}

/// A ticket, with what an outsider can know about it.
struct Out {
    circuit_permit: CircuitPermit,
    changes_before: usize,
    /// A whole cooldown after it went out.
    until: Moment,
}

proptest! {
    #![proptest_config(crate::policy::seeded())]

    #[test]
    fn the_rules_hold_in_any_order_of_events(settings in settings(), steps in steps()) {
        let longest = settings.max_cooldown;
        let successes = settings.successes_to_close as usize;
        let mut story = Story::new(settings);
        let (mut out, mut changes) = (Vec::<Out>::new(), 0);
        for step in steps {
            let before = story.wait(Duration::ZERO);
            changes += story.breaker.take_changes().len();
            let latest = out.iter().filter(|out| out.changes_before == changes).map(|out| out.until).max();
            let until = |story: &Story| story.now + story.breaker.thresholds(story.now).cooldown;
            let may_admit = match before {
                State::Closed => true,
                State::Open => false,
                State::HalfOpen => latest.is_none_or(|until| story.now >= until),
            };
            match step {
                Step::CallIdentity => match story.admit() {
                    Ok(circuit_permit) => {
                        prop_assert!(may_admit, "admitted while {before:?}");
                        out.push(Out { circuit_permit, changes_before: changes, until: until(&story) });
                    }
                    Err(_) => prop_assert_ne!(before, State::Closed),
                },
                Step::Confirm(index) if !out.is_empty() => {
                    let call = index.get_mut(&mut out);
                    if story.breaker.confirm(&mut call.circuit_permit, story.now).is_ok() && call.changes_before != changes {
                        prop_assert!(may_admit, "confirmed while {before:?}");
                        (call.changes_before, call.until) = (changes, until(&story));
                    }
                }
                Step::Settle(index, outcome) if !out.is_empty() => {
                    let call = out.swap_remove(index.index(out.len()));
                    let blocked = story.breaker.blocked(story.now);
                    let after = story.finish(call.circuit_permit, outcome);
                    if call.changes_before != changes {
                        prop_assert_eq!((after, story.breaker.blocked(story.now)), (before, blocked), "a stale result");
                    }
                }
                Step::Wait(time) => drop(story.wait(time)),
                Step::Confirm(_) | Step::Settle(..) => {}
            }
        }
        // Never stuck: whatever is still out, a healthy upstream closes it one cooldown after the last slow call.
        let slow_call = story.breaker.thresholds(story.now).slow_call.unwrap_or_default();
        story.wait(slow_call.max(seconds(20)) + longest.mul_f64(1.1));
        if story.breaker.state() != State::Closed {
            prop_assert_eq!(story.calls(&vec![Success; successes]), State::Closed);
        }
    }
}
