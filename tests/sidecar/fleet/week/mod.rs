//! Four replicas go through an ordinary week's operations, in front of a gateway that ignores keys. Two promises must
//! hold together: no payment is sent twice or forgotten, and payments stop only when something was really lost.
//!
//! `WEEK_SEED` sets the seed, `WEEK_ROUNDS` how many times each event happens, and `BREAKERD_BINARY` another build to
//! run. The seed fixes the events and their order, but not how the threads are scheduled.

mod audit;
pub mod clock;
mod deployment;
mod events;
mod flow;
mod gateway;
mod ledger;
mod sentinel;
mod traffic;

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use deployment::{Deployment, Settings};
use events::{Event, Week};
use fastrand::Rng;
use ledger::Ledger;
use sentinel::ValkeyGroup;
use traffic::Traffic;

use crate::support::{SetOnDrop, number_from};

const REPLICAS: usize = 4;
const CALLERS: usize = 10;

#[test]
#[ignore = "needs Valkey and faketime: `.ci/run fleet` runs it"]
fn an_ordinary_week_neither_stops_payments_nor_sends_one_twice() {
    let seed = number_from("WEEK_SEED", 1);
    let rounds = number_from("WEEK_ROUNDS", 1);
    let began = Instant::now();
    let mut dice = Rng::with_seed(seed);
    let events: Vec<_> = (0..rounds).flat_map(|_| Event::round(&mut dice)).collect();

    let ledger = Arc::new(Ledger::new());
    let gateways = [(); 2].map(|()| gateway::start(ledger.clone(), dice.fork()));
    let traffic = Traffic::new(&ledger);
    let valkey = ValkeyGroup::start();
    let settings = Settings::new(valkey.url(), gateways.each_ref().map(|gateway| gateway.url()), &mut dice);
    let mut deployment = Deployment::new(settings, &traffic, &ledger);
    deployment.scale_to(REPLICAS, &mut dice);
    let mut week = Week { ledger: &ledger, traffic: &traffic, valkey, deployment, dice, killed_job: None };

    let has_finished = thread::scope(|scope| {
        let _ends_the_callers = SetOnDrop(&traffic.is_over);
        for _ in 0..CALLERS {
            let dice = week.dice.fork();
            scope.spawn(|| traffic.call_until_over(dice));
        }
        // The first event needs some old orders to put at risk.
        thread::sleep(Duration::from_millis(500));
        // Whatever the order of the events, a replay comes after all of them.
        events.into_iter().chain([Event::Replay]).try_for_each(|event| week.play(event)).is_ok()
    });

    audit::check_no_second_send(&ledger);
    audit::check_doubts_are_listed(&ledger, week.deployment.pods());
    audit::check_little_else_is_listed(&ledger, &week.deployment.pods()[0]);
    audit::check_refusals_are_listed(&ledger, &week.deployment.pods()[0]);
    // A process that is dropped in a failing test prints its log, which would bury the findings.
    week.deployment.remove_all();
    drop(week);
    let counts = audit::Counts::of(&ledger);
    println!("With seed {seed}, in {:.1?}: {counts:#?}", began.elapsed());
    let findings = ledger.findings();
    assert!(findings.is_empty() && has_finished, "with seed {seed}:\n{}", findings.join("\n"));
    counts.assert_enough(rounds as usize);
}
