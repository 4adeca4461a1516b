//! Connections to the gateway: reused when that is safe, and only then.

use crate::support::*;

/// Runs a test against a plain gateway, and then against one with TLS.
fn over_http_and_https(test: impl Fn(&Gateway, &Sidecar)) {
    let gateway = Gateway::http();
    test(&gateway, &Sidecar::start(&gateway.url(), NO_SPARES));
    let authority = Authority::generate();
    let gateway = Gateway::https(authority.server("localhost"));
    test(&gateway, &Sidecar::trusting(&authority, &gateway.url(), &[NO_SPARES, PATIENT].concat()));
}

#[test]
fn calls_in_turn_share_one_connection() {
    over_http_and_https(|gateway, sidecar| {
        for status in [200, 402, 500, 200].repeat(5) {
            gateway.once(Reply::status(status));
            assert_eq!(sidecar.post("/").status(), status);
        }
        assert_eq!(gateway.connections(), 1);
    });
}

#[test]
fn a_slow_call_does_not_hold_up_the_next() {
    over_http_and_https(|gateway, sidecar| {
        let answer = Gate::default();
        gateway.once(Reply::status(201).after(&answer));
        let mut slow = sidecar.begin(request("POST /slow", &[], "a=1"));
        gateway.wait_for_requests(1);
        assert_eq!(sidecar.post("/quick").status(), 200);
        answer.open();
        assert_eq!(slow.answer().status(), 201);
    });
}

#[test]
fn a_pooled_connection_found_dead_is_replaced_at_no_cost() {
    over_http_and_https(|gateway, sidecar| {
        // Some servers say 408 as they close an idle connection, which is no answer to the next call.
        for farewell in ["", "HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n", ""] {
            let idle = Gate::default();
            gateway.once(Reply::status(200).wait(&idle).send(farewell).cut());
            assert_eq!(sidecar.post("/").status(), 200);
            idle.open();
            wait_until("the gateway to hang up", || gateway.open_connections() == 0);
        }
        assert_eq!((gateway.connections(), gateway.requests().len()), (3, 3));
        assert_eq!(sidecar.counts("gateway"), [3, 0, 0, 0]);
    });
}

#[test]
fn a_connection_that_the_gateway_means_to_close_is_not_reused() {
    let (gateway, never) = (Gateway::http(), Gate::default());
    let sidecar = Sidecar::start(&gateway.url(), NO_SPARES);
    gateway.once(Reply::new(200, &["Connection: close"], "").wait(&never));
    gateway.once(Reply::raw("HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n").wait(&never));
    for _ in 0..3 {
        assert_eq!(sidecar.post("/").status(), 200);
    }
    assert_eq!(gateway.connections(), 3);
}

#[test]
fn a_late_answer_is_never_given_to_the_next_call() {
    let (gateway, late) = (Gateway::http(), Gate::default());
    let sidecar =
        Sidecar::start(&gateway.url(), &[NO_SPARES, "[routes.hasty]\npath = '/hasty'\ntimeout = '700ms'"].concat());
    gateway.once(Reply::new(200, &[], "someone else's charge").after(&late));
    assert_error(&sidecar.post("/hasty"), "timeout", Some("hasty"));
    gateway.wait_for_requests(1);
    let mut next = sidecar.begin(request("POST /next", &[], "a=1"));
    late.open();
    assert_eq!(next.answer().text(), "from the gateway");
    assert_eq!(gateway.connections(), 2);
}

#[test]
fn bytes_after_an_answer_are_never_given_to_the_next_call() {
    over_http_and_https(|gateway, sidecar| {
        gateway.once(Reply::raw("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nstray".repeat(2)));
        assert_eq!(sidecar.post("/").status(), 200);
        assert_eq!(sidecar.post("/").text(), "from the gateway");
    });
}

#[test]
fn large_heads_in_either_direction_share_one_connection() {
    over_http_and_https(|gateway, sidecar| {
        let large = format!("X-Token: {}", "x".repeat(10_000));
        gateway.always(Reply::new(200, &[&large], "ok"));
        for _ in 0..3 {
            assert_eq!(sidecar.call(charge("/", &[&large])).text(), "ok");
        }
        assert_eq!(gateway.connections(), 1);
    });
}
