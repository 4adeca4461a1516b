//! Reaching the gateway through an egress proxy.

use crate::support::*;

const CREDENTIALS: &str = "pay%40corp:hunter2%3A%2F";
/// `pay@corp:hunter2:/`
const ENCODED: &str = "cGF5QGNvcnA6aHVudGVyMjov";

#[test]
fn calls_share_a_tunnel_and_tls_runs_from_end_to_end() {
    let authority = Authority::generate();
    let gateway = Gateway::https(authority.server("localhost"));
    // Nothing listens at the upstream's own address, so only the tunnel can reach the gateway.
    let (tunnel, closed) = (Tunnel::to(&gateway), Port::reserve());
    let origin = format!("localhost:{}", closed.address.port());
    let proxy = format!("{PATIENT}egress_proxy = 'http://{CREDENTIALS}@{}'", tunnel.address);
    let sidecar = Sidecar::trusting(&authority, &format!("https://{origin}"), &[NO_SPARES, &proxy].concat());
    for _ in 0..2 {
        assert_eq!(sidecar.call(charge("/", &["Authorization: Bearer secret"])).status(), 200);
    }
    let [connect] = &tunnel.requests()[..] else { panic!("{:?}", tunnel.requests()) };
    assert_eq!(connect.line, format!("CONNECT {origin} HTTP/1.1"));
    assert_eq!(connect.names(), ["host", "proxy-authorization"]);
    assert_eq!(connect.header("proxy-authorization"), Some(&*format!("Basic {ENCODED}")));
    assert_eq!(gateway.last_request().names(), ["authorization", "content-length", "host"]);

    let wrong_name = Sidecar::trusting(&authority, &format!("https://{}", closed.address), &proxy);
    assert_error(&wrong_name.post("/"), "connect_failed", Some("gateway"));
}

#[test]
fn a_plain_upstream_is_tunnelled_too() {
    let (gateway, closed) = (Gateway::http(), Port::reserve());
    let tunnel = Tunnel::to(&gateway);
    let sidecar = Sidecar::start(&closed.url(), &format!("egress_proxy = 'http://{}'", tunnel.address));
    assert_eq!(sidecar.post("/pay").status(), 200);
    assert_eq!((tunnel.requests()[0].names(), gateway.targets()), (vec!["host".into()], vec!["/pay".into()]));
}

#[test]
fn a_proxy_that_gives_no_tunnel_is_connect_failed_and_its_credentials_are_never_printed() {
    let (gateway, proxy, never) = (Gateway::http(), Gateway::http(), Gate::default());
    let rest = format!(
        "egress_proxy = 'http://{CREDENTIALS}@{}'\nconnect_timeout = '1s'\n{NEVER_OPENS}[defaults.retry]\nmax_attempts = 1",
        proxy.port.address
    );
    let sidecar = Sidecar::start_verbose("trace", &upstream(&gateway.url(), &rest));
    let mut printed = sidecar.folder.run(&["check"]).stdout;
    assert_mentions(&printed, &[&proxy.url()]);
    let echo = Reply::new(407, &[], ENCODED);
    proxy.in_turn([echo, Reply::status(403), Reply::default().cut(), Reply::default().wait(&never)]);
    for count in 1..=4 {
        printed += &assert_error(&sidecar.post("/"), "connect_failed", Some("gateway"));
        proxy.wait_for_requests(count);
    }
    sidecar.wait_for_log("proxy authorization required");
    assert_eq!((proxy.requests().len(), gateway.connections()), (4, 0));
    printed += sidecar.admin("/internal/circuit-breaker").text();
    printed += &sidecar.stop().stderr;
    assert!(["hunter2", "corp", ENCODED].iter().all(|secret| !printed.contains(secret)), "{printed}");
}
