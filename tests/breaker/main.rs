//! Drives the breaker through its public interface on a virtual clock, alone and in the benchmarks' simulated incidents.
//! This file has the helpers, and the tests of fixed thresholds.

#![allow(clippy::unwrap_used, reason = "in a test's helper, a panic is the report")]

#[path = "../../bench/incidents/any_breaker.rs"]
mod any_breaker;
mod auto;
mod blame;
mod fleet;
#[expect(dead_code, reason = "only the benchmarks play a flapping gateway")]
#[path = "../../bench/incidents/incident.rs"]
mod incident;
mod incidents;
mod rules;
mod silence;

use std::time::Duration;

use breakerd::policy::Moment;
use breakerd::policy::breaker::*;
use breakerd::policy::health::CallOutcome::{self, Failure, Ignored, Success};
use proptest::test_runner::{Config, RngSeed};

/// Property tests try the same cases on every run. `PROPTEST_CASES` asks for more.
fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

const fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Returns settings under which three failures in a row open the circuit for 10 s.
fn fixed() -> Settings {
    Settings { consecutive_failures: Auto::Exactly(3), ..Settings::default().with_cooldown(Auto::Exactly(seconds(10))) }
}

/// A breaker and its virtual clock.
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

    fn admit(&mut self) -> Result<CircuitPermit, Blocked> {
        self.offer(CallIdentity::default())
    }

    fn offer(&mut self, call: CallIdentity) -> Result<CircuitPermit, Blocked> {
        self.breaker.arrive(&call, self.now)?;
        self.breaker.admit(call, self.now)
    }

    fn finish(&mut self, permit: CircuitPermit, outcome: CallOutcome) -> State {
        self.breaker.finish(permit, outcome, self.now);
        self.breaker.state()
    }

    /// Makes one instant call for each outcome, and returns the state after the last.
    fn calls(&mut self, outcomes: &[CallOutcome]) -> State {
        self.steadily(outcomes.iter().copied(), Duration::ZERO)
    }

    fn wait(&mut self, time: Duration) -> State {
        self.now += time;
        self.breaker.advance(self.now);
        self.breaker.state()
    }

    /// Waits until the cooldown ends, and returns its length.
    fn cool(&mut self) -> Duration {
        let cooldown = self.breaker.blocked(self.now).unwrap().retry_in;
        assert_eq!(self.wait(cooldown), State::HalfOpen);
        cooldown
    }
}

/// Returns whether a cooldown is `expected` seconds, plus any jitter.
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
        let permit = story.admit().unwrap();
        story.breaker.finish(permit, CallResult { retry_after: Some(seconds(asked)), ..Failure.into() }, story.now);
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

#[test]
fn a_slow_call_fails_at_its_limit_and_counts_once() {
    let mut story = Story::new(Settings { slow_call: Some(Auto::Exactly(seconds(2))), ..fixed() });
    let [first, second] = [story.admit().unwrap(), story.admit().unwrap()];
    story.wait(seconds(1));
    let [quick, _third] = [story.admit().unwrap(), story.admit().unwrap()];
    assert_eq!(story.breaker.finish(quick, Success, story.now), Success);
    assert_eq!(story.wait(seconds(1)), State::Closed);
    assert_eq!(story.breaker.finish(first, Success, story.now), Failure);
    story.finish(second, Failure);
    assert_eq!(story.breaker.failures_in_a_row(), 2);
    assert_eq!(story.wait(seconds(1)), State::Open);
}

#[test]
fn an_answer_that_has_begun_is_not_slow() {
    let mut story = Story::new(Settings { slow_call: Some(Auto::Exactly(seconds(2))), ..fixed() });
    let mut streaming = story.admit().unwrap();
    story.breaker.response_began(&mut streaming, Success.into(), story.now);
    story.wait(seconds(60));
    assert_eq!(story.breaker.finish(streaming, Success, story.now), Success);
}

#[test]
fn shadow_mode_blocks_nothing_and_moves_as_if_it_did() {
    let mut story = Story::opened(Settings { mode: Mode::Shadow, ..fixed() });
    assert!(story.admit().unwrap().would_block());
    assert_eq!(story.calls(&[Success; 5]), State::Open);
    assert_eq!(story.wait(seconds(11)), State::HalfOpen);
    let probe = story.admit().unwrap();
    assert!(!probe.would_block());
    assert_eq!(story.calls(&[Failure]), State::HalfOpen);
    story.finish(probe, Success);
    assert_eq!(story.calls(&[Success]), State::Closed);
}

#[test]
fn a_hold_outlasts_results_time_and_a_new_upstream() {
    let mut story = Story::new(Settings { mode: Mode::Shadow, ..fixed() });
    story.breaker.control(Control::ForceOpen, None, story.now);
    story.breaker.change_upstream(story.now);
    assert_eq!(story.wait(seconds(86_400)), State::Open);
    assert_eq!(story.admit().unwrap_err().retry_in, seconds(10));
    story.breaker.control(Control::ForceClose, None, story.now);
    assert_eq!(story.calls(&[Failure; 100]), State::Closed);
    story.breaker.control(Control::Reset, None, story.now);
    assert_eq!(story.calls(&[Failure; 2]), State::Closed);
    assert_eq!(story.calls(&[Failure]), State::Open);
}

#[test]
fn a_timed_hold_ends_closed() {
    let mut story = Story::opened(fixed());
    story.breaker.control(Control::ForceOpen, Some(seconds(600)), story.now);
    assert_eq!(story.wait(seconds(599)), State::Open);
    assert_eq!(story.wait(seconds(1)), State::Closed);
    assert!(story.breaker.hold().is_none());
}
