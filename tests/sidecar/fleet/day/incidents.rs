//! What goes wrong during the day: the gateway's four incidents, and the kills that come with each.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::{Value, json};

use super::handler::Handler;
use super::replicas::{self, Replicas};
use super::service::Service;
use crate::simulate::Simulator;
use crate::support::wait_until;

/// A search finds a payment at most this long after its call ended. The first question about a doubt comes sooner.
pub const LONGEST_HIDDEN: Duration = Duration::from_secs(5);
/// An incident's kills come once it has struck this many calls.
const STRIKES_BEFORE_KILLS: u64 = 8;
/// The gateway always takes this long, so that a replica has writes in flight when it is killed.
const LATENCY: &str = "60ms";

#[derive(Clone, Copy, Debug)]
enum Incident {
    Hang,
    Outage,
    LaggingSearch,
    LateCommits,
}

impl Incident {
    fn faults(self) -> Value {
        let hidden_for = |share| format!("{:?}", LONGEST_HIDDEN.mul_f64(share));
        match self {
            Self::Hang => json!({"hang": 1, "late_commit": hidden_for(0.4), "search_lag": hidden_for(0.4)}),
            Self::Outage => json!({"errors": 1, "status": 503}),
            Self::LaggingSearch => {
                json!({"errors": 0.15, "resets": 0.15, "after_charging": true, "search_lag": hidden_for(1.0)})
            }
            Self::LateCommits => json!({"errors": 0.3, "late_commit": hidden_for(0.8), "search_lag": hidden_for(0.2)}),
        }
    }
}

pub struct Day<'a> {
    pub honours_keys: bool,
    pub simulator: Simulator,
    pub service: &'a Service,
    pub handler: Handler,
    pub replicas: Replicas,
    pub kills: Kills,
}

/// These count only the kills that came at a bad time.
#[derive(Default)]
pub struct Kills {
    pub of_replicas_with_doubts_open: usize,
    pub of_the_handler_at_work: usize,
}

impl Day<'_> {
    /// Plays each incident once, in an order that `dice` gives. New orders then stop.
    pub fn play(&mut self, dice: &mut Rng) {
        let mut incidents = [Incident::Hang, Incident::Outage, Incident::LaggingSearch, Incident::LateCommits];
        dice.shuffle(&mut incidents);
        for (number, incident) in incidents.into_iter().enumerate() {
            self.note(&format!("{incident:?} begins"));
            let strikes = self.count_calls("faulted") + STRIKES_BEFORE_KILLS;
            self.set_faults(incident.faults());
            wait_until("the incident to strike", || self.count_calls("faulted") >= strikes);
            thread::sleep(replicas::TIMEOUT);

            let victim = dice.usize(..replicas::COUNT);
            self.kills.of_replicas_with_doubts_open += usize::from(self.replicas.open_doubts() > 0);
            let folder = Some(self.replicas.kill(victim)).filter(|_| number % 2 == 0);
            self.note(&format!(
                "replica {victim} is killed, and {} its folder",
                if folder.is_some() { "keeps" } else { "loses" }
            ));
            thread::sleep(Duration::from_millis(500));
            self.set_faults(json!({}));
            self.replicas.launch(victim, folder);

            // No question has come by the end of the first incident.
            if number > 0 {
                self.kill_the_handler();
            }
            wait_until("the circuits to close", || self.replicas.are_circuits_closed());
        }
        self.service.is_taking_orders.store(false, SeqCst);
    }

    /// Waits until nothing is left to happen, or until `limit`. The audit reports whatever is then left.
    pub fn wind_down(&self, limit: Duration) {
        holds_within(limit, Duration::from_millis(200), || {
            self.service.is_idle() && self.replicas.open_doubts() == 0 && self.count_calls("uncommitted") == 0
        });
        self.note("the day is over");
    }

    /// Replaces the simulator's faults, apart from those that it has all day.
    pub fn set_faults(&self, mut faults: Value) {
        faults["latency"] = json!(LATENCY);
        faults["ignore_keys"] = json!(!self.honours_keys);
        self.simulator.set_faults(faults);
    }

    /// Kills the handler, if possible between its update of an order and its answer, and restarts it.
    fn kill_the_handler(&mut self) {
        let updates = self.handler.updates();
        let is_at_work =
            holds_within(Duration::from_secs(2), Duration::from_millis(5), || self.handler.updates() > updates);
        self.handler.kill();
        self.kills.of_the_handler_at_work += usize::from(is_at_work);
        self.note("the handler is killed");
        thread::sleep(Duration::from_millis(200));
        self.handler.start();
    }

    fn count_calls(&self, kind: &str) -> u64 {
        self.simulator.ledger()["calls"][kind].as_u64().unwrap()
    }

    fn note(&self, event: &str) {
        println!("{:>6.2} s  {event}", self.service.now().as_secs_f64());
    }
}

fn holds_within(limit: Duration, interval: Duration, holds: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while Instant::now() < deadline {
        if holds() {
            return true;
        }
        thread::sleep(interval);
    }
    false
}
