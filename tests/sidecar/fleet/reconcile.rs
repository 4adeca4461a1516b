//! Which replica asks its handler about a doubt, and how often.

use std::time::{Duration, Instant};

use super::relay::{Flow, Relay};
use super::replica::{PATIENT, Replica, config, join_with, payment};
use super::valkey::Valkey;
use crate::reconcile::{answer, deliveries, posts, row, row_with};
use crate::support::*;

/// Starts a replica with a handler of its own, which gives this answer.
fn with_handler(gateway: &Gateway, url: &str, reply: Reply, rest: &str) -> (Sidecar, Gateway) {
    let handler = Gateway::http();
    handler.always(reply);
    let reconcile = format!("[defaults.reconcile]\nurl = '{}'\n{rest}", handler.url());
    (join_with(config(&gateway.url(), url, PATIENT) + &reconcile), handler)
}

pub fn doubt(replica: &Sidecar, gateway: &Gateway, path: &str, order: &str) -> String {
    gateway.once(Reply::status(500));
    assert_eq!(replica.pay(path, order), "500");
    replica.find_doubts(&format!("reference={order}"))[0]["id"].as_str().unwrap().to_owned()
}

#[test]
#[ignore = "needs Valkey: `.ci/run fleet` runs it"]
fn each_doubt_is_asked_about_once_within_the_fleets_rate_limit() {
    let (valkey, gateway) = (Valkey::start(), Gateway::http());
    let fleet = [(); 3].map(|()| with_handler(&gateway, &valkey.url(), answer("made"), "rate_limit = '10/s'"));
    let began = Instant::now();
    for order in 0..30 {
        doubt(&fleet[order % 3].0, &gateway, "/refuse", &order.to_string());
    }
    wait_until("every doubt to be resolved", || fleet.iter().all(|(replica, _)| replica.doubts().is_empty()));
    assert!(began.elapsed() > Duration::from_millis(2000 + 29 * 100));
    assert_eq!(fleet.iter().map(|(_, handler)| posts(handler).len()).sum::<usize>(), 30);
    let records = fleet.each_ref().map(|(replica, _)| replica.find_doubts("state=resolved"));
    assert!(records[0].len() == 30 && records.iter().all(|other| *other == records[0]));
}

#[test]
#[ignore = "needs Valkey: `.ci/run fleet` runs it"]
fn another_replica_takes_over_a_question_and_a_delivery_from_one_that_is_killed() {
    let (valkey, gateway, never) = (Valkey::start(), Gateway::http(), Gate::default());
    let (first, hung) = with_handler(&gateway, &valkey.url(), answer("made").after(&never), "timeout = '5m'");
    let [open, resolved] = ["open", "resolved"].map(|order| doubt(&first, &gateway, "/refuse", order));
    assert_eq!(first.order(&format!("doubts/{resolved}/resolve?as=declined")).status(), 200);
    hung.wait_for_requests(2);
    let (second, handler) = with_handler(&gateway, &valkey.url(), answer("made"), "");
    // A replica whose route leads to another gateway never asks, and the first replica still has the other two.
    let (stranger, strangers_handler) = with_handler(&Gateway::http(), &valkey.url(), answer("declined"), "");
    assert_eq!(posts(&handler).len(), 0);
    assert_eq!(stranger.order(&format!("doubts/{open}/resolve?as=made")).status(), 409);

    drop(first);
    assert_eq!(row_with(&second, &open, "/resolution")["resolution"]["outcome"], "made");
    wait_until("the delivery to be known everywhere", || {
        row(&stranger, &resolved)["last_check"]["result"] == "delivered"
    });
    assert_eq!((deliveries(&handler), posts(&strangers_handler).len()), (vec!["resolved declined".to_owned()], 0));
}

#[test]
#[ignore = "needs Valkey: `.ci/run fleet` runs it"]
fn a_replica_whose_handler_is_dead_leaves_the_questions_to_the_others() {
    let (valkey, gateway) = (Valkey::start(), Gateway::http());
    let (broken, dead) = with_handler(&gateway, &valkey.url(), Reply::default().reset(), "");
    let first = doubt(&broken, &gateway, "/refuse", "first");
    row_with(&broken, &first, "/last_check");
    let (_healthy, _handler) = with_handler(&gateway, &valkey.url(), answer("made"), "");
    for order in 0..5 {
        doubt(&broken, &gateway, "/refuse", &order.to_string());
    }
    wait_until("every doubt to be resolved", || broken.doubts().is_empty());
    assert!(posts(&dead).len() <= 2, "{:?}", posts(&dead));
}

#[test]
#[ignore = "needs Valkey: `.ci/run fleet` runs it"]
fn not_made_is_not_believed_after_an_attempt_on_another_replica() {
    let (valkey, gateway, looking, running) = (Valkey::start(), Gateway::http(), Gate::default(), Gate::default());
    let (asker, handler) =
        with_handler(&gateway, &valkey.url(), answer("not_made").after(&looking), "not_made_after = '1s'");
    let other = join_with(config(&gateway.url(), &valkey.url(), PATIENT));
    let ids = ["paid", "lost", "running", "left"].map(|order| doubt(&other, &gateway, "/relay", order));
    handler.wait_for_requests(4);
    gateway.in_turn([Reply::status(200), Reply::status(500), Reply::status(200).after(&running)]);
    assert_eq!([other.pay("/relay", "paid"), other.pay("/relay", "lost")], ["200", "500"]);
    let _caller = other.begin(payment("/relay", "running"));
    gateway.wait_for_requests(7);
    looking.open();
    for id in &ids[..3] {
        assert_eq!(row_with(&other, id, "/last_check")["last_check"]["result"], "not_made_too_early");
    }
    wait_until("the one delivery", || deliveries(&handler) == ["left not_made"]);
    assert_mentions(asker.order(&format!("doubts/{}/resolve?as=not_made", ids[0])).text(), &["2xx"]);
}

#[test]
#[ignore = "needs Valkey: `.ci/run fleet` runs it"]
fn a_replica_that_is_cut_off_asks_about_its_new_doubts_but_believes_no_not_made() {
    let (valkey, gateway) = (Valkey::start(), Gateway::http());
    let relay = Relay::to(valkey.address);
    let (replica, handler) = with_handler(&gateway, &relay.url(), Reply::default(), "not_made_after = '1ms'");
    handler.on_request(|question| answer(if question.json()["reference"] == "made" { "made" } else { "not_made" }));
    let other = join_with(config(&gateway.url(), &valkey.url(), PATIENT));
    relay.set(Flow::Broken);
    replica.wait_until_connected(false);
    let [made, missing] = ["made", "missing"].map(|order| doubt(&replica, &gateway, "/relay", order));
    row_with(&replica, &made, "/resolution");
    assert_eq!(row_with(&replica, &missing, "/last_check")["last_check"]["result"], "not_made_too_early");

    relay.set(Flow::Open);
    wait_until("the delivery", || deliveries(&handler) == ["missing not_made"]);
    assert_eq!(row(&other, &made)["resolution"]["by"], "reconcile");
}
