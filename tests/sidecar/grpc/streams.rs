//! Streams that last, fall silent or are cancelled.

use std::thread::sleep;
use std::time::{Duration, Instant};

use super::*;

#[test]
fn a_stream_that_is_alive_in_either_direction_outlasts_the_timeout_and_is_no_stall() {
    let (gateway, sidecar, caller) = start("[defaults]\ntimeout = '3s'");
    (0..40).for_each(|_| unary(&caller, &gateway, PAY, &[], 0));
    // An upload has had no answer at all, which is how a hung call looks too.
    let uploads = [(); 10].map(|()| (open(&caller, PAY, &[]), gateway.next()));
    let downloads = [(); 10].map(|()| flowing(&caller, &gateway, PAY));
    let began = Instant::now();
    while began.elapsed() < Duration::from_secs(5) {
        uploads.iter().for_each(|(call, served)| pass(call, served, "up"));
        downloads.iter().for_each(|(call, served)| pass(served, call, "down"));
        sleep(Duration::from_millis(50));
    }
    let route = sidecar.route("gateway");
    assert!(route["state"] == "closed" && route["silent"] == false, "{route}");
    unary(&caller, &gateway, PAY, &[], 0);
    uploads.iter().for_each(|(_, served)| respond(served));
    uploads.into_iter().chain(downloads).for_each(finish);
    wait_for_counts(&sidecar, "gateway", [61, 0, 0, 0]);
    assert_eq!(sidecar.metric("breakerd_waited_total{route=\"gateway\"}"), 0.0);
}

#[test]
fn unary_calls_that_hang_are_a_stall() {
    let (gateway, sidecar, caller) = start("[defaults]\ntimeout = '10m'\nbreaker.cooldown = '10m'");
    (0..40).for_each(|_| unary(&caller, &gateway, PAY, &[], 0));
    let mut calls = Vec::new();
    wait_until("the circuit to open", || {
        calls.push(begin(&caller, PAY, &[]));
        sleep(Duration::from_millis(200));
        sidecar.route("gateway")["state"] == "open"
    });
    assert_grpc_error(&begin(&caller, PAY, &[]), "circuit_open");
}

#[test]
fn a_silence_is_the_gateways_fault_only_once_the_caller_has_finished() {
    let (gateway, sidecar, caller) = start(HASTY);
    unary(&caller, &gateway, PAY, &[], 0);
    let (finished, first) = (begin(&caller, PAY_HASTILY, &[]), gateway.next_whole());
    respond(&first);
    first.send(framed("only"));
    let (unfinished, second) = (open(&caller, PAY_HASTILY, &[]), gateway.next());
    for (call, served) in [(finished, first), (unfinished, second)] {
        assert_ends_in(&call, "timeout");
        assert_eq!(served.wait_for_reset(), Some(Reason::CANCEL));
    }
    wait_for_counts(&sidecar, "hasty", [0, 1, 1, 0]);
    doubts(&sidecar, 2);
}

#[test]
fn a_gateway_that_stops_reading_an_upload_is_at_fault() {
    let (gateway, sidecar, caller) = start(HASTY);
    unary(&caller, &gateway, PAY, &[], 0);
    let (call, _unread) = (open(&caller, PAY_HASTILY, &[]), gateway.next());
    assert!(!call.send(framed(noise(2 << 20))));
    assert_grpc_error(&call, "timeout");
    wait_for_counts(&sidecar, "hasty", [0, 1, 0, 0]);
}

#[test]
fn a_slow_reader_is_not_taken_for_a_silent_gateway() {
    let (gateway, sidecar, caller) = start("[defaults]\ntimeout = '2s'");
    let (call, served, data) = (begin(&caller, PAY, &[]), gateway.next_whole(), framed(noise(1 << 20)));
    respond(&served);
    std::thread::scope(|scope| {
        scope.spawn(|| served.send(&data).then(|| end(&served, 0)));
        sleep(Duration::from_secs(3));
        let answer = call.whole();
        assert!(answer.body == data && status(&answer) == Some(0), "{answer:?}");
    });
    wait_for_counts(&sidecar, "gateway", [1, 0, 0, 0]);
}

#[test]
fn a_cancellation_is_passed_on_at_any_point_and_leaves_the_siblings_alone() {
    let (gateway, sidecar, caller) = start(&[NO_SPARES, OPENS_AT_ONCE].concat());
    let sibling = flowing(&caller, &gateway, PAY);
    let cancelled = [
        (open(&caller, PAY, &[]), gateway.next()),
        (begin(&caller, PAY, &[]), gateway.next_whole()),
        (begin(&caller, PAY, &["grpc-timeout: 1H"]), gateway.next_whole()),
        flowing(&caller, &gateway, PAY),
    ];
    for (call, served) in &cancelled {
        call.reset(Reason::CANCEL);
        assert_eq!(served.wait_for_reset(), Some(Reason::CANCEL));
        pass(&sibling.0, &sibling.1, "still here");
    }
    assert!(!cancelled[0].1.rest().whole, "a request that was cancelled looked whole");
    finish(sibling);
    access_log(&sidecar, 5);
    assert_eq!((sidecar.counts("gateway")[1], gateway.connections().len()), (0, 1));
    assert!(doubts(&sidecar, 4).iter().all(|doubt| doubt["cause"] == "caller_left"));
}

