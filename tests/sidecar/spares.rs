//! Connections that are opened before a payment needs them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use rustls::version::TLS13;

use crate::support::http2::Http2Gateway;
use crate::support::*;

const ONE_ATTEMPT: &str = "[defaults.retry]\nmax_attempts = 1\n";

/// Makes the gateway's handshakes hang from now on, so that a payment can succeed only on a connection that is ready.
fn stop_handshakes(gateway: &Gateway) -> Gate {
    let never = Gate::default();
    gateway.hold_new_connections(&never);
    never
}

/// Waits until the gateway has finished this many TLS handshakes.
fn wait_for_handshakes(gateway: &Gateway, count: usize) {
    wait_until("a spare connection", || gateway.server_names().len() >= count);
}

#[test]
fn after_the_gateway_has_closed_a_connection_the_next_payment_finds_another_ready() {
    let authority = Authority::generate();
    for has_egress_proxy in [false, true] {
        let gateway = Gateway::https(authority.server("localhost"));
        let tunnel = Tunnel::to(&gateway);
        let egress =
            if has_egress_proxy { format!("egress_proxy = 'http://{}'\n", tunnel.address) } else { String::new() };
        let sidecar = Sidecar::trusting(&authority, &gateway.url(), &[&egress, ONE_ATTEMPT].concat());
        assert_eq!(gateway.connections(), 0);
        gateway.once(Reply::status(200).cut());
        assert_eq!(sidecar.post("/").status(), 200);
        // The first spare becomes a scout, and the second stays ready for as long as that scout is open.
        wait_for_handshakes(&gateway, 3);
        let _never = stop_handshakes(&gateway);
        assert_eq!(sidecar.post("/").status(), 200);
        assert_eq!((gateway.requests().len(), tunnel.requests().len() >= 3), (2, has_egress_proxy));
    }
}

#[test]
fn an_http2_connection_is_replaced_with_no_request_and_no_ping() {
    let gateway = Http2Gateway::http();
    gateway.echo();
    let sidecar = Sidecar::start(&gateway.url(), "protocol = 'http2'");
    assert_eq!(sidecar.post("/").status(), 200);
    gateway.connections()[0].close();
    wait_until("two spares", || gateway.connections().len() >= 3);
    let ready = gateway.connections();
    gateway.end_script();
    let mut call = sidecar.begin(charge("/", &[]));
    let served = gateway.next_whole();
    served.answer(201, &[], "");
    assert_eq!(call.answer().status(), 201);
    assert!(ready.iter().all(|connection| connection.pings_received() == 0));
    assert!(ready.iter().any(|connection| connection.is_same_as(&served.connection)));
    assert_eq!(gateway.heads().len(), 2);
}

#[test]
fn no_payment_is_written_to_a_connection_that_the_gateway_is_closing() {
    // breakerd assumes that a gateway's close reaches it within the time of one handshake. The handshake here is slow, so
    // that this still holds if the machine stalls for most of a second.
    const HANDSHAKE: Duration = Duration::from_millis(1400);
    const IDLE_LIMIT: Duration = Duration::from_secs(3);
    let authority = &Authority::generate();
    // The gateway reads nothing once it has decided to close, and its close takes this long to arrive.
    let on_its_way = Reply::default().pause(Duration::from_millis(200));
    let timeout = Reply::raw("HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n");
    scope(|scope| {
        for ending in [Reply::default().cut(), Reply::default().reset(), timeout.cut()] {
            let gateway = Gateway::https(authority.server("localhost"));
            gateway.on_accept(|| Reply::default().pause(HANDSHAKE));
            gateway.on_idle(IDLE_LIMIT, on_its_way.clone().then(ending));
            scope.spawn(move || {
                let sidecar = Sidecar::trusting(authority, &gateway.url(), &[PATIENT, ONE_ATTEMPT].concat());
                assert_eq!(sidecar.post("/").status(), 200);
                for _ in 0..3 {
                    sleep(IDLE_LIMIT + Duration::from_millis(50));
                    assert_eq!(sidecar.post("/").status(), 200);
                }
                assert_eq!((sidecar.counts("gateway"), sidecar.list_doubts().len()), ([4, 0, 0, 0], 0));
            });
        }
    });
}

