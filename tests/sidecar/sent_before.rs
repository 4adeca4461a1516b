//! The memory of sent keys: a repeated payment is never called `not_sent`.

use crate::support::*;

const KEY: &[&str] = &["Idempotency-Key: order-17"];
const FRESH: &[&str] = &["Idempotency-Key: order-18"];

fn open_circuit(gateway: &Gateway, sidecar: &Sidecar, target: &str) {
    gateway.once(Reply::status(500));
    assert_eq!(sidecar.post(target).status(), 500);
}

#[test]
fn it_takes_the_place_of_circuit_open_for_a_key_in_any_known_header() {
    let gateway = Gateway::http();
    let route = "[routes.all]\nmethods = ['POST']\nretry.resend_writes_with_header = 'Order-Key'";
    let sidecar = Sidecar::start(&gateway.url(), &[OPENS_AT_ONCE, route].concat());
    let names = ["Idempotency-Key", "x-idempotency-key", "PayPal-Request-Id", "Cko-Idempotency-Key", "Order-Key"];
    let call = |name: &str, prefix: &str| sidecar.call(charge("/", &[&format!("{name}: {prefix}{name}")]));
    for name in names.into_iter().chain(["X-Request-Id"]) {
        assert_eq!(call(name, "sent-").status(), 200);
    }
    open_circuit(&gateway, &sidecar, "/");
    for name in names {
        let error = call(name, "sent-");
        assert_error(&error, "sent_before", Some("all"));
        assert!(error.header("retry-after").unwrap().parse::<u32>().unwrap() > 500, "{error:?}");
        assert_error(&call(name, "fresh-"), "circuit_open", Some("all"));
    }
    assert_error(&call("X-Request-Id", "sent-"), "circuit_open", Some("all"));
    assert_eq!(sidecar.counts("all"), [6, 1, 0, 11]);
    assert_eq!(sidecar.metric("breakerd_errors_total{route=\"all\",code=\"sent_before\"}"), 5.0);
}

#[test]
fn it_knows_the_key_headers_of_payflow_worldline_and_rapyd() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), OPENS_AT_ONCE);
    let headers = ["X-VPS-Request-ID: a", "X-GCS-Idempotence-Key: b", "idempotency: c"];
    assert_eq!(headers.map(|header| sidecar.call(charge("/", &[header])).status()), [200; 3]);
    open_circuit(&gateway, &sidecar, "/");
    for header in headers {
        assert_error(&sidecar.call(charge("/", &[header])), "sent_before", Some("gateway"));
    }
}

#[test]
fn it_takes_the_place_of_overloaded_while_the_first_call_is_still_out() {
    let (gateway, answer) = (Gateway::http(), Gate::default());
    let sidecar = Sidecar::start(&gateway.url(), "[defaults]\nmax_in_flight = 1");
    gateway.once(Reply::status(200).after(&answer));
    let _first = sidecar.begin(charge("/", KEY));
    gateway.wait_for_requests(1);
    assert_error(&sidecar.call(charge("/", KEY)), "sent_before", Some("gateway"));
    assert_error(&sidecar.call(charge("/", FRESH)), "overloaded", Some("gateway"));
    assert_eq!(sidecar.counts("gateway"), [0, 0, 2, 0]);
}

#[test]
fn it_takes_the_place_of_connect_failed_across_reloads_and_routes() {
    let (gateway, closed) = (Gateway::http(), Port::reserve());
    let sidecar = Sidecar::start(&gateway.url(), "");
    gateway.once(Reply::default().reset());
    assert_error(&sidecar.call(charge("/", KEY)), "connection_lost", Some("gateway"));
    assert!(sidecar.reload(&upstream(&closed.url(), "[routes.other]\nretry.max_attempts = 1")));
    assert_error(&sidecar.call(charge("/elsewhere", KEY)), "sent_before", Some("other"));
    for _ in 0..2 {
        assert_error(&sidecar.call(charge("/", FRESH)), "connect_failed", Some("other"));
    }
    assert_eq!(sidecar.counts("other"), [0, 3, 0, 0]);
}

#[test]
fn it_blocks_nothing_and_leaves_other_errors_their_codes() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "[defaults]\nmax_request_body = '1KiB'");
    for _ in 0..3 {
        assert_eq!(sidecar.call(charge("/", KEY)).status(), 200);
    }
    assert_eq!(gateway.requests().len(), 3);
    let refusal = sidecar.call(request("POST /", KEY, noise(2000)));
    let headers = ["breakerd-error", "breakerd-delivery"].map(|name| refusal.header(name));
    assert_eq!(headers, [Some("body_too_large"), Some("unknown")]);
    assert_error(&sidecar.call(request("POST /", FRESH, noise(2000))), "body_too_large", Some("gateway"));
}

#[test]
fn a_key_that_was_only_ever_refused_stays_not_sent() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), OPENS_AT_ONCE);
    let empty = &["Idempotency-Key:"];
    assert_eq!(sidecar.call(charge("/", empty)).status(), 200);
    open_circuit(&gateway, &sidecar, "/");
    for headers in [KEY, KEY, empty] {
        assert_error(&sidecar.call(charge("/", headers)), "circuit_open", Some("gateway"));
    }
}

#[test]
fn each_of_a_requests_keys_is_remembered_and_looked_up() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), OPENS_AT_ONCE);
    let second = "PayPal-Request-Id: second";
    assert_eq!(sidecar.call(charge("/", &[KEY[0], second])).status(), 200);
    open_circuit(&gateway, &sidecar, "/");
    for headers in [KEY, &[second], &[FRESH[0], second]] {
        assert_error(&sidecar.call(charge("/", headers)), "sent_before", Some("gateway"));
    }
}

/// As a balancer with no backend does. The close races with the request, so either of two errors is true.
#[test]
fn a_fresh_key_is_not_sent_before_when_the_gateway_closes_each_connection_at_once() {
    let gateway = Gateway::http();
    gateway.on_accept(|| Reply::default().cut());
    let sidecar = Sidecar::start(&gateway.url(), &[NEVER_OPENS, "[defaults.retry]\nmax_attempts = 1"].concat());
    for order in 0..200 {
        let error = sidecar.call(charge("/", &[&format!("Idempotency-Key: order-{order}")]));
        assert_error(&error, if error.status() == 504 { "connection_lost" } else { "connect_failed" }, Some("gateway"));
    }
}
