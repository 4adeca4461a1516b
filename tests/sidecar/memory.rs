//! `max_memory`. `bench/run limit` holds the real figure to it.

use crate::support::*;

const USED: &str = "breakerd_memory_used_bytes";
const OVERLOADED: &str = "breakerd_errors_total{route=\"gateway\",code=\"overloaded\"}";
const MIB: f64 = (1 << 20) as f64;

fn config(gateway: &Gateway, max_memory: &str, routes: &str) -> String {
    let defaults = "[defaults.breaker]\nconsecutive_failures = 1\nslow_call = 'off'\n";
    format!(
        "max_memory = '{max_memory}'\n{}",
        upstream(&gateway.url(), &[NO_SPARES, PATIENT, defaults, routes].concat())
    )
}

fn start(routes: &str) -> (Gateway, Sidecar) {
    raise_descriptor_limit();
    let gateway = Gateway::http();
    let sidecar = Sidecar::start_in(Folder::with_config(config(&gateway, "48MiB", routes)));
    (gateway, sidecar)
}

/// Returns once each has reached the gateway.
fn begin(sidecar: &Sidecar, gateway: &Gateway, count: usize) -> Vec<Client> {
    let before = gateway.requests().len();
    let callers = (0..count).map(|_| sidecar.begin(charge("/", &[]))).collect();
    gateway.wait_for_requests(before + count);
    callers
}

#[test]
fn near_it_new_calls_are_refused_and_none_in_flight_is_lost() {
    let ((gateway, sidecar), answers) = (start(""), Gate::default());
    gateway.always(Reply::status(201).after(&answers));
    let mut callers = begin(&sidecar, &gateway, 300);
    callers.extend((0..150).map(|_| sidecar.begin(charge("/", &[]))));
    wait_until("each call to be sent or refused", || {
        gateway.requests().len() + sidecar.metric(OVERLOADED) as usize == 450
    });
    let sent = gateway.requests().len();
    assert!(sent < 450 && sidecar.metric(USED) <= 48.0 * MIB);
    assert_eq!(sidecar.metric("breakerd_memory_limit_bytes"), 48.0 * MIB);
    assert_mentions(&sidecar.wait_for_log("refused as overloaded").to_string(), &["max_memory, which is 48MiB"]);

    assert!(sidecar.reload(&config(&gateway, "96MiB", "")));
    callers.extend(begin(&sidecar, &gateway, 100));
    answers.open();
    let (served, refused): (Vec<_>, Vec<_>) =
        callers.iter_mut().map(Client::answer).partition(|answer| answer.status() == 201);
    assert_eq!(served.len(), sent + 100);
    refused.iter().for_each(|refusal| drop(assert_error(refusal, "overloaded", Some("gateway"))));
    assert_eq!((sidecar.post("/").status(), sidecar.counts("gateway")[1]), (201, 0));
}

#[test]
fn a_large_answer_that_does_not_fit_streams_at_once_and_blames_nobody() {
    let rule = "answers = [{ field = { json = '/result' }, equals = 'Error', counts_as = 'failure' }]";
    let (gateway, sidecar) = start(&format!(
        "[routes.brief]
path = '/brief'
{rule}"
    ));
    let [starts, ends, answers] = [(); 3].map(|()| Gate::default());
    let half = noise(30_000);
    let stalls = |gate| Reply::head(200, &["Content-Length: 60000"]).send(&half).after(gate).wait(&ends).send(&half);
    gateway.always(stalls(&starts));
    let mut others = begin(&sidecar, &gateway, 250);
    let padding = format!("X-Padding: {}", "x".repeat(30_000));
    gateway.in_turn([stalls(&answers), Reply::new(201, &[&padding], "ok").after(&answers)]);
    let mut large = sidecar.begin(charge("/brief", &[]));
    gateway.wait_for_requests(251);
    let mut large_head = sidecar.begin(charge("/brief", &[]));
    gateway.wait_for_requests(252);

    starts.open();
    let mut others: Vec<_> = others.iter_mut().map(|other| (other.head(), other)).collect();
    assert!(sidecar.metric(USED) > 45.5 * MIB);
    answers.open();
    // With memory, the rule would have this answer held until it was whole.
    let mut streamed = large.head();
    large.read_body(&mut streamed, half.len());
    assert_eq!(large_head.answer().text(), "ok");

    ends.open();
    large.read_body(&mut streamed, usize::MAX);
    assert!(streamed.whole && streamed.body == half.repeat(2));
    for (answer, other) in &mut others {
        other.read_body(answer, usize::MAX);
        assert_eq!(answer.body.len(), 60_000);
    }
    wait_until("both to count as successes", || sidecar.counts("brief") == [2, 0, 0, 0]);
}