#[test]
fn a_nat_that_drops_idle_connections_silently_costs_one_payment_and_no_more() {
    const IDLE_LIMIT: Duration = Duration::from_millis(1500);
    let (gateway, never) = (Gateway::http(), Gate::default());
    gateway.on_idle(IDLE_LIMIT, Reply::default().wait(&never));
    let sidecar = Sidecar::start(&gateway.url(), "[defaults]\ntimeout = '1s'");
    assert_eq!(sidecar.post("/").status(), 200);
    wait_until("two spares", || gateway.connections() >= 3);
    sleep(IDLE_LIMIT * 2);
    assert_error(&sidecar.post("/"), "timeout", Some("gateway"));
    sidecar.wait_for_log("connections are now replaced sooner");
    for _ in 0..2 {
        assert_eq!(sidecar.post("/").status(), 200);
        sleep(IDLE_LIMIT * 5 / 2);
    }
    assert_eq!(sidecar.post("/").status(), 200);
}

#[test]
fn spares_that_fail_back_off_and_never_count_against_the_circuit() {
    let authority = Authority::generate();
    let gateway = Gateway::https(authority.server("localhost"));
    let sidecar = Sidecar::trusting(&authority, &gateway.url(), &[PATIENT, OPENS_AT_ONCE].concat());
    let is_down = Arc::new(AtomicBool::new(false));
    let refuses = is_down.clone();
    gateway.on_accept(move || if refuses.load(SeqCst) { Reply::default().reset() } else { Reply::default() });
    let response = Gate::default();
    gateway.once(Reply::status(200).cut().after(&response));
    let mut first = sidecar.begin(charge("/", &[]));
    gateway.wait_for_requests(1);
    is_down.store(true, SeqCst);
    let (began, before) = (Instant::now(), gateway.connections());
    response.open();
    assert_eq!(first.answer().status(), 200);
    wait_until("three attempts", || gateway.connections() >= before + 3);
    assert!(began.elapsed() >= Duration::from_secs(2));
    sidecar.wait_for_log("cannot open a spare connection");
    is_down.store(false, SeqCst);
    assert_eq!((sidecar.post("/").status(), sidecar.counts("gateway")), (200, [2, 0, 0, 0]));
}

#[test]
fn a_call_that_is_connecting_takes_a_connection_that_becomes_free_first() {
    let (authority, response) = (Authority::generate(), Gate::default());
    let gateway = Gateway::https(authority.server("localhost"));
    let sidecar = Sidecar::trusting(&authority, &gateway.url(), &[PATIENT, NO_SPARES].concat());
    gateway.once(Reply::status(201).after(&response));
    let mut first = sidecar.begin(charge("/", &[]));
    gateway.wait_for_requests(1);
    let _never = stop_handshakes(&gateway);
    let mut second = sidecar.begin(charge("/", &[]));
    wait_until("a second connection", || gateway.connections() == 2);
    response.open();
    assert_eq!((first.answer().status(), second.answer().status()), (201, 200));
}

#[test]
fn a_reload_replaces_spares_with_ones_that_show_the_new_certificate() {
    let (authority, stranger) = (Authority::generate(), Authority::generate());
    let gateway = Gateway::https(authority.mutual_server(&TLS13));
    let config = upstream(&gateway.url(), "ca_file = 'ca.pem'\nclient_cert = 'client.pem'");
    let identity = |authority: &Authority| <[String; 2]>::from(authority.client()).concat();
    let folder = Folder::with_config(&config).with("ca.pem", authority.pem()).with("client.pem", identity(&authority));
    let sidecar = Sidecar::start_in(folder);
    assert_eq!(sidecar.post("/").status(), 200);
    wait_for_handshakes(&gateway, 3);

    sidecar.folder.write("client.pem", identity(&stranger));
    assert!(sidecar.reload(&config));
    assert_error(&sidecar.post("/"), "connect_failed", Some("gateway"));

    let handshakes = gateway.server_names().len();
    sidecar.folder.write("client.pem", identity(&authority));
    assert!(sidecar.reload(&config));
    wait_for_handshakes(&gateway, handshakes + 2);
    let _never = stop_handshakes(&gateway);
    assert_eq!(sidecar.post("/").status(), 200);
}

