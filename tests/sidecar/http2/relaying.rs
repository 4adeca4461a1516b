//! What becomes of heads, bodies and trailers between the versions.

use super::*;

/// A caller of HTTP/2 and a gateway of HTTP/1.1.
fn start_downgrading(rest: &str) -> (Gateway, Sidecar, Connection) {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), rest);
    let caller = Connection::to(sidecar.address);
    (gateway, sidecar, caller)
}

#[test]
fn headers_keep_their_order_and_a_gateway_cannot_speak_for_breakerd() {
    let (gateway, _sidecar, caller) = start("");
    let call = caller.charge("/", &["tag: b", "authorization: Bearer secret", "tag: a", "host: elsewhere"]);
    let served = gateway.next_whole();
    let head = served.head();
    assert_eq!(head.names(), [":authority", ":scheme", "authorization", "content-length", "tag", "tag"]);
    assert_eq!(head.values("tag"), ["b", "a"]);
    served.respond(103, &["link: </style>"]);
    served.answer(402, &["set-cookie: b=2", "breakerd-delivery: not_sent", "set-cookie: a=1"], "declined");
    let answer = call.whole();
    assert_eq!((answer.status(), answer.text(), answer.values("set-cookie")), (402, "declined", vec!["b=2", "a=1"]));
    assert_eq!(answer.header("breakerd-delivery"), None);
}

/// RFC 9113, 8.2.2 and 8.2.3.
#[test]
fn cookies_are_joined_for_http_1_1_and_its_own_headers_are_left_behind() {
    let (gateway, _sidecar, caller) = start_downgrading("");
    let hop_by_hop = ["Connection: keep-alive, Hop", "Hop: 1", "Keep-Alive: timeout=5", "Transfer-Encoding: chunked"];
    gateway.once(Reply::head(200, &hop_by_hop).send(chunk("ok")).send(chunk("")));
    let answer = caller.call("GET /", &["cookie: a=1", "cookie: b=2; c=3"], "");
    assert_eq!(gateway.last_request().header("cookie"), Some("a=1; b=2; c=3"));
    assert_eq!(gateway.last_request().names(), ["cookie", "host"]);
    assert_eq!(answer.text(), "ok");
    assert!(answer.names().iter().all(|name| name == "content-length"), "{answer:?}");
}

#[test]
fn trailers_are_relayed_both_ways() {
    let (gateway, _sidecar, caller) = start("");
    for body in [noise(0), noise(10), noise(200_000)] {
        let call = caller.open("POST /", &["te: trailers"]);
        call.send("amount=100");
        call.trailers(&["checksum: up"]);
        let served = gateway.next();
        let request = served.whole();
        assert_eq!((request.text(), request.trailer("checksum")), ("amount=100", Some("up")));
        let answer = std::thread::scope(|scope| {
            scope.spawn(|| {
                served.respond(200, &[]);
                served.send(&body);
                served.trailers(&["checksum: down", "breakerd-error: forged"]);
            });
            call.whole()
        });
        assert!(answer.body == body && answer.trailers == [("checksum".into(), "down".into())], "{answer:?}");
    }
}

#[test]
fn trailers_cross_between_the_versions() {
    let (old, _sidecar, caller) = start_downgrading("");
    let head = Reply::head(200, &["Transfer-Encoding: chunked", "Trailer: checksum"]);
    old.once(head.send(chunk("ok")).send("0\r\nChecksum: 1\r\n\r\n"));
    assert_eq!(caller.call("GET /", &["te: trailers"], "").trailer("checksum"), Some("1"));

    let (new, sidecar, _) = start("");
    let mut call = sidecar.begin(request("GET /", &["TE: trailers", "Connection: TE"], ""));
    let served = new.next_whole();
    served.respond(200, &["trailer: checksum"]);
    served.send("ok");
    served.trailers(&["checksum: 2"]);
    let answer = call.answer();
    assert_eq!((answer.text(), answer.trailer("checksum")), ("ok", Some("2")));
}

