//! Which version is spoken to the gateway, and over what.

use std::io::{Read, Write};

use rustls::version::{TLS12, TLS13};

use super::*;

#[test]
fn both_versions_are_served_on_one_port_and_a_plain_gateway_gets_http_1_1() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    let answer = Connection::to(sidecar.address).post("/pay?a=1");
    assert_eq!((&*answer.line, answer.text()), ("HTTP/2 200", "from the gateway"));
    let request = gateway.last_request();
    assert_eq!((&*request.line, request.text()), ("POST /pay?a=1 HTTP/1.1", "amount=100"));
    assert_eq!(request.names(), ["content-length", "host"]);
    assert_eq!(request.header("host"), Some(&*gateway.port.address.to_string()));
    assert_eq!(sidecar.post("/").status(), 200);
}

#[test]
fn a_preface_that_comes_in_pieces_is_still_http_2() {
    let sidecar = Sidecar::start(&Port::reserve().url(), "");
    let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
    for cut in [1, 3, 16, 18, 23] {
        let mut socket = std::net::TcpStream::connect(sidecar.address).unwrap();
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(&preface[..cut]).unwrap();
        // By the end of another call, the first piece has been read.
        sidecar.call(get("/.."));
        socket.write_all(&preface[cut..]).unwrap();
        let mut first = [0; 9];
        socket.read_exact(&mut first).unwrap();
        assert_eq!(first[3..], preface[27..], "not SETTINGS, after {cut} bytes: {}", first.escape_ascii());
    }
}

#[test]
fn with_prior_knowledge_callers_of_both_versions_share_one_connection() {
    let (gateway, sidecar, caller) = start(NO_SPARES);
    gateway.echo();
    assert_eq!(caller.post("/two").text(), "amount=100");
    assert_eq!(sidecar.call(charge("/one", &["Connection: keep-alive", "TE: gzip"])).text(), "amount=100");
    assert_eq!((gateway.targets(), gateway.connections().len()), (vec!["/two".into(), "/one".into()], 1));
    for head in gateway.heads() {
        assert_eq!(head.names(), [":authority", ":scheme", "content-length"]);
        assert_eq!(head.header(":authority"), Some(&*gateway.port.address.to_string()));
        assert_eq!(head.header(":scheme"), Some("http"));
    }
}

#[test]
fn alpn_gives_an_http_2_caller_http_2() {
    let authority = Authority::generate();
    let gateway = Http2Gateway::https(authority.server("localhost"));
    gateway.echo();
    let sidecar = Sidecar::trusting(&authority, &format!("{}/base", gateway.url()), PATIENT);
    assert_eq!(Connection::to(sidecar.address).post("/pay?a=%3E").text(), "amount=100");
    let head = &gateway.heads()[0];
    assert_eq!((head.target(), head.header(":scheme")), ("/base/pay?a=%3E", Some("https")));
    assert_eq!(head.header(":authority"), gateway.url().strip_prefix("https://"));
}

#[test]
fn an_http_1_1_caller_is_not_offered_http_2_unless_the_file_says_so() {
    let authority = Authority::generate();
    // It would choose HTTP/2, which it doesn't speak.
    let old = Gateway::https(offering(&["h2", "http/1.1"], authority.server("localhost")));
    assert_eq!(Sidecar::trusting(&authority, &old.url(), PATIENT).post("/").status(), 200);
    let fixed = Sidecar::trusting(&authority, &old.url(), &format!("{PATIENT}protocol = 'http1'"));
    assert_eq!(Connection::to(fixed.address).post("/").status(), 200);

    let new = Http2Gateway::https(authority.server("localhost"));
    new.echo();
    assert_eq!(Sidecar::trusting(&authority, &new.url(), &[PATIENT, HTTP2].concat()).post("/").text(), "amount=100");
}

#[test]
fn a_gateway_that_offers_only_http_1_1_or_nothing_gets_it_on_one_connection() {
    let authority = Authority::generate();
    for offer in [&["http/1.1"][..], &[]] {
        let gateway = Gateway::https(offering(offer, authority.server("localhost")));
        let sidecar = Sidecar::trusting(&authority, &gateway.url(), &[NO_SPARES, PATIENT].concat());
        let caller = Connection::to(sidecar.address);
        (0..3).for_each(|_| assert_eq!(caller.post("/").status(), 200));
        assert_eq!((sidecar.post("/").status(), gateway.connections()), (200, 1));
    }
}

