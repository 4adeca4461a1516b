//! What every replica keeps its own copy of, so that it outlasts both Valkey and the replica that it came from.

use std::collections::HashMap;
use std::sync::Arc;

use super::Fleet;
use crate::clock::unix_millis;
use crate::journal::store::{Doubt, Event, Override, Roster};
use crate::key::KeyHash;

/// The fleet's orders, and the routes that this replica has: a name, and the hash of its upstream's URL.
#[derive(Default)]
pub struct Orders {
    all: Vec<Override>,
    pub routes: HashMap<Arc<str>, KeyHash>,
}

impl Fleet {
    /// Each change is an id, with the doubt or how it was resolved.
    pub(super) fn mirror_doubts(&self, changes: Vec<(String, String)>) {
        for (id, row) in changes {
            let Ok(id) = id.parse() else { continue };
            let doubt = serde_json::from_str::<Doubt>(&row).ok();
            let mut store = self.store.lock();
            let known = store.contents.doubts.get(id);
            match doubt {
                // Taken for lost by the others, it is still under way here.
                _ if store.contents.in_flight.contains_key(&id) => {}
                Some(doubt) if known.as_ref() != Some(&doubt) => store.record(Event::Doubted(doubt)),
                None if known.is_some() && ["made", "not_made"].contains(&&*row) => {
                    store.record(Event::Resolved { id, at: unix_millis(), was_made: row == "made" });
                }
                _ => {}
            }
        }
    }

    pub(super) fn mirror_orders(&self, rows: &[String]) {
        self.orders.lock().all = rows.iter().filter_map(|row| serde_json::from_str(row).ok()).collect();
        self.adopt_orders();
    }

    pub(super) fn adopt_orders(&self) {
        let (orders, mut store) = (self.orders.lock(), self.store.lock());
        for order in orders.all.iter().filter(|order| orders.routes.get(&order.route) == Some(&order.upstream)) {
            if store.contents.orders.get(&order.route).is_none_or(|known| known.id < order.id) {
                store.record(Event::Overridden(order.clone()));
            }
        }
    }

    pub(super) fn mirror_members(&self, epoch: &str, rows: &[String]) {
        let members = rows.iter().filter_map(|row| serde_json::from_str(row).ok()).collect();
        let roster = Roster { fleet: self.config.name.clone(), epoch: epoch.to_owned(), members };
        let mut store = self.store.lock();
        if store.contents.roster != roster {
            roster.events().for_each(|event| store.record(event));
        }
    }
}
