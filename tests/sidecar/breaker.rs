//! The breaker's life, as callers, the gateway and the log see it.

use serde_json::Value;

use crate::support::*;

fn start(gateway: &Gateway, breaker: &str) -> Sidecar {
    Sidecar::start(&gateway.url(), &format!("{NO_SPARES}[defaults.breaker]\n{breaker}"))
}

/// Makes one call for each status, and checks that the gateway's answer is relayed.
#[track_caller]
fn answer_with(gateway: &Gateway, sidecar: &Sidecar, statuses: &[u16]) {
    for &status in statuses {
        gateway.once(Reply::status(status));
        let answer = sidecar.post("/");
        assert_eq!((answer.status(), answer.text()), (status, "from the gateway"));
    }
}

fn state(sidecar: &Sidecar) -> Value {
    sidecar.route("gateway")["state"].take()
}

#[test]
fn exactly_that_many_failures_in_a_row_open_the_circuit() {
    let gateway = Gateway::http();
    let sidecar = start(&gateway, "consecutive_failures = 3\ncooldown = '1h'");
    answer_with(&gateway, &sidecar, &[500, 502, 200, 503, 504]);
    let route = sidecar.route("gateway");
    assert!(route["state"] == "closed" && route["failures_in_a_row"] == 2, "{route}");

    answer_with(&gateway, &sidecar, &[500]);
    for method in ["POST", "GET"].repeat(5) {
        assert_error(&sidecar.call(request(&format!("{method} /"), &[], "")), "circuit_open", Some("gateway"));
    }
    assert_eq!((gateway.requests().len(), gateway.connections()), (6, 1));
    assert_eq!(sidecar.counts("gateway"), [1, 5, 0, 10]);
}

#[test]
fn a_share_of_failures_opens_the_circuit_once_there_are_enough_calls() {
    let gateway = Gateway::http();
    let settings = "consecutive_failures = 50\nfailure_rate = 0.5\nmin_calls = 6\nwindow = '1h'\ncooldown = '1h'";
    let sidecar = start(&gateway, settings);
    answer_with(&gateway, &sidecar, &[500, 200, 500, 200, 500]);
    assert_eq!(state(&sidecar), "closed");
    answer_with(&gateway, &sidecar, &[500]);
    assert_eq!(state(&sidecar), "open");
    assert_mentions(sidecar.route("gateway")["reason"].as_str().unwrap(), &["4 of 6"]);
}

#[test]
fn declines_and_the_callers_mistakes_are_successes() {
    let gateway = Gateway::http();
    let sidecar = start(&gateway, "consecutive_failures = 1");
    answer_with(&gateway, &sidecar, &[402, 422, 400, 401, 404, 409, 501, 505]);
    assert_eq!(sidecar.counts("gateway"), [8, 0, 0, 0]);
    assert_eq!(state(&sidecar), "closed");
}

#[test]
fn rate_limits_and_replays_neither_add_to_a_run_of_failures_nor_end_it() {
    let gateway = Gateway::http();
    let sidecar = start(&gateway, "consecutive_failures = 2\ncooldown = '1h'");
    answer_with(&gateway, &sidecar, &[500, 429]);
    for status in [200, 500] {
        gateway.once(Reply::new(status, &["Idempotent-Replayed: true"], ""));
        assert_eq!(sidecar.post("/").status(), status);
    }
    assert_eq!(sidecar.counts("gateway"), [0, 1, 3, 0]);
    assert_eq!(state(&sidecar), "closed");
    answer_with(&gateway, &sidecar, &[500]);
    assert_eq!(state(&sidecar), "open");
}

#[test]
fn failure_statuses_replace_the_usual_ones() {
    let gateway = Gateway::http();
    let sidecar = start(&gateway, "failure_statuses = [408, 503]");
    answer_with(&gateway, &sidecar, &[408, 500, 503, 502, 504]);
    assert_eq!(sidecar.counts("gateway"), [3, 2, 0, 0]);
}