#[test]
fn a_gateway_that_lacks_the_fixed_version_is_sent_nothing() {
    let authority = Authority::generate();
    for offer in [&["http/1.1"][..], &[]] {
        let gateway = Gateway::https(offering(offer, authority.server("localhost")));
        let sidecar = Sidecar::trusting(&authority, &gateway.url(), &[PATIENT, HTTP2].concat());
        assert_error(&sidecar.post("/"), "connect_failed", ROUTE);
        assert!(gateway.requests().is_empty());
        sidecar.wait_for_log("cannot connect");
    }
    let plain = Gateway::http();
    plain.on_accept(|| Reply::new(400, &["Connection: close"], "what is PRI?").cut());
    assert_error(&Sidecar::start(&plain.url(), HTTP2).post("/"), "connect_failed", ROUTE);
}

#[test]
fn nothing_is_sent_before_the_gateways_settings() {
    let port = Port::reserve();
    let listener = port.listen();
    let sidecar =
        Sidecar::start(&port.url(), &format!("{HTTP2}connect_timeout = '500ms'\n[defaults.retry]\nmax_attempts = 1"));
    assert_error(&sidecar.post("/"), "connect_failed", ROUTE);
    // Only now does it answer, and read what has come.
    let late = Connection::accept(Transport::new(listener.accept().unwrap().0, None), &[]);
    late.close();
    assert!(late.next_stream().is_none());
}

#[test]
fn a_client_certificate_is_presented_and_its_refusal_is_not_sent() {
    let (authority, stranger) = (Authority::generate(), Authority::generate());
    for (version, issuer, is_accepted) in
        [(&TLS13, &authority, true), (&TLS12, &authority, true), (&TLS13, &stranger, false), (&TLS12, &stranger, false)]
    {
        let gateway = Http2Gateway::https(authority.mutual_server(version));
        gateway.echo();
        let (certificate, key) = issuer.client();
        let folder = Folder::with_config(config(&gateway, "ca_file = 'ca.pem'\nclient_cert = 'client.pem'"));
        let sidecar = Sidecar::start_in(folder.with("ca.pem", authority.pem()).with("client.pem", key + &certificate));
        let answer = Connection::to(sidecar.address).post("/");
        if is_accepted {
            assert_eq!(answer.text(), "amount=100");
        } else {
            assert_error(&answer, "connect_failed", ROUTE);
            assert_eq!(sidecar.wait_for_log("alert")["upstream"], "gateway");
        }
        assert_eq!(gateway.heads().len(), usize::from(is_accepted));
    }
}

#[test]
fn streams_share_one_tunnel_through_the_egress_proxy() {
    let authority = Authority::generate();
    for (gateway, scheme) in
        [(Http2Gateway::https(authority.server("localhost")), "https"), (Http2Gateway::http(), "http")]
    {
        // Nothing listens at the upstream's own address, so only the tunnel can reach the gateway.
        let (tunnel, closed) = (Tunnel::to_address(gateway.port.address, scheme == "http"), Port::reserve());
        let origin = format!("localhost:{}", closed.address.port());
        let (url, proxy) = (
            format!("{scheme}://{origin}"),
            format!("{NO_SPARES}{PATIENT}egress_proxy = 'http://{}'\n", tunnel.address),
        );
        let sidecar = match scheme {
            "https" => Sidecar::trusting(&authority, &url, &proxy),
            _ => Sidecar::start(&url, &(proxy + HTTP2)),
        };
        let caller = Connection::to(sidecar.address);
        [(); 3].map(|()| in_flight(&caller, &gateway, "/")).into_iter().for_each(approve);
        let [connect] = &tunnel.requests()[..] else { panic!("{:?}", tunnel.requests()) };
        assert_eq!(connect.line, format!("CONNECT {origin} HTTP/1.1"));
        assert_eq!(gateway.heads()[0].header(":authority"), Some(&*origin));
    }
}
