//! Many callers use one sidecar and four gateways that fail in every way. The gateways' ledger shows whether breakerd
//! kept its promises.
//!
//! `CHAOS_CALLS` sets the least number of calls, `CHAOS_SEED` the seed, and `BREAKERD_BINARY` another build to run.

mod caller;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use caller::{Caller, Leaves};
use fastrand::Rng;

use crate::support::http2::Connection;
use crate::support::payments::{
    CALLS_A_ROUND, CALLS_AN_EXTRA_ROUND, Faults, GatewayKind, Ledger, MOST_EXTRA_CALLS, PaymentGateway, Protocol,
    ROUTES, calls_and_seed, needed_cases,
};
use crate::support::{Authority, Folder, SetOnDrop, Sidecar, wait_until};

const CALLERS: usize = 64;
/// The callers share this many HTTP/2 connections, which last for the whole run.
const SHARED_CONNECTIONS: usize = 4;
/// This many calls are made between one reload or outage and the next.
const CALLS_A_SCENE: usize = 250;
const PROTOCOLS: [Protocol; 3] = [Protocol::Http1, Protocol::Http2, Protocol::Grpc];

/// The sidecar under test, and everything around it that lasts for the whole run.
struct Stage {
    ledger: Arc<Ledger>,
    sidecar: Sidecar,
    gateways: [PaymentGateway; 4],
    shared: [Connection; SHARED_CONNECTIONS],
    dice: Rng,
    scenes_played: usize,
}

#[test]
fn no_fault_makes_a_write_repeat_a_response_lie_or_a_doubt_vanish() {
    let (calls, seed) = calls_and_seed(4000);
    let began = Instant::now();
    let ledger = Arc::new(Ledger::new(seed));
    let mut stage = Stage::start(ledger.clone());

    while ledger.call_count() + CALLS_A_ROUND < calls {
        let end = ledger.call_count() + CALLS_A_ROUND;
        stage.play_round(|ledger| ledger.call_count() >= end);
    }
    let events = needed_events(&stage.gateways);
    let has_had_every_event = |ledger: &Ledger| events.iter().all(|event| ledger.has_seen(event));
    // The round goes on until every fault has occurred, but stays short enough for the list of doubts.
    let most = calls + CALLS_A_ROUND / 2;
    stage.play_round(|ledger| ledger.call_count() >= if has_had_every_event(ledger) { calls } else { most });
    let needed = [events, needed_cases(&PROTOCOLS)].concat();
    while ledger.call_count() < calls + MOST_EXTRA_CALLS && ledger.audit(|_| None).is_inconclusive(&needed) {
        let end = ledger.call_count() + CALLS_AN_EXTRA_ROUND;
        stage.play_round(|ledger| ledger.call_count() >= end);
    }
    stage.finish();

    let report = ledger.audit(|_| None);
    report.assert_promises_held(seed);
    println!("{:>9}  calls with seed {seed}, in {:.1?}", ledger.call_count(), began.elapsed());
    assert_eq!(report.missing(&needed), [""; 0], "these never happened, so the run proves too little");
    let approved = report.count("result: 200") + report.count("result: grpc-status 0");
    assert!(approved * 5 > ledger.call_count(), "only {approved} calls were approved");
}

impl Stage {
    fn start(ledger: Arc<Ledger>) -> Self {
        let authority = Authority::generate();
        let gateways =
            GatewayKind::ALL.map(|kind| PaymentGateway::start(ledger.clone(), kind, Faults::Every, &authority));
        let mut dice = ledger.dice("stage");
        let folder = Folder::with_config(config(&gateways, &mut dice)).with("ca.pem", authority.pem());
        let sidecar = Sidecar::start_in(folder);
        let shared = std::array::from_fn(|_| Connection::to(sidecar.address));
        Self { ledger, sidecar, gateways, shared, dice, scenes_played: 0 }
    }

    /// Makes calls through reloads and outages until `is_enough` returns true, and then collects the doubts.
    fn play_round(&mut self, is_enough: impl Fn(&Ledger) -> bool) {
        let ledger = &*self.ledger.clone();
        let shared = self.shared.clone();
        let is_over = &AtomicBool::new(false);
        let is_hushed = &AtomicBool::new(false);
        thread::scope(|scope| {
            let _ends_the_callers = SetOnDrop(is_over);
            for number in 0..CALLERS {
                let connection = &shared[number % SHARED_CONNECTIONS];
                let mut caller = Caller::new(ledger, self.sidecar.address, connection, self.dice.fork());
                scope.spawn(move || {
                    let _ends_the_round = SetOnDrop(is_over);
                    while !is_over.load(SeqCst) {
                        if number >= SHARED_CONNECTIONS && is_hushed.load(SeqCst) {
                            thread::sleep(Duration::from_millis(10));
                        } else {
                            caller.call();
                        }
                    }
                    caller.finish_queue();
                });
            }
            while !is_enough(ledger) && !is_over.load(SeqCst) {
                let next = ledger.call_count() + CALLS_A_SCENE;
                wait_until("more calls", || ledger.call_count() >= next);
                self.play_scene(is_hushed);
            }
        });
        self.wait_for_calls_to_end();
        ledger.collect_doubts(&self.sidecar.list_doubts(), &self.sidecar);
    }

