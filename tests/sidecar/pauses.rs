//! A frozen or starved sidecar: its own pause is no evidence against anyone.

use std::thread::sleep;
use std::time::Duration;

use crate::support::*;

fn pause(sidecar: &Sidecar, millis: u64, meanwhile: impl FnOnce()) {
    sidecar.process.freeze();
    meanwhile();
    sleep(Duration::from_millis(millis));
    sidecar.process.signal(Signal::CONT);
}

#[test]
fn answers_that_arrived_in_a_pause_are_relayed_and_teach_the_breaker_nothing() {
    let (gateway, answers) = (Gateway::http(), Gate::default());
    // Or a tenth of a second between two of the calls would keep the rest from being sent.
    let sidecar = Sidecar::start(&gateway.url(), "[defaults]\ntimeout = '3s'\nbreaker.wait_on_silence = false");
    (0..10).for_each(|_| drop(sidecar.post("/")));
    gateway.always(Reply::status(201).after(&answers));
    let calls: Vec<_> = (0..20).map(|_| sidecar.begin(charge("/", &[]))).collect();
    gateway.wait_for_requests(30);
    pause(&sidecar, 3500, || answers.open());
    calls.into_iter().for_each(|mut call| assert_eq!(call.answer().status(), 201));
    let route = sidecar.route("gateway");
    assert!(route["reason"] == "started" && route["thresholds"]["slow_call_ms"] == 3000, "{route}");
}

#[test]
fn a_pause_does_not_use_up_the_time_for_an_upload_or_a_handshake() {
    let (authority, handshake) = (Authority::generate(), Gate::default());
    let gateway = Gateway::https(authority.server("localhost"));
    gateway.hold_new_connections(&handshake);
    let rest = "connect_timeout = '2s'\n[defaults]\ntimeout = '2s'\nretry.max_attempts = 1";
    let sidecar = Sidecar::trusting(&authority, &gateway.url(), &[NO_SPARES, rest].concat());
    let mut upload = sidecar.begin(request("POST /", &["Content-Length: 3", "Expect: 100-continue"], ""));
    assert_eq!(upload.answer().status(), 100);
    let mut connecting = sidecar.begin(charge("/", &[]));
    wait_until("a connection", || gateway.connections() == 1);
    pause(&sidecar, 2200, || handshake.open());
    assert_eq!((upload.call("a=1").status(), connecting.answer().status()), (200, 200));
}

#[test]
fn a_gateway_that_hangs_up_on_a_frozen_sidecar_is_not_blamed() {
    let (gateway, gives_up) = (Gateway::http(), Gate::default());
    let sidecar = Sidecar::start(&gateway.url(), OPENS_AT_ONCE);
    gateway.once(Reply::default().wait(&gives_up).reset());
    let mut call = sidecar.begin(charge("/", &[]));
    gateway.wait_for_requests(1);
    pause(&sidecar, 1500, || gives_up.open());
    assert_error(&call.answer(), "connection_lost", Some("gateway"));
    assert_eq!(sidecar.counts("gateway"), [0, 0, 1, 0]);
}

#[test]
fn a_handshake_that_the_gateway_gave_up_on_in_a_pause_is_made_again() {
    let (authority, gives_up) = (Authority::generate(), Gate::default());
    let gateway = Gateway::https(authority.server("localhost"));
    let mut first = Some(Reply::default().wait(&gives_up).reset());
    gateway.on_accept(move || first.take().unwrap_or_default());
    let sidecar = Sidecar::trusting(&authority, &gateway.url(), "[defaults.retry]\nmax_attempts = 1");
    let mut call = sidecar.begin(charge("/", &[]));
    wait_until("a connection", || gateway.connections() == 1);
    pause(&sidecar, 1500, || gives_up.open());
    assert_eq!((call.answer().status(), sidecar.counts("gateway")), (200, [1, 0, 0, 0]));
}

#[test]
fn a_hold_ends_by_the_time_of_day() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    sidecar.control("gateway/force-open?for=1s", &[]);
    pause(&sidecar, 1100, || ());
    assert_eq!(sidecar.post("/").status(), 200);
}

/// The pause is longer than the least time for which any connection is kept.
#[test]
fn connections_are_still_reused_after_a_pause_longer_than_their_greatest_age() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), &[NO_SPARES, "max_connection_age = '10s'"].concat());
    pause(&sidecar, 10_500, || ());
    (0..3).for_each(|_| assert_eq!(sidecar.post("/").status(), 200));
    assert_eq!(gateway.connections(), 1);
}
