//! What puts a write in doubt, and what takes it off the list.

use serde_json::json;

use super::*;

const HONOURS_KEYS: &str = "key_lifetime = '24h'\n";

#[test]
fn each_cause_is_named() {
    let (gateway, never) = (Gateway::http(), Gate::default());
    let routes = "[routes.hasty]\npath = '/hasty'\ntimeout = '300ms'\n\
                  [routes.resent]\npath = '/resent'\nmethods = ['POST']\nretry = { resend_writes_with_header = 'Idempotency-Key', backoff = '1ms' }";
    let sidecar = Sidecar::start(&gateway.url(), &[NEVER_OPENS, routes].concat());
    let lost = Reply::default().reset();
    let cases = [
        ("/", vec![lost.clone()], "connection_lost", None),
        ("/", vec![Reply::raw("nonsense\r\n\r\n").cut()], "bad_response", None),
        ("/", vec![Reply::status(503)], "failure", Some(503)),
        ("/", vec![Reply::status(409)], "key_in_use", Some(409)),
        ("/", vec![Reply::new(422, &[], r#"{"errorCode":"704"}"#)], "key_in_use", Some(422)),
        ("/resent", vec![lost, Reply::status(401)], "resend_refused", Some(401)),
        (
            "/",
            vec![Reply::head(200, &["Content-Length: 200000"]).send(noise(100_000)).cut()],
            "connection_lost",
            Some(200),
        ),
        ("/hasty", vec![Reply::default().wait(&never)], "timeout", None),
    ];
    for (index, (target, replies, cause, status)) in cases.into_iter().enumerate() {
        gateway.in_turn(replies);
        sidecar.begin(keyed(target, &format!("order-{index}"))).answer();
        let doubt = &doubts(&sidecar, index + 1)[index];
        assert_eq!((doubt["cause"].as_str(), doubt["status"].as_u64()), (Some(cause), status), "{doubt}");
    }
    assert_eq!(sidecar.metric("breakerd_writes_in_doubt{route=\"gateway\"}"), 6.0);
    assert_eq!((&sidecar.route("hasty")["in_doubt"], &journal(&sidecar)["in_doubt"]), (&json!(1), &json!(8)));
}

#[test]
fn an_entry_has_all_that_is_known_and_nothing_else() {
    let gateway = Gateway::http();
    let sidecar =
        Sidecar::start(&gateway.url(), "[routes.all]\nreference = { form = 'order' }\ntenant = { header = 'Shop' }");
    gateway.once(Reply::new(500, &["Request-Id: req_1"], ""));
    let trace = "traceparent: 00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    sidecar.call(request("PUT /a", &["Idempotency-Key: abc", "Shop: s1", trace], "order=cobran%C3%A7a"));
    let doubt = doubts(&sidecar, 1).remove(0);
    let expected = json!({
        "id": doubt["id"], "time": doubt["time"], "replica": doubt["replica"], "route": "all", "method": "PUT",
        "cause": "failure", "key_hash": "ba7816bf8f01cfea", "reference": "cobrança", "tenant": "s1",
        "trace_id": "0af7651916cd43dd8448eb211c80319c", "upstream_request_id": "req_1", "status": 500,
        "attempts": 1, "state": "open",
    });
    assert_eq!(doubt, expected);
    let time: jiff::Timestamp = doubt["time"].as_str().unwrap().parse().unwrap();
    assert!(jiff::Timestamp::now().duration_since(time).unsigned_abs() < PATIENCE);
    assert!(doubt["replica"].as_str().unwrap().ends_with(&sidecar.address.port().to_string()), "{doubt}");
}

#[test]
fn heard_answers_reads_and_unsent_writes_leave_no_doubt() {
    let (gateway, closed) = (Gateway::http(), Port::reserve());
    let rest = format!(
        "{NEVER_OPENS}[routes.search]\npath = '/search'\nread_only = true\nupstream = 'gateway'\nretry.max_attempts = 1\n\
         [routes.all]\nupstream = 'gateway'\nretry.max_attempts = 1\n[upstreams.closed]\nurl = '{}'\n\
         [routes.closed]\npath = '/closed'\nupstream = 'closed'\nretry.max_attempts = 1",
        closed.url()
    );
    let sidecar = start(&gateway, &rest);
    for status in [200, 302, 400, 401, 402, 404, 422, 429] {
        gateway.once(Reply::status(status));
        assert_eq!(sidecar.post("/").status(), status);
    }
    gateway.once(Reply::new(200, &[], noise(500_000)));
    assert_eq!(sidecar.call(charge("/", &["Connection: close"])).status(), 200);
    assert_eq!(sidecar.call("POST / HTTP/1.0\r\nContent-Length: 0\r\n\r\n").status(), 200);
    let mut pipelining = sidecar.begin([keyed("/", "a"), keyed("/", "b")].concat());
    assert_eq!([pipelining.answer().status(), pipelining.answer().status()], [200, 200]);
    gateway.always(Reply::status(500));
    assert_eq!([sidecar.call(get("/")), pay(&sidecar, "/search", "c")].map(|answer| answer.status()), [500, 500]);
    assert_error(&pay(&sidecar, "/closed", "d"), "connect_failed", Some("closed"));
    // A control returns once all before it is written, and the kill then shows any write that was left open.
    hold_all(&sidecar);
    assert_eq!(restart(sidecar, Signal::KILL).admin("/internal/doubts").json()["doubts"], json!([]));
}

#[test]
fn only_a_final_answer_to_the_same_payment_ends_a_doubt() {
    let gateway = Gateway::http();
    let routes = "[routes.pay]\npath = '/pay'\ntenant = { query = 'shop' }";
    let sidecar = Sidecar::start(&gateway.url(), &[HONOURS_KEYS, NEVER_OPENS, routes].concat());
    let send = |target: &str, key: &str, reply: Reply| {
        gateway.once(reply);
        // The second answer on a connection shows that the first call is over.
        let mut client = sidecar.connect();
        client.call(keyed(target, key));
        client.call(get("/"));
        journal(&sidecar)["in_doubt"].as_u64().unwrap()
    };
    assert_eq!(send("/pay", "a", Reply::status(500)), 1);
    for (target, key) in [("/pay", "b"), ("/other", "a"), ("/pay?shop=2", "a")] {
        assert_eq!(send(target, key, Reply::status(200)), 1, "{target} {key}");
    }
    for status in [202, 208, 301, 302, 307, 400, 401, 402, 404, 429] {
        assert_eq!(send("/pay", "a", Reply::status(status)), 1, "{status}");
    }
    for last in [Reply::status(201), Reply::status(303), Reply::new(400, &["Idempotent-Replayed: true"], "")] {
        assert!(send("/pay", "a", Reply::status(409)) > 0);
        assert_eq!(send("/pay", "a", last), 0);
    }
    assert_eq!(sidecar.metric("breakerd_writes_in_doubt{route=\"pay\"}"), 0.0);
}

#[test]
fn an_answer_that_its_caller_did_not_hear_is_a_doubt_and_ends_none() {
    let (gateway, answer) = (Gateway::http(), Gate::default());
    let sidecar = Sidecar::start(&gateway.url(), &[HONOURS_KEYS, NEVER_OPENS].concat());
    gateway.in_turn([Reply::status(500), Reply::status(200).after(&answer)]);
    pay(&sidecar, "/", "a");
    let mut caller = sidecar.begin(keyed("/", "a"));
    gateway.wait_for_requests(2);
    caller.stop_writing();
    // By this answer, the sidecar has seen the other connection end.
    sidecar.call(get("/"));
    answer.open();
    wait_until("the second attempt", || doubts(&sidecar, 1)[0]["attempts"] == 2);
    assert_eq!(doubts(&sidecar, 1)[0]["got_2xx"], true);
    pay(&sidecar, "/", "a");
    doubts(&sidecar, 0);
}

#[test]
fn a_write_whose_repeat_was_answered_meanwhile_leaves_no_doubt() {
    let (gateway, failure) = (Gateway::http(), Gate::default());
    let sidecar = Sidecar::start(&gateway.url(), &[HONOURS_KEYS, NEVER_OPENS].concat());
    gateway.once(Reply::status(500).after(&failure));
    let mut first = sidecar.begin(keyed("/", "a"));
    gateway.wait_for_requests(1);
    let mut second = sidecar.connect();
    assert_eq!([keyed("/", "a"), get("/")].map(|call| second.call(call).status()), [200, 200]);
    failure.open();
    assert_eq!(first.answer().status(), 500);
    assert_eq!(journal(&sidecar)["in_doubt"], 0);
}
