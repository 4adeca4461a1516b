//! Tests the default settings against whole incidents. `bench/incidents` measures the same things more widely.

use super::*;
use crate::any_breaker::replay;
use crate::incident::{Incident, Trouble, Usual};
use breakerd::policy::replay::{Cost, Fate};
use breakerd::policy::simulation::{Arrival, Setup, simulate};

fn costs(usual: Usual, trouble: Trouble, lasts: f64, seeds: u64) -> Vec<Cost> {
    let incident = Incident { usual, trouble, before: (20.0 / usual.rate).max(4.0), lasts, after: 8.0 };
    played(incident, &Setup { max_in_flight: u32::MAX, ..Setup::default() }, seeds)
}

pub(super) fn played(incident: Incident, setup: &Setup, seeds: u64) -> Vec<Cost> {
    (1..=seeds).map(|seed| incident.play(&Setup { seed, ..setup.clone() }).total()).collect()
}

/// Asserts that the median numbers of doomed and of refused calls are no more than `most`.
pub(super) fn assert_within(costs: &[Cost], most: (u64, u64)) {
    let (doomed, refused) = (median(costs, |cost| cost.doomed), median(costs, |cost| cost.refused));
    assert!(doomed <= most.0 && refused <= most.1, "{doomed}/{refused}, over {most:?}");
}

fn median(costs: &[Cost], of: fn(&Cost) -> u64) -> u64 {
    let mut values: Vec<u64> = costs.iter().map(of).collect();
    values.sort_unstable();
    values[values.len() / 2]
}

#[test]
fn short_incidents_cost_few_calls() {
    let (usual, slow) = (Usual::default(), Usual { latency: 0.5, spread: 0.5, ..Usual::default() });
    for (usual, trouble, lasts, most) in [
        (usual, Trouble::Hanging, 15.0, (50, 60)),
        (slow, Trouble::Hanging, 15.0, (120, 180)),
        (usual, Trouble::Failing(1.0), 15.0, (38, 55)),
        (usual, Trouble::Failing(1.0), 0.3, (12, 22)),
        (usual, Trouble::Failing(0.3), 15.0, (u64::MAX, 0)),
        (usual, Trouble::Paused, 1.5, (0, 0)),
        (usual, Trouble::Slower(1.0), 15.0, (0, 0)),
    ] {
        assert_within(&played(Incident::drill(usual, trouble, lasts), &Setup::default(), 11), most);
    }
}

#[test]
fn a_gateway_with_a_long_tail_opens_before_its_timeouts() {
    let incident = Incident::drill(Usual { latency: 0.5, spread: 0.8, ..Usual::default() }, Trouble::Hanging, 8.0);
    let costs = played(Incident { usual: Usual { timeout: 60.0, ..incident.usual }, ..incident }, &Setup::default(), 9);
    assert!(costs.iter().all(|cost| cost.openings == 1), "{costs:?}");
    assert_within(&costs, (150, 300));
}

#[test]
fn a_route_whose_calls_all_take_long_loses_nothing_after_a_start() {
    for (latency, rate) in [(12.0, 10.0), (25.0, 1.0), (25.0, 10.0)] {
        let usual = Usual { latency, rate, spread: 0.05, timeout: 60.0, ..Usual::default() };
        let costs = costs(usual, Trouble::None, 120.0, 3);
        assert!(costs.iter().all(|cost| (cost.openings, cost.refused, cost.doomed) == (0, 0, 0)), "{costs:?}");
    }
}

#[test]
fn healthy_traffic_hardly_ever_waits() {
    let usual = Usual::default();
    for usual in [
        Usual { spread: 0.8, ..usual },
        Usual { spread: 0.8, latency: 0.5, ..usual },
        Usual { slow_share: 0.1, rate: 10.0, ..usual },
        Usual { slow_share: 0.1, rate: 1.0 / 60.0, ..usual },
    ] {
        let costs = costs(usual, Trouble::None, 5000.0 / usual.rate, 3);
        assert!(costs.iter().all(|cost| cost.delayed < 5 && cost.refused == 0), "{usual:?}: {costs:?}");
    }
}

