//! The admin port: state, metrics and health.

mod crowding;
mod many_routes;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::support::*;

const ROUTES: &str = "[defaults.breaker]\nconsecutive_failures = 1\n\
    [routes.quick]\npath = '/quick'\nbreaker.cooldown = '10ms'\n[routes.slow]\npath = '/slow'\nbreaker.cooldown = '1h'";

fn time(value: &Value) -> Timestamp {
    value.as_str().unwrap().parse().unwrap()
}

#[test]
fn a_route_shows_its_state_its_reason_and_its_last_failure() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), ROUTES);
    let fresh = sidecar.route("slow");
    let expected = json!({
        "state": "closed", "mode": "enforce", "forced": false, "reason": "started", "retry_in_ms": null, "in_flight": 0,
        "counts": { "success": 0, "failure": 0, "ignored": 0, "blocked": 0 }, "failures_in_a_row": 0, "last_failure": null,
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(fresh.get(key), Some(value), "{key}");
    }

    gateway.once(Reply::status(502));
    sidecar.post("/slow");
    let open = sidecar.route("slow");
    assert!(open["state"] == "open" && open["reason"] == "a call failed", "{open}");
    assert!((3_500_000..=3_960_000).contains(&open["retry_in_ms"].as_u64().unwrap()), "{open}");
    assert!(open["last_failure"]["status"] == 502 && open["last_failure"]["error"].is_null(), "{open}");
    for moment in [&fresh["since"], &open["since"], &open["last_failure"]["time"]] {
        assert!(Timestamp::now().duration_since(time(moment)).as_secs().abs() < 60, "{moment}");
    }
    assert!(time(&open["since"]) >= time(&fresh["since"]));
}

#[test]
fn the_overall_state_is_the_worst_and_health_ignores_it() {
    let gateway = Gateway::http();
    gateway.always(Reply::status(500));
    let sidecar = Sidecar::start(&gateway.url(), ROUTES);
    let states = || {
        let reply = sidecar.admin("/internal/circuit-breaker");
        assert_eq!(reply.header("content-type"), Some("application/json"));
        let all = reply.json();
        [&all, &all["routes"]["quick"], &all["routes"]["slow"]].map(|entry| entry["state"].clone())
    };
    assert_eq!(states(), ["closed", "closed", "closed"]);
    sidecar.post("/quick");
    sidecar.wait_for_changes("quick", 2);
    assert_eq!(states(), ["half_open", "half_open", "closed"]);
    sidecar.post("/slow");
    assert_eq!(states(), ["open", "half_open", "open"]);
    assert_eq!(["/healthz", "/readyz"].map(|target| sidecar.admin(target).status()), [200, 200]);
}

#[test]
fn the_two_ports_do_not_serve_each_others_paths() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    for target in ["/v1/charges", "/internal/circuit-breaker/missing"] {
        assert_eq!(sidecar.admin(target).status(), 404, "{target}");
    }
    let targets = ["/metrics", "/healthz", "/internal/circuit-breaker"];
    for target in targets {
        assert_eq!(sidecar.call(request(&format!("GET {target}"), &[], "")).text(), "from the gateway");
    }
    assert_eq!(gateway.targets(), targets);
}

