//! When a call gets another attempt, and what its caller hears.

use std::time::{Duration, Instant};

use crate::support::*;

const KEY: &[&str] = &["Idempotency-Key: order-17"];
const QUICK: &str = "[defaults.retry]\nbackoff = '1ms'\n";
const OPTED_IN: &str = "[routes.charge]\npath = '/charge'\nmethods = ['POST']\n\
                        retry.resend_writes_with_header = 'idempotency-KEY'\n";

fn start(breaker: &str, rest: &str) -> (Gateway, Sidecar) {
    let gateway = Gateway::http();
    let config = upstream(&gateway.url(), &[breaker, QUICK, rest].concat());
    (gateway, Sidecar::start_verbose("debug", &config))
}

fn lost() -> Reply {
    Reply::default().reset()
}

fn busy_for(seconds: u32) -> Reply {
    Reply::new(503, &[&format!("Retry-After: {seconds}")], "busy")
}

/// The answer to a call, and how often the gateway got its request.
fn sent(gateway: &Gateway, sidecar: &Sidecar, request: &[u8]) -> (Message, usize) {
    let before = gateway.requests().len();
    (sidecar.call(request), gateway.requests().len() - before)
}

#[track_caller]
fn assert_relayed(answer: &Message, status: u16) {
    let own = (answer.header("breakerd-error"), answer.header("breakerd-delivery"));
    assert_eq!((answer.status(), own), (status, (None, None)), "{answer:?}");
}

#[test]
fn a_read_is_retried_after_a_loss_or_a_listed_status_and_counts_once() {
    let (gateway, sidecar) = start(OPENS_AT_ONCE, "");
    let cut_off = Reply::head(200, &["Content-Length: 9"]).send("half").cut();
    for failure in [lost(), cut_off, Reply::status(502), Reply::status(503), Reply::status(504)] {
        gateway.in_turn([failure.clone(), failure]);
        let (answer, times) = sent(&gateway, &sidecar, &get("/"));
        assert_eq!((answer.text(), answer.status(), times), ("from the gateway", 200, 3));
    }
    assert_eq!(sidecar.counts("gateway"), [5, 0, 0, 0]);
    assert_eq!(sidecar.metric("breakerd_retries_total{route=\"gateway\"}"), 10.0);
}

#[test]
fn only_get_head_and_options_are_reads() {
    let (gateway, sidecar) = start(NEVER_OPENS, "");
    for failure in [lost(), Reply::new(503, &[], "")] {
        gateway.always(failure);
        for method in ["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE", "TRACE", "PURGE", "get"] {
            let before = gateway.requests().len();
            sidecar.begin(request(&format!("{method} /"), KEY, "")).head();
            let expected = if ["GET", "HEAD", "OPTIONS"].contains(&method) { 3 } else { 1 };
            assert_eq!(gateway.requests().len() - before, expected, "{method}");
        }
    }
}

#[test]
fn the_last_attempts_result_is_the_callers() {
    let (gateway, sidecar) = start(NEVER_OPENS, "");
    gateway.in_turn([Reply::status(502), lost(), Reply::status(504)]);
    assert_relayed(&sidecar.call(get("/")), 504);
    gateway.in_turn([Reply::status(502), Reply::status(503), lost()]);
    assert_error(&sidecar.call(get("/")), "connection_lost", Some("gateway"));
    gateway.in_turn([lost(), Reply::status(429)]);
    assert_relayed(&sidecar.call(get("/")), 429);
    assert_eq!(sidecar.counts("gateway"), [0, 2, 1, 0]);
}

#[test]
fn other_endings_are_final() {
    let (gateway, sidecar) = start(NEVER_OPENS, "");
    let forbidden = Reply::new(503, &["Stripe-Should-Retry: false"], "");
    let endings = [
        (Reply::status(500), 500),
        (Reply::status(429), 429),
        (Reply::new(400, &["Stripe-Should-Retry: true"], ""), 400),
        (Reply::raw("not HTTP\r\n\r\n"), 504),
        (forbidden, 503),
        (busy_for(3), 503),
        (Reply::new(503, &["Retry-After: Fri, 01 Jan 2100 00:00:00 GMT"], ""), 503),
    ];
    for (ending, status) in endings {
        gateway.once(ending);
        let (answer, times) = sent(&gateway, &sidecar, &get("/"));
        assert_eq!((answer.status(), times), (status, 1), "{answer:?}");
    }
}

