//! Several workers act as one sidecar. Connections go to the workers in turn, so each test uses many.

use crate::support::*;

fn start(rest: &str) -> (Gateway, Sidecar) {
    let gateway = Gateway::http();
    let config = format!("workers = 2\n{}", upstream(&gateway.url(), rest));
    (gateway, Sidecar::start_in(Folder::with_config(config)))
}

#[test]
fn failures_on_all_workers_add_up_and_one_probe_serves_them_all() {
    let (gateway, sidecar) =
        start(&[NO_SPARES, "[defaults.breaker]\nconsecutive_failures = 5\ncooldown = '2s'"].concat());
    gateway.always(Reply::status(500));
    assert_eq!([(); 9].map(|()| sidecar.post("/").status()), [500, 500, 500, 500, 500, 503, 503, 503, 503]);
    assert_eq!((gateway.connections(), sidecar.counts("gateway")), (2, [0, 5, 0, 4]));

    let answer = Gate::default();
    gateway.always(Reply::status(200).after(&answer));
    sidecar.wait_for_changes("gateway", 2);
    let _probe = sidecar.begin(charge("/", &[]));
    gateway.wait_for_requests(6);
    for _ in 0..2 {
        assert_error(&sidecar.post("/"), "circuit_open", Some("gateway"));
    }
}

#[test]
fn max_in_flight_is_exact_in_a_burst() {
    let ((gateway, sidecar), answers) = (start("[defaults]\nmax_in_flight = 7"), Gate::default());
    gateway.always(Reply::status(200).after(&answers));
    let mut clients = [(); 40].map(|()| sidecar.connect());
    clients.iter_mut().for_each(|client| client.send(charge("/", &[])));
    sidecar.wait_for_metric("breakerd_errors_total{route=\"gateway\",code=\"overloaded\"}", 33);
    answers.open();
    let served = clients.map(|mut client| client.answer().status()).iter().filter(|&&status| status == 200).count();
    assert_eq!((served, gateway.requests().len(), sidecar.counts("gateway")), (7, 7, [7, 0, 33, 0]));
}

#[test]
fn a_key_sent_by_one_worker_is_known_to_all() {
    let (gateway, sidecar) = start(OPENS_AT_ONCE);
    let keyed = charge("/", &["Idempotency-Key: order-17"]);
    gateway.once(Reply::status(500));
    assert_eq!(sidecar.call(&keyed).status(), 500);
    for _ in 0..4 {
        assert_error(&sidecar.call(&keyed), "sent_before", Some("gateway"));
    }
}

#[test]
fn stopping_waits_for_the_calls_of_every_worker() {
    let ((gateway, sidecar), answers) = (start(""), Gate::default());
    gateway.always(Reply::status(201).after(&answers));
    let calls = [(); 4].map(|()| sidecar.begin(charge("/", &[])));
    gateway.wait_for_requests(4);
    sidecar.process.signal(Signal::INT);
    sidecar.wait_for_log("stopping");
    answers.open();
    assert_eq!(calls.map(|mut call| call.answer().status()), [201; 4]);
    assert_eq!(sidecar.process.finish().code, Some(0));
}

#[test]
fn changes_of_state_on_several_workers_are_reported_in_order() {
    let (gateway, sidecar) =
        start("[defaults.breaker]\nconsecutive_failures = 1\ncooldown = '1ms'\nsuccesses_to_close = 1");
    let mut dice = fastrand::Rng::with_seed(1);
    gateway.on_request(move |_| Reply::status(if dice.bool() { 200 } else { 500 }));
    // Each opening lasts a cooldown, so a faster machine needs more calls for as many changes.
    wait_until("fifty changes", || {
        std::thread::scope(|scope| {
            for mut client in [(); 8].map(|()| sidecar.connect()) {
                scope.spawn(move || (0..1000).for_each(|_| drop(client.call(charge("/", &[])))));
            }
        });
        sidecar.logs().iter().filter(|line| line["to"].is_string()).count() >= 50
    });
    for pair in sidecar.wait_for_changes("gateway", 50).windows(2) {
        assert_eq!(pair[0]["to"], pair[1]["from"], "{pair:?}");
    }
}