#[test]
fn bursts_neither_wait_nor_open_it() {
    let incident = Incident::drill(Usual { latency: 0.3, ..Usual::default() }, Trouble::None, 0.0);
    let mut rng = fastrand::Rng::with_seed(1);
    let times = (0..50).flat_map(|burst| (0..200).map(move |call| f64::from(burst * 60) + f64::from(call) / 500.0));
    let arrivals = times.map(|at| Arrival::new(incident.fate(at, &mut rng), 0));
    let cost = simulate(&Setup::default(), arrivals, |arrival, _| arrival.fate).total();
    assert_eq!(cost, Cost::default());
}

#[test]
fn a_gateway_that_takes_half_a_second_to_three_has_no_payment_refused_or_delayed() {
    let steady = |rate: u32| (0..20 * rate).map(|call| f64::from(call) / f64::from(rate)).collect::<Vec<_>>();
    let batches = |lasting: f64| {
        (0..6000).map(move |call| f64::from(call / 2000 * 10) + f64::from(call % 2000) / 2000.0 * lasting)
    };
    for times in [steady(1000), steady(500), batches(0.0).collect(), batches(1.0).collect()] {
        for seed in 1..=5 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let arrivals = times.iter().map(|&at| {
                let takes = Duration::from_millis(rng.u64(500..=3000));
                Arrival::new(
                    Fate { at: Duration::from_secs_f64(at), takes, outcome: CallOutcome::Success, guessed: false },
                    0,
                )
            });
            let cost = simulate(&Setup { seed, ..Setup::default() }, arrivals, |arrival, _| arrival.fate).total();
            assert_eq!(cost, Cost::default(), "{} calls, seed {seed}", times.len());
        }
    }
}

#[test]
fn max_in_flight_bounds_what_a_hang_costs_a_busy_route() {
    let usual = Usual { rate: 1000.0, timeout: 60.0, ..Usual::default() };
    let incident = Incident { usual, trouble: Trouble::Hanging, before: 4.0, lasts: 15.0, after: 8.0 };
    let settings = Settings { wait_on_silence: false, ..Settings::default() };
    let costs = played(incident, &Setup { max_in_flight: 512, settings, ..Setup::default() }, 5);
    assert!(costs.iter().all(|cost| (512..540).contains(&cost.doomed) && cost.refused < 1500), "{costs:?}");
}

#[test]
fn a_chance_opening_when_half_the_calls_fail_is_soon_over() {
    let costs = costs(Usual::default(), Trouble::Failing(0.5), 15.0, 200);
    let opened: Vec<Cost> = costs.into_iter().filter(|cost| cost.openings > 0).collect();
    assert!((1..30).contains(&opened.len()), "{} of 200 opened", opened.len());
    assert!(median(&opened, |cost| cost.refused) < 100);
}

#[test]
fn a_healthy_route_never_opens() {
    let usual = Usual::default();
    let routes = [
        Usual { errors: 0.05, ..usual },
        Usual { errors: 0.05, latency: 5.0, rate: 1000.0, ..usual },
        Usual { slow_share: 0.1, ..usual },
        Usual { slow_share: 0.1, rate: 1.0, ..usual },
    ];
    for usual in routes {
        let incident =
            Incident { usual, trouble: Trouble::None, before: 200_000.0 / usual.rate, lasts: 0.0, after: 8.0 };
        assert_eq!(replay(Breaker::new(Settings::default(), 1), incident.calls(1)).openings, 0, "{usual:?}");
    }
}

#[test]
fn one_call_a_minute_still_opens_in_an_outage() {
    let costs = costs(Usual { rate: 1.0 / 60.0, ..Usual::default() }, Trouble::Failing(1.0), 1200.0, 20);
    assert!(costs.iter().all(|cost| cost.openings > 0));
}

#[test]
fn one_call_a_minute_rests_after_each_hung_probe() {
    let costs = costs(Usual { rate: 1.0 / 60.0, ..Usual::default() }, Trouble::Hanging, 3600.0, 101);
    assert_within(&costs, (35, 0));
}

#[test]
fn a_route_that_becomes_slower_opens_once_at_most() {
    for rate in [1.0, 100.0] {
        let costs = costs(Usual { rate, timeout: 60.0, ..Usual::default() }, Trouble::Slower(10.0), 300.0, 5);
        // The circuit stays open for its two probes, which take about two latencies.
        assert!(costs.iter().all(|cost| cost.openings <= 1 && (cost.refused as f64) < 30.0 * rate), "{costs:?}");
    }
}
