//! Tests that one bad request or one broken tenant is not mistaken for an outage of the gateway.

use super::*;
use crate::incident::{Incident, Trouble, Usual};
use breakerd::policy::replay::Cost;
use breakerd::policy::simulation::{Arrival, Network, Setup, simulate};

fn keyed(key: u64) -> CallIdentity {
    CallIdentity { key: Some(key), ..CallIdentity::default() }
}

fn of(id: u64) -> CallIdentity {
    CallIdentity { tenant: Some(Tenant { id, name: format!("acct_{id}").into() }), ..CallIdentity::default() }
}

impl Story {
    /// Offers a call that ends with `result`. Returns whether the breaker let it through.
    fn try_call(&mut self, call: CallIdentity, result: impl Into<CallResult>) -> bool {
        self.wait(millis(10));
        self.offer(call).map(|permit| self.breaker.finish(permit, result, self.now)).is_ok()
    }
}

/// Plays a minute in which 10 `bad` calls a second meet `trouble`, while 2 good calls a second succeed.
fn beside(bad: CallIdentity, trouble: Trouble, good: impl Fn(u64) -> CallIdentity, setup: &Setup) -> Cost {
    let calls = |rate, trouble, seed| {
        let usual = Usual { rate, timeout: 10.0, ..Usual::default() };
        Incident { usual, trouble, before: if rate > 2.0 { 10.0 } else { 0.0 }, lasts: 60.0, after: 0.0 }.calls(seed)
    };
    let mut rng = fastrand::Rng::with_seed(setup.seed);
    let bad = calls(10.0, trouble, setup.seed).filter(|fate| fate.outcome == Failure).map(|fate| (fate, bad.clone()));
    let good = calls(2.0, Trouble::None, !setup.seed).zip(100..).map(|(fate, number)| (fate, good(number)));
    let mut arrivals: Vec<_> =
        bad.chain(good).map(|(fate, call)| Arrival { fate, replica: rng.usize(..setup.replicas), call }).collect();
    arrivals.sort_by_key(|arrival| arrival.fate.at);
    simulate(setup, arrivals, |arrival, _| arrival.fate).total()
}

fn setups() -> impl Iterator<Item = Setup> {
    let fleets = [(1, None), (8, Some(Network::default()))];
    (1..=4)
        .flat_map(move |seed| fleets.map(|(replicas, network)| Setup { replicas, network, seed, ..Setup::default() }))
}

#[test]
fn one_payment_that_always_fails_blocks_no_other() {
    for setup in setups() {
        let cost = beside(keyed(1), Trouble::Failing(1.0), keyed, &setup);
        assert_eq!((cost.refused, cost.openings), (0, 0));
    }
}

#[test]
fn one_tenant_that_fails_or_hangs_blocks_no_other() {
    for setup in setups() {
        let cost = beside(of(1), Trouble::Failing(1.0), |number| of(2 + number % 3), &setup);
        assert!(cost.refused <= 5 && cost.doomed < 300, "{cost:?}");
    }
    let cost = beside(of(1), Trouble::Hanging, |_| of(2), &Setup::default());
    assert_eq!((cost.refused, cost.openings), (0, 0));
}

#[test]
fn repeats_count_under_a_set_number_and_when_they_cannot_connect() {
    let unreachable = CallResult { could_not_connect: true, ..Failure.into() };
    for (settings, result, sent) in
        [(Settings::default(), Failure.into(), 50), (Settings::default(), unreachable, 5), (fixed(), Failure.into(), 3)]
    {
        let mut story = Story::new(settings);
        assert_eq!((0..50).take_while(|_| story.try_call(keyed(1), result)).count(), sent);
    }
}

#[test]
fn a_key_that_has_just_failed_leaves_the_probe_to_others_while_there_are_any() {
    for has_others in [true, false] {
        let mut story = Story::new(fixed());
        (0..3).for_each(|_| assert!(story.try_call(keyed(1), Failure)));
        story.cool();
        if has_others {
            assert!(story.try_call(keyed(2), Success) && !story.try_call(keyed(1), Success));
            story.wait(seconds(5));
        }
        assert!(story.try_call(keyed(1), Success) && story.try_call(keyed(1), Success));
        assert_eq!(story.breaker.state(), State::Closed);
    }
}

#[test]
fn a_tenants_circuit_opens_probes_and_closes_by_itself() {
    let mut story = Story::new(fixed());
    story.try_call(of(2), Success);
    assert_eq!((0..50).take_while(|_| story.try_call(of(1), Failure)).count(), 3);
    let open = story.breaker.open_tenants(story.now);
    assert_eq!((open.len(), &*open[0].name, story.breaker.state()), (1, "acct_1", State::Closed));
    story.wait(seconds(10));
    assert!(story.try_call(of(1), Failure) && !story.try_call(of(1), Success) && story.try_call(of(2), Success));
    story.wait(seconds(10));
    assert!(story.try_call(of(1), Success) && story.try_call(of(1), Success));
    assert_eq!(story.breaker.open_tenants(story.now), []);
}

#[test]
fn the_route_opens_when_several_tenants_fail_or_all_that_call() {
    for (tenants, failing) in [(1, 1), (2, 2), (3, 3), (50, 5)] {
        let mut story = Story::new(Settings::default());
        (1..=tenants).for_each(|id| assert!(story.try_call(of(id), Success)));
        let sent = (0..50).take_while(|call| story.try_call(of(1 + call % failing), Failure)).count();
        assert_eq!((sent, story.breaker.state()), (5, State::Open), "{failing} of {tenants}");
    }
}

#[test]
fn a_reset_or_a_forced_close_lets_an_open_tenant_through() {
    for control in [Control::Reset, Control::ForceClose] {
        let mut story = Story::new(fixed());
        story.try_call(of(2), Success);
        while story.try_call(of(1), Failure) {}
        story.breaker.control(control, None, story.now);
        assert!(story.try_call(of(1), Success));
    }
}
