//! The caller's connection: keep-alive, pipelining, refusals in mid-upload, and callers that leave.

use std::thread;
use std::time::Duration;

use crate::support::*;

/// A sidecar whose only circuit has opened and will stay so.
fn open_circuit(gateway: &Gateway) -> Sidecar {
    let sidecar = Sidecar::start(&gateway.url(), "[defaults.breaker]\nconsecutive_failures = 1\ncooldown = '1h'");
    gateway.once(Reply::status(500));
    sidecar.post("/failing");
    sidecar
}

#[test]
fn pipelined_calls_are_answered_in_order() {
    let gateway = Gateway::http();
    gateway.on_request(|request| Reply::new(200, &[], &request.body));
    let sidecar = Sidecar::start(&gateway.url(), "");
    let calls = [("POST /", "one"), ("POST /..", "refused"), ("PUT /", "two"), ("GET /", "")];
    let mut client = sidecar.begin(calls.map(|(start, body)| request(start, &[], body)).concat());
    assert_eq!(client.answer().text(), "one");
    assert_error(&client.answer(), "bad_request", None);
    assert_eq!(client.answer().text(), "two");
    assert_eq!(client.answer().text(), "");
}

#[test]
fn concurrent_callers_each_get_their_own_answer() {
    let gateway = Gateway::http();
    gateway.on_request(|request| Reply::new(200, &[], &request.body));
    let sidecar = Sidecar::start(&gateway.url(), "");
    thread::scope(|scope| {
        for caller in 0..16 {
            let mut client = sidecar.connect();
            scope.spawn(move || {
                for order in (0..25).map(|call| format!("order={caller}-{call}")) {
                    assert_eq!(client.call(request("POST /", &[], &order)).text(), order);
                }
            });
        }
    });
    assert_eq!(gateway.requests().len(), 400);
    assert_eq!(sidecar.counts("gateway"), [400, 0, 0, 0]);
}

#[test]
fn an_http_1_0_caller_is_served_over_http_1_1() {
    let gateway = Gateway::http();
    gateway.always(Reply::head(200, &["Transfer-Encoding: chunked"]).send(chunk(noise(100_000))).send(chunk("")));
    let sidecar = Sidecar::start(&gateway.url(), "");
    let mut client = sidecar.connect();
    let answer = client.call("POST /a HTTP/1.0\r\nContent-Length: 3\r\n\r\na=1");
    assert!(answer.header("transfer-encoding").is_none() && answer.body == noise(100_000), "{answer:?}");
    assert!(client.is_closed());
    let seen = gateway.last_request();
    assert_eq!((&*seen.line, seen.text()), ("POST /a HTTP/1.1", "a=1"));
    assert_eq!(seen.names(), ["content-length", "host"]);
}

#[test]
fn a_callers_close_ends_its_own_connection_and_not_the_gateways() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), NO_SPARES);
    for _ in 0..2 {
        let mut client = sidecar.connect();
        assert_eq!(client.call(request("POST /", &["Connection: close"], "a=1")).status(), 200);
        assert!(client.is_closed());
    }
    assert_eq!(gateway.connections(), 1);
}

#[test]
#[ignore = "takes two minutes: `.ci/run` runs it"]
fn an_idle_connection_stays_open_for_two_minutes() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    let (mut used, mut unused) = (sidecar.connect(), sidecar.connect());
    used.call(request("POST /", &[], "a=1"));
    thread::sleep(Duration::from_secs(120));
    assert_eq!(used.call(request("POST /", &[], "a=2")).status(), 200);
    assert_eq!(unused.call(request("POST /", &[], "a=3")).status(), 200);
}

#[test]
fn an_upload_that_keeps_coming_may_outlast_the_timeout() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "[defaults]\ntimeout = '1s'");
    let mut client = sidecar.begin(request("POST /", &["Content-Length: 30"], ""));
    for _ in 0..30 {
        thread::sleep(Duration::from_millis(50));
        client.send("x");
    }
    assert_eq!(client.answer().status(), 200);
}