#[test]
fn spares_end_when_a_reload_moves_the_gateway_or_switches_them_off() {
    let (old, new) = (Gateway::http(), Gateway::http());
    for reloaded in [upstream(&old.url(), NO_SPARES), upstream(&new.url(), "")] {
        let (sidecar, before) = (Sidecar::start(&old.url(), ""), old.connections());
        assert_eq!(sidecar.post("/").status(), 200);
        wait_until("a spare", || old.connections() > before + 1);
        assert!(sidecar.reload(&reloaded));
        sleep(Duration::from_millis(1200));
        sidecar.wait_for_metric("breakerd_upstream_connections", 0);
        assert_eq!(new.connections(), 0);
        assert_eq!(sidecar.post("/").status(), 200);
    }
    assert_eq!(new.requests().len(), 1);
}

#[test]
fn no_spare_is_opened_while_the_circuit_is_open() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), OPENS_AT_ONCE);
    gateway.once(Reply::status(500));
    assert_eq!(sidecar.post("/").status(), 500);
    sleep(Duration::from_millis(1500));
    sidecar.wait_for_metric("breakerd_upstream_connections", 0);
    sidecar.control("gateway/reset", &[]);
    let before = gateway.connections();
    assert_eq!(sidecar.post("/").status(), 200);
    wait_until("a spare", || gateway.connections() > before + 1);
}

#[test]
fn idle_connections_keep_no_payment_from_a_gateway_that_takes_few_connections() {
    let authority = &Authority::generate();
    let pay = |gateway: Gateway, settings: &str, gap: u64| {
        let rest = [settings, "idle_timeout = '10m'\n", ONE_ATTEMPT].concat();
        let has_tls = gateway.url().starts_with("https");
        let sidecar = if has_tls {
            Sidecar::trusting(authority, &gateway.url(), &rest)
        } else {
            Sidecar::start(&gateway.url(), &rest)
        };
        let pay_and_wait = |_| {
            let call = sidecar.begin(charge("/", &[]));
            sleep(Duration::from_millis(gap));
            call
        };
        let calls: Vec<_> = (0..5).map(pay_and_wait).collect();
        calls.into_iter().for_each(|mut call| assert_eq!(call.answer().status(), 200, "{settings} {has_tls} {gap}"));
    };
    scope(|scope| {
        for (headers, gap) in [(&["Connection: close"][..], 2000), (&[], 2000), (&[], 900)] {
            let gateway = Gateway::http();
            gateway.serve_one_connection_at_a_time();
            gateway.always(Reply::new(200, headers, "ok"));
            scope.spawn(move || pay(gateway, "", gap));
        }
        for (most, settings) in [(1, PATIENT), (2, PATIENT), (1, NO_SPARES)] {
            let gateway = Gateway::https(authority.server("localhost"));
            gateway.refuse_connections_beyond(most);
            scope.spawn(move || pay(gateway, settings, 2000));
        }
    });
}

#[test]
fn a_slow_first_response_over_tls_is_not_mistaken_for_a_shortage_of_connections() {
    let (authority, response) = (Authority::generate(), Gate::default());
    let gateway = Gateway::https(authority.server("localhost"));
    gateway.once(Reply::status(201).after(&response));
    let sidecar = Sidecar::trusting(&authority, &gateway.url(), PATIENT);
    let mut first = sidecar.begin(charge("/", &[]));
    gateway.wait_for_requests(1);
    sleep(Duration::from_secs(3));
    wait_until("a scout and a spare beside the call's connection", || gateway.open_connections() >= 3);
    response.open();
    assert_eq!(first.answer().status(), 201);
}

#[test]
fn quick_callers_do_not_open_a_connection_for_each_call_while_handshakes_are_slow() {
    let authority = Authority::generate();
    let gateway = Gateway::https(authority.server("localhost"));
    let sidecar = Sidecar::trusting(&authority, &gateway.url(), PATIENT);
    assert_eq!(sidecar.post("/").status(), 200);
    gateway.on_accept(|| Reply::default().pause(Duration::from_millis(500)));
    gateway.always(Reply::default().pause(Duration::from_millis(1)).then(Reply::status(200)));
    scope(|scope| {
        for mut caller in [(); 8].map(|()| sidecar.connect()) {
            scope.spawn(move || (0..50).for_each(|_| assert_eq!(caller.call(charge("/", &[])).status(), 200)));
        }
    });
    assert!(gateway.connections() < 40, "{}", gateway.connections());
}
