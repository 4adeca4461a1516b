//! The connections to a gateway.

use std::time::Duration;

use super::*;

#[test]
fn calls_that_start_together_share_one_connection_and_end_in_any_order() {
    let (gateway, sidecar, caller) = start(NO_SPARES);
    let calls: Vec<_> = (0..50).map(|number| caller.charge(&format!("/{number}"), &[])).collect();
    let served: Vec<_> = calls.iter().map(|_| gateway.next_whole()).collect();
    served.iter().rev().for_each(|stream| stream.answer(200, &[], stream.head().target()));
    for (number, call) in calls.iter().enumerate() {
        assert_eq!(call.whole().text(), format!("/{number}"));
    }
    assert_eq!((gateway.connections().len(), sidecar.metric("breakerd_upstream_connections")), (1, 1.0));
}

#[test]
fn at_the_gateways_limit_another_connection_is_opened_and_then_used_again() {
    for (limit, connections) in [(1, 6), (2, 3)] {
        let (gateway, sidecar, caller) = start(NO_SPARES);
        gateway.announce(Setting::MaxStreams, limit);
        for round in 1..4 {
            let calls = [(); 6].map(|()| caller.charge("/", &[]));
            let served = [(); 6].map(|()| gateway.next_whole());
            served.iter().for_each(|stream| stream.answer(201, &[], ""));
            calls.iter().for_each(|call| assert_eq!(call.whole().status(), 201));
            wait_for_counts(&sidecar, "gateway", [6 * round, 0, 0, 0]);
            assert_eq!(gateway.connections().len(), connections);
        }
    }
}

#[test]
fn a_limit_that_is_lowered_later_is_kept_too() {
    let (gateway, _sidecar, caller) = start(NO_SPARES);
    let first = in_flight(&caller, &gateway, "/");
    first.1.connection.change(Setting::MaxStreams, 1);
    first.1.connection.ping();
    approve(in_flight(&caller, &gateway, "/"));
    assert_eq!(gateway.connections().len(), 2);
    approve(first);
}

#[test]
fn an_idle_connection_that_goes_away_or_closes_costs_no_call() {
    let (gateway, sidecar, caller) = start(&[NO_SPARES, "[defaults.retry]\nmax_attempts = 1"].concat());
    let endings: [fn(&Connection); 3] = [
        |connection| connection.go_away(ANY_STREAM, Reason::NO_ERROR),
        |connection| connection.go_away(1, Reason::ENHANCE_YOUR_CALM),
        Connection::close,
    ];
    for end in endings {
        let connection = round_trip(&caller, &gateway);
        end(&connection);
        wait_until("the connection to close", || connection.is_closed());
    }
    round_trip(&caller, &gateway);
    wait_for_counts(&sidecar, "gateway", [4, 0, 0, 0]);
    sidecar.wait_for_metric("breakerd_upstream_connections", 1);
}

#[test]
fn a_connection_that_has_gone_silent_takes_no_more_calls() {
    let (gateway, _sidecar, caller) = start(&[NO_SPARES, HASTY].concat());
    let patient = in_flight(&caller, &gateway, "/");
    let connection = patient.1.connection.clone();
    let frozen = connection.freeze();
    assert_error(&caller.post("/hasty"), "timeout", Some("hasty"));
    round_trip(&caller, &gateway);
    assert_eq!(gateway.connections().len(), 2);
    drop(frozen);
    approve(patient);
    wait_until("the retired connection to close", || connection.is_closed());
}

#[test]
fn a_stream_that_times_out_is_cancelled_and_its_siblings_go_on() {
    let (gateway, _sidecar, caller) = start(HASTY);
    let sibling = in_flight(&caller, &gateway, "/");
    let (call, served) = in_flight(&caller, &gateway, "/hasty");
    assert_error(&call.whole(), "timeout", Some("hasty"));
    assert_eq!(served.wait_for_reset(), Some(Reason::CANCEL));
    served.answer(200, &[], "too late");
    approve(sibling);
}

#[test]
fn an_old_connection_takes_no_new_stream_and_closes_after_its_last() {
    let (gateway, _sidecar, caller) = start("max_connection_age = '300ms'");
    let long = in_flight(&caller, &gateway, "/");
    let old = long.1.connection.clone();
    std::thread::sleep(Duration::from_millis(300));
    wait_until("a new connection", || {
        round_trip(&caller, &gateway);
        gateway.connections().len() > 1
    });
    assert!(!old.is_closed());
    approve(long);
    wait_until("the old connection to close", || old.is_closed());
}

#[test]
fn only_a_connection_with_no_stream_is_idle_and_none_is_pinged() {
    let (gateway, sidecar, caller) = start("idle_timeout = '200ms'");
    gateway.announce(Setting::MaxStreams, 1);
    let long = in_flight(&caller, &gateway, "/");
    let (busy, idle) = (long.1.connection.clone(), round_trip(&caller, &gateway));
    wait_until("the idle connection to close", || idle.is_closed());
    approve(long);
    sidecar.wait_for_metric("breakerd_upstream_connections", 0);
    assert_eq!((busy.pings_received(), idle.pings_received()), (0, 0));
}

#[test]
fn calls_with_many_short_headers_share_one_connection() {
    let (gateway, _sidecar, caller) = start(NO_SPARES);
    let headers: Vec<_> = (0..80).map(|number| format!("x-field-{number}: {}", "v".repeat(30))).collect();
    let headers: Vec<_> = headers.iter().map(String::as_str).collect();
    for _ in 0..3 {
        approve((caller.charge("/", &headers), gateway.next_whole()));
    }
    assert_eq!(gateway.connections().len(), 1);
}