#[test]
fn the_circuit_opens_probes_reopens_and_closes_with_a_log_line_for_each_change() {
    let gateway = Gateway::http();
    let sidecar = start(&gateway, "consecutive_failures = 2\ncooldown = '100ms'\nsuccesses_to_close = 2");
    answer_with(&gateway, &sidecar, &[500, 500]);
    // Nothing calls the sidecar here: the end of the cooldown alone must bring half_open.
    sidecar.wait_for_changes("gateway", 2);
    answer_with(&gateway, &sidecar, &[200, 500]);
    sidecar.wait_for_changes("gateway", 4);
    answer_with(&gateway, &sidecar, &[200]);
    assert_eq!(state(&sidecar), "half_open");
    answer_with(&gateway, &sidecar, &[402]);
    let route = sidecar.route("gateway");
    assert!(route["state"] == "closed" && route["failures_in_a_row"] == 0, "{route}");

    let changes = sidecar.wait_for_changes("gateway", 5);
    let changes: Vec<_> =
        changes.iter().map(|line| ["from", "to", "reason"].map(|key| line[key].as_str().unwrap())).collect();
    let expected = [
        ["closed", "open", "2 failures in a row"],
        ["open", "half_open", "the cooldown ended"],
        ["half_open", "open", "a probe failed"],
        ["open", "half_open", "the cooldown ended"],
        ["half_open", "closed", "2 probes succeeded"],
    ];
    assert_eq!(changes, expected);
    assert_eq!(gateway.requests().len(), 6, "probes are real calls, never made up");
    for (to, count) in [("open", 2.0), ("half_open", 2.0), ("closed", 1.0)] {
        assert_eq!(
            sidecar.metric(&format!(r#"breakerd_circuit_transitions_total{{route="gateway",to="{to}"}}"#)),
            count
        );
    }
}

#[test]
fn half_open_lets_one_probe_out_and_another_when_that_one_is_overdue() {
    let (gateway, never) = (Gateway::http(), Gate::default());
    let sidecar = start(&gateway, "consecutive_failures = 1\ncooldown = '1500ms'\nsuccesses_to_close = 1");
    answer_with(&gateway, &sidecar, &[500]);
    sidecar.wait_for_changes("gateway", 2);
    gateway.once(Reply::default().wait(&never));
    let _probe = sidecar.begin(request("POST /probe", &[], "a=1"));
    gateway.wait_for_requests(2);
    assert_error(&sidecar.post("/blocked"), "circuit_open", Some("gateway"));

    wait_until("a second probe", || sidecar.post("/second").status() == 200);
    assert_eq!(gateway.targets(), ["/", "/probe", "/second"]);
    assert_eq!(state(&sidecar), "closed");
}

#[test]
fn a_probe_that_counts_as_nothing_frees_its_place_and_a_stalled_upload_takes_none() {
    let gateway = Gateway::http();
    let sidecar = start(&gateway, "consecutive_failures = 1\ncooldown = '500ms'\nsuccesses_to_close = 1");
    answer_with(&gateway, &sidecar, &[500]);
    sidecar.wait_for_changes("gateway", 2);
    let mut stalled = sidecar.connect();
    assert_eq!(stalled.call(request("POST /", &["Expect: 100-continue", "Content-Length: 3"], "")).status(), 100);
    answer_with(&gateway, &sidecar, &[429, 429]);
    assert_eq!(state(&sidecar), "half_open");
    answer_with(&gateway, &sidecar, &[200]);
    assert_eq!(state(&sidecar), "closed");
}

#[test]
fn a_late_result_is_relayed_and_counted_but_does_not_move_the_state() {
    for status in [200, 500] {
        let (gateway, answer) = (Gateway::http(), Gate::default());
        let sidecar = start(&gateway, "consecutive_failures = 1\ncooldown = '50ms'\nsuccesses_to_close = 1");
        gateway.once(Reply::status(status).after(&answer));
        let mut early = sidecar.begin(request("POST /", &[], "a=1"));
        gateway.wait_for_requests(1);
        answer_with(&gateway, &sidecar, &[500]);
        sidecar.wait_for_changes("gateway", 2);

        answer.open();
        assert_eq!(early.answer().status(), status);
        assert_eq!(sidecar.counts("gateway").iter().sum::<u64>(), 2);
        assert_eq!(state(&sidecar), "half_open");
        assert_eq!(sidecar.metric(r#"breakerd_circuit_transitions_total{route="gateway",to="open"}"#), 1.0);
    }
}

#[test]
fn retry_after_lengthens_the_cooldown_up_to_its_maximum() {
    for (asked, seconds) in [(500, 450..=550), (86_400, 950..=1100)] {
        let gateway = Gateway::http();
        let sidecar = start(&gateway, "consecutive_failures = 1\ncooldown = '1s'\nmax_cooldown = '1000s'");
        gateway.once(Reply::new(503, &[&format!("Retry-After: {asked}")], ""));
        sidecar.post("/");
        let route = sidecar.route("gateway");
        assert!(seconds.contains(&(route["retry_in_ms"].as_u64().unwrap() / 1000)), "{route}");
    }
}

#[test]
fn a_call_still_uploading_or_connecting_when_the_circuit_opens_is_not_sent() {
    let (authority, answer, handshake) = (Authority::generate(), Gate::default(), Gate::default());
    let gateway = Gateway::https(authority.server("localhost"));
    let settings = "connect_timeout = '1m'\n[defaults.breaker]\nconsecutive_failures = 1\ncooldown = '1h'";
    let sidecar = Sidecar::trusting(&authority, &gateway.url(), &[NO_SPARES, settings].concat());
    gateway.once(Reply::status(500).after(&answer));
    let mut failing = sidecar.begin(request("POST /failing", &[], "a=1"));
    gateway.wait_for_requests(1);

    gateway.hold_new_connections(&handshake);
    let mut connecting = sidecar.begin(request("POST /connecting", &[], "a=1"));
    wait_until("a second connection", || gateway.connections() == 2);
    let mut uploading = sidecar.connect();
    let head = request("POST /uploading", &["Expect: 100-continue", "Content-Length: 3"], "");
    assert_eq!(uploading.call(head).status(), 100);

    answer.open();
    assert_eq!(failing.answer().status(), 500);
    handshake.open();
    assert_error(&connecting.answer(), "circuit_open", Some("gateway"));
    assert_error(&uploading.call("a=1"), "circuit_open", Some("gateway"));
    assert_eq!(gateway.targets(), ["/failing"]);
    assert_eq!(sidecar.counts("gateway"), [0, 1, 0, 2]);
}

#[test]
fn a_408_or_a_424_is_a_failure_unless_the_file_lists_other_statuses() {
    for (statuses, counts) in [("", [0, 2, 0, 0]), ("failure_statuses = ['5xx']", [2, 0, 0, 0])] {
        let gateway = Gateway::http();
        let sidecar = Sidecar::start(&gateway.url(), &format!("[defaults.breaker]\n{statuses}"));
        gateway.in_turn([408, 424].map(Reply::status));
        assert_eq!([(); 2].map(|()| sidecar.post("/").status()), [408, 424]);
        assert_eq!(sidecar.counts("gateway"), counts);
    }
}
