//! An answer is held while it is small and young, and then streams. Cut off, it never looks whole.

use std::io::Write;
use std::time::Duration;

use crate::support::*;

const CHUNKED: &str = "Transfer-Encoding: chunked";
const EVENTS: &str = "Content-Type: text/event-stream; charset=utf-8";

#[test]
fn an_answer_cut_off_while_held_is_connection_lost() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "[defaults.breaker]\nconsecutive_failures = 100");
    let replies = [
        Reply::head(200, &["Content-Length: 100"]).cut(),
        Reply::head(200, &["Content-Length: 100"]).send("half").cut(),
        Reply::head(200, &["Content-Length: 100"]).send("half").reset(),
        Reply::head(200, &["Content-Length: 100000"]).send(noise(60_000)).cut(),
        Reply::head(200, &[CHUNKED]).send(chunk("half")).cut(),
        Reply::head(200, &[]).send("half").reset(),
    ];
    for reply in replies {
        gateway.once(reply);
        assert_error(&sidecar.post("/"), "connection_lost", Some("gateway"));
    }
    assert_eq!(sidecar.counts("gateway"), [0, 6, 0, 0]);
}

#[test]
fn a_large_answer_a_slow_one_and_events_all_stream() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    for (headers, start) in [(&[CHUNKED][..], noise(100_000)), (&[CHUNKED], noise(10)), (&[CHUNKED, EVENTS], noise(10))]
    {
        let rest = Gate::default();
        gateway.once(Reply::head(200, headers).send(chunk(&start)).wait(&rest).send(chunk("end")).send(chunk("")));
        let mut client = sidecar.begin(request("POST /", &[], "a=1"));
        let mut answer = client.head();
        client.read_body(&mut answer, start.len());
        assert!(answer.body == start);
        assert_eq!(sidecar.route("gateway")["in_flight"], 1);

        rest.open();
        client.read_body(&mut answer, usize::MAX);
        assert!(answer.whole && answer.body == [&start[..], b"end"].concat(), "{answer:?}");
        wait_until("the call to end", || sidecar.route("gateway")["in_flight"] == 0);
    }
    wait_until("three successes", || sidecar.counts("gateway") == [3, 0, 0, 0]);
}

/// Were either held, its silence would end in a 504 before the second was up.
#[test]
fn events_and_large_answers_do_not_wait_for_the_second_to_pass() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "[defaults]\ntimeout = '900ms'");
    let never = Gate::default();
    for reply in [Reply::head(200, &[CHUNKED, EVENTS]), Reply::head(200, &[CHUNKED]).send(chunk(noise(70_000)))] {
        gateway.once(reply.wait(&never));
        assert_eq!(sidecar.begin(request("POST /", &[], "a=1")).head().status(), 200);
    }
}

#[test]
fn an_answer_cut_off_while_streaming_breaks_the_callers_connection() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "[defaults.breaker]\nconsecutive_failures = 100");
    let start = noise(100_000);
    // An HTTP/1.0 caller has no chunks, so only a reset can tell it that an answer of unknown length was cut.
    for version in ["1.1", "1.0"] {
        let cases = [
            (Reply::head(200, &["Content-Length: 200000"]).send(&start), Reply::cut as fn(_) -> _),
            (Reply::head(200, &[CHUNKED]).send(chunk(&start)), Reply::cut),
            (Reply::head(200, &[]).send(&start), Reply::reset),
        ];
        for (reply, ending) in cases {
            let end = Gate::default();
            gateway.once(ending(reply.wait(&end)));
            let mut client = sidecar.begin(format!("POST / HTTP/{version}\r\nHost: localhost\r\n\r\n"));
            let mut answer = client.head();
            end.open();
            client.read_body(&mut answer, usize::MAX);
            assert!(answer.status() == 200 && !answer.whole, "HTTP/{version}: {answer:?}");
        }
    }
    wait_until("six failures", || sidecar.counts("gateway") == [0, 6, 0, 0]);
}

#[test]
fn a_silence_in_a_streaming_answer_ends_it_as_a_failure() {
    let (gateway, never) = (Gateway::http(), Gate::default());
    let sidecar = Sidecar::start(&gateway.url(), "[defaults]\ntimeout = '1s'");
    gateway.once(Reply::head(200, &[CHUNKED, EVENTS]).send(chunk("data: 1\n\n")).wait(&never));
    let answer = sidecar.begin(request("POST /", &[], "a=1")).answer();
    assert!(answer.status() == 200 && !answer.whole, "{answer:?}");
    wait_until("a failure", || sidecar.counts("gateway") == [0, 1, 0, 0]);
}

#[test]
fn an_answer_that_keeps_coming_may_outlast_the_timeout() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "[defaults]\ntimeout = '1s'");
    let drip = |reply: Reply, _| reply.pause(Duration::from_millis(50)).send("x");
    gateway.once((0..30).fold(Reply::head(200, &["Content-Length: 30"]), drip));
    assert_eq!(sidecar.post("/").text(), "x".repeat(30));
}

