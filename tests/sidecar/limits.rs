//! breakerd's own limits: each refuses quickly and clearly, and none counts against the gateway.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::support::*;

fn start(top: &str, rest: &str) -> (Gateway, Sidecar) {
    let gateway = Gateway::http();
    let config = format!("{top}\n{}", upstream(&gateway.url(), &[OPENS_AT_ONCE, rest].concat()));
    (gateway, Sidecar::start_in(Folder::with_config(config)))
}

/// Call it once every caller has gone.
#[track_caller]
fn assert_unharmed(sidecar: &Sidecar) {
    for gauge in ["breakerd_connections", "breakerd_buffered_bytes", "breakerd_calls_in_flight{route=\"gateway\"}"] {
        sidecar.wait_for_metric(gauge, 0);
    }
    assert_eq!((sidecar.post("/").status(), sidecar.counts("gateway")[1]), (200, 0));
}

/// Asserts that an `overloaded` error names this limit and no other.
#[track_caller]
fn assert_refused_by(error: &Message, limit: &str, value: &str) {
    let sentence = assert_error(error, "overloaded", Some("gateway"));
    assert!(sentence.ends_with(&format!("refused by {limit}, which is {value}.")), "{sentence}");
    assert_eq!(sentence.matches("max_").count(), limit.matches("max_").count(), "{sentence}");
}

/// Sends the head of an upload, and gives the status that invites or refuses its body.
fn announce(sidecar: &Sidecar, length: usize) -> (Client, Message) {
    let mut client = sidecar.connect();
    let answer = client.call(request("POST /", &[&format!("Content-Length: {length}"), "Expect: 100-continue"], ""));
    (client, answer)
}

#[test]
fn max_in_flight_refuses_on_its_own_route_and_counts_a_call_whose_caller_left() {
    let (gateway, sidecar) = start("", "[defaults]\nmax_in_flight = 2\n[routes.other]\npath = '/other'");
    let answers = Gate::default();
    gateway.in_turn(vec![Reply::status(201).after(&answers); 2]);
    let [mut staying, leaving] = [(); 2].map(|()| sidecar.begin(charge("/", &[])));
    gateway.wait_for_requests(2);
    leaving.leave();
    assert_refused_by(&sidecar.post("/"), "max_in_flight", "2");
    assert_eq!((sidecar.post("/other").status(), gateway.requests().len()), (200, 3));
    assert_eq!(sidecar.metric("breakerd_calls_in_flight{route=\"gateway\"}"), 2.0);
    answers.open();
    assert_eq!(staying.answer().status(), 201);
    drop(staying);
    assert_unharmed(&sidecar);
}

#[test]
fn max_connections_refuses_newcomers_while_every_connection_has_a_call() {
    let ((gateway, sidecar), answers) = (start("max_connections = 2", ""), Gate::default());
    gateway.in_turn(vec![Reply::status(201).after(&answers); 2]);
    let mut busy = [(); 2].map(|()| sidecar.begin(charge("/", &[])));
    gateway.wait_for_requests(2);
    let mut newcomer = sidecar.connect();
    assert_refused_by(&newcomer.call(charge("/", &[])), "max_connections", "2");
    assert!(newcomer.is_closed());
    assert_mentions(&sidecar.wait_for_log("refused as overloaded").to_string(), &["max_connections", "gateway"]);
    answers.open();
    busy.iter_mut().for_each(|client| assert_eq!(client.answer().status(), 201));
    assert_eq!(gateway.requests().len(), 2);
    drop(busy);
    assert_unharmed(&sidecar);
}

#[test]
fn idle_connections_make_room_for_newcomers_and_the_oldest_goes_first() {
    let (_gateway, sidecar) = start("max_connections = 2", "");
    let mut oldest = sidecar.connect();
    sidecar.wait_for_metric("breakerd_connections", 1);
    sleep(Duration::from_millis(500));
    let mut other = sidecar.connect();
    sidecar.wait_for_metric("breakerd_connections", 2);
    let newcomer = wait_for("a newcomer to be kept", || {
        let mut newcomer = sidecar.connect();
        let answer = newcomer.call(charge("/", &[]));
        assert_eq!(answer.status(), 200, "{answer:?}");
        answer.header("connection").is_none().then_some(newcomer)
    });
    assert!(oldest.is_closed());
    assert_eq!(other.call(charge("/", &[])).status(), 200);
    drop((newcomer, other));
    assert_unharmed(&sidecar);
}

