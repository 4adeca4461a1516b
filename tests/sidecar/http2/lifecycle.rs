//! Streams through a silence, a reload, a stop and a kill.

use std::time::Duration;

use super::*;

#[test]
fn streams_wait_on_a_silence_and_one_that_is_cancelled_meanwhile_is_never_sent() {
    let (gateway, sidecar, caller) = start(&format!("[defaults]\ntimeout = '10m'\n{NEVER_OPENS}"));
    gateway.echo();
    (0..40).for_each(|_| assert_eq!(caller.post("/").status(), 200));
    gateway.end_script();
    let mut hung = Vec::from([(); 4].map(|()| in_flight(&caller, &gateway, "/")));
    while sidecar.route("gateway")["silent"] == false {
        std::thread::sleep(Duration::from_millis(200));
        hung.push(in_flight(&caller, &gateway, "/"));
    }
    let sent = |target: &str| gateway.targets().iter().filter(|other| *other == target).count();
    let waiting = || sidecar.route("gateway")["waiting"].as_u64().unwrap() as usize;
    let [cancelled, kept] = ["/cancelled", "/kept"].map(|target| [(); 20].map(|()| caller.charge(target, &[])));
    wait_until("the calls to arrive", || waiting() + sent("/cancelled") + sent("/kept") >= 40);
    cancelled.iter().for_each(|call| call.reset(Reason::CANCEL));
    wait_until("the cancelled calls to stop waiting", || waiting() + sent("/kept") <= 20);

    gateway.echo();
    hung.into_iter().for_each(approve);
    kept.iter().for_each(|call| assert_eq!(call.whole().status(), 200));
    // A few may have gone out as tests of the silence.
    assert!(sent("/cancelled") < 15, "{}", sent("/cancelled"));
    assert!(sidecar.metric("breakerd_waited_total{route=\"gateway\"}") > 20.0);
}

#[test]
fn a_reload_disturbs_no_stream_and_the_next_one_on_the_connection_follows_it() {
    let ((old, sidecar, caller), new) = (start(""), Http2Gateway::http());
    let under_way = in_flight(&caller, &old, "/");
    assert!(sidecar.reload(&config(&new, HTTP2)));
    round_trip(&caller, &new);
    approve(under_way);
    wait_until("the old gateway's connection to close", || old.connections()[0].is_closed());
    assert_eq!(caller.goaway(), None);
}

#[test]
fn a_reload_keeps_the_connection_unless_the_protocol_changes() {
    let authority = Authority::generate();
    let gateway = Http2Gateway::https(authority.server("localhost"));
    let with = |rest: &str| config(&gateway, &format!("{NO_SPARES}ca_file = 'ca.pem'\n{rest}"));
    let sidecar = Sidecar::start_in(Folder::with_config(with("")).with("ca.pem", authority.pem()));
    let caller = Connection::to(sidecar.address);
    let connection = round_trip(&caller, &gateway);
    assert!(sidecar.reload(&with("[defaults]\ntimeout = '30s'")));
    round_trip(&caller, &gateway);
    assert_eq!(gateway.connections().len(), 1);
    assert!(sidecar.reload(&with("protocol = 'http1'")));
    wait_until("the HTTP/2 connection to close", || connection.is_closed());
}

#[test]
fn a_stop_says_goaway_and_lets_every_stream_end() {
    let (gateway, sidecar, caller) = start("");
    let (idle, upload) = (Connection::to(sidecar.address), caller.open("POST /", &[]));
    let calls = [(); 5].map(|()| in_flight(&caller, &gateway, "/"));
    sidecar.process.signal(Signal::TERM);
    wait_until("the idle connection to close", || idle.is_closed());
    let (last, reason) = wait_for("the last GOAWAY", || caller.goaway().filter(|&(last, _)| last != ANY_STREAM));
    assert_eq!((last, reason), (calls[4].0.id, Reason::NO_ERROR));

    caller.begin("DELETE /late", &[], "");
    upload.finish("amount=100");
    approve((upload, gateway.next_whole()));
    calls.into_iter().for_each(approve);
    let end = sidecar.process.finish();
    assert!(end.code == Some(0) && !end.stderr.contains("reconcile"), "{end:?}");
    assert_eq!(gateway.targets(), ["/"; 6]);
}