#[test]
fn an_answer_with_no_body_keeps_the_length_that_it_names() {
    let (old, _first, downgraded) = start_downgrading("");
    let (new, second, direct) = start("");
    for (start, status) in [("HEAD /", 200), ("GET /", 304)] {
        old.once(Reply::head(status, &["Content-Length: 1234"]));
        new.on_stream(move |stream| stream.answer(status, &["content-length: 1234"], ""));
        for answer in [downgraded.call(start, &[], ""), direct.call(start, &[], "")] {
            assert_eq!((answer.status(), answer.header("content-length"), answer.text()), (status, Some("1234"), ""));
        }
    }
    new.on_stream(|stream| stream.answer(200, &["content-length: 1234"], ""));
    let mut upgraded = second.begin(request("HEAD /", &[], ""));
    assert_eq!(upgraded.head().header("content-length"), Some("1234"));
    new.on_stream(|stream| stream.answer(204, &[], ""));
    assert_eq!(upgraded.call(get("/")).status(), 204);
    assert!(new.heads().iter().all(|head| head.whole), "a request with no body is one frame");
}

#[test]
fn an_error_to_head_has_no_body() {
    let (_gateway, sidecar, caller) = start("");
    assert_eq!(sidecar.control("gateway/force-open", &[]).status(), 200);
    let error = caller.call("HEAD /", &[], "");
    assert_eq!((error.status(), error.header("breakerd-error"), error.text()), (503, Some("circuit_open"), ""));
}

#[test]
fn large_bodies_pass_whole_in_every_pairing() {
    let body = noise(3 << 20);
    let (old, _sidecar, caller) = start_downgrading("");
    old.on_request(|request| Reply::new(200, &[], &request.body));
    assert!(caller.call("POST /", &[], &body).body == body);

    let (new, sidecar, caller) = start("");
    new.echo();
    assert!(caller.call("POST /", &[], &body).body == body);
    assert!(sidecar.call(request("POST /", &[], &body)).body == body);
}

#[test]
fn a_body_of_no_stated_length_is_read_whole_and_sent_with_one() {
    let (gateway, _sidecar, caller) = start_downgrading("");
    for pieces in [&["amount", "=100"][..], &[]] {
        let call = caller.open("POST /", &[]);
        pieces.iter().for_each(|piece| assert!(call.send(piece)));
        call.finish("");
        assert_eq!(call.whole().status(), 200);
        let request = gateway.last_request();
        assert_eq!((request.text(), request.header("transfer-encoding")), (&*pieces.concat(), None));
        assert_eq!(request.header("content-length"), Some(&*pieces.concat().len().to_string()));
    }
}

#[test]
fn a_caller_that_expects_100_is_told_to_go_on() {
    let (gateway, _sidecar, caller) = start_downgrading("");
    let call = caller.open("POST /", &["expect: 100-continue", "content-length: 3"]);
    assert_eq!(call.interim(), Some(100));
    call.finish("a=1");
    assert_eq!((call.whole().status(), gateway.last_request().header("expect")), (200, None));
}

#[test]
fn an_answer_that_comes_before_the_request_is_read_is_relayed() {
    let (gateway, sidecar, caller) = start(NO_SPARES);
    for reset in [Some(Reason::NO_ERROR), Some(Reason::CANCEL), None] {
        let (call, served) = (caller.begin("POST /", &[], noise(1 << 20)), gateway.next());
        served.answer(413, &[], "too large");
        reset.inspect(|&reason| served.reset(reason));
        let answer = call.whole();
        assert_eq!((answer.status(), answer.text()), (413, "too large"));
        if reset.is_none() {
            assert!(served.wait_for_reset().is_some() && !served.rest().whole);
        }
    }
    sidecar.wait_for_metric("breakerd_buffered_bytes", 0);
    assert_eq!(gateway.connections().len(), 1);
}

#[test]
fn an_answer_cut_off_while_held_is_an_error() {
    let (gateway, _sidecar, caller) = start(NEVER_OPENS);
    for reason in [Reason::INTERNAL_ERROR, Reason::NO_ERROR, Reason::REFUSED_STREAM] {
        let (call, served) = in_flight(&caller, &gateway, "/");
        // One write, so that no pause between them can outlast the hold.
        served.connection.corked(|| {
            served.respond(200, &[]);
            served.send("half");
            served.reset(reason);
        });
        assert_error(&call.whole(), "connection_lost", ROUTE);
    }
    assert_eq!(gateway.heads().len(), 3);
}