#[test]
fn a_caller_that_leaves_a_stream_ends_it_without_blaming_the_gateway() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), NO_SPARES);
    let event = |reply: Reply, _| reply.send(chunk("data: 1\n\n")).pause(Duration::from_millis(20));
    gateway.once((0..3000).fold(Reply::head(200, &[CHUNKED, EVENTS]), event));
    let mut client = sidecar.begin(request("GET /", &[], ""));
    client.head();
    client.leave();
    wait_until("the gateway's connection to close", || gateway.open_connections() == 0);
    wait_until("the call to be counted", || sidecar.counts("gateway").iter().sum::<u64>() == 1);
    let route = sidecar.route("gateway");
    assert!(route["counts"]["failure"] == 0 && route["in_flight"] == 0, "{route}");
}

#[test]
fn a_slow_reader_is_not_taken_for_a_silent_gateway() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "[defaults]\ntimeout = '1s'");
    gateway.once(Reply::new(200, &[], vec![0; 32 << 20]));
    let mut client = sidecar.begin(request("POST /", &[], "a=1"));
    let mut answer = client.head();
    std::thread::sleep(Duration::from_millis(1200));
    client.read_body(&mut answer, usize::MAX);
    assert!(answer.whole, "{answer:?}");
}

#[test]
fn an_answer_that_stalls_or_breaks_after_its_caller_left_is_a_failure() {
    for breaks in [false, true] {
        let (gateway, end) = (Gateway::http(), Gate::default());
        let sidecar = Sidecar::start(&gateway.url(), "[defaults]\ntimeout = '2s'");
        gateway.once(Reply::head(200, &["Content-Length: 200000"]).send(noise(100_000)).wait(&end).reset());
        let mut client = sidecar.begin(charge("/", &[]));
        client.head();
        client.leave();
        if breaks {
            end.open();
        }
        wait_until("the call to be counted", || sidecar.counts("gateway") != [0; 4]);
        assert_eq!(sidecar.counts("gateway"), [0, 1, 0, 0]);
    }
}

/// The reset is reported once, to the write of the upload, and the read then sees what looks like a clean end.
#[test]
fn an_early_answer_with_no_length_that_is_reset_during_the_upload_never_looks_whole() {
    let gateway = Gateway::http();
    gateway.on_head(|_| Reply::head(200, &[]).send("half").reset());
    let sidecar = Sidecar::start(&gateway.url(), NEVER_OPENS);
    let upload = request("POST /", &[], vec![0; 12 << 20]);
    for _ in 0..5 {
        assert_error(&sidecar.call(&upload), "connection_lost", Some("gateway"));
    }
}

#[test]
fn a_gateway_that_gives_up_on_a_paused_download_is_not_blamed() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let sidecar = Sidecar::start(&format!("http://{}", listener.local_addr().unwrap()), OPENS_AT_ONCE);
    let mut client = sidecar.begin(get("/"));
    let (mut upstream, _) = listener.accept().unwrap();
    upstream.peek(&mut [0]).unwrap();
    upstream.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
    upstream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000000\r\n\r\n").unwrap();
    while upstream.write_all(&[0; 1 << 20]).is_ok() {}
    drop(upstream);
    assert!(!client.answer().whole);
    wait_until("the call to be counted", || sidecar.counts("gateway") != [0; 4]);
    assert_eq!(sidecar.counts("gateway"), [0, 0, 1, 0]);
}

#[test]
fn a_probe_counts_once_its_events_flow() {
    let (gateway, never) = (Gateway::http(), Gate::default());
    let sidecar = Sidecar::start(&gateway.url(), "[defaults.breaker]\nconsecutive_failures = 1\ncooldown = '50ms'");
    gateway.once(Reply::status(500));
    sidecar.post("/");
    gateway.always(Reply::head(200, &[CHUNKED, EVENTS]).send(chunk("data: 1\n\n")).wait(&never));
    wait_until("the cooldown to end", || sidecar.route("gateway")["state"] == "half_open");
    let _probes = [(); 2].map(|()| {
        let mut probe = sidecar.begin(get("/"));
        let mut answer = probe.head();
        assert_eq!(answer.status(), 200);
        probe.read_body(&mut answer, 1);
        probe
    });
    assert_eq!(sidecar.route("gateway")["state"], "closed");
}

#[test]
fn an_answer_to_an_http_1_0_caller_does_not_look_whole_when_the_sidecar_is_killed() {
    let (gateway, never) = (Gateway::http(), Gate::default());
    let sidecar = Sidecar::start(&gateway.url(), "");
    gateway.once(Reply::head(200, &[CHUNKED, EVENTS]).send(chunk("half")).wait(&never));
    let mut client = sidecar.begin("GET / HTTP/1.0\r\n\r\n");
    let mut answer = client.head();
    sidecar.process.signal(Signal::KILL);
    client.read_body(&mut answer, usize::MAX);
    assert!(!answer.whole, "{answer:?}");
}
