mod network;

use std::time::Duration;

use network::{Counts, Network, TIMEOUT};
use proptest::prelude::*;

use crate::policy::Moment;

const NEVER: Duration = Duration::from_secs(1 << 30);

fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

/// Returns a network with a round trip of 0.1 s, whose gateway closes any connection after this idle time.
fn closing_after(idle_limit: f64) -> Network {
    Network {
        round_trip: seconds(0.1),
        idle_limits: [seconds(idle_limit); 2],
        nat_limit: NEVER,
        refuses: (NEVER, NEVER),
        hangs: (NEVER, NEVER),
        restarts_at: NEVER,
        keeps_warm: true,
    }
}

/// Returns the moments of calls from the first second until `end`, with gaps that `gap` draws from a random fraction.
fn calls(seed: u64, end: f64, gap: impl Fn(f64) -> f64) -> impl Iterator<Item = Moment> {
    let mut rng = fastrand::Rng::with_seed(seed);
    std::iter::successors(Some(1.0), move |at| Some(at + gap(rng.f64()))).take_while(move |&at| at < end).map(seconds)
}

fn openings_between(counts: &Counts, from: f64, until: f64) -> usize {
    counts.openings.iter().filter(|&at| (seconds(from)..seconds(until)).contains(at)).count()
}

fn busiest_minute(counts: &Counts) -> usize {
    let minute_from = |at: &Moment| openings_between(counts, at.as_secs_f64(), at.as_secs_f64() + 60.0);
    counts.openings.iter().map(minute_from).max().unwrap()
}

#[test]
fn a_quiet_pool_opens_few_connections_and_stops_after_an_hour() {
    for (idle_limit, most) in [(4.0, 20), (60.0, 4)] {
        let counts = closing_after(idle_limit).play([seconds(1.0)], seconds(8000.0));
        assert!(busiest_minute(&counts) <= most, "{idle_limit}: {}", busiest_minute(&counts));
        assert!(openings_between(&counts, 3500.0, 3600.0) > 0);
        assert_eq!(openings_between(&counts, 3601.0, 8000.0), 0);
        assert!(counts.reviews < 8 * counts.openings.len(), "the pool is reviewed at deadlines, and not on a tick");
    }
}

#[test]
fn nothing_is_opened_before_the_first_call_or_with_spares_off() {
    assert_eq!(closing_after(4.0).play([], seconds(100.0)).openings.len(), 0);
    let counts = Network { keeps_warm: false, ..closing_after(60.0) }.play(calls(1, 100.0, |_| 20.0), seconds(500.0));
    assert_eq!((counts.openings.len(), counts.waited), (1, 1));
}

#[test]
fn with_spares_off_at_most_one_call_meets_the_gateways_close() {
    let network = Network { keeps_warm: false, ..closing_after(4.0) };
    for seed in 0..20 {
        assert!(network.play(calls(seed, 600.0, |share| 3.95 + share / 5.0), seconds(600.0)).lost <= 1, "{seed}");
    }
}

#[test]
fn steady_traffic_waits_only_at_its_start_and_keeps_its_own_connections_open() {
    for seed in 0..10 {
        let counts = closing_after(4.0).play(calls(seed, 120.0, |share| -(1.0 - share).ln() / 20.0), seconds(120.0));
        assert!(counts.waited <= 12 && counts.lost == 0 && counts.openings.len() < 40, "{seed}: {counts:?}");
    }
}

#[test]
fn a_batch_leaves_only_a_few_connections_to_be_replaced_and_not_for_long() {
    let counts = closing_after(4.0).play([seconds(1.0); 2000], seconds(100.0));
    assert!(openings_between(&counts, 1.1, 30.0) < 200, "{}", counts.openings.len());
    assert!(openings_between(&counts, 30.0, 90.0) <= 20);
}

#[test]
fn a_nat_costs_one_call_and_then_one_more_that_confirms_it() {
    for (seed, nat_limit) in [1.0, 2.0, 5.0, 12.0, 25.0].into_iter().enumerate() {
        let network = Network { nat_limit: seconds(nat_limit), ..closing_after(60.0) };
        let gap = |share| TIMEOUT.as_secs_f64() + share * 40.0;
        let lost_until = |end| network.play(calls(seed as u64, end, gap), seconds(end + 20.0)).lost;
        assert!(lost_until(600.0) <= 1, "{nat_limit}");
        assert_eq!(lost_until(8000.0), 2, "{nat_limit}");
    }
}

#[test]
fn neither_a_hang_nor_a_restart_is_mistaken_for_a_short_idle_limit() {
    let hanging = Network { hangs: (seconds(10.0), seconds(100.0)), ..closing_after(60.0) };
    let restarting = Network { restarts_at: seconds(3.0), ..closing_after(60.0) };
    for network in [hanging, restarting] {
        let counts = network.play(calls(1, 600.0, |_| 15.0), seconds(600.0));
        assert!(openings_between(&counts, 180.0, 600.0) <= 7 * 4, "{network:?}: {counts:?}");
    }
}

#[test]
fn one_slow_payment_is_taken_for_a_nat_only_briefly() {
    let network = Network { hangs: (seconds(4.0), seconds(6.0)), ..closing_after(60.0) };
    let counts = network.play([1.0, 5.0, 30.0].map(seconds), seconds(1300.0));
    assert!(openings_between(&counts, 700.0, 1300.0) <= 40, "{counts:?}");
}

#[test]
fn a_limit_that_is_shorter_than_assumed_costs_one_call_of_each_kind_at_most() {
    let network = Network { round_trip: seconds(0.02), ..closing_after(0.5) };
    assert!(network.play(calls(1, 100.0, |share| 0.5 + share / 50.0), seconds(100.0)).lost <= 2);
}

#[test]
fn spares_back_off_while_connecting_fails_and_return_afterwards() {
    let network = Network { refuses: (seconds(10.0), seconds(600.0)), ..closing_after(4.0) };
    let counts = network.play([seconds(1.0), seconds(700.0)], seconds(701.0));
    assert!((10..=16).contains(&openings_between(&counts, 10.0, 600.0)), "{counts:?}");
    assert_eq!(counts.waited, 1);
}

#[test]
fn a_gateway_that_closes_unused_connections_at_once_is_not_flooded() {
    let network = Network { idle_limits: [seconds(0.01), seconds(4.0)], ..closing_after(4.0) };
    assert!(network.play([seconds(1.0)], seconds(600.0)).openings.len() <= 17);
}

proptest! {
    #![proptest_config(crate::policy::seeded())]

    #[test]
    fn whatever_the_idle_limits_no_call_is_lost_and_after_the_first_seconds_none_waits(
        unused in 3.0..70.0f64,
        used in 3.0..70.0f64,
        round_trip in 0.001..0.3f64,
        gaps in prop_oneof![Just(1.0), Just(5.0), Just(30.0), Just(120.0)],
        seed: u64,
    ) {
        let idle_limits = [unused, used].map(seconds);
        let network = Network { round_trip: seconds(round_trip), idle_limits, ..closing_after(0.0) };
        let times: Vec<_> = calls(seed, 900.0, |share| 1.0 + share * gaps).collect();
        let counts = network.play(times.iter().copied(), seconds(900.0));
        prop_assert_eq!(counts.lost, 0);
        prop_assert!(counts.waited <= 3, "{} of {} calls waited", counts.waited, times.len());
    }
}