#[test]
fn a_route_sets_its_own_attempts_and_statuses() {
    let routes = "[routes.off]\npath = '/off'\nretry.max_attempts = 1\n\
                  [routes.own]\npath = '/own'\nretry = { max_attempts = 5, statuses = [500] }";
    let (gateway, sidecar) = start(NEVER_OPENS, routes);
    for (status, target, expected) in [(503, "/off", 1), (503, "/own", 1), (500, "/own", 5)] {
        gateway.always(Reply::status(status));
        assert_eq!(sent(&gateway, &sidecar, &get(target)).1, expected, "{status} {target}");
    }
}

#[test]
fn a_write_that_provably_was_not_sent_is_tried_again() {
    let authority = Authority::generate();
    let gateway = Gateway::https(authority.server("localhost"));
    let sidecar = Sidecar::trusting(&authority, &gateway.url(), &[NO_SPARES, PATIENT, NEVER_OPENS, QUICK].concat());
    let mut handshakes_to_break = 5;
    gateway.on_accept(move || {
        handshakes_to_break -= 1;
        if handshakes_to_break >= 0 { lost() } else { Reply::default() }
    });
    assert_error(&sidecar.post("/"), "connect_failed", Some("gateway"));
    assert_eq!(sidecar.post("/").status(), 200);
    assert_eq!((gateway.connections(), gateway.requests().len()), (6, 1));
    assert_eq!(sidecar.counts("gateway"), [1, 1, 0, 0]);
}

#[test]
fn a_write_is_resent_only_with_the_opt_in_and_a_key_that_the_gateway_sees() {
    let (gateway, sidecar) = start(NEVER_OPENS, OPTED_IN);
    let calls: [(&str, &[&str], usize); 7] = [
        ("/charge", KEY, 3),
        ("/other", KEY, 1),
        ("/charge", &[], 1),
        ("/charge", &["Idempotency-Key:"], 1),
        ("/charge", &["Idempotency-Key: \t "], 1),
        ("/charge", &["X-Idempotency-Key: order-17"], 1),
        ("/charge", &[KEY[0], "Connection: Idempotency-Key"], 1),
    ];
    for failure in [lost(), Reply::status(503)] {
        gateway.always(failure);
        for (target, headers, expected) in calls {
            assert_eq!(sent(&gateway, &sidecar, &charge(target, headers)).1, expected, "{target} {headers:?}");
        }
    }
    sidecar.post("/charge");
    assert_eq!(gateway.last_request().names(), ["content-length", "host"]);
}

#[test]
fn every_attempt_sends_the_same_bytes() {
    let gateway = Gateway::http();
    let config = upstream(&format!("{}/base", gateway.url()), &[QUICK, OPTED_IN].concat());
    let sidecar = Sidecar::start_in(Folder::with_config(format!("preserve_header_case = true\n{config}")));
    let (start, body) = ("POST /charge?a=%20", noise(300_000));
    let in_chunks = request(start, &[KEY[0], "Transfer-Encoding: chunked", "Trailer: X-Sum"], "");
    let requests = [
        request(start, &[KEY[0], "x-TAG: b", "Accept: */*", "X-Tag: a"], &body),
        [&in_chunks, &chunk(&body), &b"0\r\nX-Sum: 7\r\n\r\n"[..]].concat(),
    ];
    for request in requests {
        gateway.in_turn([lost(), Reply::status(503)]);
        let (answer, times) = sent(&gateway, &sidecar, &request);
        assert_eq!((answer.status(), times), (200, 3));
    }
    for attempts in gateway.requests().chunks(3) {
        let first = &attempts[0];
        for other in attempts {
            assert_eq!((&other.line, &other.headers, &other.trailers), (&first.line, &first.headers, &first.trailers));
            assert!(other.body == body);
        }
    }
}

