//! The latest changes of state, for the event stream.

use std::collections::VecDeque;
use std::sync::Arc;

use jiff::Timestamp;
use tokio::sync::watch;

use crate::clock;
use crate::policy::breaker::{Change, Reason, State};

const KEPT: usize = 256;

pub struct Event {
    /// Counts up from 1.
    pub id: u64,
    pub time: Timestamp,
    pub route: Arc<str>,
    pub from: State,
    pub to: State,
    pub reason: Reason,
}

/// Oldest first.
#[derive(Default)]
pub struct Recent(VecDeque<Event>);

impl Recent {
    pub fn latest_id(&self) -> u64 {
        self.0.back().map_or(0, |event| event.id)
    }

    pub fn after(&self, id: u64) -> impl Iterator<Item = &Event> {
        self.0.iter().filter(move |event| event.id > id)
    }
}

#[derive(Default)]
pub struct Events(watch::Sender<Recent>);

impl Events {
    pub fn publish(&self, route: &Arc<str>, &Change { from, to, at, reason }: &Change) {
        self.0.send_modify(|recent| {
            let id = recent.latest_id() + 1;
            if recent.0.len() == KEPT {
                recent.0.pop_front();
            }
            recent.0.push_back(Event { id, time: clock::time_of_day(at), route: route.clone(), from, to, reason });
        });
    }

    pub fn latest_id(&self) -> u64 {
        self.0.borrow().latest_id()
    }

    pub fn subscribe(&self) -> watch::Receiver<Recent> {
        self.0.subscribe()
    }
}
