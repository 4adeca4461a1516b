//! A stream that the gateway provably didn't process is tried again. Anything less certain is `unknown`.

use super::*;

const ONE_ATTEMPT: &str = "[defaults.retry]\nmax_attempts = 1\n";

fn refuse(stream: &Stream) {
    stream.reset(Reason::REFUSED_STREAM);
}

fn leave_out(stream: &Stream) {
    stream.connection.go_away(stream.id.saturating_sub(2), Reason::NO_ERROR);
}

#[test]
fn a_write_is_sent_again_whole_even_with_retries_off() {
    let (gateway, sidecar, caller) = start(ONE_ATTEMPT);
    for turn_away in [refuse, leave_out] {
        for (body, reads_first) in
            [(noise(10), false), (noise(10), true), (noise(300_000), false), (noise(300_000), true)]
        {
            let (call, first) = (caller.begin("POST /", &["idempotency-key: k"], &body), gateway.next());
            if reads_first {
                first.whole();
            }
            turn_away(&first);
            let second = gateway.next();
            let request = second.whole();
            assert!(request.body == body && request.headers == first.head().headers, "{request:?}");
            second.answer(201, &[], "");
            let answer = call.whole();
            assert_eq!((answer.status(), answer.header("breakerd-delivery")), (201, None));
        }
    }
    wait_for_counts(&sidecar, "gateway", [8, 0, 0, 0]);
    doubts(&sidecar, 0);
    sidecar.wait_for_metric("breakerd_buffered_bytes", 0);
}

#[test]
fn one_that_is_always_turned_away_ends_not_sent_and_leaves_no_trace() {
    for turn_away in [refuse, leave_out] {
        let (gateway, sidecar, caller) =
            start(&format!("{NEVER_OPENS}{ONE_ATTEMPT}[routes.gateway]\nrepeats = 'refuse'"));
        gateway.on_stream(move |stream| turn_away(&stream));
        assert_error(&caller.charge("/", &["idempotency-key: k"]).whole(), "connect_failed", ROUTE);
        assert_eq!(gateway.heads().len(), 4);
        assert_error(&sidecar.call(charge("/", &["Idempotency-Key: k"])), "connect_failed", ROUTE);
        wait_for_counts(&sidecar, "gateway", [0, 2, 0, 0]);
        assert!(access_log(&sidecar, 2).iter().all(|line| line["delivery"] == "not_sent"));
        doubts(&sidecar, 0);
        gateway.echo();
        assert_eq!(caller.charge("/", &["idempotency-key: k"]).whole().status(), 200);
    }
}

#[test]
fn past_the_free_tries_the_retry_settings_apply() {
    let (gateway, _sidecar, caller) = start("[defaults.retry]\nmax_attempts = 2\nbackoff = '1ms'");
    let call = caller.charge("/", &[]);
    (0..4).for_each(|_| refuse(&gateway.next()));
    approve((call, gateway.next_whole()));
}

#[test]
fn a_goaway_parts_the_streams_that_go_on_from_those_that_start_again() {
    let (gateway, sidecar, caller) = start(&[NO_SPARES, ONE_ATTEMPT].concat());
    let [first, second, (third, _), (fourth, _)] = ["/1", "/2", "/3", "/4"].map(|to| in_flight(&caller, &gateway, to));
    let old = first.1.connection.clone();
    old.go_away(ANY_STREAM, Reason::NO_ERROR);
    old.ping();
    old.go_away(second.1.id, Reason::NO_ERROR);
    let mut again = [gateway.next_whole(), gateway.next_whole()];
    again.sort_by_key(|stream| stream.head().line);
    [third, fourth].into_iter().zip(again).chain([first, second]).for_each(approve);
    wait_until("the old connection to close", || old.is_closed());
    assert_eq!((gateway.heads().len(), gateway.connections().len()), (6, 2));
    wait_for_counts(&sidecar, "gateway", [4, 0, 0, 0]);
    doubts(&sidecar, 0);
}