#[test]
fn a_crowd_past_max_connections_that_sends_a_little_late_is_refused_in_words() {
    let ((gateway, sidecar), answer) = (start("max_connections = 1", ""), Gate::default());
    gateway.once(Reply::status(201).after(&answer));
    let _busy = sidecar.begin(charge("/", &[]));
    gateway.wait_for_requests(1);
    let mut crowd: Vec<_> = (0..200).map(|_| sidecar.connect()).collect();
    sleep(Duration::from_millis(200));
    crowd.iter_mut().for_each(|client| client.send(charge("/", &[])));
    crowd.iter_mut().for_each(|client| assert_refused_by(&client.answer(), "max_connections", "1"));
}

#[cfg(target_os = "linux")]
#[test]
fn a_failure_to_accept_is_logged_and_counted() {
    use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
    let (_gateway, sidecar) = start("", "");
    let limit = |limit| prlimit(Pid::from_raw(sidecar.process.id() as i32), Resource::Nofile, limit).unwrap();
    let usual = limit(Rlimit { current: Some(3), ..getrlimit(Resource::Nofile) });
    let mut client = sidecar.begin(charge("/", &[]));
    assert_mentions(&sidecar.wait_for_log("cannot accept").to_string(), &["open files"]);
    limit(usual);
    assert_eq!(client.answer().status(), 200);
    assert!(sidecar.metric("breakerd_accept_errors_total") >= 1.0);
}

#[test]
fn large_uploads_fill_max_buffered_without_starving_small_calls() {
    let (_gateway, sidecar) = start("max_buffered = '1MiB'", "");
    let mut uploads = Vec::new();
    for length in [256 << 10, 64 << 10, 16 << 10] {
        let refusal = loop {
            match announce(&sidecar, length) {
                (client, answer) if answer.status() == 100 => uploads.push((client, length)),
                (_, refusal) => break refusal,
            }
            assert!(uploads.iter().map(|(_, length)| length).sum::<usize>() <= 1 << 20);
        };
        assert_refused_by(&refusal, "max_buffered", "1MiB");
    }
    let in_chunks = [request("POST /", &["Transfer-Encoding: chunked"], ""), chunk(noise(200_000)), chunk("")];
    assert_error(&sidecar.call(in_chunks.concat()), "overloaded", Some("gateway"));
    assert_eq!(sidecar.post("/").status(), 200);
    let (mut first, length) = uploads.remove(0);
    assert_eq!(first.call(noise(length)).status(), 200);
    drop((first, uploads));
    assert_unharmed(&sidecar);
}

#[test]
fn a_head_over_32_kib_is_431() {
    let (gateway, sidecar) = start("", "");
    let with_header_of = |length| sidecar.call(charge("/", &[&format!("X-Long: {}", "a".repeat(length))])).status();
    assert_eq!([31 << 10, 32 << 10, 1 << 20].map(with_header_of), [200, 431, 431]);
    assert_eq!(gateway.requests().len(), 1);
    assert_unharmed(&sidecar);
}

#[test]
fn a_head_that_stalls_or_trickles_is_408_after_ten_seconds() {
    let (_gateway, sidecar) = start("", "");
    let began = Instant::now();
    let [stalled, mut trickling] = [(); 2].map(|()| sidecar.begin("POST / HTTP/1.1\r\nX-Slow: "));
    let mut idle = sidecar.connect();
    let refusals = || sidecar.metric("breakerd_errors_total{route=\"\",code=\"upload_timeout\"}");
    wait_until("both refusals", || {
        trickling.send("a");
        sleep(Duration::from_millis(50));
        refusals() == 2.0
    });
    assert!(began.elapsed() >= Duration::from_secs(10));
    for mut client in [stalled, trickling] {
        assert_error(&client.answer(), "upload_timeout", None);
        assert!(client.is_closed());
    }
    assert_eq!(idle.call(get("/")).status(), 200);
    drop(idle);
    assert_unharmed(&sidecar);
}

