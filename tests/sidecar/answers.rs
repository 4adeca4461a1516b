//! What the caller receives: the gateway's answer, with nothing added.

use crate::support::*;

#[test]
fn an_answer_keeps_its_status_headers_and_body_and_gains_nothing() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    let body = noise(5000);
    for status in [200, 201, 402, 404, 500, 599] {
        gateway.once(Reply::new(status, &["Set-Cookie: b=2", "Content-Encoding: gzip", "Set-Cookie: a=1"], &body));
        let answer = sidecar.post("/");
        assert_eq!(answer.status(), status);
        assert_eq!(answer.names(), ["content-encoding", "content-length", "set-cookie", "set-cookie"]);
        assert_eq!(answer.values("set-cookie"), ["b=2", "a=1"]);
        assert_eq!(answer.body, body);
    }
}

#[test]
fn hop_by_hop_headers_stop_here() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    let headers = ["Connection: close, X-Hop", "X-Hop: 1", "Keep-Alive: timeout=5", "Upgrade: h2", "Date: yesterday"];
    gateway.once(Reply::new(200, &headers, "ok").cut());
    let mut client = sidecar.connect();
    let answer = client.call(request("POST /", &[], "a=1"));
    assert_eq!(answer.names(), ["content-length", "date"]);
    assert_eq!(answer.header("date"), Some("yesterday"));
    assert_eq!(client.call(request("POST /", &[], "a=2")).status(), 200, "the gateway's close is not the caller's");
}

#[test]
fn a_gateways_503_cannot_pass_for_not_sent() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    let forged = ["Breakerd-Delivery: not_sent", "BREAKERD-ERROR: circuit_open", "breakerd-x: 1", "breakerd-x: 2"];
    gateway.once(Reply::new(503, &forged, "down"));
    let answer = sidecar.post("/");
    assert_eq!((answer.status(), answer.text()), (503, "down"));
    assert_eq!(answer.names(), ["content-length"]);
}

#[test]
fn a_redirect_is_relayed_and_not_followed() {
    let (gateway, decoy) = (Gateway::http(), Gateway::http());
    let sidecar = Sidecar::start(&gateway.url(), "");
    for status in [301, 302, 307] {
        gateway.once(Reply::new(status, &[&format!("Location: {}", decoy.url())], ""));
        let answer = sidecar.call(request("GET /", &[], ""));
        assert_eq!((answer.status(), answer.header("location")), (status, Some(&*decoy.url())));
    }
    assert_eq!(decoy.connections(), 0);
}

#[test]
fn answers_with_no_body_leave_both_connections_in_step() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), NO_SPARES);
    let mut client = sidecar.connect();
    let cases = [
        ("HEAD /", Reply::head(200, &["Content-Length: 1234"]), 200, Some("1234")),
        ("HEAD /", Reply::head(200, &["Transfer-Encoding: chunked"]), 200, None),
        ("DELETE /", Reply::head(204, &[]), 204, None),
        ("GET /", Reply::head(304, &["ETag: \"a\""]), 304, None),
        ("POST /", Reply::new(200, &[], ""), 200, Some("0")),
    ];
    for (start, reply, status, length) in cases {
        gateway.once(reply);
        client.send(request(start, &[], ""));
        let answer = client.head();
        assert_eq!((answer.status(), answer.header("content-length")), (status, length), "{start}");
        assert_eq!(client.call(request("GET /next", &[], "")).text(), "from the gateway");
    }
    assert_eq!(gateway.connections(), 1);
    assert_eq!(sidecar.counts("gateway"), [10, 0, 0, 0]);
}

#[test]
fn an_answer_with_odd_but_lawful_framing_goes_on_with_plain_framing() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    let mut client = sidecar.connect();
    let replies = [
        Reply::new(200, &["Content-Length: 2"], "ok"),
        Reply::new(200, &["Connection: content-length"], "ok"),
        Reply::head(200, &["Content-Length: 2, 2"]).send("ok"),
        Reply::head(200, &["Transfer-Encoding: Chunked"]).send("002;a=b\r\nok\r\n0\r\n\r\n"),
        Reply::head(200, &["Content-Length: 1", "Transfer-Encoding: chunked"]).send(chunk("ok")).send(chunk("")),
    ];
    for reply in replies {
        gateway.once(reply);
        assert_eq!(client.call(request("POST /", &[], "a=1")).text(), "ok");
    }
}

