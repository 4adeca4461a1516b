//! Health checks are answered whatever the admin port's other clients do.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use crate::support::*;

/// Gives up before the 5 s after which an idle connection would make room anyway.
#[track_caller]
fn assert_healthy(sidecar: &Sidecar) {
    for target in ["/healthz", "/readyz"] {
        let mut probe = TcpStream::connect(sidecar.admin_address).unwrap();
        probe.set_read_timeout(Some(Duration::from_secs(4))).unwrap();
        probe.write_all(&get(target)).unwrap();
        let mut start = [0; 12];
        probe.read_exact(&mut start).expect("the health check was not answered");
        assert_eq!(&start, b"HTTP/1.1 200");
    }
}

fn ask(sidecar: &Sidecar, requests: Vec<u8>) -> Client {
    let mut client = Client::connect(sidecar.admin_address);
    client.send(requests);
    client
}

#[test]
fn status_pages_and_silent_clients_leave_room_and_streams_stay_open() {
    let sidecar = Sidecar::start(&Port::reserve().url(), "");
    let descriptors = sidecar.metric("process_open_fds");
    let mut streams = [(); 32].map(|()| ask(&sidecar, get("/internal/events")));
    let mut events = streams.each_mut().map(Client::head);
    let _polls = [(); 32].map(|()| ask(&sidecar, get("/internal/circuit-breaker")));
    assert_healthy(&sidecar);
    let _silent = [(); 100].map(|()| Client::connect(sidecar.admin_address));
    assert_healthy(&sidecar);
    assert!(sidecar.metric("process_open_fds") <= descriptors + 65.0);

    sidecar.control("gateway/force-open", &[]);
    for (stream, events) in streams.iter_mut().zip(&mut events) {
        stream.read_body(events, 100);
        assert_mentions(&String::from_utf8_lossy(&events.body), &["data: "]);
    }
}

#[test]
fn clients_that_stop_reading_metrics_leave_room() {
    let sidecar = Sidecar::start(&Port::reserve().url(), "");
    // More answers than the kernel's buffers hold.
    let _stalled = [(); 64].map(|()| ask(&sidecar, get("/metrics").repeat(700)));
    assert_healthy(&sidecar);
}

#[test]
fn only_a_few_large_answers_wait_for_their_readers() {
    // The fleet's page is made whole before it is sent, and has about 1 MB here.
    let routes: String = (0..8000).map(|number| format!("[routes.{number:0>100}]\npath = '/{number}'\n")).collect();
    let sidecar = Sidecar::start(&Port::reserve().url(), &routes);
    let mut stalled = [(); 8].map(|()| {
        let mut client = ask(&sidecar, get("/internal/fleet"));
        (client.head(), client)
    });
    assert_healthy(&sidecar);
    let whole = stalled.each_mut().map(|(answer, client)| {
        client.read_body(answer, usize::MAX);
        answer.whole
    });
    assert_eq!(whole, [false, false, false, false, true, true, true, true]);
}