#[test]
fn a_stop_waits_for_a_stream_whose_caller_left() {
    let (gateway, sidecar, caller) = start("");
    let (call, served) = in_flight(&caller, &gateway, "/");
    call.reset(Reason::CANCEL);
    caller.ping();
    sidecar.process.signal(Signal::TERM);
    wait_until("a GOAWAY", || caller.goaway().is_some());
    caller.close();
    wait_until("the connection to close", || caller.is_closed());
    assert_eq!(sidecar.route("gateway")["in_flight"], 1);
    served.answer(201, &[], "");
    let end = sidecar.process.finish();
    assert_eq!(end.code, Some(0));
    assert_mentions(&end.stderr, &["reconcile", "\"status\":201", "\"caller_left\":true"]);
}

#[test]
fn a_caller_that_is_frozen_with_no_call_does_not_hold_up_a_stop() {
    let (gateway, sidecar, caller) = start("[defaults]\ntimeout = '10m'");
    round_trip(&caller, &gateway);
    let _frozen = caller.freeze();
    assert_eq!(sidecar.stop().code, Some(0));
}

#[test]
fn an_exit_at_once_refuses_no_stream_that_was_sent() {
    let (gateway, sidecar, caller) = start("");
    let (call, _served) = in_flight(&caller, &gateway, "/");
    sidecar.process.signal(Signal::TERM);
    wait_until("a GOAWAY", || caller.goaway().is_some());
    let end = sidecar.stop();
    assert!(call.try_head().is_none() && !call.was_refused());
    assert_mentions(&end.stderr, &["reconcile", "\"delivery\":\"unknown\""]);
    assert!(!end.stderr.contains("caller_left"), "the caller was still waiting: {end:?}");
}

#[test]
fn streams_in_flight_at_a_kill_are_in_doubt_and_their_keys_are_remembered() {
    let gateway = Http2Gateway::http();
    let config = config(&gateway, &format!("{HTTP2}key_lifetime = '24h'"));
    let sidecar = Sidecar::start_in(Folder::with_config(format!("state_dir = 'journal'\n{config}")));
    let caller = Connection::to(sidecar.address);
    let _calls = ["a", "b"].map(|key| (caller.charge("/", &[&format!("idempotency-key: {key}")]), gateway.next()));
    let sidecar = crate::journal::restart(sidecar, Signal::KILL);
    assert!(doubts(&sidecar, 2).iter().all(|doubt| doubt["cause"] == "sidecar_died"));

    let caller = Connection::to(sidecar.address);
    approve((caller.charge("/", &["idempotency-key: a"]), gateway.next_whole()));
    doubts(&sidecar, 1);
    assert_eq!(sidecar.control("gateway/force-open", &[]).status(), 200);
    assert_error(&caller.charge("/", &["idempotency-key: b"]).whole(), "sent_before", ROUTE);
}

#[test]
fn nothing_of_a_stream_is_printed_at_any_level() {
    let gateway = Http2Gateway::http();
    let sidecar = Sidecar::start_verbose("trace", &config(&gateway, HTTP2));
    let caller = Connection::to(sidecar.address);
    let call = caller.begin("POST /s3cret?s3cret", &["authorization: s3cret", "cookie: s3cret"], "s3cret");
    // A GOAWAY's debug data is the gateway's own text, and may quote a request.
    gateway.next_whole().connection.write(b"\0\0\x0e\x07\0\0\0\0\0\0\0\0\0\0\0\0\x02s3cret");
    let error = assert_error(&call.whole(), "connection_lost", ROUTE);
    let metrics = sidecar.admin("/metrics");
    let end = sidecar.stop();
    assert!(![&*error, metrics.text(), &end.stdout, &end.stderr].concat().contains("s3cret"), "{end:?}");
}
