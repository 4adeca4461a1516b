//! The payment service: a table of orders, and consumers that take them from a queue with at-least-once delivery.
//!
//! The service never looks a payment up. It parks an order that it is told is `unknown`, and only the reconcile
//! handler's updates move that order on.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use parking_lot::Mutex;

use crate::support::{Client, Message, request};

const ORDER_INTERVAL: Duration = Duration::from_millis(20);
const RETRY_DELAY: Duration = Duration::from_millis(400);
const PERCENT_DECLINED: u8 = 25;
/// The queue delivers this share of its messages a second time, whatever has become of their orders.
const PERCENT_REDELIVERED: u8 = 30;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Queued,
    Parked,
    Paid,
    Declined,
}

#[derive(Debug)]
pub struct Order {
    pub state: State,
    pub has_bad_card: bool,
    pub calls: Vec<Call>,
    /// These are the handler's updates, with the time of each.
    pub updates: Vec<(Duration, String)>,
}

/// One call to a replica. Its times are counted from the start of the day.
#[derive(Debug)]
pub struct Call {
    pub began: Duration,
    pub ended: Duration,
    pub ending: Ending,
}

#[derive(Debug, PartialEq)]
pub enum Ending {
    /// The gateway approved or declined the payment.
    Answered(State),
    /// The payment may have been made. This has breakerd's error code, or else the gateway's status.
    Unknown(String),
    NotSent,
    /// The replica was killed before it responded, so the message goes back to the queue.
    Cut,
}

pub struct Service {
    pub is_taking_orders: AtomicBool,
    pub is_over: AtomicBool,
    began: Instant,
    tables: Mutex<Tables>,
}

#[derive(Default)]
struct Tables {
    orders: BTreeMap<String, Order>,
    /// Each message has the time at which it is due, and its order's id.
    queue: BTreeSet<(Duration, String)>,
    messages_in_hand: usize,
}

impl Service {
    pub fn new() -> Self {
        let tables = Mutex::default();
        Self { is_taking_orders: true.into(), is_over: false.into(), began: Instant::now(), tables }
    }

    pub fn now(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn take_orders(&self, mut dice: Rng) {
        for number in (0..).take_while(|_| self.is_taking_orders.load(SeqCst) && !self.is_over.load(SeqCst)) {
            let id = format!("order-{number}");
            let has_bad_card = dice.u8(..100) < PERCENT_DECLINED;
            let mut tables = self.tables.lock();
            tables.queue.insert((self.now(), id.clone()));
            if dice.u8(..100) < PERCENT_REDELIVERED {
                // Some redeliveries overlap the first call, and some come while its doubt is being asked about.
                let delay = Duration::from_secs(8).mul_f64(dice.f64().powi(3));
                tables.queue.insert((self.now() + delay, id.clone()));
            }
            let order = Order { state: State::Queued, has_bad_card, calls: Vec::new(), updates: Vec::new() };
            tables.orders.insert(id, order);
            drop(tables);
            thread::sleep(ORDER_INTERVAL);
        }
    }

    /// Pays each message's order through a replica that is drawn at random, until the day is over.
    pub fn consume(&self, replicas: &[SocketAddr], mut dice: Rng) {
        while !self.is_over.load(SeqCst) {
            let Some((id, has_bad_card)) = self.take_message() else {
                thread::sleep(ORDER_INTERVAL);
                continue;
            };
            let began = self.now();
            let ending = pay(replicas[dice.usize(..replicas.len())], &id, has_bad_card);
            self.finish_message(id, Call { began, ended: self.now(), ending });
        }
    }

    /// Applies an update from the reconcile handler.
    pub fn take_update(&self, id: &str, update: &str) {
        let Tables { orders, queue, .. } = &mut *self.tables.lock();
        let order = orders.get_mut(id).unwrap();
        order.updates.push((self.now(), update.to_owned()));
        match update {
            "made" => order.state = State::Paid,
            "declined" => order.state = State::Declined,
            "requeue" if order.state == State::Parked => {
                order.state = State::Queued;
                queue.insert((self.now(), id.to_owned()));
            }
            _ => {}
        }
    }

    /// Returns whether the queue is empty and every order is paid or declined.
    pub fn is_idle(&self) -> bool {
        let tables = self.tables.lock();
        let is_decided = |order: &Order| matches!(order.state, State::Paid | State::Declined);
        tables.queue.is_empty() && tables.messages_in_hand == 0 && tables.orders.values().all(is_decided)
    }

    pub fn hand_over_orders(&self) -> BTreeMap<String, Order> {
        std::mem::take(&mut self.tables.lock().orders)
    }

    fn take_message(&self) -> Option<(String, bool)> {
        let mut tables = self.tables.lock();
        tables.queue.first().filter(|(due, _)| *due <= self.now())?;
        let (_, id) = tables.queue.pop_first()?;
        tables.messages_in_hand += 1;
        let has_bad_card = tables.orders[&id].has_bad_card;
        Some((id, has_bad_card))
    }

    fn finish_message(&self, id: String, call: Call) {
        let Tables { orders, queue, messages_in_hand } = &mut *self.tables.lock();
        let order = orders.get_mut(&id).unwrap();
        match call.ending {
            Ending::Answered(state) => order.state = state,
            Ending::Unknown(_) if order.state == State::Queued => order.state = State::Parked,
            Ending::Unknown(_) => {}
            Ending::NotSent | Ending::Cut => {
                queue.insert((call.ended + RETRY_DELAY, id));
            }
        }
        order.calls.push(call);
        *messages_in_hand -= 1;
    }
}

/// Sends an order's payment. The order's id is both its reference and its key, on every attempt.
fn pay(replica: SocketAddr, id: &str, has_bad_card: bool) -> Ending {
    let Some(mut client) = Client::try_connect(replica) else { return Ending::NotSent };
    let card = if has_bad_card { "tok_chargeDeclined" } else { "tok_visa" };
    let form = format!("amount=1200&source={card}&order_id={id}");
    let headers = [&format!("Idempotency-Key: {id}"), "Content-Type: application/x-www-form-urlencoded"];
    let response = client.try_call(request("POST /v1/charges", &headers, form));
    response.filter(|response| response.whole).map_or(Ending::Cut, |response| ending_of(&response))
}

/// Reads a response as docs/delivery.md tells a service to.
fn ending_of(response: &Message) -> Ending {
    match (response.header("breakerd-delivery"), response.status()) {
        (Some("not_sent"), _) => Ending::NotSent,
        (None, 200) => Ending::Answered(State::Paid),
        (None, 402) => Ending::Answered(State::Declined),
        (_, status) => Ending::Unknown(response.header("breakerd-error").map_or(status.to_string(), str::to_owned)),
    }
}
