//! Tests how calls wait while the gateway is silent.

use proptest::prelude::*;

use super::*;

impl Story {
    /// Admits a call that has a 10 s timeout, and so can wait on a silence.
    fn patient(&mut self) -> CircuitPermit {
        self.offer(CallIdentity { timeout: Some(seconds(10)), ..CallIdentity::default() }).unwrap()
    }

    fn step(&mut self, permit: &mut CircuitPermit) -> Step {
        self.breaker.proceed(permit, self.now)
    }

    /// Starts a silence. Returns the permits of the calls that hang, the last of which is the first test call.
    fn fall_silent(&mut self) -> Vec<CircuitPermit> {
        let mut hung = self.begin(5);
        self.wait(millis(200));
        hung.push(self.patient());
        assert!(self.breaker.is_silent() && !hung[5].must_wait());
        hung
    }
}

#[test]
fn calls_wait_until_a_later_call_than_a_straggler_is_answered() {
    let mut story = Story::healthy(millis(50));
    let straggler = story.admit().unwrap();
    story.steadily([Success], millis(50));
    let test = story.fall_silent().pop().unwrap();
    assert!(story.breaker.take_effects().drop_idle_pool);
    let mut waiting = story.patient();
    story.finish(straggler, Success);
    assert_eq!(story.step(&mut waiting), Step::WaitUntil(story.now + millis(500)));
    story.finish(test, Success);
    assert!(story.breaker.take_effects().wake_waiting);
    assert_eq!(story.step(&mut waiting), Step::Send);
}

#[test]
fn two_calls_a_second_test_the_gateway_and_the_rest_are_refused_when_it_opens() {
    let mut story = Story::healthy(millis(50));
    let _hung = story.fall_silent();
    let mut waiting: Vec<CircuitPermit> = (0..20).map(|_| story.patient()).collect();
    for _ in 0..27 {
        story.wait(millis(100));
        waiting.retain_mut(|permit| story.step(permit) != Step::Send);
    }
    assert_eq!((waiting.len(), story.wait(millis(100))), (15, State::Open));
    assert!(story.breaker.take_effects().wake_waiting);
    assert!(waiting.iter_mut().all(|permit| matches!(story.step(permit), Step::Refuse(_))));
}

#[test]
fn tests_that_fail_open_it_without_releasing_the_others() {
    let mut story = Story::healthy(millis(50));
    let mut test = story.fall_silent().pop().unwrap();
    let mut waiting: Vec<CircuitPermit> = (0..20).map(|_| story.patient()).collect();
    while story.finish(test, Failure) == State::Closed {
        test = waiting.pop().unwrap();
        assert_eq!(story.step(&mut test), Step::Send);
    }
    assert_eq!(waiting.len(), 16);
}

#[test]
fn shadow_mode_only_reports_a_wait_and_the_setting_switches_it_off() {
    for (mode, wait_on_silence) in [(Mode::Shadow, true), (Mode::Enforce, false)] {
        let mut story = Story::healthy(millis(50));
        story.breaker.reconfigure(Settings { mode, wait_on_silence, ..Settings::default() }, story.now);
        let _hung = story.fall_silent();
        let permit = story.patient();
        assert_eq!((permit.must_wait(), permit.would_block(), permit.would_wait()), (false, false, wait_on_silence));
    }
}

#[test]
fn a_dead_pool_of_thirty_costs_six_payments_at_most() {
    for gap in [50, 100, 500, 2000] {
        let mut story = Story::new(Settings::default());
        let warm = story.begin(30);
        story.wait(millis(50));
        warm.into_iter().for_each(|permit| assert_eq!(story.finish(permit, Success), State::Closed));
        let mut lost = Vec::new();
        let fresh = loop {
            story.wait(millis(gap));
            let permit = story.patient();
            if story.breaker.take_effects().drop_idle_pool {
                break permit;
            }
            lost.push(permit);
        };
        assert!(lost.len() <= 6 && !fresh.must_wait(), "{} lost at {gap} ms", lost.len());
        assert_eq!((story.finish(fresh, Success), story.breaker.is_silent()), (State::Closed, false));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..seeded() })]

    #[test]
    fn no_call_waits_over_half_its_timeout_or_goes_out_while_open(
        steps in prop::collection::vec((0..300u64, 1..8u64, prop::option::weighted(0.1, any::<(u8, bool)>())), 0..150),
    ) {
        let mut story = Story::healthy(millis(50));
        let (mut out, mut waiting) = (Vec::new(), Vec::new());
        for (gap, timeout, ending) in steps {
            story.wait(millis(gap));
            if let Some((index, succeeds)) = ending.filter(|_| !out.is_empty()) {
                story.finish(out.swap_remove(usize::from(index) % out.len()), if succeeds { Success } else { Failure });
            }
            let permit = story.offer(CallIdentity { timeout: Some(seconds(timeout)), ..CallIdentity::default() });
            waiting.extend(permit.map(|permit| (permit, story.now + seconds(timeout) / 2)));
            for (mut permit, latest) in std::mem::take(&mut waiting) {
                match story.step(&mut permit) {
                    Step::Send => {
                        prop_assert!(story.breaker.state() != State::Open && !permit.would_block());
                        out.push(permit);
                    }
                    Step::WaitUntil(until) => {
                        prop_assert!(story.now < until && until <= latest && story.breaker.state() == State::Closed);
                        waiting.push((permit, latest));
                    }
                    Step::Refuse(_) => prop_assert!(story.now >= latest || story.breaker.state() != State::Closed),
                }
            }
        }
    }
}

#[test]
fn a_request_that_still_flows_is_no_stall_until_it_has_ended() {
    let mut story = Story::healthy(millis(50));
    let mut streams = story.begin(10);
    streams.iter_mut().for_each(|permit| story.breaker.stop_timing(permit));
    assert_eq!(story.wait(seconds(600)), State::Closed);
    let call = story.patient();
    assert!(!story.breaker.is_silent());
    story.finish(call, Ignored);
    streams.iter_mut().for_each(|permit| story.breaker.request_ended(permit, story.now));
    assert_eq!([story.wait(seconds(2)), story.wait(seconds(1))], [State::Closed, State::Open]);
}
