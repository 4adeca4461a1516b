//! Bytes that come when nobody asked for them: from a caller while it is served, and from an upstream without end.

use std::io::Write;
use std::net::TcpListener;
use std::time::Instant;

use crate::support::*;

#[test]
fn a_late_line_break_does_not_turn_the_close_after_an_answer_into_a_reset() {
    let (gateway, gate, body) = (Gateway::http(), Gate::default(), noise(1 << 20));
    let sidecar = Sidecar::start(&gateway.url(), "");
    gateway.once(Reply::new(200, &[], &body).after(&gate));
    let mut client = sidecar.begin(charge("/", &["Connection: close"]));
    gateway.wait_for_requests(1);
    client.send("\r\n");
    sidecar.admin("/healthz");
    gate.open();
    let mut answer = client.head();
    // Slowly, so that the sidecar closes while the system still holds the end of the answer.
    for enough in (0..body.len()).step_by(64 << 10) {
        client.read_body(&mut answer, enough);
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    client.read_body(&mut answer, usize::MAX);
    assert!(answer.whole);
}

#[test]
fn a_caller_that_leaves_a_streaming_answer_behind_a_late_line_break_is_warned_of() {
    let (gateway, gate) = (Gateway::http(), Gate::default());
    let sidecar = Sidecar::start(&gateway.url(), "");
    gateway.once(
        Reply::head(201, &["Content-Type: text/event-stream", "Content-Length: 2"]).send("a").wait(&gate).send("b"),
    );
    let mut client = sidecar.begin(charge("/", &[]));
    client.head();
    client.send("\r\n");
    sidecar.admin("/healthz");
    // The close and the end of the answer then reach the sidecar in one wake-up.
    sidecar.process.freeze();
    client.stop_writing();
    gate.open();
    std::thread::sleep(std::time::Duration::from_millis(50));
    sidecar.process.signal(rustix::process::Signal::CONT);
    assert_eq!(sidecar.wait_for_log("caller_left")["status"], 201);
}

#[test]
fn a_flood_of_interim_answers_does_not_hold_off_the_timeout() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let sidecar =
        Sidecar::start(&format!("http://{}", listener.local_addr().unwrap()), "[defaults]\ntimeout = '200ms'");
    let mut client = sidecar.begin(charge("/", &[]));
    let (mut upstream, _) = listener.accept().unwrap();
    upstream.peek(&mut [0]).unwrap();
    let (flood, began) = ("HTTP/1.1 102 Processing\r\n\r\n".repeat(4096), Instant::now());
    while upstream.write_all(flood.as_bytes()).is_ok() {
        assert!(began.elapsed() < 3 * PATIENCE, "the sidecar is still reading");
    }
    assert_error(&client.answer(), "timeout", Some("gateway"));
}
