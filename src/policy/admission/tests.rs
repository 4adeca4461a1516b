//! Tests whole routes on a virtual clock, with every limit in force.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;
use smart_default::SmartDefault;

use super::*;
use crate::policy::breaker::{Auto, Settings};
use crate::policy::limiter::SPARE;
use crate::policy::limits::body_fits;

const STEP: Duration = Duration::from_millis(10);
const LATENCY: Duration = Duration::from_millis(50);

const fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

#[derive(Default)]
struct Flags {
    abandoned: Cell<bool>,
    cut_off: Cell<bool>,
    body_released: Cell<bool>,
}

impl Waiter for Flags {
    fn is_abandoned(&self) -> bool {
        self.abandoned.get()
    }

    fn cut_off(&self) {
        self.cut_off.set(true);
    }

    fn release_body(&self) {
        self.body_released.set(true);
    }
}

#[derive(Clone, Debug, SmartDefault)]
struct Scenario {
    #[default(Some(8))]
    max_in_flight: Option<u32>,
    #[default(2048)]
    max_connections: usize,
    #[default(32 << 20)]
    max_buffered: usize,
    #[default(1024)]
    body: usize,
    #[default(seconds(60))]
    timeout: Duration,
    #[default(seconds(600))]
    callers_leave_after: Duration,
    #[default(Settings { slow_call: None, ..Settings::default() })]
    settings: Settings,
}

struct InFlight {
    route: usize,
    permit: Permit,
    flags: Rc<Flags>,
    sent: Moment,
    outcome: CallOutcome,
}

/// A model of one process with two routes. Every call keeps its body, as one that may be resent does.
#[derive(Default)]
struct Sidecar {
    setup: Scenario,
    routes: [(Limiter<Rc<Flags>>, Breaker); 2],
    /// The calls in flight, keyed by when they end.
    calls: BTreeMap<(Moment, u64), InFlight>,
    /// The calls that are waiting on a silence, each with the index of its route.
    waiting: Vec<(usize, Permit, Rc<Flags>)>,
    /// How long each route's latest call would take.
    takes: [Duration; 2],
    numbered: u64,
    now: Moment,
    cut_off_while_awaited: u32,
}

impl Sidecar {
    fn new(setup: Scenario) -> Self {
        let routes = [1, 2].map(|seed| (Limiter::new(setup.max_in_flight), Breaker::new(setup.settings.clone(), seed)));
        Self { setup, routes, takes: [LATENCY; 2], ..Self::default() }
    }

