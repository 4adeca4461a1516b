//! Idle connections are let go before they can cost a call.

use crate::support::*;

/// Leaves this many idle connections in the pool.
fn fill_pool(gateway: &Gateway, sidecar: &Sidecar, connections: usize) {
    let answers = Gate::default();
    gateway.in_turn(vec![Reply::status(200).after(&answers); connections]);
    let calls: Vec<_> = (0..connections).map(|_| sidecar.begin(get("/"))).collect();
    gateway.wait_for_requests(connections);
    answers.open();
    calls.into_iter().for_each(|mut call| assert_eq!(call.answer().status(), 200));
    assert_eq!(gateway.open_connections(), connections);
}

#[test]
fn an_idle_connection_is_closed_after_idle_timeout_or_the_gateways_own_hint() {
    let hinted = Reply::new(200, &["Keep-Alive: max=100, timeout=1"], "");
    for (idle_timeout, reply) in [("50ms", Reply::status(200)), ("10m", hinted)] {
        let gateway = Gateway::http();
        let sidecar = Sidecar::start(&gateway.url(), &format!("{NO_SPARES}idle_timeout = '{idle_timeout}'"));
        gateway.once(reply);
        assert_eq!(sidecar.post("/").header("keep-alive"), None);
        wait_until("the idle connection to close", || gateway.open_connections() == 0);
        assert_eq!((sidecar.post("/").status(), gateway.connections()), (200, 2));
    }
}

#[test]
fn a_busy_connection_is_replaced_at_max_connection_age_with_no_call_lost() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "max_connection_age = '100ms'");
    wait_until("a third connection", || {
        assert_eq!(sidecar.post("/").status(), 200);
        gateway.connections() == 3
    });
    wait_until("the old ones to close", || gateway.open_connections() <= 1);
}

#[test]
fn a_timeout_a_loss_or_an_opening_drops_the_idle_connections() {
    let never = Gate::default();
    let routes = "idle_timeout = '10m'\n[routes.hasty]\npath = '/hasty'\ntimeout = '500ms'\n\
                  [routes.touchy]\npath = '/touchy'\nbreaker.consecutive_failures = 1";
    for (target, failure) in
        [("/hasty", Reply::default().wait(&never)), ("/", Reply::default().reset()), ("/touchy", Reply::status(500))]
    {
        let gateway = Gateway::http();
        let sidecar = Sidecar::start(&gateway.url(), &[NO_SPARES, routes].concat());
        fill_pool(&gateway, &sidecar, 4);
        gateway.once(failure);
        assert!(sidecar.post(target).status() >= 500);
        gateway.wait_for_requests(5);
        sidecar.wait_for_metric("breakerd_upstream_connections", 0);
        assert_eq!((sidecar.post("/").status(), gateway.connections()), (200, 5), "{target}");
    }
}

#[test]
fn a_loss_spares_a_connection_that_has_answered_since() {
    let (gateway, loss) = (Gateway::http(), Gate::default());
    let sidecar = Sidecar::start(&gateway.url(), NO_SPARES);
    gateway.once(Reply::default().wait(&loss).reset());
    let mut doomed = sidecar.begin(charge("/", &[]));
    gateway.wait_for_requests(1);
    assert_eq!(sidecar.post("/").status(), 200);
    loss.open();
    assert_error(&doomed.answer(), "connection_lost", Some("gateway"));
    assert_eq!((sidecar.post("/").status(), gateway.connections()), (200, 2));
}
