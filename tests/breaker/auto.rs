//! Tests each of the three `auto` rules by itself.

use super::*;

impl Story {
    /// Makes one call after another, each taking `latency`, and returns the state after the last.
    pub(super) fn steadily(&mut self, outcomes: impl IntoIterator<Item = CallOutcome>, latency: Duration) -> State {
        for outcome in outcomes {
            let permit = self.admit().unwrap();
            self.wait(latency);
            self.finish(permit, outcome);
        }
        self.breaker.state()
    }

    pub(super) fn healthy(latency: Duration) -> Self {
        let mut story = Self::new(Settings { failure_rate: None, ..Settings::default() });
        story.steadily([Success; 300], latency);
        story
    }

    fn failures_to_open(&mut self) -> usize {
        (1..).find(|_| self.steadily([Failure], millis(10)) == State::Open).unwrap()
    }

    /// Admits that many calls and leaves them in flight.
    pub(super) fn begin(&mut self, calls: usize) -> Vec<CircuitPermit> {
        (0..calls).map(|_| self.admit().unwrap()).collect()
    }

    fn reason(&mut self) -> String {
        self.breaker.take_changes().last().unwrap().reason.to_string()
    }
}

#[test]
fn five_failures_open_a_healthy_route_in_every_outage() {
    let mut story = Story::healthy(millis(10));
    for _ in 0..3 {
        assert_eq!((story.failures_to_open(), story.reason()), (5, "5 failures in a row".to_owned()));
        story.cool();
        story.calls(&[Failure]);
        story.cool();
        assert_eq!(story.calls(&[Success; 2]), State::Closed);
    }
}

#[test]
fn a_route_that_often_fails_needs_a_longer_run_but_never_over_fifty() {
    let mut story = Story::healthy(millis(10));
    story.steadily([Failure, Success, Success, Success, Success].repeat(60), millis(10));
    assert_eq!(story.breaker.thresholds(story.now).consecutive_failures, 12);
    assert_eq!(story.failures_to_open(), 12);
    assert_eq!(story.reason(), "12 failures in a row, where 20% of calls usually fail");

    let mut story = Story::healthy(millis(10));
    story.steadily([Failure, Failure, Failure, Failure, Success].repeat(60), millis(10));
    assert_eq!(story.failures_to_open(), 50);
}

#[test]
fn quick_failures_among_slow_successes_are_no_run_and_no_rate() {
    let mut story = Story::new(Settings::default());
    let mut permits = story.begin(200).into_iter();
    while let (Some(_still_out), Some(failing)) = (permits.next(), permits.next()) {
        assert_eq!(story.finish(failing, Failure), State::Closed);
    }
}

#[test]
fn timeouts_from_a_hang_that_is_over_open_nothing() {
    let mut story = Story::healthy(millis(10));
    let hung = story.begin(60);
    story.steadily([Success; 5000], millis(10));
    assert!(hung.into_iter().all(|permit| story.finish(permit, Failure) == State::Closed));
}

#[test]
fn a_stall_takes_five_calls_and_a_wait_that_fits_the_route() {
    let mut hardly_known = Story::new(Settings::default());
    hardly_known.calls(&[Success]);
    for (mut story, wait) in
        [(hardly_known, 10_000), (Story::healthy(millis(50)), 3000), (Story::healthy(millis(4000)), 8000)]
    {
        let _four = story.begin(4);
        assert_eq!(story.wait(seconds(20)), State::Closed);
        let _fifth = story.begin(1);
        assert_eq!(story.wait(millis(wait - 1)), State::Closed);
        assert_eq!(story.wait(millis(1)), State::Open);
        assert_eq!(story.breaker.failures_in_a_row(), 0);
    }
}

#[test]
fn slow_calls_that_others_overtook_are_no_stall_when_the_traffic_ends() {
    let mut story = Story::healthy(millis(50));
    let _slow = story.begin(10);
    story.steadily([Success], millis(50));
    assert_eq!(story.wait(seconds(30)), State::Closed);
}

#[test]
fn a_slow_batch_between_quick_calls_opens_it_once() {
    let mut story = Story::healthy(millis(50));
    let states = [(); 5].map(|()| {
        let batch = story.begin(8);
        let state = story.wait(seconds(5));
        for permit in batch {
            story.finish(permit, Success);
        }
        story.steadily([Success; 3000], millis(50));
        state
    });
    assert_eq!(states, [State::HalfOpen, State::Closed, State::Closed, State::Closed, State::Closed]);
}

#[test]
fn the_cooldown_grows_on_a_quiet_route_and_as_the_outage_lasts() {
    let first_cooldown = |gap| {
        let mut story = Story::new(Settings::default());
        for _ in 0..5 {
            story.wait(gap);
            story.calls(&[Failure]);
        }
        story.breaker.thresholds(story.now).cooldown.as_millis()
    };
    assert_eq!([millis(1), seconds(1), seconds(60), seconds(600)].map(first_cooldown), [100, 3162, 24_494, 30_000]);

    let mut story = Story::opened(Settings::default());
    story.wait(seconds(200));
    (0..5).for_each(|_| story.breaker.arrive(&CallIdentity::default(), story.now).unwrap());
    assert_eq!(story.breaker.thresholds(story.now).cooldown, millis(1500));
}

#[test]
fn the_first_probes_come_quickly() {
    let mut story = Story::opened(Settings::default());
    let mut probe = || {
        let cooldown = story.cool().as_millis();
        (0..5).for_each(|_| story.breaker.arrive(&CallIdentity::default(), story.now).unwrap());
        story.calls(&[Failure]);
        cooldown
    };
    let cooldowns = [(); 10].map(|()| probe());
    assert!(cooldowns[0] <= 110 && cooldowns[1] <= 110 && cooldowns[9] >= 500, "{cooldowns:?}");
}

#[test]
fn only_a_failed_probes_retry_after_lengthens_the_cooldown() {
    let mut story = Story::new(Settings::default());
    let fail = |story: &mut Story, calls| {
        for permit in story.begin(calls) {
            story.breaker.finish(permit, CallResult { retry_after: Some(seconds(60)), ..Failure.into() }, story.now);
        }
    };
    fail(&mut story, 8);
    assert!(story.cool() <= millis(110));
    fail(&mut story, 1);
    assert!(is_about(story.cool(), 30));
}

#[test]
fn a_successful_probe_shortens_the_next_cooldowns() {
    let mut story = Story::opened(Settings::default());
    story.cool();
    (0..5).for_each(|_| story.breaker.arrive(&CallIdentity::default(), story.now).unwrap());
    story.calls(&[Success, Failure]);
    assert!(story.cool() < millis(120));
}
