//! The gateway simulator, on its own.

mod dialects;
mod lateness;

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};

use serde_json::{Value, json};

use crate::support::{
    Client, Folder, Message, PATIENCE, Process, Signal, Unread, assert_mentions, request, wait_for, wait_until,
};

const SIMULATE: [&str; 3] = ["simulate", "--listen", "127.0.0.1:0"];
const PAYMENT: &str = "amount=1200&currency=usd&source=tok_visa";
const KEY: &[&str] = &["Idempotency-Key: order-17"];

pub struct Simulator {
    pub address: SocketAddr,
    process: Process,
}

impl Simulator {
    pub fn start() -> Self {
        let process = Process::spawn(&mut Folder::empty().command(&SIMULATE));
        let first_line = wait_for("the first line", || process.stdout().lines().next().map(str::to_owned));
        let address = first_line.strip_prefix("simulated gateway listening on http://").unwrap().parse().unwrap();
        Self { address, process }
    }

    fn with_faults(faults: Value) -> Self {
        let simulator = Self::start();
        simulator.set_faults(faults);
        simulator
    }

    #[track_caller]
    fn call(&self, start: &str, headers: &[&str], body: &str) -> Message {
        let answer = Client::connect(self.address).call(request(start, headers, body));
        assert!(answer.header("request-id").is_some_and(|id| id.starts_with("req_")), "{answer:?}");
        answer
    }

    fn charge(&self, headers: &[&str], body: &str) -> Message {
        self.call("POST /v1/charges", headers, body)
    }

    /// Sends a keyed charge, and returns once the simulator is holding it.
    fn begin_charge(&self) -> Client {
        let mut client = Client::connect(self.address);
        client.send(request("POST /v1/charges", KEY, PAYMENT));
        self.wait_for_calls_in_flight(1);
        client
    }

    fn wait_for_calls_in_flight(&self, count: u64) {
        wait_until("the calls in flight", || self.ledger()["calls"]["in_flight"] == count);
    }

