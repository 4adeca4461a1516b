//! With a healthy Valkey, it makes no difference which replica a call reaches.

use super::relay::{Flow, Relay};
use super::replica::{PATIENT, Replica, config, join, pair, payment, start};
use super::valkey::Valkey;
use crate::support::{Gate, Gateway, Reply, Sidecar, Signal, request, wait_for, wait_until};

#[test]
#[ignore = "needs Valkey: `.ci/run fleet` runs it"]
fn every_replica_knows_the_same_keys_and_doubts() {
    let (_valkey, gateway, one, other) = pair();
    gateway.in_turn([200, 201, 500, 500, 429].map(Reply::status));
    let writes = [("/relay", "a"), ("/refuse", "b"), ("/relay", "c"), ("/refuse", "d"), ("/refuse", "e")];
    assert_eq!(writes.map(|(path, key)| one.pay(path, key)), ["200", "201", "500", "500", "429"]);

    for replica in [&one, &other] {
        assert_eq!(["a", "b", "c", "d"].map(|key| replica.pay("/down", key)), ["sent_before"; 4]);
        assert_eq!(replica.pay("/down", "never sent"), "connect_failed");
        assert_eq!(["b", "d"].map(|key| replica.pay("/refuse", key)), ["duplicate"; 2]);
    }
    for key in ["b", "d"] {
        assert_eq!(one.call(payment("/refuse", key)).json(), other.call(payment("/refuse", key)).json());
    }
    assert_eq!((other.doubts().len(), other.doubts()), (2, one.doubts()));
    assert_eq!(other.pay("/refuse", "e"), "200");
    gateway.once(Reply::new(200, &["Idempotent-Replayed: true"], ""));
    assert_eq!(other.pay("/relay", "c"), "200");
    wait_until("the final answer to resolve its doubt", || one.doubts().len() == 1);
}

#[test]
#[ignore = "needs Valkey: `.ci/run fleet` runs it"]
fn resolving_on_one_replica_frees_the_key_on_all_at_once() {
    let (_valkey, gateway, one, other) = pair();
    for (key, verdict, repeat) in [("a", "not-made", "200"), ("b", "made", "duplicate")] {
        gateway.once(Reply::status(500));
        assert_eq!(one.pay("/refuse", key), "500");
        let resolved = other.run(&["resolve", other.doubts()[0]["id"].as_str().unwrap(), "--as", verdict, "--force"]);
        assert_eq!(resolved.code, Some(0), "{resolved:?}");
        assert_eq!(one.pay("/refuse", key), repeat);
        assert_eq!(one.doubts().len(), 0);
    }
}

#[test]
#[ignore = "needs Valkey: `.ci/run fleet` runs it"]
fn a_replica_that_is_gone_for_good_leaves_its_keys_and_doubts() {
    let ((valkey, gateway, one, other), gate) = (pair(), Gate::default());
    gateway.once(Reply::status(200).after(&gate));
    let _caller = one.begin(payment("/refuse", "a"));
    gateway.wait_for_requests(1);
    drop(one);

    assert_eq!(other.pay("/refuse", "a"), "duplicate");
    let doubt = wait_for("the doubt", || other.doubts().pop());
    assert_eq!((&doubt["cause"], &doubt["reference"]), (&"replica_lost".into(), &"a".into()));
    // It may be sending still, but not on a route that refuses repeats.
    assert_eq!([other.pay("/down", "b"), other.pay("/refuse", "c")], ["key_unchecked", "200"]);
    assert_eq!(other.run(&["accept-gap"]).code, Some(0));
    assert_eq!(other.pay("/down", "b"), "connect_failed");

    let newcomer = join(&gateway, &valkey.url());
    assert_eq!(newcomer.doubts(), [doubt]);
    assert_eq!([newcomer.pay("/refuse", "a"), newcomer.pay("/down", "a")], ["duplicate", "sent_before"]);
}

#[test]
#[ignore = "needs Valkey: `.ci/run fleet` runs it"]
fn a_rolling_deploy_leaves_no_gap_and_sends_no_key_again() {
    let (valkey, gateway) = (Valkey::start(), Gateway::http());
    let (relay, stays) = (Relay::to(valkey.address), join(&gateway, &valkey.url()));
    let mut rolled = join(&gateway, &relay.url());
    relay.record();
    for (round, keeps_disk) in [true, false, true, false].into_iter().enumerate() {
        let key = round.to_string();
        assert_eq!(rolled.pay("/refuse", &key), "200");
        let disk = rolled.end(Signal::INT);
        assert_eq!(stays.admin("/internal/fleet").json()["replicas"].as_array().unwrap().len(), 1);
        rolled = if keeps_disk { Sidecar::start_in(disk) } else { start(&gateway, &relay.url(), PATIENT) };
        for replica in [&stays, &rolled] {
            assert_eq!([replica.pay("/refuse", &key), replica.pay("/down", "new")], ["duplicate", "connect_failed"]);
        }
    }
    assert!(!relay.recorded().contains("\r\nrestore_keys\r\n"));
}

