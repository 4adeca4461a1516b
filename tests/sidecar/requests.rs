//! What the gateway receives: the caller's request, with as little changed as a proxy can.

use crate::support::*;

#[test]
fn a_request_arrives_with_only_its_host_changed() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    let body = noise(3000);
    sidecar.call(request("POST /v1/charges", &["Authorization: Bearer sk_test", "Content-Encoding: gzip"], &body));

    let seen = gateway.last_request();
    assert_eq!(seen.line, "POST /v1/charges HTTP/1.1");
    assert_eq!(seen.names(), ["authorization", "content-encoding", "content-length", "host"]);
    assert_eq!(seen.header("host"), Some(&*gateway.port.address.to_string()));
    assert_eq!(seen.header("authorization"), Some("Bearer sk_test"));
    assert_eq!(seen.body, body);
}

#[test]
fn every_method_is_relayed_with_or_without_a_body() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    for method in ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "PURGE"] {
        for body in ["", "amount=100"] {
            assert_eq!(sidecar.call(request(&format!("{method} /a"), &[], body)).status(), 200);
            let seen = gateway.last_request();
            assert_eq!((&*seen.line, seen.text()), (&*format!("{method} /a HTTP/1.1"), body));
        }
    }
    sidecar.call(request("GET /a", &[], ""));
    assert_eq!(gateway.last_request().names(), ["host"]);
}

/// Some gateways answer 411 to a POST that doesn't state its length.
#[test]
fn an_empty_post_keeps_its_content_length() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    sidecar.call(request("POST /v1/charges/ch_1/capture", &["Content-Length: 0"], ""));
    assert_eq!(gateway.last_request().header("content-length"), Some("0"));
}

#[test]
fn the_path_and_query_keep_their_bytes_under_any_base_path() {
    let targets = [
        "/",
        "/a/",
        "//a//b",
        "/a?",
        "/%7euser/%2F/%2f/a%20b/%C3%A7/%FF/%zz",
        "/a;v=1/b:c@d/...",
        "/.well-known/a..b",
        "/a?b=2&a=1&a=&c[]=x+y%20z&next=/../?",
    ];
    for (typed, base) in [("", ""), ("/", ""), ("/pal/v68", "/pal/v68"), ("/pal/", "/pal")] {
        let gateway = Gateway::http();
        let sidecar = Sidecar::start(&(gateway.url() + typed), "");
        for target in targets {
            assert_eq!(sidecar.post(target).status(), 200, "{target}");
        }
        assert_eq!(gateway.targets(), targets.map(|target| format!("{base}{target}")));
    }
}

#[test]
fn headers_keep_their_bytes_and_repeated_ones_their_order() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    sidecar.call(
        b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: keep-alive\r\nX-Tag: b\r\nX-Name: Jos\xe9  \"a\"\r\n\
          x-tag: a, c\r\nX-Empty:\r\nX-TAG: b\r\nX-Forwarded-For: 127.0.0.1\r\n\r\n",
    );
    let seen = gateway.last_request();
    assert_eq!(seen.values("x-tag"), ["b", "a, c", "b"]);
    assert_eq!(seen.header("x-name"), Some("Jos\u{e9}  \"a\""));
    assert_eq!(seen.header("x-empty"), Some(""));
    assert_eq!(seen.header("x-forwarded-for"), Some("127.0.0.1"));
}

#[test]
fn hop_by_hop_headers_and_those_that_connection_names_stop_here() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    let headers = [
        "Connection: keep-alive, X-One",
        "Connection: upgrade ,x-TWO",
        "Keep-Alive: timeout=5",
        "Proxy-Connection: keep-alive",
        "Proxy-Authorization: Basic eDp5",
        "TE: gzip",
        "Upgrade: h2c",
        "X-One: 1",
        "X-Two: 2",
        "X-Three: 3",
    ];
    assert_eq!(sidecar.call(request("GET /", &headers, "")).status(), 200);
    assert_eq!(gateway.last_request().names(), ["host", "x-three"]);
}

#[test]
fn connection_cannot_name_away_the_host_or_the_framing() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    for method in ["POST", "GET"] {
        sidecar.call(request(&format!("{method} /"), &["Connection: host, content-length"], "amount=100"));
        let seen = gateway.last_request();
        assert_eq!(seen.header("host"), Some(&*gateway.port.address.to_string()));
        assert_eq!(seen.text(), "amount=100");
    }
}