    /// Sends a keyed charge that must end in a reset, with no byte of an answer.
    #[track_caller]
    fn charge_and_be_reset(&self) {
        let mut socket = TcpStream::connect(self.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(&request("POST /v1/charges", KEY, PAYMENT)).unwrap();
        assert_eq!(socket.read(&mut [0]).map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
    }

    /// As `curl -d` sends it.
    pub fn set_faults(&self, faults: Value) {
        let form = ["Content-Type: application/x-www-form-urlencoded"];
        assert_eq!(self.call("POST /_sim/faults", &form, &faults.to_string()).status(), 200);
    }

    pub fn ledger(&self) -> Value {
        self.call("GET /_sim/ledger", &[], "").json()
    }

    /// Returns the body of a look-up that must succeed.
    #[track_caller]
    fn find(&self, target: &str) -> Value {
        let answer = self.call(&format!("GET {target}"), &[], "");
        assert_eq!(answer.status(), 200, "{answer:?}");
        answer.json()
    }

    fn charges(&self) -> u64 {
        self.ledger()["totals"]["charges"].as_u64().unwrap()
    }
}

pub fn last_address(line: &str) -> SocketAddr {
    line.rsplit("http://").next().unwrap().parse().unwrap()
}

#[track_caller]
fn assert_refused(answer: &Message, status: u16, code: &str) {
    assert_eq!((answer.status(), answer.json()["error"]["code"].as_str()), (status, Some(code)), "{answer:?}");
}

fn id(answer: &Message) -> String {
    answer.json()["id"].as_str().unwrap().to_owned()
}

#[test]
fn a_charge_is_the_same_as_a_form_or_as_json_and_can_be_looked_up() {
    let simulator = Simulator::start();
    let bodies = [
        "amount=1200&currency=BRL&description=caf%C3%A9+%22x%22&metadata%5Border_id%5D=A-17",
        r#"{"amount": 1200, "currency": "brl", "description": "café \"x\"", "metadata": {"order_id": "A-17"}}"#,
        r#" {"amount": "1200", "currency": "brl", "description": "café \"x\"", "order_id": "A-17"}"#,
    ];
    for (position, body) in bodies.into_iter().enumerate() {
        let answer = simulator.charge(&[], body);
        let charge = answer.json();
        assert_eq!(
            json!([charge["status"], charge["amount"], charge["currency"], charge["description"], charge["metadata"]]),
            json!(["succeeded", 1200, "brl", "café \"x\"", {"order_id": "A-17"}])
        );
        assert_eq!(simulator.call(&format!("GET /v1/charges/{}", id(&answer)), &[], "").json(), charge);
        let entry = &simulator.ledger()["entries"][position];
        assert_eq!(json!([entry["kind"], entry["id"], entry["order_id"]]), json!(["charge", charge["id"], "A-17"]));
    }
    assert_eq!(simulator.ledger()["totals"]["charged"], json!({"brl": 3600}));
    assert_refused(&simulator.call("GET /v1/charges/ch_other_0", &[], ""), 404, "resource_missing");
}

#[test]
fn a_declined_card_gets_a_card_error_and_its_number_is_kept_nowhere() {
    let simulator = Simulator::start();
    let bodies = [
        "amount=5&source=tok_chargeDeclined",
        "amount=5&card[number]=4000+0000+0000+0002",
        r#"{"amount": 5, "card": "4000000000000002"}"#,
        r#"{"amount": 5, "source": {"number": 4000000000000002}}"#,
    ];
    let mut seen = String::new();
    for body in bodies {
        let answer = simulator.charge(&[], body);
        assert_refused(&answer, 402, "card_declined");
        assert_eq!(answer.json()["error"]["type"], "card_error");
        seen += answer.text();
    }
    seen += simulator.charge(&[], "amount=4000000000000002").text();
    let ledger = simulator.ledger();
    assert_eq!(json!([ledger["totals"]["declines"], ledger["totals"]["charges"]]), json!([4, 0]));
    assert_eq!(ledger["entries"][0]["status"], "failed");
    seen += &format!("{ledger}{}{}", simulator.process.stdout(), simulator.process.stderr());
    assert!(!seen.replace(' ', "").contains("4000000000000002"), "{seen}");
}

#[test]
fn refunds_never_add_up_to_more_than_was_charged() {
    let simulator = Simulator::start();
    let refund = |charge: &str, rest: &str| simulator.call("POST /v1/refunds", &[], &format!("charge={charge}{rest}"));
    let charge = id(&simulator.charge(&[], PAYMENT));

    let part = refund(&charge, "&amount=200");
    assert_eq!(part.json()["charge"], charge);
    assert_refused(&refund(&charge, "&amount=1001"), 400, "amount_too_large");
    assert_eq!(refund(&charge, "").json()["amount"], 1000);
    assert_refused(&refund(&charge, ""), 400, "charge_already_refunded");
    assert_refused(&refund(&id(&part), ""), 404, "resource_missing");
    let declined = simulator.charge(&[], "amount=5&source=tok_chargeDeclined").json();
    assert_refused(&refund(declined["error"]["charge"].as_str().unwrap(), ""), 400, "charge_not_refundable");

    assert_eq!(simulator.call(&format!("GET /v1/charges/{charge}"), &[], "").json()["amount_refunded"], 1200);
    assert_eq!(simulator.ledger()["totals"]["refunded"], json!({"usd": 1200}));
}

#[test]
fn a_bad_payment_is_refused_with_its_cause_and_books_nothing() {
    let simulator = Simulator::start();
    let long = |name: &str, length| format!("amount=5&{name}={}", "x".repeat(length));
    let cases = [
        ("", "amount is required"),
        ("amount=0", "whole number of cents"),
        (r#"{"amount": 12.5}"#, "whole number of cents"),
        ("amount=5&currency=dollars", "three-letter"),
        (r#"{"amount": 5"#, "Bad JSON"),
        (&long("description", 501), "description must be at most 500"),
        (&long("order_id", 501), "order_id must be at most 500"),
    ];
    for (body, cause) in cases {
        let answer = simulator.charge(&[], body);
        assert_eq!(answer.status(), 400, "{answer:?}");
        assert_mentions(answer.text(), &[cause]);
    }
    let long_key = format!("Idempotency-Key: {}", "k".repeat(256));
    assert_mentions(simulator.charge(&[&long_key], PAYMENT).text(), &["Idempotency-Key", "255"]);
    let one_byte_too_many = long("padding", (64 << 10) + 1 - long("padding", 0).len());
    assert_refused(&simulator.charge(&[], &one_byte_too_many), 413, "body_too_large");
    assert_refused(&simulator.call("DELETE /v1/charges", &[], ""), 404, "resource_missing");
    assert_eq!(simulator.ledger()["entries"], json!([]));
}

#[test]
fn a_key_replays_its_first_answer_and_refuses_other_parameters() {
    let simulator = Simulator::start();
    let first = simulator.charge(KEY, PAYMENT);
    assert_eq!(simulator.call("POST /v1/refunds", &[], &format!("charge={}", id(&first))).status(), 200);
    let second = simulator.charge(KEY, PAYMENT);

    assert_eq!(second.text(), first.text());
    assert_eq!([first.header("idempotent-replayed"), second.header("idempotent-replayed")], [None, Some("true")]);
    assert_ne!(first.header("request-id"), second.header("request-id"));
    assert_refused(&simulator.charge(KEY, "amount=1"), 400, "idempotency_key_reused");
    assert_eq!(simulator.charges(), 1);
    assert_eq!(simulator.ledger()["entries"][0]["idempotency_key"], "order-17");
}

#[test]
fn ignoring_keys_books_every_duplicate() {
    let simulator = Simulator::with_faults(json!({"ignore_keys": true}));
    assert_ne!(id(&simulator.charge(KEY, PAYMENT)), id(&simulator.charge(KEY, PAYMENT)));
    assert_eq!(simulator.ledger()["entries"][1]["idempotency_key"], "order-17");
}

#[test]
fn a_held_call_keeps_its_key_busy_until_its_client_leaves() {
    for faults in [json!({"hang": 1}), json!({"latency": "1h"})] {
        let simulator = Simulator::with_faults(faults);
        let held = simulator.begin_charge();
        simulator.set_faults(json!({}));
        assert_refused(&simulator.charge(KEY, PAYMENT), 409, "idempotency_key_in_use");

        drop(held);
        simulator.wait_for_calls_in_flight(0);
        assert_eq!(simulator.charges(), 0);
        assert_eq!(simulator.charge(KEY, PAYMENT).status(), 200);
    }
}

#[test]
fn errors_and_resets_strike_before_anything_is_booked() {
    let simulator = Simulator::with_faults(json!({"errors": 1}));
    assert_refused(&simulator.charge(KEY, PAYMENT), 500, "simulated_fault");
    simulator.set_faults(json!({"errors": 1, "status": 429}));
    assert_refused(&simulator.call("GET /v1/charges/ch_0", &[], ""), 429, "simulated_fault");
    simulator.set_faults(json!({"resets": 1}));
    simulator.charge_and_be_reset();
    assert_eq!((simulator.charges(), simulator.ledger()["calls"]["faulted"].as_u64()), (0, Some(3)));

    assert_eq!(simulator.call("DELETE /_sim/faults", &[], "").status(), 200);
    let answer = simulator.charge(KEY, PAYMENT);
    assert_eq!((answer.status(), answer.header("idempotent-replayed")), (200, None));
}

#[test]
fn a_fault_after_charging_hides_a_charge_that_its_key_then_finds() {
    type Suffer = fn(&Simulator);
    let strikes: [(&str, Suffer); 3] = [
        ("errors", |simulator| assert_eq!(simulator.charge(KEY, PAYMENT).status(), 500)),
        ("resets", Simulator::charge_and_be_reset),
        ("hang", |simulator| drop(simulator.begin_charge())),
    ];
    for (fault, suffer) in strikes {
        let simulator = Simulator::with_faults(json!({fault: 1, "after_charging": true}));
        suffer(&simulator);
        simulator.wait_for_calls_in_flight(0);
        assert_eq!(simulator.charges(), 1, "{fault}");

        simulator.set_faults(json!({}));
        let again = simulator.charge(KEY, PAYMENT);
        assert_eq!((again.status(), again.header("idempotent-replayed")), (200, Some("true")), "{fault}");
        assert_eq!(simulator.charges(), 1, "{fault}");
    }
}

#[test]
fn a_share_of_errors_fails_some_calls_and_books_the_rest() {
    let simulator = Simulator::with_faults(json!({"errors": 0.5}));
    let charged = (0..200).filter(|_| simulator.charge(&[], PAYMENT).status() == 200).count() as u64;
    // Seven standard deviations each way.
    assert!((50..=150).contains(&charged), "{charged}");
    assert_eq!(simulator.charges(), charged);
}

#[test]
fn new_faults_replace_the_old_and_bad_ones_change_nothing() {
    let simulator = Simulator::with_faults(json!({"hang": 1}));
    let faults = simulator.call("PUT /_sim/faults", &[], r#"{"latency": "1500 ms"}"#).json();
    assert_eq!(json!([faults["hang"], faults["latency"]]), json!([0.0, "1.5s"]));
    let cases = [
        (r#"{"error": 1}"#, "unknown field `error`"),
        (r#"{"errors": 50}"#, "errors: expected a number from 0 to 1"),
        (r#"{"status": 200}"#, "status: expected a number from 400 to 599"),
        (r#"{"latency": 500}"#, "latency: the number has no unit"),
        (r#"{"after_charging": "yes"}"#, "after_charging: invalid type"),
        (r#"{"errors": 0.6, "hang": 0.6}"#, "add up to over 1"),
        (r#"{"search_lag": 5}"#, "search_lag: the number has no unit"),
        (r#"{"after_charging": true, "late_commit": "1s"}"#, "Set only one"),
        ("errors=1", "JSON object"),
        ("[]", "JSON object"),
    ];
    for (body, cause) in cases {
        let answer = simulator.call("POST /_sim/faults", &[], body);
        assert_eq!(answer.status(), 400, "{answer:?}");
        assert_mentions(answer.text(), &[cause]);
    }
    assert_eq!(simulator.call("GET /_sim/faults", &[], "").json(), faults);
}

#[test]
fn faults_spare_even_a_mistaken_call_to_the_controls() {
    let simulator = Simulator::with_faults(json!({"errors": 1}));
    assert_refused(&simulator.call("GET /_sim/fault", &[], ""), 404, "resource_missing");
    assert_refused(&simulator.call("POST /_sim/ledger", &[], ""), 405, "method_not_allowed");
    assert_eq!(simulator.ledger()["calls"]["received"], 0);
}

#[test]
fn a_signal_stops_it_cleanly_even_with_a_hung_call() {
    for signal in [Signal::TERM, Signal::INT] {
        let (simulator, line) = Unread::after(&SIMULATE, "listening");
        let connect = || Client::connect(last_address(&line));
        connect().call(request("POST /_sim/faults", &[], r#"{"hang": 1}"#));
        let mut held = connect();
        held.send(request("POST /v1/charges", &[], PAYMENT));
        wait_until("the hang", || connect().call(request("GET /_sim/ledger", &[], "")).json()["calls"]["faulted"] == 1);
        assert_eq!(simulator.stop(signal), Some(0));
    }
}

#[test]
fn a_taken_address_is_named() {
    let first = Simulator::start();
    let second = Folder::empty().run(&["simulate", "--listen", &first.address.to_string()]);
    assert_eq!(second.code, Some(1));
    assert_mentions(&second.stderr, &[&format!("cannot listen on {}", first.address)]);
}