#[test]
#[ignore = "needs Valkey: `.ci/run fleet` runs it"]
fn fleets_and_upstreams_stay_apart_and_a_reload_moves_a_replica() {
    let (valkey, live, sandbox) = (Valkey::start(), Gateway::http(), Gateway::http());
    let (one, elsewhere) = (join(&live, &valkey.url()), join(&sandbox, &valkey.url()));
    let stranger = start(&live, &valkey.url(), &format!("{PATIENT}\nname = 'other'"));
    stranger.wait_until_sure();
    live.once(Reply::status(500));
    assert_eq!([one.pay("/refuse", "a"), one.pay("/refuse", "b")], ["500", "200"]);
    assert_eq!(one.control("refuse/force-open", &[]).status(), 200);
    assert_eq!((stranger.doubts().len(), elsewhere.doubts().len()), (0, 1));
    assert_eq!([stranger.pay("/down", "a"), elsewhere.pay("/refuse", "e")], ["connect_failed", "200"]);
    assert_eq!(stranger.pay("/refuse", "c"), "200");

    assert!(stranger.reload(&config(&live.url(), &valkey.url(), PATIENT)));
    stranger.wait_until_sure();
    assert_eq!([stranger.pay("/refuse", "b"), one.pay("/refuse", "c")], ["duplicate"; 2]);
    assert_eq!(stranger.pay("/refuse", "d"), "circuit_open");

    assert!(stranger.reload(&config(&live.url(), "", "")));
    assert_eq!(stranger.journal()["fleet_connected"], serde_json::Value::Null);
    assert_eq!(one.admin("/internal/fleet").json()["replicas"].as_array().unwrap().len(), 2);
}

#[test]
#[ignore = "needs Valkey: `.ci/run fleet` runs it"]
fn a_replica_stays_a_member_while_a_reload_changes_its_way_to_valkey() {
    let (valkey, gateway, one, other) = pair();
    let (relay, gate) = (Relay::to(valkey.address), Gate::default());
    gateway.once(Reply::status(200).after(&gate));
    let mut caller = one.begin(payment("/relay", "a"));
    gateway.wait_for_requests(1);
    relay.set(Flow::Broken);
    assert!(one.reload(&config(&gateway.url(), &relay.url(), PATIENT)));
    assert_eq!(one.pay("/relay", "b"), "200");
    wait_until("the other to miss it", || other.journal()["gap"] == true);
    assert_eq!(other.pay("/down", "b"), "key_unchecked");

    relay.set(Flow::Open);
    gate.open();
    assert_eq!(caller.answer().status(), 200);
    one.wait_until_sure();
    other.wait_until_sure();
    assert_eq!(["a", "b", "c"].map(|key| other.pay("/down", key)), ["sent_before", "sent_before", "connect_failed"]);
    wait_until("no doubt to be left", || other.doubts().is_empty());
}

#[test]
#[ignore = "needs Valkey: `.ci/run fleet` runs it"]
fn a_write_waits_for_one_exchange_and_valkey_sees_no_card_number() {
    const CARD: &str = "4000123456789017";
    let (valkey, gateway, gate) = (Valkey::start(), Gateway::http(), Gate::default());
    let relay = Relay::to(valkey.address);
    let replica = join(&gateway, &relay.url());
    gateway.always(Reply::new(500, &[&format!("Card: {CARD}")], CARD).after(&gate));
    let headers = ["Idempotency-Key", "Authorization", "Cookie", "Card"].map(|name| format!("{name}: {CARD}"));
    let headers = headers.each_ref().map(String::as_str);
    let mut callers = Vec::new();
    for path in ["relay", "refuse"] {
        relay.record();
        relay.set(Flow::Stalled);
        callers.push(replica.begin(request(&format!("POST /{path}/{CARD}?card={CARD}"), &headers, CARD)));
        wait_until("the exchange", || relay.recorded().contains("\r\nbegin\r\n"));
        assert_eq!(gateway.requests().len(), callers.len() - 1);
        relay.set(Flow::Open);
        gateway.wait_for_requests(callers.len());
        let sent = relay.recorded();
        assert_eq!(sent.split("EVALSHA").filter(|exchange| exchange.contains(r#""keys":"#)).count(), 1, "{sent}");
        assert!(!sent.contains(CARD), "{sent}");
    }
    gate.open();
    assert!(callers.iter_mut().all(|caller| caller.answer().status() == 500));
    valkey.run::<()>("FLUSHALL");
    wait_until("the restore", || relay.recorded().contains("\r\nrestored\r\n"));
    assert!(relay.recorded().contains("\r\nrestore_doubt\r\n") && !relay.recorded().contains(CARD));
}
