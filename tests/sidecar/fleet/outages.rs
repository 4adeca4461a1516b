//! Valkey is away, and has lost nothing.

use super::relay::{Flow, Relay};
use super::replica::{PATIENT, Replica, join, start};
use super::valkey::Valkey;
use crate::support::{Gateway, Port, Reply, Sidecar, Signal, wait_until};

#[test]
#[ignore = "needs Valkey: `.ci/run fleet` runs it"]
fn a_replica_starts_without_valkey_and_catches_up() {
    let (valkey, gateway) = (Valkey::start(), Gateway::http());
    let (relay, other) = (Relay::to(valkey.address), join(&gateway, &valkey.url()));
    relay.set(Flow::Broken);
    let alone = start(&gateway, &relay.url(), PATIENT);
    gateway.once(Reply::status(500));
    assert_eq!([alone.pay("/relay", "a"), alone.pay("/relay", "b")], ["500", "200"]);
    assert_eq!(alone.metric("breakerd_fleet_connected"), 0.0);

    relay.set(Flow::Open);
    alone.wait_until_sure();
    assert_eq!(["a", "b"].map(|key| other.pay("/down", key)), ["sent_before"; 2]);
    assert_eq!((other.doubts().len(), other.doubts()), (1, alone.doubts()));
}

#[test]
#[ignore = "needs Valkey: `.ci/run fleet` runs it"]
fn a_frozen_full_or_read_only_valkey_stops_only_routes_that_refuse_repeats() {
    let (valkey, gateway, no_primary) = (Valkey::start(), Gateway::http(), Port::reserve());
    let replica = start(&gateway, &valkey.url(), "timeout = '1s'");
    let follow = format!("REPLICAOF 127.0.0.1 {}", no_primary.address.port());
    let switch = |fault, is_on| match (fault, is_on) {
        ("frozen", true) => valkey.process().freeze(),
        ("frozen", false) => valkey.process().signal(Signal::CONT),
        ("full", _) => valkey.run(&format!("CONFIG SET maxmemory {}", u8::from(is_on))),
        (_, true) => valkey.run(&follow),
        (_, false) => valkey.run("REPLICAOF NO ONE"),
    };
    replica.wait_until_sure();
    for fault in ["frozen", "full", "read-only"] {
        switch(fault, true);
        assert_eq!([replica.pay("/refuse", fault), replica.pay("/down", "new")], ["key_unchecked"; 2], "{fault}");
        // If each waited for Valkey, these would take twice the test's patience.
        let mut payments = 0..40;
        wait_until("payments that don't wait", || {
            assert_eq!(replica.pay("/relay", "goes on"), "200", "{fault}");
            payments.next().is_none()
        });
        assert_eq!(replica.run(&["health"]).code, Some(0), "{fault}");
        switch(fault, false);
        replica.wait_until_sure();
        assert_eq!(replica.pay("/refuse", fault), "200", "{fault}");
    }
}

#[test]
#[ignore = "needs Valkey: `.ci/run fleet` runs it"]
fn while_a_replica_is_cut_off_a_missing_key_proves_nothing() {
    let (valkey, gateway) = (Valkey::start(), Gateway::http());
    let (relay, other) = (Relay::to(valkey.address), join(&gateway, &valkey.url()));
    let cut_off = join(&gateway, &relay.url());
    relay.set(Flow::Broken);
    assert_eq!([cut_off.pay("/relay", "a"), cut_off.pay("/refuse", "b")], ["200", "key_unchecked"]);
    wait_until("the other to notice", || other.journal()["gap"] == true);
    assert_eq!([other.pay("/down", "a"), other.pay("/refuse", "b")], ["key_unchecked", "200"]);

    let told = other.run(&["accept-gap", "--dry-run"]).stdout;
    assert!(told.contains("gone silent") && !told.contains("period twice"), "{told}");

    // Only its disk has the key now.
    let disk = cut_off.end(Signal::KILL);
    relay.set(Flow::Open);
    let _back = Sidecar::start_in(disk);
    other.wait_until_sure();
    assert_eq!([other.pay("/down", "a"), other.pay("/down", "c")], ["sent_before", "connect_failed"]);
}

#[test]
#[ignore = "needs Valkey: `.ci/run fleet` runs it"]
fn a_heartbeat_that_comes_late_does_not_vouch_for_what_was_sent_meanwhile() {
    let (valkey, gateway) = (Valkey::start(), Gateway::http());
    let (relay, other) = (Relay::to(valkey.address), join(&gateway, &valkey.url()));
    let cut_off = start(&gateway, &relay.url(), "timeout = '1s'");
    cut_off.wait_until_sure();
    relay.set(Flow::Stalled);
    cut_off.wait_until_connected(false);
    assert_eq!(cut_off.pay("/relay", "a"), "200");

    relay.set(Flow::OneWay);
    wait_until("the heartbeat", || {
        let fleet = other.admin("/internal/fleet").json();
        fleet["replicas"].as_array().unwrap().iter().all(|replica| replica["last_heard_ms"].as_u64() < Some(900))
    });
    assert_eq!(other.pay("/down", "a"), "key_unchecked");
}

#[test]
#[ignore = "needs Valkey: `.ci/run fleet` runs it"]
fn a_replica_that_worked_alone_after_its_goodbye_is_out_of_touch_until_it_has_caught_up() {
    let (valkey, gateway) = (Valkey::start(), Gateway::http());
    let (relay, other) = (Relay::to(valkey.address), join(&gateway, &valkey.url()));
    let disk = join(&gateway, &relay.url()).end(Signal::INT);
    relay.set(Flow::Broken);
    let alone = Sidecar::start_in(disk);
    // More than one exchange takes.
    (0..100).for_each(|key| assert_eq!(alone.pay("/relay", &key.to_string()), "200"));

    relay.open_until("\r\nbegin\r\n");
    wait_until("it to join", || other.admin("/internal/fleet").json()["replicas"].as_array().unwrap().len() == 2);
    assert_eq!(other.pay("/down", "99"), "key_unchecked");
    relay.set(Flow::Open);
    wait_until("it to catch up", || other.pay("/down", "99") == "sent_before");
}
