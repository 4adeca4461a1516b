//! TLS to the gateway is always verified, and a call that fails it was not sent.

mod self_signed;

use rcgen::{CertificateParams, ExtendedKeyUsagePurpose, date_time_ymd};
use rustls::version::{TLS12, TLS13};

use crate::support::*;

fn for_localhost() -> CertificateParams {
    CertificateParams::new(["localhost".to_owned()]).unwrap()
}

/// A sidecar on a system whose only root is `system`.
fn with_system_roots(system: &Authority, folder: Folder) -> Sidecar {
    let mut command = folder.command(&ANY_PORTS);
    command.env("SSL_CERT_FILE", "system.pem").env_remove("SSL_CERT_DIR");
    Sidecar::spawn(&mut command, folder.with("system.pem", system.pem()))
}

#[test]
fn calls_cross_tls_1_2_and_1_3_with_the_urls_host_as_sni_and_host() {
    let authority = Authority::generate();
    for version in [&TLS12, &TLS13] {
        let gateway = Gateway::https(authority.server_with(for_localhost(), &[version]));
        gateway.on_request(|request| Reply::new(200, &[], &request.body));
        let sidecar = Sidecar::trusting(&authority, &gateway.url(), &[NO_SPARES, PATIENT].concat());
        let mut client = sidecar.begin("POST / HTTP/1.1\r\nHost: sidecar\r\nContent-Length: 1000000\r\n\r\n");
        assert!(client.call(noise(1_000_000)).body == noise(1_000_000));
        assert_eq!(gateway.server_names(), [Some("localhost".to_owned())]);
        assert_eq!(gateway.last_request().header("host"), gateway.url().strip_prefix("https://"));
    }
}

#[test]
fn an_ip_address_is_verified_too_and_is_not_sent_as_sni() {
    let authority = Authority::generate();
    for (certified, status, names) in [("127.0.0.1", 200, vec![None]), ("localhost", 503, vec![])] {
        let gateway = Gateway::https(authority.server(certified));
        let sidecar =
            Sidecar::trusting(&authority, &format!("https://{}", gateway.port.address), &[NO_SPARES, PATIENT].concat());
        assert_eq!(sidecar.post("/").status(), status);
        assert_eq!(gateway.server_names(), names);
    }
}

#[test]
fn the_systems_roots_are_trusted_unless_ca_file_replaces_them() {
    let system = Authority::generate();
    let gateway = Gateway::https(system.server("localhost"));
    let plain = Folder::with_config(upstream(&gateway.url(), ""));
    assert_eq!(with_system_roots(&system, plain).post("/").status(), 200);

    let pinned = Folder::with_config(upstream(&gateway.url(), "ca_file = 'ca.pem'"));
    let sidecar = with_system_roots(&system, pinned.with("ca.pem", Authority::generate().pem()));
    assert_error(&sidecar.post("/"), "connect_failed", Some("gateway"));
}

#[test]
fn ca_file_is_found_beside_the_configuration_and_may_be_a_bundle_from_windows() {
    let authority = Authority::generate();
    let gateway = Gateway::https(authority.server("localhost"));
    let bundle = format!("\u{feff}{}\n# ours\n{}", Authority::generate().pem(), authority.pem()).replace('\n', "\r\n");
    let folder =
        Folder::empty().with("etc/a.toml", upstream(&gateway.url(), "ca_file = 'ca.pem'")).with("etc/ca.pem", bundle);
    let sidecar = Sidecar::spawn(folder.command(&ANY_PORTS).args(["--config", "etc/a.toml"]), folder);
    assert_eq!(sidecar.post("/").status(), 200);
}

