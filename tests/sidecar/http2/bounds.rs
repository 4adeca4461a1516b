//! Limits count calls, and each connection's streams, windows, heads and resets are bounded.

use super::*;

#[test]
fn windows_and_heads_are_announced_to_both_sides() {
    let (gateway, _sidecar, caller) = start("");
    let upstream = round_trip(&caller, &gateway);
    for connection in [&caller, &upstream] {
        assert!(connection.setting(Setting::Window).is_none_or(|window| window <= 64 << 10));
    }
    assert_eq!([&caller, &upstream].map(|side| side.setting(Setting::MaxHead)), [Some(32 << 10), Some(32 << 10)]);
}

#[test]
fn a_large_response_from_far_away_gets_a_large_window_unless_memory_is_short() {
    let body = noise(2 << 20);
    for (other_calls, grows) in [(0, true), (200, false)] {
        let gateway = Http2Gateway::http();
        let sidecar =
            Sidecar::start_in(Folder::with_config(format!("max_memory = '48MiB'\n{}", config(&gateway, HTTP2))));
        let caller = Connection::to(sidecar.address);
        let others: Vec<_> = (0..other_calls).map(|_| in_flight(&caller, &gateway, "/")).collect();
        let (call, served) = in_flight(&caller, &gateway, "/");
        std::thread::scope(|scope| {
            scope.spawn(|| {
                served.respond(200, &[]);
                let mut rest = &body[..];
                // The gateway sends one window in each round trip.
                while !rest.is_empty() {
                    std::thread::sleep(std::time::Duration::from_millis(40));
                    let (piece, later) = rest.split_at(served.window().min(rest.len()));
                    assert!(served.send(piece));
                    rest = later;
                }
                served.finish("");
            });
            assert!(call.whole().body == body);
        });
        assert_eq!(served.connection.setting(Setting::Window) >= Some(256 << 10), grows);
        others.into_iter().for_each(approve);
    }
}

#[test]
fn a_head_past_its_limit_is_not_relayed_and_one_within_it_is() {
    let (gateway, _sidecar, caller) = start("");
    let filler = |kibibytes: usize| format!("filler: {}", "x".repeat(kibibytes << 10));
    assert_eq!(caller.call("GET /large", &[&filler(33)], "").status(), 431);
    let (call, served) = (caller.charge("/", &[&filler(30)]), gateway.next_whole());
    served.answer(200, &[&filler(30)], "");
    assert_eq!(call.whole().header("filler").map(str::len), Some(30 << 10));

    let (call, served) = in_flight(&caller, &gateway, "/");
    served.answer(200, &[&filler(33)], "");
    assert_error(&call.whole(), "bad_response", ROUTE);
    assert_eq!(gateway.targets(), ["/", "/"]);
}

#[test]
fn a_stream_past_the_announced_limit_is_refused_unsent() {
    let gateway = Http2Gateway::http();
    let sidecar =
        Sidecar::start_in(Folder::with_config(format!("max_connections = 1100\n{}", config(&gateway, HTTP2))));
    let caller = Connection::to(sidecar.address);
    let limit = caller.setting(Setting::MaxStreams).expect("a limit on streams");
    assert!(limit > 1100, "one route's calls could fill the connection");
    let mut uploads: Vec<_> = (0..limit).map(|_| caller.open("POST /", &[])).collect();
    assert_eq!(caller.begin("DELETE /past", &[], "").wait_for_reset(), Some(Reason::REFUSED_STREAM));
    let last = uploads.pop().unwrap();
    last.finish("amount=100");
    approve((last, gateway.next_whole()));
    assert_eq!(gateway.targets(), ["/"]);
}

#[test]
fn max_in_flight_counts_streams() {
    let (gateway, sidecar, caller) = start("[defaults]\nmax_in_flight = 3");
    let calls = [(); 3].map(|()| in_flight(&caller, &gateway, "/"));
    assert_eq!(sidecar.route("gateway")["in_flight"], 3);
    // A full route lets a call a second go out past those that are overdue.
    gateway.on_stream(|served| served.reset(Reason::INTERNAL_ERROR));
    let refusal = wait_for("a refusal", || Some(caller.post("/")).filter(|answer| answer.status() == 503));
    assert_error(&refusal, "overloaded", ROUTE);
    gateway.end_script();
    calls.into_iter().for_each(approve);
    round_trip(&caller, &gateway);
}

#[test]
fn max_buffered_counts_the_bodies_of_streams() {
    let gateway = Http2Gateway::http();
    let sidecar = Sidecar::start_in(Folder::with_config(format!("max_buffered = '1MiB'\n{}", config(&gateway, HTTP2))));
    let (caller, body) = (Connection::to(sidecar.address), noise(600_000));
    let held = caller.open("POST /", &["content-length: 600001"]);
    held.send(&body);
    wait_until("the body to be counted", || sidecar.metric("breakerd_buffered_bytes") >= 600_000.0);
    assert_error(&caller.call("POST /", &[], &body), "overloaded", ROUTE);
    held.reset(Reason::CANCEL);
    sidecar.wait_for_metric("breakerd_buffered_bytes", 0);
    assert!(gateway.heads().is_empty());
}

#[test]
fn a_rate_limit_counts_streams() {
    let (gateway, _sidecar, caller) = start("rate_limit = '1/h'");
    round_trip(&caller, &gateway);
    assert_error(&caller.post("/"), "rate_limited", ROUTE);
}

#[test]
fn writes_that_are_reset_as_they_start_stay_within_max_in_flight() {
    let (gateway, sidecar, caller) = start(&format!("[defaults]\nmax_in_flight = 8\n{NEVER_OPENS}"));
    let began = std::time::Instant::now();
    for _ in 0..2000 {
        caller.begin("DELETE /", &[], "").reset(Reason::CANCEL);
    }
    caller.ping();
    // Each second, one may go out past those that hang.
    let sent = gateway.heads().len() as u64;
    assert!(sent <= 8 + began.elapsed().as_secs(), "{sent}");
    assert_eq!(sidecar.admin("/healthz").status(), 200);
    assert_error(&Connection::to(sidecar.address).post("/.."), "bad_request", None);
}

#[test]
fn a_caller_that_breaks_the_protocol_loses_only_its_own_connection() {
    let (gateway, sidecar, caller) = start("");
    let (bystander, broken) = (in_flight(&caller, &gateway, "/"), Connection::to(sidecar.address));
    broken.write(b"GET / HTTP/1.1\r\n\r\n");
    wait_until("the connection to close", || broken.is_closed());
    approve(bystander);
}
