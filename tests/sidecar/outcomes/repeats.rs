//! Which writes count as the same payment, where routes change or several operations share a path.

use std::time::Duration;

use super::*;

#[test]
fn a_doubt_past_its_keys_lifetime_is_refused_after_its_route_is_renamed() {
    let gateway = Gateway::http();
    let config = |name| upstream(&gateway.url(), &format!("key_lifetime = '1s'\n[routes.{name}]\npath = '/'"));
    let sidecar = Sidecar::start_in(Folder::with_config(config("old")));
    gateway.once(Reply::default().cut());
    assert_error(&pay(&sidecar, "lost"), "connection_lost", Some("old"));
    assert!(sidecar.reload(&config("new")));
    std::thread::sleep(Duration::from_secs(1));
    assert_error(&pay(&sidecar, "lost"), "duplicate", Some("new"));
    assert_eq!(sidecar.call(charge("/void", &["Idempotency-Key: lost"])).status(), 200);
    assert_eq!(gateway.targets(), ["/pay", "/void"]);
}

#[test]
fn operations_that_when_tells_apart_are_different_payments() {
    let routes = "[defaults]\nrepeats = 'refuse'\n[routes.authorize]\npath = '/ws'
        [routes.refund]\npath = '/ws'\nwhen = { header = 'SOAPAction', contains = 'Refund' }";
    let (gateway, sidecar) = start(routes);
    let send = |key: &str, action: &str| {
        sidecar.call(charge("/ws", &[&format!("Idempotency-Key: {key}"), &format!("SOAPAction: {action}")])).status()
    };
    for (key, first) in [("answered", 200), ("in doubt", 500)] {
        gateway.once(Reply::status(first));
        let statuses = ["Authorize", "Refund", "\"Refund\"", "Authorize"].map(|action| send(key, action));
        assert_eq!(statuses, [first, 200, 409, 409]);
    }
}

#[test]
fn a_response_about_another_order_or_another_query_resolves_nothing() {
    let gateway = Gateway::http();
    let routes =
        "key_lifetime = '1h'\n[routes.api]\npath = '/api'\nget_is_write = true\nreference = { query = 'order' }";
    let sidecar = Sidecar::start(&gateway.url(), routes);
    let rows_after = |start: &str, status| {
        gateway.once(Reply::status(status));
        // The second response on a connection shows that the first call is over.
        let mut caller = sidecar.connect();
        caller.call(request(start, &["Idempotency-Key: shared"], ""));
        caller.call(get("/"));
        doubts(&sidecar).len()
    };
    for (lost, other) in [("GET /api?op=capture", "GET /api?op=void"), ("POST /api?order=1", "POST /api?order=2")] {
        assert_eq!([rows_after(lost, 500), rows_after(other, 200), rows_after(lost, 200)], [1, 1, 0], "{lost}");
    }
}

#[test]
fn a_response_that_a_rule_could_not_read_frees_no_key_and_resolves_nothing() {
    let rules = "answers = [{ field = { json = '/code' }, equals = 'DUP', outcome = 'in_doubt' },
        { status = [400], outcome = 'not_made' }]";
    let routes = format!("{RESENDS}{rules}\n[routes.once]\npath = '/once'\nrepeats = 'refuse'\n{rules}");
    let (gateway, sidecar) = start(&routes);
    let brotli = |status| Reply::new(status, &["Content-Encoding: br"], "unreadable");
    let cases =
        [("a", brotli(400), 409), ("b", Reply::new(400, &[], noise(200_000)), 409), ("c", Reply::status(400), 200)];
    for (key, reply, repeat) in cases {
        gateway.once(reply);
        let send = || sidecar.call(charge("/once", &[&format!("Idempotency-Key: {key}")])).status();
        assert_eq!([send(), send()], [400, repeat], "{key}");
    }
    gateway.in_turn([Reply::default().cut(), brotli(200)]);
    assert_eq!(pay(&sidecar, "resent").header("breakerd-delivery"), Some("unknown"));
    assert_causes(&sidecar, &[("resend_refused", 200)]);
}