#[test]
fn informational_answers_are_passed_over() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    let hints = Reply::head(100, &[]).send("HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n");
    gateway.once(hints.send("HTTP/1.1 201 Created\r\nContent-Length: 2\r\n\r\nok"));
    let answer = sidecar.post("/");
    assert_eq!((answer.status(), answer.text(), answer.header("link")), (201, "ok", None));
}

#[test]
fn an_answer_of_any_size_and_framing_arrives_whole() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    let mut client = sidecar.connect();
    for length in [0, 1, (64 << 10) - 1, 64 << 10, (64 << 10) + 1, 3 << 20] {
        let body = noise(length);
        let chunks: Vec<_> = body.chunks(5003).map(chunk).chain([chunk("")]).collect();
        let framings = [
            ("length", Reply::new(200, &[], &body)),
            ("chunked", Reply::head(200, &["Transfer-Encoding: chunked"]).send(chunks.concat())),
            ("HTTP/1.0, to the close", Reply::raw("HTTP/1.0 200 OK\r\n\r\n").send(&body).cut()),
        ];
        for (framing, reply) in framings {
            gateway.once(reply);
            let answer = client.call(request("POST /", &[], "a=1"));
            assert!(
                answer.line == "HTTP/1.1 200 OK" || answer.line == "HTTP/1.1 200 Scripted",
                "{framing}: {answer:?}"
            );
            assert!(answer.body == body, "{framing}, {length} bytes: {answer:?}");
        }
    }
}

#[test]
fn trailers_reach_a_caller_that_accepts_them() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    for body in [noise(10), noise(65_300), noise(65_500), noise(200_000)] {
        let head = Reply::head(
            200,
            &[
                "Transfer-Encoding: chunked",
                "Trailer: x-digest, breakerd-delivery",
                &format!("X-Long: {}", "a".repeat(500)),
            ],
        );
        gateway.once(head.send(chunk(&body)).send("0\r\nx-digest: 900150\r\nbreakerd-delivery: not_sent\r\n\r\n"));
        let answer = sidecar.call(request("GET /", &["TE: trailers", "Connection: TE"], ""));
        assert!(answer.body == body);
        assert_eq!(answer.trailers, [("x-digest".to_owned(), "900150".to_owned())]);
    }
}

#[test]
fn an_answer_that_comes_before_the_upload_ends_is_relayed() {
    let (gateway, never) = (Gateway::http(), Gate::default());
    let sidecar = Sidecar::start(&gateway.url(), "");
    let refusal = Reply::status(401).wait(&never);
    gateway.on_head(move |request| if request.target() == "/large" { refusal.clone() } else { Reply::default() });
    assert_eq!(sidecar.call(request("POST /large", &[], vec![0; 15 << 20])).status(), 401);
    assert_eq!(sidecar.post("/next").status(), 200, "a half-written connection must not be used again");
}

#[test]
fn an_odd_header_line_does_not_cost_the_answer() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), NO_SPARES);
    let lines = [
        ("X-Frame-Options : DENY", Some(("x-frame-options", "DENY"))),
        ("X-Policy: one;\r\n  two", Some(("x-policy", "one; two"))),
        ("X Powered By: a bank", None),
        ("X-Região: sul", None),
        (": nameless", None),
        ("X-Bell: \x07", None),
    ];
    for (line, relayed) in lines {
        gateway.once(Reply::new(201, &[line], "approved"));
        let answer = sidecar.post("/");
        assert_eq!((answer.status(), answer.text()), (201, "approved"), "{line}");
        assert_eq!(answer.names().len(), 1 + usize::from(relayed.is_some()), "{answer:?}");
        relayed.inspect(|&(name, value)| assert_eq!(answer.header(name), Some(value)));
    }
    assert_eq!((sidecar.counts("gateway"), gateway.connections()), ([6, 0, 0, 0], 1));
}

#[test]
fn an_odd_line_about_the_length_is_bad_response() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), NEVER_OPENS);
    let lines = [
        "Content-Length : 9",
        "Content Length: 9",
        " Content-Length: 9",
        "Content-Length: 9\x01",
        "Transfer-Encoding\t: chunked",
        "Transfer-Encoding: \x0bchunked",
    ];
    for line in lines {
        let head = format!("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\n{line}\r\n\r\nhalf");
        let (start, rest) = head.split_at(head.find(line).unwrap() + 4);
        sidecar.post("/warm");
        gateway.once(Reply::raw(start).pause(std::time::Duration::from_millis(10)).send(rest).cut());
        assert_error(&sidecar.post("/"), "bad_response", Some("gateway"));
    }
}
