//! A refusal says `not_sent` only if no earlier call had its key, and a write that needs a key is never sent without it.

use super::*;

#[track_caller]
fn assert_refused(response: &Message, status: u16, code: &str, delivery: &str) {
    let seen = (response.status(), response.header("breakerd-error"), response.header("breakerd-delivery"));
    assert_eq!(seen, (status, Some(code), Some(delivery)), "{response:?}");
    let body = response.json();
    assert_eq!([&body["delivery"], &body["error"]["delivery"]], [delivery; 2]);
}

#[test]
fn every_refusal_counts_earlier_calls_with_its_key() {
    let (gateway, sidecar) = start("[routes.gateway]\npath = '/pay'\ntimeout = '1s'\nmax_request_body = '1KiB'");
    gateway.once(Reply::default().cut());
    assert_error(&pay(&sidecar, "lost"), "connection_lost", Some("gateway"));
    for (key, delivery) in [("Idempotency-Key: lost", "unknown"), ("Idempotency-Key: new", "not_sent")] {
        let stalled = request("POST /pay", &[key, "Content-Length: 10"], "");
        assert_refused(&sidecar.call(stalled), 408, "upload_timeout", delivery);
        assert_refused(&sidecar.call(request("POST /pay", &[key], noise(2000))), 413, "body_too_large", delivery);
        assert_refused(&sidecar.call(charge("/pay/../pay", &[key])), 400, "bad_request", delivery);
        assert_refused(&sidecar.call(charge("/elsewhere", &[key])), 501, "no_route", delivery);
        assert_refused(&sidecar.call(charge("/pay", &[key, "Bad Name: 1"])), 400, "bad_request", delivery);
    }
    assert_eq!(pay(&sidecar, "new").status(), 200);
    assert_eq!(gateway.requests().len(), 2);
}

#[test]
fn a_refusal_is_unknown_if_the_key_is_in_a_body_that_never_arrived() {
    let (gateway, sidecar) =
        start("[routes.pay]\npath = '/pay'\ntimeout = '1s'\nidempotency_key = { json = '/order' }");
    let stalled = [&request("POST /pay", &["Content-Length: 100"], "")[..], br#"{"ord"#].concat();
    assert_refused(&sidecar.call(stalled), 408, "upload_timeout", "unknown");
    assert_eq!(sidecar.call(request("POST /pay", &[], r#"{"order":1}"#)).status(), 200);
    assert_eq!(gateway.requests().len(), 1);
}

#[test]
fn no_header_takes_the_place_of_a_named_key_where_repeats_are_refused() {
    let routes = "[routes.pay]\npath = '/pay'\nrepeats = 'refuse'\nidempotency_key = { json = '/order' }";
    let (gateway, sidecar) = start(routes);
    let send =
        |body: &str| sidecar.call(request("POST /pay", &[&format!("Idempotency-Key: {}", fastrand::u64(..))], body));
    let huge = format!(r#"{{"order":"A-1","padding":"{}"}}"#, "x".repeat(1_100_000));
    for (body, cause) in [(r#"{"amount":1}"#, "lacks that field"), (&*huge, "larger than 1 MiB")] {
        assert_mentions(&assert_error(&send(body), "bad_request", Some("pay")), &["idempotency_key", cause]);
    }
    assert!(gateway.requests().is_empty());
    assert_eq!([send(r#"{"order":"A-1"}"#).status(), send(r#"{"order":"A-1"}"#).status()], [200, 409]);

    // Once a write is in doubt, a body that can't be read may be hiding its key.
    gateway.once(Reply::default().cut());
    assert_error(&send(r#"{"order":"A-2"}"#), "connection_lost", Some("pay"));
    assert_refused(&send(&huge), 400, "bad_request", "unknown");
}

#[test]
fn a_later_field_in_the_list_does_not_replace_one_in_an_unreadable_body() {
    let key = "idempotency_key = [{ json = '/order' }, { header = 'Order-Id' }]";
    let (gateway, sidecar) = start(&format!("[routes.pay]\npath = '/pay'\nrepeats = 'refuse'\n{key}"));
    let send = |header, body: &str| sidecar.call(request("POST /pay", &["Order-Id: 7", header], body));
    assert_error(&send("Content-Encoding: br", "unreadable"), "bad_request", Some("pay"));
    let statuses = ["{}", "{}", r#"{"order":8}"#].map(|body| send("Content-Type: application/json", body).status());
    assert_eq!((statuses, gateway.requests().len()), ([200, 409, 200], 2));
}
