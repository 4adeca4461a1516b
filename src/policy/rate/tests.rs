use proptest::prelude::*;

use super::*;
use crate::policy::simulation::Network;
use crate::policy::simulation::valkey::FakeValkey;

fn per_second(attempts: u32) -> Rate {
    Rate { attempts: NonZeroU32::new(attempts).unwrap(), per: Duration::from_secs(1) }
}

#[test]
fn a_call_waits_a_second_at_most_and_is_then_told_when_to_come_back() {
    let mut limit = RateLimit::new(per_second(10));
    let tokens: Vec<_> =
        (0..14).map(|_| limit.take(LONGEST_WAIT, Moment::ZERO).map(|token| token.as_millis())).collect();
    assert_eq!(tokens[..4], [Ok(0), Ok(0), Ok(102), Ok(204)]);
    let refusal = Err(Limited { retry_in: Duration::from_millis(1020) });
    assert_eq!(tokens[10..], [Ok(918), refusal, refusal, refusal]);
}

#[test]
fn a_lower_limit_does_not_inherit_a_long_queue() {
    let mut limit = RateLimit::new(per_second(1000));
    while limit.take(LONGEST_WAIT, Moment::ZERO).is_ok() {}
    limit.reconfigure(per_second(1), Moment::ZERO);
    assert!(limit.take(LONGEST_WAIT * 2, LONGEST_WAIT).is_ok());
}

/// Simulates a fleet for a minute. Returns the attempts a second that were asked for and granted in each third of it,
/// and the number of demands published. `load` gives a replica's attempts a second in each third.
fn share(limit: u32, replicas: usize, network: Network, load: impl Fn(usize, u64) -> f64) -> ([(f64, f64); 3], u64) {
    let mut limits: Vec<_> = (0..replicas).map(|_| RateLimit::new(per_second(limit))).collect();
    let (mut valkey, mut rng, mut counts) =
        (FakeValkey::new(network, replicas, 1), fastrand::Rng::with_seed(1), [(0.0, 0.0); 3]);
    for step in 0..6000 {
        let (now, period) = (Duration::from_millis(step * 10), step / 2000);
        for (index, limit) in limits.iter_mut().enumerate() {
            if (step + index as u64).is_multiple_of(25)
                && let Some((_, demands)) = valkey.exchange(index, limit.report(now), now)
            {
                limit.receive_gossip(&demands, replicas, now);
            }
            for _ in 0..(load(index, period) / 100.0 + rng.f64()) as u32 {
                counts[period as usize].0 += 0.05;
                counts[period as usize].1 += limit.take(now + LONGEST_WAIT, now).map_or(0.0, |_| 0.05);
            }
        }
    }
    (counts, valkey.published)
}

#[test]
fn a_fleet_keeps_to_one_limit_under_uneven_and_shifting_load() {
    let network = Network { loss: 0.05, ..Network::default() };
    for (limit, replicas) in [(25, 3), (25, 10), (100, 20), (500, 5)] {
        let all = f64::from(limit) * 2.0;
        let even = |_, _| all / replicas as f64;
        let moving = |index, period| if index as u64 == period { all * 0.9 } else { all * 0.1 / replicas as f64 };
        for (counts, _) in [share(limit, replicas, network, even), share(limit, replicas, network, moving)] {
            // The first third is left out, since it includes the second's worth of attempts that queue up at the start.
            let is_near = |&(_, granted): &(f64, f64)| (granted / f64::from(limit) - 1.0).abs() < 0.1;
            assert!(counts[1..].iter().all(is_near), "{limit}/s on {replicas}: {counts:?}");
        }
    }
}

#[test]
fn the_shares_of_a_fleet_add_up_to_no_more_than_the_limit_in_one_period() {
    for (replicas, each) in [(3, 20), (7, 8), (100, 1)] {
        let mut limit = RateLimit::new(per_second(60));
        limit.receive_gossip(&[], replicas, Moment::ZERO);
        for _ in 0..each {
            assert_eq!(limit.next_free(Moment::ZERO), Moment::ZERO);
            limit.book(Moment::ZERO);
        }
        assert!(limit.next_free(Moment::ZERO) > Duration::from_secs(1));
    }
}

#[test]
fn one_busy_replica_gets_what_the_others_leave() {
    let (counts, _) = share(100, 10, Network::default(), |index, _| if index == 0 { 70.0 } else { 1.0 });
    assert!(counts[1..].iter().all(|(asked, granted)| asked - granted < 0.5), "{counts:?}");
}

#[test]
fn far_below_the_limit_nothing_is_published_or_refused() {
    let (counts, published) = share(1000, 10, Network::default(), |_, _| 10.0);
    assert!(published == 0 && counts.iter().all(|(asked, granted)| asked == granted));
}

#[test]
fn a_replica_that_is_cut_off_keeps_its_last_share() {
    let network = Network { gone_from: Some(Duration::from_secs(10)), ..Network::default() };
    let (counts, _) = share(100, 4, network, |index, _| if index == 0 { 300.0 } else { 20.0 });
    assert!((90.0..110.0).contains(&counts[2].1), "{counts:?}");
}

proptest! {
    #![proptest_config(crate::policy::seeded())]

    #[test]
    fn however_attempts_bunch_up_no_period_holds_more_than_the_limit(
        attempts in 1..100u32,
        per in prop_oneof![Just(100u64), Just(1000), Just(3000), Just(60_000)],
        gaps in prop::collection::vec(prop_oneof![5 => Just(0), 5 => 0..20u64, 1 => 0..3000u64], 1..400),
    ) {
        let per = Duration::from_millis(per);
        let (mut limit, mut now, mut sent) = (RateLimit::new(Rate { per, ..per_second(attempts) }), Moment::ZERO, Vec::new());
        for gap in gaps {
            now += Duration::from_millis(gap);
            let due = limit.next_free(now);
            let recent = sent.iter().filter(|&&at| at + per * 9 / 8 > now).count();
            prop_assert!(due == now || recent >= attempts as usize, "an attempt within the limit had to wait");
            if due <= now + LONGEST_WAIT {
                limit.book(due);
                sent.push(due);
            }
        }
        sent.sort();
        let most = attempts as usize;
        prop_assert!(sent.windows(most + 1).all(|sent| sent[most] - sent[0] > per + ON_TIME));
    }

    #[test]
    fn no_second_holds_more_tokens_than_the_limit_and_its_burst(
        attempts in 1..50u32,
        gaps in prop::collection::vec(prop_oneof![9 => 0..20u64, 1 => 0..3000u64], 1..200),
    ) {
        let (mut limit, mut now, mut tokens) = (RateLimit::new(per_second(attempts)), Moment::ZERO, Vec::new());
        for gap in gaps {
            now += Duration::from_millis(gap);
            tokens.extend(limit.take(now + LONGEST_WAIT, now));
            prop_assert!(tokens.last().is_none_or(|&token| token <= now + LONGEST_WAIT));
        }
        let most = (attempts + attempts / 10 + 1) as usize;
        prop_assert!(tokens.windows(most + 1).all(|tokens| tokens[most] - tokens[0] > Duration::from_millis(999)));
    }
}