fn start_after(shell: &str, gateway: &Gateway) -> Sidecar {
    let folder = Folder::with_config(upstream(&gateway.url(), OPENS_AT_ONCE));
    Sidecar::spawn(&mut folder.command_after(shell, &ANY_PORTS), folder)
}

#[test]
fn the_soft_descriptor_limit_is_raised() {
    let sidecar = start_after("ulimit -S -n 128 && ulimit -H -n 512", &Gateway::http());
    assert_eq!(sidecar.metric("process_max_fds"), 512.0);
}

#[test]
fn only_a_max_connections_from_the_file_is_lowered_with_a_warning() {
    let gateway = Gateway::http();
    let sidecar = start_after("ulimit -n 128", &gateway);
    let fitted = sidecar.metric("breakerd_max_connections");
    assert!(!sidecar.process.stderr().contains("max_connections"));
    let check = Finished::of(sidecar.folder.command_after("ulimit -n 128", &["check"]).env("XDG_STATE_HOME", "/state"));
    assert_mentions(&check.stdout, &[&format!("Connections from callers: {fitted}, limited by the descriptor limit.")]);

    assert!(sidecar.reload(&format!("max_connections = 500\n{}", upstream(&gateway.url(), ""))));
    assert_eq!(sidecar.wait_for_log("is lowered")["max_connections"], fitted as u64);
}

#[test]
fn a_max_buffered_that_was_lowered_to_fit_names_max_memory() {
    let (_gateway, sidecar) = start("max_memory = '48MiB'", "[defaults]\nmax_request_body = '16MiB'");
    let (_upload, invitation) = announce(&sidecar, 12 << 20);
    assert_eq!(invitation.status(), 100);
    assert_refused_by(&announce(&sidecar, 12 << 20).1, "max_memory", "48MiB");
}

#[test]
fn with_128_descriptors_it_serves_those_who_are_connected_and_does_not_spin() {
    let (gateway, answers) = (Gateway::http(), Gate::default());
    let sidecar = start_after("ulimit -n 128", &gateway);
    let places = sidecar.metric("breakerd_max_connections") as usize;
    assert!((32..64).contains(&places), "{places}");
    let mut connected: Vec<_> = (0..places).map(|_| sidecar.connect()).collect();
    sidecar.wait_for_metric("breakerd_connections", places);
    let crowd: Vec<_> = (0..120).map(|_| sidecar.connect()).collect();

    // Each needs a connection to the gateway at the same moment.
    gateway.in_turn(vec![Reply::status(201).after(&answers); places]);
    connected.iter_mut().for_each(|client| client.send(charge("/", &[])));
    gateway.wait_for_requests(places);
    assert_refused_by(&sidecar.post("/"), "the descriptor limit", "128");
    let (before, began) = (sidecar.metric("process_cpu_seconds_total"), Instant::now());
    sleep(Duration::from_secs(1));
    let used = sidecar.metric("process_cpu_seconds_total") - before;
    assert!(used < began.elapsed().as_secs_f64() / 4.0, "{used} s of CPU while waiting");
    assert!(sidecar.reload(&sidecar.folder.read("proxy.toml")));
    answers.open();
    connected.iter_mut().for_each(|client| assert_eq!(client.answer().status(), 201));

    drop(crowd);
    wait_until("a newcomer to be served", || sidecar.post("/").status() == 200);
    drop(connected);
    assert_unharmed(&sidecar);
}

#[test]
fn a_body_that_could_never_fit_max_buffered_is_too_large_and_not_worth_a_retry() {
    let (_gateway, sidecar) = start("max_buffered = '1MiB'", "");
    assert_error(&announce(&sidecar, 2 << 20).1, "body_too_large", Some("gateway"));
}