#[test]
fn a_chunked_body_arrives_whole() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    let body = noise(300_000);
    for method in ["POST", "GET"] {
        let mut client = sidecar.begin(request(&format!("{method} /"), &["Transfer-Encoding: chunked"], ""));
        body.chunks(7001).for_each(|piece| client.send(chunk(piece)));
        assert_eq!(client.call(chunk("")).status(), 200);
        assert!(gateway.last_request().body == body, "{:?}", gateway.last_request());
    }
}

#[test]
fn a_requests_trailers_are_relayed() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    let mut client = sidecar.begin(request("POST /", &["Transfer-Encoding: chunked", "Trailer: x-digest"], ""));
    client.call("3\r\nabc\r\n0\r\nx-digest: 900150\r\n\r\n");
    let seen = gateway.last_request();
    assert_eq!(seen.text(), "abc");
    assert_eq!(seen.trailers, [("x-digest".to_owned(), "900150".to_owned())]);
}

#[test]
fn a_request_framed_in_two_ways_goes_on_framed_in_one() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    let mut client = sidecar.begin(request("POST /", &["Content-Length: 3", "Transfer-Encoding: chunked"], ""));
    assert_eq!(client.call([chunk("amount=100"), chunk("")].concat()).status(), 200);
    assert_eq!(gateway.last_request().text(), "amount=100");
    assert!(client.is_closed());
}

#[test]
fn expect_is_answered_here_and_not_passed_on() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    let mut client = sidecar.connect();
    assert_eq!(client.call(request("POST /", &["Expect: 100-continue", "Content-Length: 3"], "")).status(), 100);
    assert_eq!(client.call("a=1").status(), 200);
    let seen = gateway.last_request();
    assert_eq!((seen.header("expect"), seen.text()), (None, "a=1"));
}

#[test]
fn nothing_is_sent_until_the_body_is_whole() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    let body = noise(2 << 20);
    let upload = request("POST /slow", &[], &body);
    let (most, last_byte) = upload.split_at(upload.len() - 1);
    let mut client = sidecar.begin(most);
    sidecar.post("/quick");
    assert_eq!(gateway.targets(), ["/quick"]);

    assert_eq!(client.call(last_byte).status(), 200);
    assert!(gateway.last_request().body == body);
}

#[test]
fn nothing_in_a_request_chooses_the_upstreams_address() {
    let (gateway, decoy) = (Gateway::http(), Gateway::http());
    let sidecar = Sidecar::start(&gateway.url(), "");
    let elsewhere = decoy.port.address;
    let call = |start: &str| sidecar.call(format!("{start} HTTP/1.1\r\nHost: {elsewhere}\r\n\r\n"));

    assert_error(&call(&format!("CONNECT {elsewhere}")), "bad_request", None);
    let sentence = assert_error(&call(&format!("GET http://{elsewhere}/a")), "bad_request", None);
    assert_mentions(&sentence, &["HTTP_PROXY"]);
    let targets = ["/a".to_owned(), format!("//{elsewhere}/a"), format!("/@{elsewhere}/a")];
    for target in &targets {
        assert_eq!(call(&format!("GET {target}")).status(), 200);
    }
    assert_eq!(gateway.targets(), targets);
    assert_eq!(decoy.connections(), 0);
}

#[test]
fn proxy_variables_are_ignored() {
    let authority = Authority::generate();
    let decoy = Gateway::http();
    for gateway in [Gateway::http(), Gateway::https(authority.server("localhost"))] {
        let folder = Folder::with_config(upstream(&gateway.url(), "")).with("roots.pem", authority.pem());
        let mut command = folder.command(&ANY_PORTS);
        command.env("SSL_CERT_FILE", "roots.pem").env_remove("NO_PROXY").env_remove("no_proxy");
        for name in ["http_proxy", "https_proxy", "all_proxy"] {
            command.env(name, decoy.url()).env(name.to_uppercase(), decoy.url());
        }
        assert_eq!(Sidecar::spawn(&mut command, folder).post("/a").status(), 200);
        assert_eq!(gateway.targets(), ["/a"]);
    }
    assert_eq!(decoy.connections(), 0);
}