#[test]
fn metrics_exist_at_zero_from_the_start() {
    let port = Port::reserve();
    let sidecar = Sidecar::start(&port.url(), ROUTES);
    assert!(sidecar.admin("/metrics").header("content-type").unwrap().starts_with("text/plain"));
    let families = [
        ("circuit_state", "state", "open half_open"),
        ("circuit_transitions_total", "to", "closed open half_open"),
        ("calls_total", "outcome", "success failure ignored blocked"),
        ("errors_total", "code", "circuit_open connect_failed bad_request upload_timeout body_too_large"),
        ("errors_total", "code", "timeout connection_lost bad_response"),
        ("call_duration_seconds_bucket", "le", "+Inf"),
    ];
    for route in ["quick", "slow", "gateway"] {
        for (name, label, values) in families {
            for value in values.split(' ') {
                assert_eq!(sidecar.metric(&format!(r#"breakerd_{name}{{route="{route}",{label}="{value}"}}"#)), 0.0);
            }
        }
        assert_eq!(sidecar.metric(&format!(r#"breakerd_calls_in_flight{{route="{route}"}}"#)), 0.0);
        assert_eq!(sidecar.metric(&format!(r#"breakerd_circuit_state{{route="{route}",state="closed"}}"#)), 1.0);
    }
    assert_eq!(sidecar.metric(r#"breakerd_errors_total{route="",code="no_route"}"#), 0.0);
}

#[test]
fn metrics_follow_the_calls() {
    let (gateway, answer) = (Gateway::http(), Gate::default());
    let sidecar = Sidecar::start(&gateway.url(), ROUTES);
    let in_flight = || sidecar.metric(r#"breakerd_calls_in_flight{route="slow"}"#);
    gateway.once(Reply::status(200).after(&answer));
    let mut client = sidecar.begin(request("POST /slow", &[], "a=1"));
    gateway.wait_for_requests(1);
    assert_eq!(in_flight(), 1.0);
    answer.open();
    client.answer();
    assert_eq!(in_flight(), 0.0);
    assert_eq!(sidecar.metric(r#"breakerd_call_duration_seconds_count{route="slow"}"#), 1.0);
    assert!(sidecar.metric(r#"breakerd_call_duration_seconds_sum{route="slow"}"#) > 0.0);

    gateway.once(Reply::status(429));
    gateway.once(Reply::default().cut());
    assert_eq!(["/slow"; 4].map(|target| sidecar.post(target).status()), [429, 504, 503, 503]);
    let expected = [
        (r#"calls_total{route="slow",outcome="success"}"#, 1.0),
        (r#"calls_total{route="slow",outcome="ignored"}"#, 1.0),
        (r#"calls_total{route="slow",outcome="failure"}"#, 1.0),
        (r#"calls_total{route="slow",outcome="blocked"}"#, 2.0),
        (r#"errors_total{route="slow",code="connection_lost"}"#, 1.0),
        (r#"circuit_state{route="slow",state="open"}"#, 1.0),
        (r#"circuit_state{route="slow",state="closed"}"#, 0.0),
        (r#"circuit_state{route="quick",state="closed"}"#, 1.0),
    ];
    for (series, value) in expected {
        assert_eq!(sidecar.metric(&format!("breakerd_{series}")), value, "{series}");
    }
}

#[test]
fn a_name_in_any_script_stays_text_in_urls_errors_metrics_and_logs() {
    let port = Port::reserve();
    let names = [("cobrança", "cobrança"), ("決済", "決済"), ("a \"b\",c={d} 5%?#", r#"a \"b\",c={d} 5%?#"#)];
    for (name, label) in names {
        let sidecar = Sidecar::start(&port.url(), &format!("[routes.'{name}']\nbreaker.consecutive_failures = 1"));
        assert_error(&sidecar.post("/"), "connect_failed", Some(name));
        assert_eq!(sidecar.counts(name), [0, 1, 0, 0]);
        assert!(sidecar.admin("/internal/circuit-breaker").json()["routes"][name].is_object());
        assert_eq!(sidecar.metric(&format!(r#"breakerd_calls_total{{route="{label}",outcome="failure"}}"#)), 1.0);
        assert_eq!(sidecar.wait_for_changes(name, 1)[0]["to"], "open");
    }
}

#[test]
fn a_name_is_found_however_its_accents_are_encoded() {
    let port = Port::reserve();
    let sidecar = Sidecar::start(&port.url(), "[routes.'cobranc\u{327}a']");
    assert_error(&sidecar.post("/"), "connect_failed", Some("cobran\u{e7}a"));
    for name in ["cobran\u{e7}a", "cobranc\u{327}a"] {
        assert_eq!(sidecar.counts(name), [0, 1, 0, 0]);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_failure_to_accept_on_the_admin_port_is_logged_and_counted() {
    use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
    let sidecar = Sidecar::start(&Port::reserve().url(), "");
    let limit = |limit| prlimit(Pid::from_raw(sidecar.process.id() as i32), Resource::Nofile, limit).unwrap();
    let usual = limit(Rlimit { current: Some(3), ..getrlimit(Resource::Nofile) });
    let mut client = Client::connect(sidecar.admin_address);
    assert_mentions(&sidecar.wait_for_log("cannot accept").to_string(), &["open files"]);
    limit(usual);
    assert_eq!(client.call(get("/healthz")).status(), 200);
    assert!(sidecar.metric("breakerd_accept_errors_total") >= 1.0);
}
