//! A day in production, in which nobody resolves anything by hand.
//!
//! A queue redelivers orders to three replicas, through a hang, an outage, a lagging search and late commits, while
//! replicas and the reconcile handler are killed. At the end, the service's orders must equal the gateway's ledger.
//!
//! `DAY_SEED` sets the seed, and `BREAKERD_BINARY` another build to run. The seed fixes the orders, the order of the
//! incidents and which replicas die, but not which calls the gateway strikes or how the threads are scheduled.

mod audit;
mod handler;
mod incidents;
mod replicas;
mod service;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use audit::{Audit, Problem};
use fastrand::Rng;
use handler::Handler;
use incidents::{Day, Kills, LONGEST_HIDDEN};
use replicas::Replicas;
use serde_json::json;
use service::Service;

use crate::simulate::Simulator;
use crate::support::{SetOnDrop, number_from};

const CONSUMERS: usize = 16;
const SAFE_WAIT: Duration = LONGEST_HIDDEN.saturating_add(Duration::from_secs(2));
/// Only a failing run waits this long. It allows for a doubt whose pauses between questions have grown to 40 s.
const WIND_DOWN_LIMIT: Duration = Duration::from_secs(90);

#[derive(Clone, Copy)]
struct Setup {
    /// If the gateway ignores keys, the route has `repeats = "refuse"`.
    honours_keys: bool,
    not_made_after: Duration,
}

#[test]
#[ignore = "needs Valkey and Python: `.ci/run fleet` runs it"]
fn every_doubt_ends_by_itself_at_a_gateway_that_honours_keys() {
    assert_clean(&play(Setup { honours_keys: true, not_made_after: SAFE_WAIT }));
}

#[test]
#[ignore = "needs Valkey and Python: `.ci/run fleet` runs it"]
fn every_doubt_ends_by_itself_at_a_gateway_that_ignores_keys() {
    assert_clean(&play(Setup { honours_keys: false, not_made_after: SAFE_WAIT }));
}

#[test]
#[ignore = "needs Valkey and Python: `.ci/run fleet` runs it"]
fn the_audit_finds_a_double_charge_if_not_made_is_believed_at_once() {
    let audit = play(Setup { honours_keys: false, not_made_after: Duration::from_millis(1) });
    let charged_twice = audit.findings.iter().filter(|(problem, _)| *problem == Problem::ChargedTwice).count();
    println!("{charged_twice} orders were charged twice.");
    assert!(charged_twice > 0);
}

fn play(setup: Setup) -> Audit {
    let seed = number_from("DAY_SEED", 1);
    println!("The seed is {seed}.");
    let mut dice = Rng::with_seed(seed);
    let simulator = Simulator::start();
    let service = Arc::new(Service::new());
    let handler = Handler::new(simulator.address, service.clone());
    let replicas = Replicas::start(setup, simulator.address, &handler.url());
    let addresses = replicas.addresses();
    let honours_keys = setup.honours_keys;
    let mut day = Day { honours_keys, simulator, service: &service, handler, replicas, kills: Kills::default() };
    day.set_faults(json!({}));

    thread::scope(|scope| {
        let _ends_the_service = SetOnDrop(&service.is_over);
        let orders_dice = dice.fork();
        scope.spawn(|| service.take_orders(orders_dice));
        for _ in 0..CONSUMERS {
            let dice = dice.fork();
            scope.spawn(|| service.consume(&addresses, dice));
        }
        day.play(&mut dice);
        day.wind_down(WIND_DOWN_LIMIT);
    });

    // The processes end with this function, because in a failing test their logs would bury the findings.
    let audit = Audit::of(&day);
    println!("{:#?}", audit.events);
    audit
}

#[track_caller]
fn assert_clean(audit: &Audit) {
    let first: Vec<_> = audit.findings.iter().take(10).map(|(problem, order)| format!("{problem:?} {order}")).collect();
    assert!(first.is_empty(), "the audit has {} findings:\n{}", audit.findings.len(), first.join("\n"));
    let missing: Vec<_> = audit.events.iter().filter(|(_, count)| **count == 0).map(|(event, _)| event).collect();
    assert!(missing.is_empty(), "the day was too easy, because it had none of these: {missing:?}");
}
