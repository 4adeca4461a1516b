//! The event stream: recent changes of state, and then live ones.

use serde_json::{Value, json};

use crate::support::*;

struct Listener {
    client: Client,
    answer: Message,
}

impl Listener {
    fn new(sidecar: &Sidecar, headers: &[&str]) -> Self {
        let mut client = Client::connect(sidecar.admin_address);
        client.send(request("GET /internal/events", headers, ""));
        Self { answer: client.head(), client }
    }

    fn after(sidecar: &Sidecar, id: &str) -> Self {
        Self::new(sidecar, &[&format!("Last-Event-ID: {id}")])
    }

    /// One field of each event so far, once there are at least `count`.
    fn field(&mut self, name: &str, count: usize) -> Vec<String> {
        wait_for("events", || {
            let text = String::from_utf8_lossy(&self.answer.body);
            let values: Vec<_> = text.lines().filter_map(|line| line.strip_prefix(name)).map(str::to_owned).collect();
            if values.len() >= count {
                return Some(values);
            }
            let more = self.answer.body.len() + 1;
            self.client.read_body(&mut self.answer, more);
            None
        })
    }

    fn events(&mut self, count: usize) -> Vec<Value> {
        self.field("data: ", count).iter().map(|data| serde_json::from_str(data).unwrap()).collect()
    }

    fn states(&mut self, count: usize) -> Value {
        self.events(count).iter().map(|event| event["to"].clone()).collect()
    }
}

fn opened_and_reset(gateway: &Gateway) -> Sidecar {
    let sidecar = Sidecar::start(&gateway.url(), OPENS_AT_ONCE);
    gateway.once(Reply::status(500));
    sidecar.post("/");
    sidecar.wait_for_changes("gateway", 1);
    sidecar.control("gateway/reset", &[]);
    sidecar
}

#[test]
fn it_gives_the_recent_changes_and_then_live_ones() {
    let gateway = Gateway::http();
    let sidecar = opened_and_reset(&gateway);
    let mut listener = Listener::new(&sidecar, &[]);
    assert_eq!(listener.answer.header("content-type"), Some("text/event-stream"));
    assert_eq!(listener.states(2), json!(["open", "closed"]));
    let held = sidecar.control("gateway/force-open", &[]).json();
    let event = listener.events(3).remove(2);
    let time = event["time"].as_str().unwrap();
    assert!(time.parse::<jiff::Timestamp>().is_ok(), "{time}");
    assert_eq!(
        event,
        json!({ "time": time, "route": "gateway", "from": "closed", "to": "open", "reason": held["reason"] })
    );
}

#[test]
fn last_event_id_resumes_unless_it_is_from_another_run() {
    let gateway = Gateway::http();
    let sidecar = opened_and_reset(&gateway);
    let first = Listener::new(&sidecar, &[]).field("id: ", 2).remove(0);
    assert_eq!(Listener::after(&sidecar, &first).states(1), json!(["closed"]));
    assert_eq!(Listener::after(&sidecar, "nonsense").states(1), json!(["open", "closed"]));
    let restarted = opened_and_reset(&gateway);
    assert_eq!(Listener::after(&restarted, &first).states(1), json!(["open", "closed"]));
}

#[test]
fn only_the_latest_changes_are_kept() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    let mut operator = Client::connect(sidecar.admin_address);
    for number in 1..=300 {
        operator.call(request(&format!("POST /internal/circuit-breaker/gateway/force-open?for={number}001s"), &[], ""));
    }
    let events = Listener::new(&sidecar, &[]).events(1);
    assert_eq!((events.len(), &events[255]["reason"]), (256, &sidecar.route("gateway")["reason"]));
}

#[test]
fn listeners_neither_crowd_out_health_checks_nor_hold_up_the_stop() {
    let gateway = Gateway::http();
    let sidecar = Sidecar::start(&gateway.url(), "");
    let listen = || Some(Listener::new(&sidecar, &[])).filter(|listener| listener.answer.status() == 200);
    let mut listeners: Vec<_> = std::iter::from_fn(listen).take(40).collect();
    assert_eq!((listeners.len(), sidecar.admin("/readyz").status()), (32, 200));
    listeners.pop();
    listeners.push(wait_for("the place that was left", listen));
    assert_eq!(sidecar.stop().code, Some(0));
}