/// Starts a sidecar whose gateway speaks TLS, and fills its memory with large responses that stall until `ends` opens.
/// The calls in `others` are sent before the memory fills. Returns the callers of the large responses, and the others.
fn fill_with_tls_records(
    routes: &str,
    ends: &Gate,
    others: Vec<(&str, Reply)>,
) -> (Gateway, Sidecar, Vec<Client>, Vec<Client>) {
    raise_descriptor_limit();
    let authority = Authority::generate();
    let gateway = Gateway::https(authority.server("localhost"));
    let config = config(&gateway, "48MiB", routes).replace(PATIENT, &[PATIENT, "ca_file = 'ca.pem'\n"].concat());
    let folder = Folder::with_config(config).with("ca.pem", authority.pem());
    let (sidecar, starts, half) = (Sidecar::start_in(folder), Gate::default(), noise(30_000));
    gateway.always(Reply::head(200, &["Content-Length: 60000"]).send(&half).after(&starts).wait(ends).send(&half));
    let large = begin(&sidecar, &gateway, 350);
    let begin_other = |(path, reply)| {
        let before = gateway.requests().len();
        gateway.once(reply);
        let caller = sidecar.begin(charge(path, &[]));
        gateway.wait_for_requests(before + 1);
        caller
    };
    let others = others.into_iter().map(begin_other).collect();
    starts.open();
    wait_until("the memory to fill", || sidecar.metric(USED) > 47.4 * MIB);
    (gateway, sidecar, large, others)
}

#[test]
fn large_responses_over_tls_take_turns_in_memory_and_ordinary_ones_pass_them() {
    let (ends, responds) = (Gate::default(), Gate::default());
    let others = vec![("/", Reply::new(201, &[], noise(5000)).after(&responds))];
    let (_gateway, sidecar, mut large, mut others) = fill_with_tls_records("", &ends, others);
    responds.open();
    assert_eq!(others[0].answer().body.len(), 5000);
    assert!(sidecar.metric(USED) <= 48.0 * MIB);

    ends.open();
    large.iter_mut().for_each(|caller| assert_eq!(caller.answer().body.len(), 60_000));
    wait_until("all to count as successes", || sidecar.counts("gateway") == [351, 0, 0, 0]);
    wait_until("the memory to be released", || sidecar.metric(USED) < 42.0 * MIB);
}

#[test]
fn a_response_that_waits_for_memory_until_its_timeout_is_unknown_and_blames_nobody() {
    // Each case has a sidecar of its own, or the first to time out would free the memory that the other waits for.
    for has_head_passed in [false, true] {
        let (ends, responds, large) = (Gate::default(), Gate::default(), noise(60_000));
        let reply = if has_head_passed {
            Reply::head(200, &["Content-Length: 60000"]).wait(&responds).send(&large)
        } else {
            Reply::new(200, &[], &large).after(&responds)
        };
        let routes = "[routes.brief]\npath = '/brief'\ntimeout = '4s'\n[routes.gateway]";
        let (_gateway, sidecar, _large, mut others) = fill_with_tls_records(routes, &ends, vec![("/brief", reply)]);
        responds.open();
        let response = others[0].answer();
        if has_head_passed {
            assert!(!response.whole);
        } else {
            assert_error(&response, "connection_lost", Some("brief"));
        }
        wait_until("the call to be ignored", || sidecar.counts("brief") == [0, 0, 1, 0]);
        ends.open();
        wait_until("payments to flow", || sidecar.post("/brief").status() == 200);
    }
}

