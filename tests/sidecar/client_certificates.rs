//! Gateways that ask who is calling.

mod dates;
mod files;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::version::{TLS12, TLS13};

use crate::support::*;

const IDENTITY: &str = "client_cert = 'client.pem'\nclient_key = 'client.key'\n";

fn folder(authority: &Authority, url: &str, keys: &str, (certificate, key): (String, String)) -> Folder {
    Folder::with_config(upstream(url, &format!("ca_file = 'ca.pem'\n{keys}{PATIENT}{NEVER_OPENS}")))
        .with("ca.pem", authority.pem())
        .with("both.pem", format!("{key}{certificate}"))
        .with("client.pem", certificate)
        .with("client.key", key)
}

#[test]
fn a_good_certificate_is_accepted_from_two_files_or_one() {
    let authority = Authority::generate();
    for (version, keys) in [(&TLS13, IDENTITY), (&TLS12, IDENTITY), (&TLS13, "client_cert = 'both.pem'\n")] {
        let gateway = Gateway::https(authority.mutual_server(version));
        let sidecar = Sidecar::start_in(folder(&authority, &gateway.url(), keys, authority.client()));
        assert_eq!(sidecar.post("/").status(), 200);
    }
}

#[test]
fn a_missing_or_refused_certificate_fails_with_its_cause_in_the_log() {
    let (authority, stranger) = (Authority::generate(), Authority::generate());
    for (version, keys) in [(&TLS12, ""), (&TLS12, IDENTITY), (&TLS13, ""), (&TLS13, IDENTITY)] {
        let gateway = Gateway::https(authority.mutual_server(version));
        let sidecar = Sidecar::start_in(folder(&authority, &gateway.url(), keys, stranger.client()));
        let error = sidecar.post("/");
        assert_error(&error, "connect_failed", Some("gateway"));
        let line = sidecar.wait_for_log(if keys.is_empty() { "CertificateRequired" } else { "alert" });
        assert_eq!((line["upstream"].as_str(), gateway.requests().len()), (Some("gateway"), 0));
    }
}

#[test]
fn check_refuses_a_key_that_is_missing_or_not_the_certificates() {
    let authority = Authority::generate();
    let ((certificate, _), (_, other_key)) = (authority.client(), authority.client());
    let mistakes = [
        (IDENTITY, ["line 5", "client_key", "is not the key"]),
        ("client_cert = 'client.pem'\n", ["line 4", "client_key", "no private key"]),
        ("client_key = 'client.key'\n", ["line 4", "client_key", "add client_cert"]),
        ("client_cert = 'client.key'\n", ["line 4", "client_cert", "PEM certificates"]),
    ];
    for (keys, parts) in mistakes {
        let check =
            folder(&authority, "https://localhost", keys, (certificate.clone(), other_key.clone())).run(&["check"]);
        assert_eq!(check.code, Some(2));
        assert_mentions(&check.stderr, &parts);
        assert!(!check.stderr.contains(other_key.lines().nth(1).unwrap()));
    }
}

#[test]
fn certificates_replaced_on_disk_are_used_with_no_signal_even_while_the_file_is_bad() {
    let (old, new) = (Authority::generate(), Authority::generate());
    let gateway = Gateway::https(new.mutual_server(&TLS12));
    let sidecar = Sidecar::start_in(folder(&old, &gateway.url(), IDENTITY, old.client()));
    assert_error(&sidecar.post("/"), "connect_failed", Some("gateway"));
    assert!(!sidecar.reload("not TOML"));
    let (certificate, key) = new.client();
    for (name, pem) in [("ca.pem", new.pem()), ("client.pem", certificate), ("client.key", key)] {
        sidecar.folder.write(name, pem);
    }
    wait_until("the new certificates to be used", || sidecar.post("/").status() == 200);
}

#[test]
fn a_rotation_retires_the_connections_made_with_the_old_certificate() {
    let authority = Authority::generate();
    let gateway = Gateway::https(authority.mutual_server(&TLS13));
    let sidecar =
        Sidecar::start_in(folder(&authority, &gateway.url(), &[NO_SPARES, IDENTITY].concat(), authority.client()));
    assert_eq!(sidecar.post("/").status(), 200);
    let (certificate, key) = authority.client();
    sidecar.folder.write("client.pem", certificate);
    assert!(!sidecar.reload(&sidecar.folder.read("proxy.toml")), "half a rotation was accepted");
    assert_eq!((sidecar.post("/").status(), gateway.connections()), (200, 1));
    sidecar.folder.write("client.key", key);
    wait_until("the old connection to close", || gateway.open_connections() == 0);
    assert_eq!((sidecar.post("/").status(), gateway.connections()), (200, 2));
}

#[test]
fn a_key_pasted_in_place_of_its_path_is_never_printed() {
    let authority = Authority::generate();
    let (certificate, key) = authority.client();
    let secret = key.lines().nth(1).unwrap();
    for pasted in [key.clone(), key.replace('\n', " "), key.lines().filter(|line| !line.contains('-')).collect()] {
        let keys = format!("client_cert = 'client.pem'\nclient_key = '''{pasted}'''\n");
        let check = folder(&authority, "https://localhost", &keys, (certificate.clone(), key.clone())).run(&["check"]);
        assert!(check.code == Some(2) && !check.stderr.contains(secret), "{check:?}");
        assert_mentions(&check.stderr, &["client_key", "not its contents"]);
    }
}

/// `openssl x509 -req` makes these, and only the gateway has to accept them.
#[test]
fn an_x509_version_1_certificate_passes_check_with_its_own_key_only() {
    const VERSION_3: [u8; 5] = [0xa0, 3, 2, 1, 2];
    let key = rcgen::KeyPair::generate().unwrap();
    let mut der = rcgen::CertificateParams::default().self_signed(&key).unwrap().der().to_vec();
    let version = der.windows(VERSION_3.len()).position(|bytes| bytes == VERSION_3).unwrap() + VERSION_3.len() - 1;
    der[version] = 0;
    let pem = format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", BASE64_STANDARD.encode(der));
    for (key, code) in [(key, 0), (rcgen::KeyPair::generate().unwrap(), 2)] {
        let files = (pem.clone(), key.serialize_pem());
        let check = folder(&Authority::generate(), "https://localhost", IDENTITY, files).run(&["check"]);
        assert_eq!((check.code, check.stderr.contains("is not the key")), (Some(code), code == 2), "{check:?}");
    }
}