#[test]
fn a_retry_waits_at_least_retry_after() {
    let (gateway, sidecar) = start("", "");
    gateway.once(busy_for(1));
    let began = Instant::now();
    assert_eq!(sidecar.call(get("/")).status(), 200);
    assert!(began.elapsed() >= Duration::from_secs(1));
}

#[test]
fn a_retry_that_would_start_after_the_timeout_is_not_waited_for() {
    let (gateway, sidecar) = start("", "max_backoff = '1m'\n[defaults]\ntimeout = '30s'");
    gateway.once(busy_for(30));
    assert_eq!(sidecar.call(get("/")).header("retry-after"), Some("30"));
}

#[test]
fn a_write_is_resent_only_while_half_the_timeout_is_left() {
    let (gateway, sidecar) = start("", &format!("{OPTED_IN}[defaults]\ntimeout = '3s'"));
    let late = Reply::default().pause(Duration::from_millis(1550)).reset();
    gateway.in_turn([late.clone(), late]);
    let (mut read, mut write) = (sidecar.begin(get("/")), sidecar.begin(charge("/charge", KEY)));
    assert_error(&write.answer(), "connection_lost", Some("charge"));
    assert_eq!((read.answer().status(), gateway.requests().len()), (200, 3));
}

#[test]
fn the_timeout_covers_all_attempts_and_is_not_retried() {
    let ((gateway, sidecar), never) = (start("", "[defaults]\ntimeout = '1s'"), Gate::default());
    gateway.in_turn([Reply::status(503), Reply::default().wait(&never)]);
    assert_error(&sidecar.call(get("/")), "timeout", Some("gateway"));
    gateway.wait_for_requests(2);
    assert_eq!(gateway.requests().len(), 2);
}

#[test]
fn the_budget_allows_a_share_of_the_calls_and_ten_retries_a_second() {
    let (gateway, sidecar) = start(NEVER_OPENS, "max_attempts = 100\nmax_backoff = '1ms'\nbudget = 0.5");
    gateway.always(Reply::status(503));
    let mut client = sidecar.connect();
    for _ in 0..20 {
        assert_relayed(&client.call(get("/")), 503);
    }
    assert_eq!(gateway.requests().len(), 20 + 100 + 10);
}

#[test]
fn a_probe_is_not_retried() {
    let (gateway, sidecar) = start("[defaults.breaker]\nconsecutive_failures = 1\ncooldown = '50ms'\n", "");
    gateway.always(Reply::status(503));
    assert_eq!(sent(&gateway, &sidecar, &get("/")).1, 3);
    sidecar.wait_for_changes("gateway", 2);
    let (answer, times) = sent(&gateway, &sidecar, &get("/"));
    assert_eq!((answer.text(), times), ("from the gateway", 1));
}

#[test]
fn a_circuit_that_opens_during_the_backoff_leaves_the_caller_the_earlier_result() {
    let (gateway, sidecar) = start(OPENS_AT_ONCE, OPTED_IN);
    gateway.in_turn([busy_for(2), Reply::status(500)]);
    let mut waiting = sidecar.begin(charge("/charge", KEY));
    sidecar.wait_for_log("retrying");
    assert_eq!(sidecar.post("/charge").status(), 500);
    // Leaves a connection in the pool, so that a resend would have nothing to wait for.
    assert_eq!(sidecar.post("/other").status(), 200);
    assert_relayed(&waiting.answer(), 503);
    assert_eq!((gateway.requests().len(), sidecar.counts("charge")), (3, [0, 2, 0, 0]));
}

