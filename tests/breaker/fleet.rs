//! Tests whole simulated fleets, including ones whose gossip is late or lost.

use proptest::prelude::*;

use super::incidents::{assert_within, played};
use super::*;
use crate::incident::{Incident, Trouble, Usual};
use breakerd::policy::gossip::Heard;
use breakerd::policy::replay::{Cost, Fate};
use breakerd::policy::simulation::{Arrival, Network, Setup, simulate};

const BAD_NETWORK: Network = Network { delay: millis(100), loss: 0.2, gone_from: None };

fn fleet(replicas: usize, network: Network) -> Setup {
    Setup { replicas, network: Some(network), timeout: seconds(10), ..Setup::default() }
}

fn drill(trouble: Trouble) -> Incident {
    Incident::drill(Usual::default(), trouble, 15.0)
}

/// Plays an incident and returns each replica's cost. `pick` chooses each call's replica. The replicas with an index
/// below `affected` meet the incident, and the others see a healthy gateway.
fn play(incident: Incident, setup: &Setup, affected: usize, mut pick: impl FnMut(Fate) -> usize) -> Vec<Cost> {
    let fate = |replica, at: Moment| {
        let trouble = if replica < affected { incident.trouble } else { Trouble::None };
        let mut rng = fastrand::Rng::with_seed(at.as_nanos() as u64);
        Fate { at, ..Incident { trouble, ..incident }.fate(at.as_secs_f64(), &mut rng) }
    };
    let arrivals = incident.calls(setup.seed).map(|call| {
        let replica = pick(call);
        Arrival::new(fate(replica, call.at), replica)
    });
    simulate(setup, arrivals, |arrival, sent| fate(arrival.replica, sent)).replicas
}

fn at_random(replicas: usize) -> impl FnMut(Fate) -> usize {
    let mut rng = fastrand::Rng::with_seed(7);
    move |_| rng.usize(..replicas)
}

#[test]
fn twenty_replicas_judge_about_as_one() {
    assert_within(&played(drill(Trouble::Hanging), &fleet(20, Network::default()), 3), (100, 110));
    assert_within(&played(drill(Trouble::Failing(1.0)), &fleet(20, Network::default()), 3), (66, 80));
}

#[test]
fn late_and_lost_messages_cost_a_little_more() {
    assert_within(&played(drill(Trouble::Hanging), &fleet(10, BAD_NETWORK), 1), (100, 160));
    assert_within(&played(drill(Trouble::Failing(1.0)), &fleet(10, BAD_NETWORK), 1), (80, 120));
}

#[test]
fn a_fleet_refuses_nothing_in_a_pause_a_slowdown_or_a_brownout() {
    for (trouble, lasts) in [(Trouble::Paused, 1.5), (Trouble::Slower(1.0), 15.0), (Trouble::Failing(0.3), 5.0)] {
        let incident = Incident::drill(Usual::default(), trouble, lasts);
        assert_within(&played(incident, &fleet(20, Network::default()), 1), (u64::MAX, 0));
    }
}

#[test]
fn eight_quiet_replicas_lose_about_what_one_does_in_a_long_hang() {
    let hang = Incident::drill(Usual { rate: 2.0, ..Usual::default() }, Trouble::Hanging, 90.0);
    assert_within(&played(Incident { before: 60.0, after: 40.0, ..hang }, &fleet(8, Network::default()), 3), (28, 16));
}

#[test]
fn a_route_that_is_not_shared_judges_alone() {
    let alone = Setup { settings: Settings { shared: false, ..Settings::default() }, ..fleet(5, Network::default()) };
    let simulated = drill(Trouble::Failing(1.0)).play(&alone);
    assert_eq!(simulated.published, 0);
    assert_eq!(simulated.total(), drill(Trouble::Failing(1.0)).play(&Setup { network: None, ..alone }).total());
}

#[test]
fn a_broken_network_opens_only_the_replicas_behind_it() {
    for (replicas, broken, errors) in [(2, 1, 0.05), (3, 1, 0.05), (20, 1, 0.05), (4, 3, 0.0), (10, 5, 0.0)] {
        for trouble in [Trouble::Failing(1.0), Trouble::Hanging] {
            let incident = Incident::drill(Usual { errors, rate: 50.0, ..Usual::default() }, trouble, 20.0);
            let costs = play(incident, &fleet(replicas, BAD_NETWORK), broken, at_random(replicas));
            assert!(costs[..broken].iter().all(|cost| cost.openings > 0), "{costs:?}");
            assert!(costs[broken..].iter().all(|cost| (cost.openings, cost.refused) == (0, 0)), "{costs:?}");
        }
    }
}