#[test]
fn a_refusal_reaches_a_caller_that_writes_a_large_body_before_it_reads() {
    let gateway = Gateway::http();
    let upload = request("POST /", &[], vec![0; 12 << 20]);
    assert_error(&open_circuit(&gateway).call(&upload), "circuit_open", Some("gateway"));
    let strict = Sidecar::start(&gateway.url(), "[defaults]\nmax_request_body = '1KiB'");
    assert_error(&strict.call(&upload), "body_too_large", Some("gateway"));
    assert_eq!(gateway.targets(), ["/failing"]);
}

#[test]
fn a_refusal_of_a_small_body_keeps_the_connection() {
    let gateway = Gateway::http();
    let sidecar = open_circuit(&gateway);
    let mut client = sidecar.connect();
    for _ in 0..3 {
        client.send(request("POST /", &["Content-Length: 2000"], ""));
        // A round trip, so that the head is read before the body is written, as with Python's http.client.
        sidecar.admin("/healthz");
        assert_error(&client.call([b'x'; 2000]), "circuit_open", Some("gateway"));
    }
}

#[test]
fn a_caller_that_expects_100_continue_is_refused_before_it_sends_a_body() {
    let gateway = Gateway::http();
    let head = request("POST /", &["Expect: 100-continue", "Content-Length: 2000"], "");
    assert_error(&open_circuit(&gateway).call(&head), "circuit_open", Some("gateway"));
    let strict = Sidecar::start(&gateway.url(), "[defaults]\nmax_request_body = '1KiB'");
    assert_error(&strict.call(&head), "body_too_large", Some("gateway"));
}

#[test]
fn a_sent_call_runs_on_and_is_counted_when_its_caller_leaves() {
    for (status, counts) in [(200, [1, 0, 0, 0]), (500, [0, 1, 0, 0])] {
        let (gateway, answer) = (Gateway::http(), Gate::default());
        let sidecar = Sidecar::start(&gateway.url(), "");
        gateway.once(Reply::status(status).after(&answer));
        let client = sidecar.begin(request("POST /", &[], "a=1"));
        gateway.wait_for_requests(1);
        client.leave();
        assert_eq!(sidecar.route("gateway")["in_flight"], 1);

        answer.open();
        wait_until("the call to be counted", || sidecar.counts("gateway") == counts);
        wait_until("the call to end", || sidecar.route("gateway")["in_flight"] == 0);
        assert_eq!(gateway.requests().len(), 1);
    }
}

#[test]
fn a_sent_call_whose_caller_left_still_times_out() {
    let (gateway, never) = (Gateway::http(), Gate::default());
    let sidecar = Sidecar::start(&gateway.url(), "[defaults]\ntimeout = '1s'");
    gateway.once(Reply::default().wait(&never));
    let client = sidecar.begin(request("POST /", &[], "a=1"));
    gateway.wait_for_requests(1);
    client.leave();
    wait_until("a failure", || sidecar.counts("gateway") == [0, 1, 0, 0]);
    assert_eq!(sidecar.route("gateway")["last_failure"]["error"], "timeout");
}

#[test]
fn a_call_whose_caller_leaves_while_it_connects_is_never_sent() {
    let (authority, handshake) = (Authority::generate(), Gate::default());
    let gateway = Gateway::https(authority.server("localhost"));
    gateway.hold_new_connections(&handshake);
    let sidecar = Sidecar::trusting(&authority, &gateway.url(), "connect_timeout = '1m'");
    let client = sidecar.begin(request("POST /abandoned", &[], "a=1"));
    wait_until("a connection", || gateway.connections() == 1);
    client.leave();

    handshake.open();
    wait_until("the call to end", || sidecar.route("gateway")["in_flight"] == 0);
    sidecar.post("/next");
    assert_eq!(gateway.targets(), ["/next"]);
    assert_eq!(sidecar.counts("gateway")[..2], [1, 0]);
}