#[test]
fn an_answer_cut_off_while_streaming_is_reset_and_never_refused() {
    let (gateway, sidecar, caller) = start(NEVER_OPENS);
    let cuts: [fn(&Stream); 4] = [
        |served| served.reset(Reason::REFUSED_STREAM),
        |served| served.reset(Reason::NO_ERROR),
        |served| served.connection.go_away(0, Reason::NO_ERROR),
        |served| served.connection.close(),
    ];
    for cut in cuts {
        let (call, served) = in_flight(&caller, &gateway, "/");
        served.respond(200, &["content-type: text/event-stream"]);
        served.send("half");
        assert_eq!(call.read(4), b"half");
        cut(&served);
        assert_eq!((call.wait_for_reset(), call.rest().whole), (Some(Reason::INTERNAL_ERROR), false));

        let (mut old, served) = (sidecar.begin(charge("/", &[])), gateway.next_whole());
        served.respond(200, &["content-type: text/event-stream"]);
        served.send("half");
        let mut answer = old.head();
        cut(&served);
        old.read_body(&mut answer, usize::MAX);
        assert!(!answer.whole, "{answer:?}");
    }
    wait_for_counts(&sidecar, "gateway", [0, 8, 0, 0]);
    assert_eq!(gateway.heads().len(), 8);
}

#[test]
fn an_answer_that_breaks_the_protocol_is_unknown() {
    let (gateway, _sidecar, caller) = start(NEVER_OPENS);
    let mistakes: [fn(&Stream); 4] = [
        |served| served.answer(200, &["content-length: 100"], "short"),
        |served| served.answer(200, &["content-length: 1"], "long"),
        |served| served.trailers(&["no-status: at all"]),
        |served| served.connection.write(b"HTTP/1.1 200 OK\r\n\r\n"),
    ];
    for (index, mistake) in mistakes.into_iter().enumerate() {
        let (call, served) = in_flight(&caller, &gateway, "/");
        served.connection.corked(|| mistake(&served));
        let error = call.whole();
        assert_eq!((error.status(), error.header("breakerd-delivery")), (504, Some("unknown")), "{index}: {error:?}");
    }
    assert_eq!(gateway.heads().len(), mistakes.len());
}

#[test]
fn no_header_of_http_1_1_spoils_a_stream() {
    let (gateway, sidecar, _) = start(OPENS_AT_ONCE);
    gateway.echo();
    let own = ["TE: trailers, deflate", "TE: Trailers", "Upgrade: h2c", "Keep-Alive: 5", "Proxy-Connection: close"];
    for header in own {
        assert_eq!(sidecar.call(charge("/", &[header])).status(), 200, "{header}");
        let chunked = request("POST /", &["Transfer-Encoding: chunked"], "");
        let with_trailer = [chunked, chunk("a=1"), format!("0\r\n{header}\r\n\r\n").into_bytes()].concat();
        let answer = sidecar.call(with_trailer);
        assert!(answer.status() == 200 || answer.status() == 400, "{header}: {answer:?}");
    }
}

/// Over HTTP/1.1 an answer ends with its length, and over HTTP/2 only with a frame that may come later.
#[test]
fn an_answer_whose_end_follows_its_last_byte_was_heard_by_an_http_1_1_caller() {
    let (gateway, sidecar, _) = start("");
    let (mut caller, body) = (sidecar.connect(), noise(100_000));
    let endings: [fn(&Stream); 2] = [|served| _ = served.finish(""), |served| served.trailers(&["checksum: 1"])];
    for end in endings {
        caller.send(charge("/", &[]));
        let served = gateway.next_whole();
        served.respond(201, &["content-length: 100000"]);
        served.send(&body[..99_000]);
        let mut answer = caller.head();
        served.send(&body[99_000..]);
        served.connection.ping();
        caller.read_body(&mut answer, 99_000);
        end(&served);
        caller.read_body(&mut answer, usize::MAX);
        assert!(answer.whole && answer.body == body);
    }
    let log = access_log(&sidecar, 2);
    assert!(log.iter().all(|line| line["caller_left"].is_null()), "{log:?}");
    doubts(&sidecar, 0);
}

#[test]
fn empty_bodies_have_the_length_that_the_other_version_needs() {
    let gateway = Gateway::http();
    gateway.always(Reply::head(204, &["Content-Length: 5"]));
    let sidecar = Sidecar::start(&gateway.url(), "");
    let call = Connection::to(sidecar.address).open("POST /capture", &[]);
    call.finish("");
    let answer = call.whole();
    assert_eq!((answer.status(), answer.header("content-length")), (204, None));
    assert_eq!(gateway.last_request().header("content-length"), Some("0"));
}