#[test]
fn a_certificate_that_fails_verification_is_connect_failed_and_the_log_says_why() {
    let authority = Authority::generate();
    let mut expired = for_localhost();
    expired.not_after = date_time_ymd(2020, 1, 1);
    let cases = [
        ("invalid peer certificate", Authority::generate().server("localhost")),
        ("not valid for name", authority.server("gateway.example")),
        ("expired", authority.server_with(expired, rustls::ALL_VERSIONS)),
    ];
    for (cause, tls) in cases {
        let gateway = Gateway::https(tls);
        let sidecar = Sidecar::trusting(&authority, &gateway.url(), PATIENT);
        assert_error(&sidecar.post("/"), "connect_failed", Some("gateway"));
        wait_until("the cause in the log", || sidecar.process.stderr().contains(cause));
        assert!(gateway.connections() > 0 && gateway.requests().is_empty(), "{cause}");
        assert_eq!(sidecar.counts("gateway"), [0, 1, 0, 0], "{cause}");
    }
}

#[test]
fn the_log_puts_the_likely_cause_in_words() {
    let authority = Authority::generate();
    let serving = |change: fn(&mut CertificateParams)| {
        let mut params = for_localhost();
        change(&mut params);
        Gateway::https(authority.server_with(params, rustls::ALL_VERSIONS))
    };
    let greeting = |reply: Reply| {
        let gateway = serving(|_| {});
        gateway.on_accept(move || reply.clone());
        gateway
    };
    let mut only_h2 = authority.server("localhost");
    only_h2.alpn_protocols = vec![b"h2".to_vec()];
    let cases = [
        ("no subjectAltName", serving(|params| params.subject_alt_names.clear())),
        ("expired at 2020-01-01T00:00:00Z", serving(|params| params.not_after = date_time_ymd(2020, 1, 1))),
        ("not valid until 3000-01-01", serving(|params| params.not_before = date_time_ymd(3000, 1, 1))),
        ("use by a server", serving(|params| params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth])),
        ("for other names", Gateway::https(authority.server("gateway.example"))),
        ("intermediate", Gateway::https(authority.intermediate("Left out", for_localhost()).server("localhost"))),
        ("of the same name", Gateway::https(Authority::generate().server("localhost"))),
        ("set client_cert", Gateway::https(authority.mutual_server(&TLS13))),
        ("HTTP/1.1", Gateway::https(only_h2)),
        ("doesn't speak TLS", greeting(Reply::status(400))),
        ("hung up", greeting(Reply::default().cut())),
    ];
    for (words, gateway) in cases {
        let sidecar = Sidecar::trusting(&authority, &gateway.url(), PATIENT);
        assert!(sidecar.post("/").status() >= 503 && gateway.requests().is_empty(), "{words}");
        assert_mentions(sidecar.wait_for_log(words)["likely_cause"].as_str().unwrap(), &[words]);
    }
}

#[test]
fn a_handshake_that_stalls_or_breaks_is_connect_failed() {
    let (authority, never) = (Authority::generate(), Gate::default());
    let stall = Reply::default().wait(&never);
    let cases = [
        (stall.clone(), "connect_timeout = '100ms'"),
        (stall, "connect_timeout = '1m'\n[defaults]\ntimeout = '100ms'"),
        (Reply::default().cut(), ""),
        (Reply::default().reset(), ""),
        (Reply::status(400), ""),
    ];
    for (greeting, settings) in cases {
        let gateway = Gateway::https(authority.server("localhost"));
        gateway.on_accept(move || greeting.clone());
        let sidecar = Sidecar::trusting(&authority, &gateway.url(), settings);
        assert_error(&sidecar.post("/"), "connect_failed", Some("gateway"));
        assert_eq!(sidecar.counts("gateway"), [0, 1, 0, 0]);
    }
}

/// Without close_notify, nothing shows that an answer which ends at the close wasn't cut short.
#[test]
fn an_answer_that_ends_without_close_notify_is_whole_only_if_it_has_a_length() {
    let authority = Authority::generate();
    let gateway = Gateway::https(authority.server("localhost"));
    let sidecar = Sidecar::trusting(&authority, &gateway.url(), "");
    gateway.once(Reply::new(200, &["Connection: close"], "all").cut());
    assert_eq!(sidecar.post("/").text(), "all");
    gateway.once(Reply::head(200, &[]).send("half").cut());
    assert_error(&sidecar.post("/"), "connection_lost", Some("gateway"));
}
