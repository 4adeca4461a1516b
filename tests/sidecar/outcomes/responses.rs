//! Which of the gateway's responses leave a doubt.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;

use super::*;

#[test]
fn a_resend_that_gets_no_final_answer_is_unknown_and_listed() {
    let (gateway, sidecar) = start(RESENDS);
    for (status, delivery) in
        [(302, Some("unknown")), (307, Some("unknown")), (202, Some("unknown")), (303, None), (201, None)]
    {
        gateway.in_turn([Reply::default().cut(), Reply::status(status)]);
        let response = pay(&sidecar, &format!("key-{status}"));
        assert_eq!((response.status(), response.header("breakerd-delivery")), (status, delivery));
    }
    assert_causes(&sidecar, &[("resend_refused", 302), ("resend_refused", 307), ("resend_refused", 202)]);
    assert_eq!(sidecar.metric("breakerd_unheard_writes_total{route=\"pay\"}"), 3.0);
}

#[test]
fn failure_statuses_can_add_doubts_and_can_remove_none() {
    let (gateway, sidecar) = start("[routes.pay]\npath = '/pay'\nbreaker.failure_statuses = [503, 404, 401, 429]");
    for status in [500, 408, 424, 404, 401, 429, 501, 402, 200] {
        gateway.once(Reply::status(status));
        assert_eq!(pay(&sidecar, &format!("key-{status}")).status(), status);
    }
    assert_causes(&sidecar, &[500, 408, 424, 404].map(|status| ("failure", status)));
    assert_eq!(sidecar.counts("pay")[1], 3);
}

#[test]
fn a_key_in_use_is_listed_however_the_gateway_says_it() {
    let (gateway, sidecar) = start("");
    let gzipped = |code: &str| {
        let mut body = GzEncoder::new(Vec::new(), Compression::default());
        write!(body, r#"{{"status":422,"errorCode":"{code}"}}"#).unwrap();
        Reply::new(422, &["Content-Encoding: gzip", "Content-Type: application/json"], body.finish().unwrap())
    };
    gateway.in_turn([gzipped("704"), gzipped("101"), Reply::status(409)]);
    assert_eq!([pay(&sidecar, "a").status(), pay(&sidecar, "b").status(), sidecar.post("/").status()], [422, 422, 409]);
    assert_causes(&sidecar, &[("key_in_use", 422), ("key_in_use", 409)]);
}

#[test]
fn a_rule_decides_the_outcome_apart_from_what_the_response_counts_as() {
    let rules = "[routes.pay]\npath = '/pay'\nrepeats = 'refuse'\nanswers = [
        { status = [500], counts_as = 'ignored' },
        { status = [502], counts_as = 'success' },
        { status = [503], outcome = 'answered' },
        { status = [422], outcome = 'in_doubt' },
        { status = [402], outcome = 'not_made' }]";
    let (gateway, sidecar) = start(rules);
    for status in [500, 502, 503, 422, 402] {
        gateway.once(Reply::status(status));
        let response = pay(&sidecar, &format!("key-{status}"));
        assert_eq!(
            (response.status(), response.header("breakerd-delivery")),
            (status, (status == 422).then_some("unknown"))
        );
    }
    assert_causes(&sidecar, &[("failure", 500), ("failure", 422)]);
    assert_eq!(sidecar.counts("pay"), [3, 1, 1, 0]);
    let repeats = [500, 502, 503, 422, 402].map(|status| pay(&sidecar, &format!("key-{status}")).status());
    assert_eq!(repeats, [409, 409, 409, 409, 200]);
}

#[test]
fn a_rule_never_clears_an_earlier_attempt() {
    let rules = "answers = [{ status = [402, 200], outcome = 'not_made' }, { status = [500], counts_as = 'success' }]";
    let (gateway, sidecar) = start(&[RESENDS, rules].concat());
    for status in [402, 200, 500] {
        gateway.in_turn([Reply::default().cut(), Reply::status(status)]);
        assert_eq!(pay(&sidecar, &format!("key-{status}")).header("breakerd-delivery"), Some("unknown"));
    }
    assert_causes(&sidecar, &[402, 200, 500].map(|status| ("resend_refused", status)));
}

#[test]
fn an_approval_that_breaks_off_is_listed_with_its_status() {
    let (gateway, sidecar) = start("");
    gateway.once(Reply::head(200, &["Content-Length: 100"]).send("{").cut());
    assert_error(&pay(&sidecar, "a"), "connection_lost", Some("gateway"));
    assert_causes(&sidecar, &[("connection_lost", 200)]);
}

#[test]
fn a_get_that_moves_money_is_sent_once_and_listed() {
    let routes = "[routes.refund]\npath = '/refund'\nmethods = ['GET']\nrepeats = 'refuse'\nget_is_write = true
        idempotency_key = { query = 'order' }\n[routes.rest]\npath = '/'";
    let (gateway, sidecar) = start(routes);
    gateway.once(Reply::default().cut());
    assert_error(&sidecar.call(get("/refund?order=1")), "connection_lost", Some("refund"));
    assert_error(&sidecar.call(get("/refund?order=1")), "duplicate", Some("refund"));
    assert_eq!(sidecar.call(get("/refund?order=2")).status(), 200);
    assert_eq!(gateway.targets(), ["/refund?order=1", "/refund?order=2"]);
    assert_eq!(doubts(&sidecar).iter().map(|doubt| &doubt["method"]).collect::<Vec<_>>(), ["GET"]);
}

#[test]
fn each_pipelined_write_whose_response_was_never_written_is_listed() {
    let (gateway, sidecar) = start("");
    let response = noise(60_000);
    gateway.always(Reply::new(201, &[], &response));
    let mut caller = TcpStream::connect(sidecar.address).unwrap();
    caller.write_all(&charge("/", &[]).repeat(400)).unwrap();
    let mut sent = 0;
    wait_until("the caller's socket to fill", || {
        std::thread::sleep(Duration::from_millis(500));
        std::mem::replace(&mut sent, gateway.requests().len()) == sent && sent > 0
    });

    // While the sidecar is frozen, the caller can read exactly what had been written.
    sidecar.process.freeze();
    let mut written = Vec::new();
    caller.set_read_timeout(Some(Duration::from_millis(500))).unwrap();
    assert!(caller.read_to_end(&mut written).is_err());
    socket2::SockRef::from(&caller).set_linger(Some(Duration::ZERO)).unwrap();
    drop(caller);
    sidecar.process.signal(Signal::CONT);

    let each = response.len() + memchr::memmem::find(&written, b"\r\n\r\n").unwrap() + 4;
    let unheard = gateway.requests().len() - written.len() / each;
    assert!(unheard > 0 && written.len() > each);
    sidecar.wait_for_metric("breakerd_unheard_writes_total{route=\"gateway\"}", unheard);
    assert_causes(&sidecar, &vec![("caller_left", 201); unheard]);
}