#[test]
fn a_large_response_is_not_kept_for_a_retry_while_memory_is_short() {
    let routes = "[routes.gateway]
methods = ['POST']
breaker.consecutive_failures = 5
retry = { resend_writes_with_header = 'idempotency-key', budget = 1.0 }";
    let (gateway, sidecar) = start(routes);
    let [starts, ends, responds] = [(); 3].map(|()| Gate::default());
    let half = noise(30_000);
    let busy = Reply::new(503, &[], &half);
    gateway.always(Reply::head(200, &["Content-Length: 60000"]).send(&half).after(&starts).wait(&ends).send(&half));
    let mut others = begin(&sidecar, &gateway, 250);
    gateway.once(busy.clone().after(&responds));
    let mut short_of_memory = sidecar.begin(charge("/", &["Idempotency-Key: first"]));
    gateway.wait_for_requests(251);
    starts.open();
    wait_until("the memory to fill", || sidecar.metric(USED) > 45.5 * MIB);
    let mut others: Vec<_> = others.iter_mut().map(|other| (other.head(), other)).collect();
    responds.open();
    let response = short_of_memory.answer();
    assert_eq!((response.status(), response.body.len(), gateway.requests().len()), (503, half.len(), 251));

    ends.open();
    others.iter_mut().for_each(|(response, other)| other.read_body(response, usize::MAX));
    gateway.in_turn([busy, Reply::status(201)]);
    assert_eq!(sidecar.begin(charge("/", &["Idempotency-Key: second"])).answer().status(), 201);
}

#[test]
fn idle_connections_to_one_gateway_make_room_for_calls_to_another() {
    let ((first, sidecar), second) = (start(""), Gateway::http());
    let routes = format!(
        "[upstreams.second]\nurl = '{}'\n{PATIENT}[routes.gateway]\nupstream = 'gateway'\npath = '/first'\n[routes.second]\nupstream = 'second'",
        second.url()
    );
    assert!(sidecar.reload(&config(&first, "48MiB", &routes)));
    for (gateway, path) in [(&first, "/first"), (&second, "/")] {
        let answers = Gate::default();
        gateway.always(Reply::status(201).after(&answers));
        let mut callers = Vec::new();
        for batch in 1..=10 {
            callers.extend((0..30).map(|_| sidecar.begin(charge(path, &[]))));
            gateway.wait_for_requests(batch * 30);
        }
        answers.open();
        callers.iter_mut().for_each(|caller| assert_eq!(caller.answer().status(), 201));
        drop(callers);
        sidecar.wait_for_metric("breakerd_connections", 0);
    }
    wait_until("idle connections to be closed", || first.open_connections() < 300);
}

#[test]
fn among_many_waiting_calls_each_response_is_framed_for_its_own_request() {
    let ((gateway, sidecar), answers) = (start(""), Gate::default());
    gateway.always(Reply::new(200, &[], "whole").after(&answers));
    let mut many = begin(&sidecar, &gateway, 140);
    let begin = |bytes: &[u8]| {
        let before = gateway.requests().len();
        let caller = sidecar.begin(bytes);
        gateway.wait_for_requests(before + 1);
        caller
    };
    gateway.once(Reply::head(200, &["Content-Length: 5"]).after(&answers));
    let mut head = begin(&request("HEAD /", &[], ""));
    let mut closing = begin(&charge("/", &["Connection: close"]));
    let mut old = begin(b"GET / HTTP/1.0\r\n\r\n");
    let mut pipelining = begin(&[charge("/one", &[]), charge("/two", &[])].concat());
    let chunked = Reply::head(200, &["Transfer-Encoding: chunked", "Trailer: Sum"]).send(chunk("a"));
    gateway.once(chunked.send("0\r\nSum: 1\r\n\r\n").after(&answers));
    let mut with_trailers = begin(&request("GET /", &["TE: trailers"], ""));
    begin(&charge("/", &[])).leave();
    answers.open();

    assert_eq!(head.head().header("content-length"), Some("5"));
    assert_eq!(head.call(get("/")).text(), "whole");
    for last in [&mut closing, &mut old] {
        assert!(last.answer().text() == "whole" && last.is_closed());
    }
    assert_eq!([pipelining.answer().text(), pipelining.answer().text()], ["whole"; 2]);
    assert_eq!(with_trailers.answer().trailers.len(), 1);
    many.iter_mut().for_each(|caller| assert_eq!(caller.answer().text(), "whole"));
    sidecar.wait_for_metric("breakerd_unheard_writes_total{route=\"gateway\"}", 1);
    assert_eq!(gateway.requests().len(), 148);
}