    fn admission(&mut self, route: usize) -> Admission<'_, Rc<Flags>> {
        let (limiter, breaker) = &mut self.routes[route];
        Admission { limiter, breaker }
    }

    fn held(&self) -> usize {
        self.calls.len() + self.waiting.len()
    }

    /// Offers a call that the gateway would respond to after `takes`. Returns whether it was sent at once.
    fn call(&mut self, route: usize, takes: Duration) -> bool {
        let Scenario { max_connections, max_buffered, body, timeout, .. } = self.setup;
        let shared = SharedPermits::of(self.held(), max_connections, SPARE, true);
        self.takes[route] = takes;
        let (now, flags) = (self.now, Rc::<Flags>::default());
        if self.admission(route).arrive(&CallIdentity::default(), shared, now).is_err() {
            return false;
        }
        let bodies = || self.calls.values().filter(|call| !call.flags.body_released.get()).count() + self.waiting.len();
        if !body_fits(body, self.held() * body, max_buffered) && !body_fits(body, bodies() * body, max_buffered) {
            self.routes.iter().for_each(|(limiter, _)| limiter.release_bodies(now));
            return false;
        }
        let call = CallIdentity { timeout: Some(timeout), ..CallIdentity::default() };
        let Ok(permit) = self.admission(route).admit(call, flags.clone(), shared, now) else { return false };
        if permit.circuit.must_wait() {
            self.waiting.push((route, permit, flags));
            return false;
        }
        self.send(route, permit, flags, takes);
        true
    }

    fn send(&mut self, route: usize, permit: Permit, flags: Rc<Flags>, takes: Duration) {
        let (now, timeout) = (self.now, self.setup.timeout);
        let outcome = if takes < timeout { CallOutcome::Success } else { CallOutcome::Failure };
        self.numbered += 1;
        self.calls
            .insert((now + takes.min(timeout), self.numbered), InFlight { route, permit, flags, sent: now, outcome });
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        let (now, leave_after) = (self.now, self.setup.callers_leave_after);
        let has_ended = |&(ends, _): &(Moment, u64), call: &mut InFlight| {
            call.flags.abandoned.set(now >= call.sent + leave_after);
            ends <= now || call.flags.cut_off.get()
        };
        let ended: Vec<_> = self.calls.extract_if(.., has_ended).collect();
        for (_, InFlight { route, permit, flags, outcome, .. }) in ended {
            self.cut_off_while_awaited += u32::from(flags.cut_off.get() && !flags.abandoned.get());
            let outcome = if flags.cut_off.get() { CallOutcome::Ignored } else { outcome };
            self.admission(route).finish(permit, outcome.into(), now);
        }
        if now.subsec_millis().is_multiple_of(250) {
            self.wake();
        }
    }

    fn wake(&mut self) {
        let now = self.now;
        for (route, mut permit, flags) in std::mem::take(&mut self.waiting) {
            match self.admission(route).proceed(&mut permit, flags.clone(), now) {
                Step::Send => self.send(route, permit, flags, self.takes[route]),
                Step::WaitUntil(_) => self.waiting.push((route, permit, flags)),
                Step::Refuse(_) => drop(self.admission(route).finish(permit, CallOutcome::Ignored.into(), now)),
            }
        }
    }

    /// Offers a call every 10 ms for the time `lasting`, and returns how many were sent at once.
    fn offer(&mut self, route: usize, takes: Duration, lasting: Duration) -> usize {
        let offer = |_: &u128| {
            let was_sent = self.call(route, takes);
            self.wait(STEP);
            was_sent
        };
        (0..lasting.as_millis() / STEP.as_millis()).filter(offer).count()
    }
}

#[test]
fn a_hung_gateway_gets_max_in_flight_calls_and_then_one_a_second() {
    let mut sidecar = Sidecar::new(Scenario::default());
    assert_eq!(sidecar.offer(0, Duration::MAX, seconds(2)), 8);
    assert_eq!(sidecar.offer(0, Duration::MAX, seconds(10)), 10);
    assert_eq!(sidecar.cut_off_while_awaited, 0);
}

#[test]
fn a_gateway_that_is_always_slow_never_gets_more_than_max_in_flight() {
    let mut sidecar = Sidecar::new(Scenario::default());
    sidecar.call(0, seconds(5));
    sidecar.wait(seconds(5));
    assert_eq!(sidecar.offer(0, seconds(5), seconds(60)), 8 * 12);
}

#[test]
fn hung_routes_leave_places_for_a_healthy_one() {
    let mut sidecar = Sidecar::new(Scenario { max_in_flight: Some(512), max_connections: 256, ..Scenario::default() });
    sidecar.offer(0, Duration::MAX, seconds(20));
    assert_eq!(sidecar.offer(1, LATENCY, seconds(1)), 100);
}

#[test]
fn a_route_with_no_max_in_flight_leaves_permits_for_a_healthy_one_though_a_later_call_overtook_a_hung_one() {
    let mut sidecar = Sidecar::new(Scenario { max_in_flight: None, max_connections: 1000, ..Scenario::default() });
    sidecar.offer(0, Duration::MAX, STEP);
    sidecar.offer(0, LATENCY, STEP);
    assert!(sidecar.offer(0, Duration::MAX, seconds(20)) > 1000 * 8 / 9);
    assert_eq!(sidecar.offer(1, LATENCY, seconds(1)), 100);
}

#[test]
fn an_abandoned_call_is_cut_off_before_an_older_one_that_is_awaited() {
    let mut limiter = Limiter::new(Some(8));
    let shared = |free| SharedPermits { free, free_or_spare: free, has_other_routes: false };
    let calls = [(); 3].map(|()| Rc::<Flags>::default());
    let _permits = calls.each_ref().map(|call| limiter.admit(call.clone(), shared(1), Moment::ZERO));
    calls[1].abandoned.set(true);
    assert!(limiter.admit(Rc::default(), shared(0), seconds(1)).is_err());
    assert!(limiter.admit(Rc::default(), shared(0), seconds(2)).is_ok());
    assert_eq!(calls.map(|call| call.cut_off.get()), [false, true, false]);
}