#[test]
fn a_replica_that_has_long_been_open_holds_back_no_others_probe() {
    let mut broken = Story::opened(Settings::default().with_cooldown(Auto::Exactly(seconds(30))));
    let heard = [Heard { replica: 1, age: Duration::ZERO, value: broken.breaker.report(2, broken.now).unwrap() }];
    let mut story = Story::new(Settings::default());
    story.breaker.receive_gossip(&heard, story.now);
    story.steadily([Success; 100], millis(10));
    assert_eq!(story.steadily([Failure; 5], millis(10)), State::Open);
    assert!(story.cool() < millis(120));
}

#[test]
fn a_healthy_fleet_never_opens() {
    let usual = Usual { errors: 0.05, ..Usual::default() };
    for usual in [usual, Usual { latency: 5.0, ..usual }, Usual { rate: 10.0, slow_share: 0.1, ..usual }] {
        let incident = Incident { usual, trouble: Trouble::None, before: 60.0, lasts: 0.0, after: 0.0 };
        assert_eq!(incident.play(&fleet(20, BAD_NETWORK)).total().openings, 0, "{usual:?}");
    }
}

#[test]
fn a_replica_that_starts_in_an_outage_sends_one_payment_into_it() {
    for (replicas, trouble) in [(2, Trouble::Failing(1.0)), (5, Trouble::Failing(1.0)), (5, Trouble::Hanging)] {
        let setup = Setup { last_starts_late: true, ..fleet(replicas, Network::default()) };
        let (mut early, mut all) = (at_random(replicas - 1), at_random(replicas));
        let pick = |call: Fate| if call.at < seconds(9) { early(call) } else { all(call) };
        let newcomer = play(drill(trouble), &setup, replicas, pick)[replicas - 1];
        assert!(newcomer.doomed <= 1 && newcomer.refused < 100, "{trouble:?}: {newcomer:?}");
    }
}

#[test]
fn two_hundred_replicas_hardly_publish_while_all_is_well() {
    let usual = Usual { rate: 500.0, ..Usual::default() };
    let incident = Incident { usual, trouble: Trouble::None, before: 30.0, lasts: 0.0, after: 0.0 };
    let simulated = incident.play(&fleet(200, Network::default()));
    assert!(simulated.rounds / 30 <= 810 && simulated.published / 30 <= 5, "{simulated:?}");
}

#[test]
fn a_report_is_small_and_any_bytes_are_harmless() {
    let report = Story::opened(Settings::default()).breaker.report(2, seconds(1)).unwrap();
    let bytes = postcard::to_stdvec(&report).unwrap();
    assert!(bytes.len() < 64 && postcard::from_bytes(&bytes) == Ok(report));

    let mut rng = fastrand::Rng::with_seed(1);
    let mut any_report = || {
        let bytes: Vec<u8> = (0..80).map(|_| [0, 1, 1, 1, 1, 255, rng.u8(..)][rng.usize(..7)]).collect();
        postcard::from_bytes::<Report>(&bytes).ok()
    };
    let values: Vec<Report> = (0..5000).filter_map(|_| any_report()).collect();
    assert!(values.len() > 50);
    for values in values.chunks(4) {
        let heard = |(replica, &value)| Heard { replica, age: Duration::ZERO, value };
        let mut story = Story::opened(Settings::default());
        story.breaker.receive_gossip(&(0..).zip(values).map(heard).collect::<Vec<_>>(), story.now);
        story.wait(seconds(60));
        assert_eq!(story.calls(&[Success; 2]), State::Closed);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, ..seeded() })]

    #[test]
    fn whenever_the_store_vanishes_no_replica_stays_stuck(
        (replicas, seed, hangs) in (2..10usize, any::<u64>(), any::<bool>()),
        (gone_from, loss) in (3000..22_000u64, 0.0..0.5),
    ) {
        let trouble = if hangs { Trouble::Hanging } else { Trouble::Failing(1.0) };
        let incident = Incident::drill(Usual { rate: 20.0, ..Usual::default() }, trouble, 15.0);
        let setup = Setup { seed, ..fleet(replicas, Network { loss, gone_from: Some(millis(gone_from)), ..BAD_NETWORK }) };
        let refused = |after| {
            let costs = play(Incident { after, ..incident }, &setup, replicas, at_random(replicas));
            costs.iter().map(|cost| cost.refused).sum::<u64>()
        };
        prop_assert_eq!(refused(15.0), refused(25.0));
    }
}