    fn play_scene(&mut self, is_hushed: &AtomicBool) {
        let scene = self.scenes_played;
        self.scenes_played += 1;
        if scene.is_multiple_of(4) {
            return self.outage(scene / 4 % self.gateways.len(), is_hushed);
        }
        let is_good = scene % 8 != 2;
        let config = if is_good { config(&self.gateways, &mut self.dice) } else { "not a configuration".to_owned() };
        assert_eq!(self.sidecar.reload(&config), is_good, "{config}");
        self.ledger.count(if is_good { "reload: success" } else { "reload: failure" });
    }

    /// Takes a gateway down until the circuits of its two busiest routes have opened, and returns once they have
    /// closed again.
    fn outage(&mut self, gateway: usize, is_hushed: &AtomicBool) {
        let gateway = &mut self.gateways[gateway];
        let kind = gateway.kind();
        let wait_for_both = |is_closed: bool| {
            let began = Instant::now();
            for route in &ROUTES[..2] {
                wait_until("a circuit to change", || {
                    // On a starved machine, the callers' flood of refusals leaves a probe no time for its handshake.
                    is_hushed.store(began.elapsed() > Duration::from_secs(2), SeqCst);
                    (self.sidecar.route(&route.name_at(kind))["state"] == "closed") == is_closed
                });
            }
            is_hushed.store(false, SeqCst);
        };
        gateway.go_down();
        wait_for_both(false);
        gateway.come_up();
        wait_for_both(true);
        self.ledger.count(format!("{kind} circuits opened and closed"));
    }

    fn wait_for_calls_to_end(&self) {
        wait_until("no call to be in flight", || {
            let page = self.sidecar.admin("/metrics");
            let gauges: Vec<_> =
                page.text().lines().filter(|line| line.starts_with("breakerd_calls_in_flight{")).collect();
            gauges.len() >= self.gateways.len() * ROUTES.len() && gauges.iter().all(|line| line.ends_with(" 0"))
        });
    }

    /// Checks that the sidecar has leaked nothing and never panicked, and stops it and the gateways.
    fn finish(self) {
        let Self { ledger, sidecar, gateways, shared, .. } = self;
        for connection in shared {
            let goaway = connection.goaway();
            let is_open = goaway.is_none() && !connection.is_closed();
            ledger.require(is_open, "a caller's connection was ended under its streams", goaway);
            connection.close();
        }
        for gauge in ["breakerd_connections", "breakerd_buffered_bytes", "breakerd_upstream_connections"] {
            sidecar.wait_for_metric(gauge, 0);
        }
        let log = sidecar.process.stderr();
        let panic = log.lines().find(|line| line.contains("panicked"));
        ledger.require(panic.is_none(), "the sidecar panicked", panic);
        // A sidecar that is dropped in a failing test prints its log, which would bury the audit's findings.
        drop(sidecar);
        for gateway in gateways {
            gateway.finish();
        }
    }
}

/// Draws a configuration. Reloading it replaces pools and changes limits while calls are in flight.
fn config(gateways: &[PaymentGateway], dice: &mut Rng) -> String {
    let mut text = format!(
        "[defaults]\ntimeout = '400ms'\nmax_in_flight = {}\n\
         [defaults.breaker]\nconsecutive_failures = 6\ncooldown = '20ms'\n\
         [defaults.retry]\nmax_attempts = {}\nbackoff = '2ms'\nbudget = 1.0\n",
        dice.choice([3, 64, 64, 64]).unwrap(),
        dice.u32(2..5),
    );
    for gateway in gateways {
        text += &gateway.config(&format!("idle_timeout = '{}ms'", dice.choice([200, 500]).unwrap()));
    }
    text
}

/// Returns the faults and results that a run must have had, as the ledger names them.
fn needed_events(gateways: &[PaymentGateway]) -> Vec<String> {
    let mut events: Vec<_> = gateways.iter().flat_map(PaymentGateway::fault_events).collect();
    for gateway in GatewayKind::ALL {
        let errors = ["circuit_open", "connect_failed", "overloaded", "sent_before", "timeout", "connection_lost"];
        events.extend(errors.map(|code| format!("{gateway} error: {code}")));
        let responses = ["2xx", "3xx", "4xx", "5xx", "visibly cut, by length", "visibly cut, with no length"];
        events.extend(responses.map(|kind| format!("{gateway} response: {kind}")));
        let others = ["read arrived again", "write arrived again", "circuits opened and closed"];
        events.extend(others.map(|event| format!("{gateway} {event}")));
        events
            .extend(gateway.protocols().iter().map(|protocol| format!("{gateway} responded to a {protocol:?} caller")));
    }
    for gateway in [GatewayKind::Http, GatewayKind::Https] {
        events.extend(["error: bad_response", "request met an idle close"].map(|event| format!("{gateway} {event}")));
    }
    for protocol in PROTOCOLS {
        let moments = [Leaves::MidRequest, Leaves::WhileWaiting, Leaves::MidResponse];
        events.extend(moments.map(|moment| format!("{protocol:?} caller left: {moment:?}")));
    }
    let once = [
        "HTTP/2 stream limit: 1",
        "HTTP/2 stream crossed a GOAWAY",
        "HTTP/2 connection went away at once",
        "HTTP/2 call was refused every time",
        "gRPC error: not_sent",
        "gRPC error: unknown",
        "gRPC error: in trailers",
        "reload: success",
        "reload: failure",
    ];
    events.extend(once.map(String::from));
    events
}
