//! What ends a call without being the gateway's fault.

use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;

use super::*;

const WATCH: &str = "/pay.Ledger/Watch";

/// Returns once a message has come.
fn subscribe(caller: &Connection, gateway: &Http2Gateway) -> (Stream, Stream) {
    let (call, served) = (begin(caller, WATCH, &[]), gateway.next_whole());
    respond(&served);
    pass(&served, &call, "first");
    (call, served)
}

/// Long enough that it is taken for a subscription, and then proves that breakerd has looked at it.
fn stay_open(streams: &[(Stream, Stream)]) {
    streams.iter().for_each(|(call, served)| pass(served, call, "second"));
    sleep(Duration::from_millis(1100));
    for message in ["third", "fourth"] {
        streams.iter().for_each(|(call, served)| pass(served, call, message));
    }
}

#[test]
fn a_deadline_that_a_healthy_gateway_could_not_meet_is_not_its_failure() {
    let (gateway, sidecar, caller) = start(NEVER_OPENS);
    let slow = begin(&caller, PAY, &[]);
    let served = gateway.next_whole();
    sleep(Duration::from_secs(3));
    answer(&served, 0);
    slow.whole();
    for timeout in ["grpc-timeout: 1m", "grpc-timeout: 1H"] {
        let call = begin(&caller, PAY, &[timeout]);
        answer_trailers_only(&gateway.next_whole(), 4);
        assert_eq!(status(&call.whole()), Some(4));
    }
    wait_for_counts(&sidecar, "gateway", [1, 1, 1, 0]);
    doubts(&sidecar, 2);
}

#[test]
fn a_deadline_that_is_far_beyond_the_usual_is() {
    let (gateway, sidecar, caller) = start(NEVER_OPENS);
    let (call, served) = (begin(&caller, PAY, &["grpc-timeout: 200m"]), gateway.next_whole());
    sleep(Duration::from_millis(500));
    answer_trailers_only(&served, 4);
    call.whole();
    wait_for_counts(&sidecar, "gateway", [0, 1, 0, 0]);
}

#[test]
fn a_subscription_may_wait_for_its_first_message() {
    let (gateway, sidecar, caller) = start("");
    (0..40).for_each(|_| unary(&caller, &gateway, PAY, &[], 0));
    let earlier = [subscribe(&caller, &gateway)];
    stay_open(&earlier);
    let _quiet = [(); 10].map(|()| (begin(&caller, WATCH, &[]), gateway.next_whole()));
    sleep(Duration::from_millis(3500));
    assert_eq!(sidecar.route("gateway")["state"], "closed");
    unary(&caller, &gateway, PAY, &[], 0);
}

#[test]
fn a_stop_ends_subscriptions_at_once_and_opens_no_circuit() {
    let route = "[defaults]\ntimeout = '10m'\n[routes.watch]\npath = '/pay.Ledger/Watch'\nread_only = true\n";
    let (gateway, sidecar, caller) = start(&[route, OPENS_AT_ONCE].concat());
    let streams = [(); 3].map(|()| subscribe(&caller, &gateway));
    sidecar.process.signal(Signal::INT);
    for (call, _) in &streams {
        assert_mentions(trailer(&call.whole(), "grpc-message").unwrap(), &["breakerd is stopping"]);
    }
    caller.abort();
    let log = sidecar.process.finish().stderr;
    assert!(log.contains("stopped") && !log.contains("circuit changed"), "{log}");
}

#[test]
fn one_dead_connection_is_one_failure_and_all_its_writes_are_in_doubt() {
    let (gateway, sidecar, caller) = start(NO_SPARES);
    let calls = [(); 20].map(|()| (begin(&caller, PAY, &[]), gateway.next_whole()));
    gateway.connections()[0].abort();
    calls.iter().for_each(|(call, _)| assert_grpc_error(call, "connection_lost"));
    wait_for_counts(&sidecar, "gateway", [0, 1, 19, 0]);
    doubts(&sidecar, 20);
}

#[test]
fn a_large_head_has_a_connection_to_itself() {
    let (gateway, _sidecar, caller) = start(NO_SPARES);
    let (sibling, served) = (begin(&caller, PAY, &[]), gateway.next_whole());
    let (large, _served) = (begin(&caller, PAY, &[&format!("cookie: {}", "x".repeat(14_000))]), gateway.next_whole());
    gateway.connections()[1].abort();
    assert_grpc_error(&large, "connection_lost");
    answer(&served, 0);
    assert_eq!(status(&sibling.whole()), Some(0));
}

#[test]
fn long_streams_keep_no_memory_that_a_payments_answer_needs() {
    let gateway = Http2Gateway::http();
    let sidecar = Sidecar::start_in(Folder::with_config(format!("max_memory = '48MiB'\n{}", config(&gateway, ""))));
    let (caller, event) = (Connection::to(sidecar.address), "x".repeat(10_000));
    let streams: Vec<_> = (0..200).map(|_| subscribe(&caller, &gateway)).collect();
    for _ in 0..2 {
        streams.iter().for_each(|(call, served)| pass(served, call, &event));
    }
    let (call, served, large) = (begin(&caller, PAY, &[]), gateway.next_whole(), framed(noise(20_000)));
    respond(&served);
    served.send(&large);
    end(&served, 0);
    assert!(call.whole().body == large);
}

#[test]
fn idle_callers_give_their_memory_back_before_calls_lack_it() {
    raise_descriptor_limit();
    let gateway = Http2Gateway::http();
    let sidecar = Sidecar::start_in(Folder::with_config(format!("max_memory = '48MiB'\n{}", config(&gateway, ""))));
    // Just under the line at which memory is short.
    let mut idle = Vec::new();
    while sidecar.metric("breakerd_memory_used_bytes") < 44.0 * f64::from(1 << 20)
        && idle.iter().all(|caller: &Connection| caller.goaway().is_none())
    {
        idle.extend([(); 10].map(|()| Connection::to(sidecar.address)));
    }
    wait_until("a GOAWAY", || idle.iter().any(|caller| caller.goaway().is_some()));
    unary(&Connection::to(sidecar.address), &gateway, PAY, &[], 0);
}
