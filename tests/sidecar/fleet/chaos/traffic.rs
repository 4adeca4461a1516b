//! The fleet's callers. Each call goes to a replica that is drawn at random, and more than half of them repeat a key.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use parking_lot::{Mutex, RwLock};

use super::REPLICAS;
use crate::support::payments::{Delivery, Ending, GatewayKind, Ledger, Order, Queue, ROUTES, check_response};
use crate::support::{Client, request};

/// An order is picked for a repeat only while it is this young, which is well within `keep_keys`.
const REPEAT_WITHIN: Duration = Duration::from_secs(15);

/// What the callers share with each other and with the scenes.
#[derive(Default)]
pub struct Traffic {
    /// These are the addresses at which the replicas take calls. A replica that is down has none.
    pub addresses: [Mutex<Option<SocketAddr>>; REPLICAS],
    pub admin_addresses: [Mutex<Option<SocketAddr>>; REPLICAS],
    pub is_over: AtomicBool,
    /// Each recent order is kept with the time at which it was placed.
    recent: Mutex<VecDeque<(Order, Instant)>>,
    queue: Mutex<Queue>,
    /// Each call in flight holds this lock for reading, so taking it for writing waits for them all.
    in_flight: RwLock<()>,
}

impl Traffic {
    /// Waits for the calls in flight, and sees to it that no key that has been used so far is used again.
    pub fn retire_keys(&self) {
        let _no_calls = self.in_flight.write();
        self.recent.lock().clear();
        *self.queue.lock() = Queue::default();
    }

    /// Makes calls with an average of `pause` between them. Each request gets the `extra` header lines.
    pub fn call_until_over(&self, ledger: &Ledger, mut dice: Rng, pause: Duration, extra: &[&str]) {
        let mut connections: [Option<(SocketAddr, Client)>; REPLICAS] = Default::default();
        while !self.is_over.load(SeqCst) {
            thread::sleep(pause.mul_f64(2.0 * dice.f64()));
            let replica = dice.usize(..REPLICAS);
            let Some(address) = *self.addresses[replica].lock() else { continue };
            let open = connections[replica].take().filter(|(known, _)| *known == address).map(|(_, client)| client);
            let Some(mut client) = open.or_else(|| Client::try_connect(address)) else { continue };

            let _in_flight = self.in_flight.read();
            let due = self.queue.lock().take_due();
            let delivery = due.unwrap_or_else(|| Delivery::from(self.choose_order(ledger, &mut dice)));
            let call = ledger.begin_call(delivery.order, replica);
            let response = client.try_call(delivery.order.http1_request(call, extra));
            let ending = response.map_or(Ending::Cut, |response| check_response(ledger, call, response));
            ledger.end_call(call, ending.clone(), false);
            self.queue.lock().follow_up(delivery, &ending, &mut dice);
            if !matches!(ending, Ending::Cut) {
                connections[replica] = Some((address, client));
            }
        }
    }

    /// Returns a new order half of the time. Otherwise it repeats one of the last moment, which may still be in
    /// flight, or one from before the last few faults.
    fn choose_order(&self, ledger: &Ledger, dice: &mut Rng) -> Order {
        let mut recent = self.recent.lock();
        while recent.pop_front_if(|(_, placed)| placed.elapsed() > REPEAT_WITHIN).is_some() {}
        if recent.is_empty() || dice.bool() {
            // The route that refuses repeats gets a larger share here, because it depends on the fleet the most.
            let refusing = ROUTES.iter().find(|route| route.refuses_repeats).filter(|_| dice.u32(..5) < 2);
            let order = Order::charge(ledger, GatewayKind::Http, refusing.unwrap_or_else(|| Order::draw_route(dice)));
            recent.push_back((order, Instant::now()));
            return order;
        }
        let reach = if dice.bool() { 20 } else { recent.len() };
        recent[dice.usize(recent.len().saturating_sub(reach)..recent.len())].0
    }

    /// Holds one replica's circuits open now and then, so that there are always refusals.
    pub fn hold_until_over(&self, replica: usize, mut dice: Rng) {
        let hold = request("POST /internal/controls/force-open?all=true&scope=local&for=200ms", &[], "");
        while !self.is_over.load(SeqCst) {
            thread::sleep(Duration::from_millis(dice.u64(200..1000)));
            let address = *self.admin_addresses[replica].lock();
            if let Some(mut admin) = address.and_then(Client::try_connect) {
                admin.try_call(&hold);
            }
        }
    }
}
