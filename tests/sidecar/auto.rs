//! The thresholds that fit themselves to a route, and the numbers that take their place.

use serde_json::{Value, json};

use crate::support::*;

fn start(breaker: &str) -> (Gateway, Sidecar) {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), &format!("[defaults.breaker]\n{breaker}"));
    (gateway, sidecar)
}

/// One call after another, each answered with the next status.
#[track_caller]
fn play(gateway: &Gateway, sidecar: &Sidecar, statuses: &[u16]) {
    let mut client = sidecar.connect();
    for &status in statuses {
        gateway.once(Reply::status(status));
        assert_eq!(client.call(charge("/", &[])).status(), status);
    }
}

/// Calls that the gateway has read, and answers once the gate opens.
fn hold(gateway: &Gateway, sidecar: &Sidecar, calls: usize, gate: &Gate) -> Vec<Client> {
    let earlier = gateway.requests().len();
    gateway.in_turn(vec![Reply::status(201).after(gate); calls]);
    let held = (0..calls).map(|_| sidecar.begin(charge("/", &[]))).collect();
    gateway.wait_for_requests(earlier + calls);
    held
}

fn threshold(sidecar: &Sidecar, name: &str) -> u64 {
    sidecar.route("gateway")["thresholds"][name].as_u64().unwrap()
}

#[track_caller]
fn reason_for_opening(sidecar: &Sidecar) -> String {
    let (change, route) = (&sidecar.wait_for_changes("gateway", 1)[0], sidecar.route("gateway"));
    assert_eq!((&change["to"], &change["reason"]), (&Value::from("open"), &route["reason"]));
    route["reason"].as_str().unwrap().to_owned()
}

#[test]
fn a_healthy_route_opens_on_the_fifth_failure_in_a_row() {
    let (gateway, sidecar) = start("cooldown = '10m'");
    play(&gateway, &sidecar, &[&[200; 20][..], &[500; 4]].concat());
    assert_eq!(threshold(&sidecar, "consecutive_failures"), 5);
    play(&gateway, &sidecar, &[500]);
    assert_error(&sidecar.post("/"), "circuit_open", Some("gateway"));
    assert_eq!(reason_for_opening(&sidecar), "5 failures in a row");
}

#[test]
fn a_route_that_often_fails_takes_a_longer_run_and_says_why() {
    let (gateway, sidecar) = start("cooldown = '10m'\nfailure_rate = 'off'");
    play(&gateway, &sidecar, &[500, 200, 200].repeat(20));
    assert!((10..=50).contains(&threshold(&sidecar, "consecutive_failures")));
    gateway.always(Reply::status(500));
    let run = (0..=50).take_while(|_| sidecar.post("/").status() == 500).count();
    assert!((10..=50).contains(&run), "{run}");
    assert_mentions(&reason_for_opening(&sidecar), &[&format!("{run} failures in a row"), "% of calls usually fail"]);
}

#[test]
fn a_number_means_exactly_that_however_often_the_route_fails() {
    let (gateway, sidecar) = start("cooldown = '10m'\nconsecutive_failures = 3");
    play(&gateway, &sidecar, &[[500, 500, 200].repeat(10), vec![500; 3]].concat());
    assert_error(&sidecar.post("/"), "circuit_open", Some("gateway"));
    assert_eq!(reason_for_opening(&sidecar), "3 failures in a row");
}

#[test]
fn a_stall_opens_the_circuit_fails_no_call_and_teaches_the_new_latency() {
    let ((gateway, sidecar), answers) = (start("cooldown = '10m'"), Gate::default());
    assert_eq!(threshold(&sidecar, "slow_call_ms"), 10_000);
    play(&gateway, &sidecar, &[200; 20]);
    let stalled = hold(&gateway, &sidecar, 5, &answers);
    assert_mentions(&reason_for_opening(&sidecar), &["stalled"]);
    assert_error(&sidecar.post("/"), "circuit_open", Some("gateway"));
    answers.open();
    for mut call in stalled {
        assert_eq!(call.answer().status(), 201);
    }
    assert_eq!(sidecar.counts("gateway"), [25, 0, 0, 1]);
    assert!(threshold(&sidecar, "slow_call_ms") >= 6000);
}

#[test]
fn a_call_that_outlasts_a_slow_call_duration_fails_at_that_moment_and_is_still_answered() {
    let (gateway, sidecar) = start("slow_call = '50ms'\nconsecutive_failures = 2\ncooldown = '10m'");
    let answers = Gate::default();
    let slow = hold(&gateway, &sidecar, 1, &answers);
    wait_until("the first failure", || sidecar.route("gateway")["failures_in_a_row"] == 1);
    gateway.once(Reply::status(201).after(&answers));
    let _second = sidecar.begin(charge("/", &[]));
    assert_mentions(&reason_for_opening(&sidecar), &["2 ", "in a row"]);
    answers.open();
    for mut call in slow {
        assert_eq!(call.answer().text(), "from the gateway");
    }
    wait_until("each call to count once", || sidecar.counts("gateway") == [0, 2, 0, 0]);
}

#[test]
fn the_cooldown_is_shorter_on_a_busy_route_and_never_over_max_cooldown() {
    let (gateway, sidecar) = start("");
    let quiet = threshold(&sidecar, "cooldown_ms");
    wait_until("a shorter cooldown", || {
        play(&gateway, &sidecar, &[200; 10]);
        threshold(&sidecar, "cooldown_ms") < quiet / 2
    });
    assert_eq!(threshold(&start("max_cooldown = '100ms'").1, "cooldown_ms"), 100);
}

#[test]
fn with_no_settings_a_route_opens_in_an_outage_and_closes_after_it() {
    let (gateway, sidecar) = start("");
    play(&gateway, &sidecar, &[200; 20]);
    play(&gateway, &sidecar, &[500; 5]);
    wait_until("the circuit to close", || {
        sidecar.post("/").status() == 200 && sidecar.route("gateway")["state"] == "closed"
    });
    let states: Value = sidecar.wait_for_changes("gateway", 3).iter().map(|change| change["to"].clone()).collect();
    assert_eq!(states, json!(["open", "half_open", "closed"]));
    assert_eq!(threshold(&sidecar, "consecutive_failures"), 5, "the outage was taken for the route's habit");
}

#[test]
fn a_reload_changes_the_thresholds_and_keeps_what_was_learned() {
    let (gateway, sidecar) = start("");
    play(&gateway, &sidecar, &[500, 200, 200].repeat(20));
    let numbers = "[defaults.breaker]\nconsecutive_failures = 7\nfailure_rate = 'off'\nwindow = '1m'\nmin_calls = 9\n\
                   slow_call = 'off'\ncooldown = '4s'\nsuccesses_to_close = 3";
    assert!(sidecar.reload(&upstream(&gateway.url(), numbers)));
    let expected = json!({
        "consecutive_failures": 7, "failure_rate": null, "window_ms": 60_000, "min_calls": 9,
        "slow_call_ms": null, "cooldown_ms": 4000, "successes_to_close": 3,
    });
    assert_eq!(sidecar.route("gateway")["thresholds"], expected);
    assert!(sidecar.reload(&upstream(&gateway.url(), "")));
    assert!(threshold(&sidecar, "consecutive_failures") >= 10);
    assert!(sidecar.reload(&upstream(&Port::reserve().url(), "")));
    assert_eq!((threshold(&sidecar, "consecutive_failures"), threshold(&sidecar, "slow_call_ms")), (5, 10_000));
}