#[test]
fn a_caller_that_leaves_during_the_backoff_ends_the_attempts() {
    let (gateway, sidecar) = start("", "");
    gateway.once(busy_for(2));
    let waiting = sidecar.begin(get("/"));
    sidecar.wait_for_log("retrying");
    waiting.leave();
    wait_until("the call to be counted", || sidecar.counts("gateway") == [0, 1, 0, 0]);
    assert_eq!(gateway.requests().len(), 1);
}

#[test]
fn a_resend_that_cannot_connect_does_not_hide_the_attempt_that_was_sent() {
    let authority = Authority::generate();
    for (ending, status, error) in
        [(lost(), 504, Some("connection_lost")), (Reply::new(502, &["Connection: close"], ""), 502, None)]
    {
        let gateway = Gateway::https(authority.server("localhost"));
        let sidecar = Sidecar::trusting(&authority, &gateway.url(), &[NO_SPARES, PATIENT, QUICK, OPTED_IN].concat());
        let mut first = Some(Reply::default());
        gateway.on_accept(move || first.take().unwrap_or_else(lost));
        gateway.once(ending);
        let answer = sidecar.call(charge("/charge", KEY));
        assert_eq!((answer.status(), answer.header("breakerd-error")), (status, error));
        assert_eq!((gateway.connections(), gateway.requests().len()), (3, 1));
    }
}

#[test]
fn still_running_gives_way_to_the_earlier_result() {
    let (gateway, sidecar) = start(NEVER_OPENS, OPTED_IN);
    for status in [409, 429] {
        gateway.in_turn([lost(), Reply::status(status), Reply::status(502), Reply::status(status)]);
        assert_error(&sidecar.call(charge("/charge", KEY)), "connection_lost", Some("charge"));
        assert_relayed(&sidecar.call(charge("/charge", KEY)), 502);
    }
    assert_eq!((gateway.requests().len(), sidecar.counts("charge")), (8, [0, 4, 0, 0]));
}

#[test]
fn any_other_4xx_to_a_resend_is_relayed_as_unknown() {
    let (gateway, sidecar) = start(NEVER_OPENS, OPTED_IN);
    for (status, delivery) in [(400, Some("unknown")), (402, Some("unknown")), (201, None), (500, None)] {
        gateway.in_turn([lost(), Reply::status(status), Reply::status(status)]);
        let answer = sidecar.call(charge("/charge", KEY));
        assert_eq!((answer.status(), answer.text()), (status, "from the gateway"));
        assert_eq!((answer.header("breakerd-delivery"), answer.header("breakerd-error")), (delivery, None));
        assert_relayed(&sidecar.call(charge("/charge", KEY)), status);
    }
}

#[test]
fn an_answer_that_forbids_a_retry_in_any_gateways_words_gets_none() {
    let (gateway, sidecar) = start(NEVER_OPENS, "");
    for (header, times) in [("transient-error: false", 1), ("X-Should-Retry: false", 1), ("transient-error: true", 3)] {
        gateway.always(Reply::new(503, &[header], ""));
        assert_eq!(sent(&gateway, &sidecar, &get("/")).1, times, "{header}");
    }
}

#[test]
fn a_retry_after_that_is_neither_seconds_nor_a_date_is_ignored() {
    let (gateway, sidecar) = start(NEVER_OPENS, "");
    for value in ["NaN", "inf", "1e9", "-5", "soon", ""] {
        gateway.once(Reply::new(503, &[&format!("Retry-After: {value}")], ""));
        assert_eq!(sent(&gateway, &sidecar, &get("/")).1, 2, "{value}");
    }
}

#[test]
fn on_a_read_only_route_a_post_is_retried_and_never_in_doubt() {
    let (gateway, sidecar) = start(NEVER_OPENS, "[routes.search]\npath = '/search'\nread_only = true");
    gateway.always(lost());
    let unheard = || sidecar.metric("breakerd_unheard_writes_total{route=\"search\"}");
    assert_eq!((sent(&gateway, &sidecar, &charge("/search", &[])).1, unheard()), (3, 0.0));
    assert_eq!((sent(&gateway, &sidecar, &request("DELETE /search", &[], "")).1, unheard()), (1, 1.0));
}