#[test]
fn an_upload_whose_caller_has_gone_never_looks_whole() {
    let (gateway, sidecar, caller) = start("");
    let endings: [fn(&Stream); 2] = [|call| call.reset(Reason::NO_ERROR), |call| call.connection.close()];
    for end in endings {
        let (call, served) = (open(&caller, PAY, &[]), gateway.next());
        pass(&call, &served, "one of two");
        end(&call);
        assert!(served.wait_for_reset().is_some() && !served.rest().whole);
    }
    doubts(&sidecar, 2);
}

/// Otherwise a hung gateway would never be judged, where callers have shorter deadlines than `timeout`.
#[test]
fn a_call_that_is_cancelled_at_its_deadline_runs_on_and_counts() {
    let (gateway, sidecar, caller) = start("");
    let (call, served) = (begin(&caller, PAY, &["grpc-timeout: 500m"]), gateway.next_whole());
    sleep(Duration::from_millis(500));
    call.reset(Reason::CANCEL);
    unary(&caller, &gateway, PAY, &[], 0);
    assert!(!served.was_reset());
    answer_trailers_only(&served, 4);
    wait_for_counts(&sidecar, "gateway", [1, 1, 0, 0]);
}

#[test]
fn a_stream_flows_on_through_a_reload_an_open_circuit_a_goaway_and_a_stop() {
    let ((gateway, sidecar, caller), other) = (start(""), Http2Gateway::http());
    let (call, served) = flowing(&caller, &gateway, PAY);
    let still_flows = || {
        pass(&call, &served, "up");
        pass(&served, &call, "down");
    };
    assert!(sidecar.reload(&config(&other, "")));
    still_flows();
    assert_eq!(sidecar.control("gateway/force-open", &[]).status(), 200);
    still_flows();
    served.connection.go_away(served.id, Reason::NO_ERROR);
    still_flows();
    sidecar.process.signal(Signal::TERM);
    wait_until("a GOAWAY", || caller.goaway().is_some());
    still_flows();
    finish((call, served));
    let end = sidecar.process.finish();
    assert!(end.code == Some(0) && !end.stderr.contains("reconcile"), "{end:?}");
}

#[test]
fn an_endless_stream_holds_up_a_stop_only_for_the_timeout() {
    let (gateway, sidecar, caller) = start("[defaults]\ntimeout = '2s'");
    let (call, served) = flowing(&caller, &gateway, PAY);
    sidecar.process.signal(Signal::TERM);
    wait_until("the exit", || {
        served.send(framed("more"));
        sidecar.process.has_ended()
    });
    assert!(status(&call.rest()).is_none_or(|code| code == 2 || code == 4) && !call.was_refused());
    assert_mentions(&sidecar.process.finish().stderr, &["reconcile"]);
}

/// The `h2` crate ends a connection after 1,024 frames on streams that it has reset and forgotten.
#[test]
fn thousands_of_messages_that_cross_the_end_of_their_calls_leave_the_siblings_alone() {
    let (gateway, _sidecar, caller) = start("");
    let sibling = flowing(&caller, &gateway, PAY);
    gateway.on_stream(|served| answer_trailers_only(&served, 3));
    for _ in 0..15 {
        let calls = [(); 200].map(|()| open(&caller, PAY, &[]));
        calls.iter().for_each(|call| assert!(call.wait_for_reset().is_some(), "{:?}", caller.goaway()));
        calls.iter().for_each(|call| call.send_regardless("on its way already"));
    }
    finish(sibling);
}

#[test]
fn thousands_of_answers_that_cross_their_cancellations_leave_the_siblings_alone() {
    let (gateway, _sidecar, caller) = start("");
    let sibling = flowing(&caller, &gateway, PAY);
    for _ in 0..15 {
        let calls = [(); 200].map(|()| open(&caller, PAY, &[]));
        let served = [(); 200].map(|()| gateway.next());
        calls.iter().for_each(|call| call.reset(Reason::CANCEL));
        served.iter().for_each(|served| assert!(served.wait_for_reset().is_some(), "{:?}", served.connection.goaway()));
        for served in served {
            respond(&served);
            served.send_regardless("on its way already");
        }
    }
    finish(sibling);
}

#[test]
fn an_upload_that_is_the_probe_does_not_keep_a_healthy_route_shut() {
    let (gateway, sidecar, caller) = start("[defaults.breaker]\nconsecutive_failures = 1\ncooldown = '50ms'");
    unary(&caller, &gateway, PAY, &[], 14);
    wait_until("the cooldown to end", || sidecar.route("gateway")["state"] == "half_open");
    let (upload, served) = (open(&caller, PAY, &[]), gateway.next());
    gateway.on_stream(|served| answer(&served, 0));
    wait_until("the circuit to close", || {
        pass(&upload, &served, "more");
        begin(&caller, PAY, &[]).whole();
        sidecar.route("gateway")["state"] == "closed"
    });
}