#[test]
fn an_abandoned_upload_is_never_sent() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    for (framing, part) in [("Content-Length: 11", b"amount=1".to_vec()), ("Transfer-Encoding: chunked", chunk("a=1"))]
    {
        let client = sidecar.begin([request("POST /abandoned", &[framing], ""), part].concat());
        wait_until("the upload to begin", || sidecar.metric("breakerd_buffered_bytes") > 0.0);
        client.leave();
        sidecar.wait_for_metric("breakerd_buffered_bytes", 0);
    }
    wait_until("the calls to end", || sidecar.counts("gateway").iter().sum::<u64>() == 2);
    sidecar.post("/next");
    assert_eq!(gateway.targets(), ["/next"]);
    assert_eq!(sidecar.counts("gateway"), [1, 0, 2, 0]);
}

/// The pauses are long enough for the sidecar to park the connection in between.
#[test]
fn a_connection_survives_pauses_between_calls_and_within_a_head() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    let mut client = sidecar.connect();
    let pieces = [
        "POST /one HTTP/1.1\r\nHost: localhost\r\nContent-Length: 3\r\n\r\na=1\r\n",
        "POST /two HTTP/1.1\r\nHost: localhost\r\n\r\nPOST ",
        "/three HTTP/1.1\r\nHost: localhost\r\nContent-Length: 3\r\n\r",
    ];
    for piece in pieces {
        client.send(piece);
        thread::sleep(Duration::from_millis(800));
    }
    client.send("\na=3");
    assert_eq!([(); 3].map(|()| client.answer().status()), [200; 3]);
    assert_eq!(gateway.targets(), ["/one", "/two", "/three"]);
    assert_eq!(gateway.last_request().text(), "a=3");
}

#[test]
fn a_pipelined_call_is_not_sent_once_its_caller_has_left() {
    let (gateway, answer) = (Gateway::http(), Gate::default());
    let sidecar = Sidecar::start(&gateway.url(), "");
    gateway.once(Reply::status(200).after(&answer));
    let mut client = sidecar.begin(["POST /sent", "POST /abandoned"].map(|start| request(start, &[], "a=1")).concat());
    gateway.wait_for_requests(1);
    client.stop_writing();
    sidecar.admin("/healthz");
    answer.open();
    client.leave();
    sidecar.post("/next");
    assert_eq!(gateway.targets(), ["/sent", "/next"]);
}

/// Some clients end a body with a line break that its length doesn't count.
#[test]
fn a_stray_line_break_does_not_hide_that_the_caller_has_left() {
    let (authority, handshake) = (Authority::generate(), Gate::default());
    let gateway = Gateway::https(authority.server("localhost"));
    gateway.hold_new_connections(&handshake);
    let sidecar = Sidecar::trusting(&authority, &gateway.url(), "connect_timeout = '1m'");
    let mut client = sidecar.begin([&request("POST /abandoned", &[], "a=1")[..], b"\r\n"].concat());
    wait_until("a connection", || gateway.connections() == 1);
    client.stop_writing();
    sidecar.admin("/healthz");
    handshake.open();
    client.leave();
    sidecar.post("/next");
    assert_eq!(gateway.targets(), ["/next"]);
}

/// A stopped process stands for a backlog, or a throttled CPU.
#[test]
fn a_write_whose_caller_left_before_it_was_read_is_not_sent_on_a_pooled_connection() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    sidecar.post("/first");
    for stray in ["", "\r\n"] {
        sidecar.process.freeze();
        let mut client = sidecar.begin([&charge("/abandoned", &[]), stray.as_bytes()].concat());
        client.stop_writing();
        sidecar.process.signal(Signal::CONT);
        client.leave();
    }
    sidecar.post("/next");
    assert_eq!(gateway.targets(), ["/first", "/next"]);
}

#[test]
fn a_caller_that_leaves_behind_stray_line_breaks_just_before_the_answer_is_warned_of() {
    let (gateway, answer) = (Gateway::http(), Gate::default());
    let sidecar = Sidecar::start(&gateway.url(), "");
    gateway.once(Reply::status(201).after(&answer));
    let mut client = sidecar.begin([&charge("/", &[])[..], b"\r\n"].concat());
    gateway.wait_for_requests(1);
    client.send("\r\n");
    sidecar.admin("/healthz");
    client.stop_writing();
    answer.open();
    assert_eq!(sidecar.wait_for_log("caller_left")["status"], 201);
}