#[test]
fn anything_less_certain_is_unknown_and_is_not_sent_again() {
    let (gateway, sidecar, caller) = start(NEVER_OPENS);
    let endings: [fn(&Stream); 9] = [
        |served| served.reset(Reason::CANCEL),
        |served| served.reset(Reason::NO_ERROR),
        |served| served.reset(Reason::INTERNAL_ERROR),
        |served| served.reset(Reason::ENHANCE_YOUR_CALM),
        |served| served.connection.close(),
        |served| served.connection.abort(),
        |served| served.connection.go_away(0, Reason::INTERNAL_ERROR),
        |served| served.connection.go_away(0, Reason::REFUSED_STREAM),
        |served| {
            served.connection.go_away(served.id, Reason::NO_ERROR);
            served.connection.close();
        },
    ];
    for (index, end) in endings.into_iter().enumerate() {
        let (call, served) = in_flight(&caller, &gateway, &format!("/{index}"));
        end(&served);
        assert_error(&call.whole(), "connection_lost", ROUTE);
    }
    assert!(doubts(&sidecar, endings.len()).iter().all(|doubt| doubt["cause"] == "connection_lost"));
    assert_eq!(gateway.heads().len(), endings.len());
}

#[test]
fn a_refusal_after_an_interim_answer_proves_nothing() {
    let (gateway, _sidecar, caller) = start("");
    let (call, served) = in_flight(&caller, &gateway, "/");
    gateway.echo();
    served.respond(102, &[]);
    refuse(&served);
    assert_error(&call.whole(), "connection_lost", ROUTE);
}

#[test]
fn a_refused_resend_does_not_clear_the_attempt_before_it() {
    let resends = "[routes.gateway]\nmethods = ['POST']\nretry = { resend_writes_with_header = 'Idempotency-Key', backoff = '1ms' }";
    let (gateway, sidecar, caller) = start(resends);
    let (call, first) = (caller.charge("/", &["idempotency-key: k"]), gateway.next_whole());
    gateway.on_stream(|stream| refuse(&stream));
    first.reset(Reason::INTERNAL_ERROR);
    assert_error(&call.whole(), "connection_lost", ROUTE);
    assert!(gateway.heads().len() > 1);
    doubts(&sidecar, 1);
}

#[test]
fn it_is_not_tried_again_once_the_circuit_is_open_or_its_caller_has_left() {
    let (gateway, sidecar, caller) = start("");
    let [(left, first), (held, second)] = [(); 2].map(|()| in_flight(&caller, &gateway, "/"));
    left.reset(Reason::CANCEL);
    // A whole call on the same connection shows that the reset has been acted on.
    round_trip(&caller, &gateway);
    refuse(&first);
    wait_until("the call to end", || sidecar.route("gateway")["in_flight"] == 1);
    assert_eq!(sidecar.control("gateway/force-open", &[]).status(), 200);
    refuse(&second);
    let error = held.whole();
    assert_eq!((error.status(), error.header("breakerd-delivery")), (503, Some("not_sent")), "{error:?}");
    second.connection.ping();
    assert_eq!(gateway.heads().len(), 3);
    doubts(&sidecar, 0);
}

#[test]
fn a_call_that_found_no_free_stream_never_goes_out_later() {
    let (gateway, _sidecar, caller) = start(&format!("{NO_SPARES}{NEVER_OPENS}{ONE_ATTEMPT}{HASTY}"));
    gateway.announce(Setting::MaxStreams, 0);
    assert_error(&caller.post("/hasty"), "connect_failed", Some("hasty"));
    gateway.announce(Setting::MaxStreams, 100);
    let full = gateway.connections();
    assert!(full.len() < 10, "{} connections", full.len());
    for connection in full {
        connection.change(Setting::MaxStreams, 100);
        connection.ping();
    }
    round_trip(&caller, &gateway);
    assert_eq!(gateway.targets(), ["/round-trip"]);
}