#[test]
fn a_route_that_is_full_of_slow_calls_among_quick_ones_refuses_and_cuts_none_off() {
    for slow in [seconds(6), seconds(12)] {
        let (mut limiter, mut calls, mut refused) = (Limiter::new(Some(128)), Vec::new(), 0);
        let awaited = Flags::default();
        for step in 0..3000 {
            let now = STEP * step;
            for (_, permit) in calls.extract_if(.., |(ends, _)| *ends <= now) {
                limiter.release(permit, true, now);
            }
            let takes = if step.is_multiple_of(2) { slow } else { LATENCY };
            match limiter.admit(&awaited, SharedPermits::of(calls.len(), 256, SPARE, true), now) {
                Ok(permit) => calls.push((now + takes, permit)),
                Err(_) => refused += 1,
            }
        }
        assert!(!awaited.cut_off.get(), "a call that would have been answered was cut off");
        assert!((1..2000).contains(&refused), "the route must fill, and still serve calls: {refused}");
    }
}

#[test]
fn timeouts_count_while_the_hang_goes_on() {
    let settings = Settings { consecutive_failures: Auto::Exactly(5), ..Settings::default() };
    let mut sidecar =
        Sidecar::new(Scenario { max_in_flight: Some(2000), timeout: seconds(10), settings, ..Scenario::default() });
    let nine_in_ten_hang = |call: &u32| {
        let was_sent = sidecar.call(0, if call.is_multiple_of(10) { LATENCY } else { Duration::MAX });
        sidecar.wait(STEP);
        !was_sent
    };
    assert!((0..3000).find(nine_in_ten_hang).is_some(), "the circuit never opened");
}

prop_compose! {
    fn setups()(
        max_in_flight in select(&[Some(16), Some(128), Some(512), None]),
        max_connections in select(&[64usize, 256, 2048]),
        max_buffered in select(&[1usize << 20, 32 << 20]),
        timeout in select(&[5, 10, 25, 60]).prop_map(seconds),
        callers_leave_after in select(&[1, 5, 30, 600]).prop_map(seconds),
        body in select(&[512usize, 16 << 10]),
        watches_for_stalls in any::<bool>(),
    ) -> Scenario {
        let settings = if watches_for_stalls { Settings::default() } else { Scenario::default().settings };
        Scenario { max_in_flight, max_connections, max_buffered, body, timeout, callers_leave_after, settings }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, ..crate::policy::seeded() })]

    #[test]
    fn once_the_gateway_is_healthy_payments_flow_within_a_cooldown_and_three_seconds(
        setup in setups(),
        steps_between_calls in select(&[1u32, 2, 10, 50][..]),
        (warm_up, hang) in (select(&[0u32, 600][..]), 1..3000u32),
        (burst, burst_at) in (select(&[0, 40, 600, 3000][..]), 0.0..1.0),
        // Hung calls get their responses either when the gateway recovers or never.
        hung_calls_are_answered in prop::bool::weighted(0.25),
        both_routes_hang: bool,
    ) {
        let mut sidecar = Sidecar::new(setup);
        let (recovery, burst_at) = (warm_up + hang, warm_up + (f64::from(hang) * burst_at) as u32);
        let mut flows_by = Moment::MAX;
        for step in 0..recovery + 6500 {
            let takes = match (warm_up..recovery).contains(&step) {
                true if hung_calls_are_answered => STEP * (recovery - step) + LATENCY,
                true => Duration::MAX,
                false => LATENCY,
            };
            if step == recovery {
                let cooldown = sidecar.routes[0].1.thresholds(sidecar.now).cooldown;
                flows_by = sidecar.now + cooldown + seconds(3);
            }
            for _ in 0..if step == burst_at { burst } else { 0 } {
                sidecar.call(0, takes);
            }
            if step.is_multiple_of(steps_between_calls) {
                sidecar.call(1, if both_routes_hang { takes } else { LATENCY });
                let was_sent = sidecar.call(0, takes);
                prop_assert!(was_sent || sidecar.now < flows_by, "refused at {:?}, after {flows_by:?}", sidecar.now);
            }
            sidecar.wait(STEP);
            prop_assert!(sidecar.held() <= sidecar.setup.max_connections + SPARE);
        }
    }
}
