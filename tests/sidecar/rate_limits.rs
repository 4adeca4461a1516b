//! `rate_limit`. At "20/h" three attempts may go at once and the next after three minutes, so counts here are exact.

use std::time::{Duration, Instant};

use crate::support::*;

const LIMIT: &str = "rate_limit = '20/h'\n";
const ROUTES: &str = "[routes.other]\npath = '/other'\n[routes.pay]\npath = '/pay'\n";

fn statuses<const CALLS: usize>(sidecar: &Sidecar, target: &str) -> [u16; CALLS] {
    [(); CALLS].map(|()| sidecar.post(target).status())
}

#[test]
fn past_a_routes_limit_a_call_is_not_sent_and_the_gateway_is_not_blamed() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), &[OPENS_AT_ONCE, ROUTES, LIMIT].concat());
    assert_eq!(statuses(&sidecar, "/pay"), [200, 200, 200, 503, 503]);
    let refused = sidecar.post("/pay");
    assert_error(&refused, "rate_limited", Some("pay"));
    assert!((150..=180).contains(&refused.header("retry-after").unwrap().parse().unwrap()), "{refused:?}");
    assert_eq!((sidecar.counts("pay"), gateway.requests().len()), ([3, 0, 3, 0], 3));
    assert_eq!(sidecar.route("pay")["state"], "closed");
    assert_eq!(statuses(&sidecar, "/other"), [200; 5]);
}

#[test]
fn an_upstreams_limit_is_for_all_its_routes_together() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), &[LIMIT, ROUTES].concat());
    assert_eq!(
        ["/pay", "/other", "/", "/pay", "/"].map(|target| sidecar.post(target).status()),
        [200, 200, 200, 503, 503]
    );
}

#[test]
fn a_call_waits_for_its_turn() {
    let gateway = Gateway::http();
    let (sidecar, began) = (Sidecar::start(&gateway.url(), "rate_limit = '10/s'"), Instant::now());
    let calls: Vec<_> = (0..10).map(|_| sidecar.begin(charge("/", &[]))).collect();
    calls.into_iter().for_each(|mut call| assert_eq!(call.answer().status(), 200));
    assert!(began.elapsed() >= Duration::from_millis(790));
}

#[test]
fn retries_take_turns_and_with_none_the_gateways_answer_is_relayed() {
    let gateway = Gateway::http();
    gateway.always(Reply::status(503));
    let sidecar = Sidecar::start(&gateway.url(), &[LIMIT, "[defaults.retry]\nmax_attempts = 2"].concat());
    for sent in [2, 3] {
        assert_eq!((sidecar.call(get("/")).text(), gateway.requests().len()), ("from the gateway", sent));
    }
    assert_error(&sidecar.call(get("/")), "rate_limited", Some("gateway"));
}

#[test]
fn a_call_that_is_refused_for_another_reason_uses_no_turn() {
    let gateway = Gateway::http();
    let route = [ROUTES, LIMIT, "repeats = 'refuse'"].concat();
    let sidecar = Sidecar::start(&gateway.url(), &[LIMIT, &route].concat());
    let pay = |key| sidecar.call(charge("/pay", &[&format!("Idempotency-Key: {key}")])).status();
    assert_eq!(["a"; 5].map(pay), [200, 409, 409, 409, 409]);
    assert_eq!(statuses(&sidecar, "/other"), [200, 200, 503]);
    assert_eq!(["b"; 4].map(pay), [503; 4]);
    assert!(sidecar.reload(&upstream(&gateway.url(), &route)));
    assert_eq!(["b", "c", "d"].map(pay), [200, 200, 503]);
}

#[test]
fn a_reload_keeps_what_was_used_and_can_raise_or_lift_the_limit() {
    let gateway = Gateway::http();
    let config = |limit: &str| upstream(&gateway.url(), &format!("[defaults]\n{LIMIT}{ROUTES}{limit}"));
    let sidecar = Sidecar::start_in(Folder::with_config(config("")));
    assert_eq!(statuses(&sidecar, "/pay"), [200; 3]);
    assert!(sidecar.reload(&config("timeout = '9s'")));
    assert_eq!(statuses(&sidecar, "/pay"), [503]);
    assert!(sidecar.reload(&config("rate_limit = '40/h'")));
    assert_eq!(statuses(&sidecar, "/pay"), [200, 200, 503]);
    assert!(sidecar.reload(&config("rate_limit = 'off'")));
    assert_eq!(statuses(&sidecar, "/pay"), [200; 10]);
}

#[test]
fn check_shows_a_limit_and_refuses_a_wrong_one_with_its_line() {
    let check = |table: &str, value: &str| {
        Folder::with_config(upstream("http://127.0.0.1:1", &format!("{table}\nrate_limit = {value}"))).run(&["check"])
    };
    for table in ["", "[defaults]", "[routes.gateway]"] {
        for (typed, shown) in [("'25/s'", "25/s"), ("' 600 / Min'", "600/m"), ("'10/5s'", "10/5s")] {
            assert_mentions(&check(table, typed).stdout, &[&format!("rate_limit = \"{shown}\"")]);
        }
        for wrong in ["25", "'25'", "'0/s'", "'-1/s'", "'2.5/s'", "'5/0s'", "'5/'", "'5/week'", "'99999999999/s'"] {
            let refused = check(table, wrong);
            assert_eq!(refused.code, Some(2), "{wrong}");
            assert_mentions(&refused.stderr, &["line 4", "rate_limit", "25/s"]);
        }
    }
}

#[test]
fn no_period_has_more_than_the_limit_even_when_calls_have_waited_for_a_handshake_together() {
    let (authority, handshakes) = (Authority::generate(), Gate::default());
    let gateway = Gateway::https(authority.server("localhost"));
    gateway.hold_new_connections(&handshakes);
    let sidecar = Sidecar::trusting(&authority, &gateway.url(), &[PATIENT, "rate_limit = '10/s'"].concat());
    let mut calls = Vec::new();
    for _ in 0..15 {
        calls.push(sidecar.begin(charge("/", &[])));
        std::thread::sleep(Duration::from_millis(100));
    }
    // Every attempt is sent after this, so the eleventh can't arrive within a second of it, however slow the machine.
    let opened = Instant::now();
    handshakes.open();
    gateway.wait_for_requests(10);
    calls.push(sidecar.begin(charge("/", &[])));
    wait_until("an eleventh attempt", || gateway.requests().len() > 10 || sidecar.post("/").status() == 200);
    assert!(opened.elapsed() >= Duration::from_secs(1));
    let responses: Vec<_> = calls.iter_mut().map(Client::answer).collect();
    for refused in responses.iter().filter(|response| response.status() != 200) {
        assert_error(refused, "rate_limited", Some("gateway"));
    }
    assert_eq!(sidecar.counts("gateway")[1], 0);
}
