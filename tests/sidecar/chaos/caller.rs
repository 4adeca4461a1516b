//! A service that makes calls of every kind, sometimes leaves, and checks all that it hears.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;

use super::ledger::{LARGEST_BODY, Ledger, body};
use crate::support::{Client, Message, chunk, request};

/// The header that the `resend` routes opt in with.
pub const KEY: &str = "Idempotency-Key";
/// How many times an SDK sends one key.
const TRIES: usize = 3;

pub struct Caller<'a> {
    ledger: &'a Ledger,
    sidecar: SocketAddr,
    dice: Rng,
    connection: Option<Client>,
}

/// What one call asks for, or several that repeat a key.
struct Order {
    scheme: &'static str,
    route: &'static str,
    method: &'static str,
    /// A header and its value.
    key: Option<(&'static str, String)>,
    length: usize,
    chunked: bool,
}

impl Order {
    fn draw(dice: &mut Rng) -> Self {
        let method = dice.choice(["GET", "GET", "POST", "POST", "POST", "PUT", "PATCH", "DELETE"]).unwrap();
        let value = format!("{:032x}", dice.u128(..));
        let key = match dice.u32(..10) {
            0..5 => Some((KEY, value)),
            // These two don't opt in.
            5 => Some(("PayPal-Request-Id", value)),
            6 => Some((KEY, String::new())),
            _ => None,
        };
        let length = match dice.u32(..100) {
            _ if method == "GET" => 0,
            0..25 => 0,
            25..28 => dice.usize(..LARGEST_BODY),
            _ => dice.usize(..1000),
        };
        let (scheme, route) = (dice.choice(["http", "https"]).unwrap(), dice.choice(["plain", "resend"]).unwrap());
        Self { scheme, route, method, key, length, chunked: length > 0 && dice.u32(..5) == 0 }
    }

    fn key_header(&self) -> Option<&str> {
        self.key.as_ref().filter(|(_, value)| !value.is_empty()).map(|&(name, _)| name)
    }

    fn may_repeat(&self) -> bool {
        self.method == "GET" || self.route == "resend" && self.key_header() == Some(KEY)
    }

    fn request(&self, call: usize) -> Vec<u8> {
        let start = format!("{} /{}/{}/{call}", self.method, self.scheme, self.route);
        let key = self.key.as_ref().map(|(name, value)| format!("{name}: {value}"));
        let headers: Vec<_> =
            key.as_deref().into_iter().chain(self.chunked.then_some("Transfer-Encoding: chunked")).collect();
        let content = body(call, self.length);
        match self.chunked {
            true => [request(&start, &headers, ""), chunk(content), chunk("")].concat(),
            false => request(&start, &headers, content),
        }
    }
}

impl<'a> Caller<'a> {
    pub fn new(ledger: &'a Ledger, sidecar: SocketAddr, number: usize) -> Self {
        Self { ledger, sidecar, dice: ledger.dice(("caller", number)), connection: None }
    }

    /// One call, and if it has a key and fails, more with the same key.
    pub fn place_order(&mut self) {
        let order = Order::draw(&mut self.dice);
        let mut calls = Vec::new();
        for _ in 0..if order.key_header().is_some() { TRIES } else { 1 } {
            let key_has_arrived = calls.iter().any(|&call| self.ledger.has_arrived(call));
            let call = self.ledger.begin_call(order.may_repeat());
            calls.push(call);
            let Some(response) = self.exchange(&order, call) else { continue };
            match response.header("breakerd-error") {
                Some(_) => self.check_error(&order, call, &response, key_has_arrived),
                None => self.check_answer(&order, call, &response),
            }
            if response.whole && response.status() < 500 {
                break;
            }
            if response.status() == 503 {
                // Refusals are so quick that they would otherwise be most of the run.
                sleep(Duration::from_millis(10));
            }
        }
    }

    fn exchange(&mut self, order: &Order, call: usize) -> Option<Message> {
        let mut client = self.connection.take().unwrap_or_else(|| Client::connect(self.sidecar));
        let request = order.request(call);
        let leaves = self.dice.u32(..100);
        if leaves == 0 {
            client.send(&request[..self.dice.usize(1..request.len())]);
            self.ledger.count("caller left mid-request");
            // It was never whole, so it must not be sent.
            self.ledger.told_not_sent(call);
            return None;
        }
        client.send(request);
        if leaves <= 2 {
            sleep(Duration::from_micros(self.dice.u64(..1500)));
            self.ledger.count("caller left while waiting");
            return None;
        }
        if client.is_closed() {
            // A streamed answer that breaks at once can take its own head with it.
            self.ledger.require(self.ledger.has_arrived(call), "an unsent call got no response", call);
            self.ledger.count("connection broke before the head");
            return None;
        }
        if leaves == 3 {
            self.ledger.count("caller left mid-answer");
            return None;
        }
        let response = client.answer();
        self.connection = (response.whole && response.header("connection") != Some("close")).then_some(client);
        Some(response)
    }

    fn check_error(&self, order: &Order, call: usize, error: &Message, key_has_arrived: bool) {
        let (ledger, case) = (self.ledger, (call, error));
        let code = error.header("breakerd-error").unwrap();
        ledger.count(format!("{} error: {code}", order.scheme));
        let route = format!("{}-{}", order.scheme, order.route);
        ledger.require(error.whole && error.json()["route"] == route, "an error went to the wrong call", case);
        let not_sent = error.header("breakerd-delivery") == Some("not_sent");
        if not_sent || code == "sent_before" {
            ledger.told_not_sent(call);
        }
        if key_has_arrived && error.status() == 503 {
            ledger.count("refusal of a key that had arrived");
            ledger.require(!not_sent, "not_sent for a key that an earlier call delivered", case);
        }
    }

    fn check_answer(&self, order: &Order, call: usize, answer: &Message) {
        let (ledger, case) = (self.ledger, (call, answer));
        let number = |name| answer.header(name).and_then(|value| value.parse::<usize>().ok());
        let is_its_own = number("call") == Some(call) && answer.body == body(call, answer.body.len());
        ledger.require(is_its_own, "an answer went to the wrong call", case);
        ledger.require(answer.header("breakerd-delivery") != Some("not_sent"), "an answer said not_sent", case);
        if answer.whole {
            let is_whole =
                answer.header("will-be-cut") == Some("false") && number("whole-length") == Some(answer.body.len());
            ledger.require(is_whole, "a cut answer looked whole", case);
            ledger.count(format!("{} answer: {}xx", order.scheme, answer.status() / 100));
        } else {
            let framing = if answer.header("content-length").is_some() { "length" } else { "chunks" };
            ledger.count(format!("{} answer: visibly cut, by {framing}", order.scheme));
        }
    }
}
