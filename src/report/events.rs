//! The latest changes of state, for the event stream.

use std::collections::VecDeque;
use std::sync::LazyLock;

use tokio::sync::watch;

use crate::clock;
use crate::policy::breaker::Change;

const KEPT: usize = 256;

static EVENTS: LazyLock<watch::Sender<Events>> = LazyLock::new(watch::Sender::default);

/// Each as JSON, oldest first. Their ids count up from 1.
#[derive(Default)]
pub struct Events {
    kept: VecDeque<String>,
    pub latest_id: u64,
}

impl Events {
    pub fn after(&self, id: u64) -> impl Iterator<Item = (u64, &String)> {
        let first_id = self.latest_id + 1 - self.kept.len() as u64;
        (first_id..).zip(&self.kept).filter(move |&(other, _)| other > id)
    }
}

pub fn publish(route: &str, change: &Change) {
    let event = serde_json::json!({
        "time": clock::rfc3339(clock::time_of_day(change.at)),
        "route": route,
        "from": change.from,
        "to": change.to,
        "reason": change.reason.to_string(),
    });
    EVENTS.send_modify(|events| {
        if events.kept.len() == KEPT {
            events.kept.pop_front();
        }
        events.kept.push_back(event.to_string());
        events.latest_id += 1;
    });
}

pub fn subscribe() -> watch::Receiver<Events> {
    EVENTS.subscribe()
}
