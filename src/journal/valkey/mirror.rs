//! Copies the fleet's doubts, overrides and members into this replica's store, so that they outlast both Valkey and the
//! replica that they came from.

use super::fleet::Fleet;
use crate::clock::unix_millis;
use crate::journal::record::{Doubt, Event, Outcome, Resolution, Roster};
use crate::journal::store::LockedStore;
use crate::policy::outcome::Cause;

impl Fleet {
    /// Applies changes to the doubts. Each is an id, with the doubt's JSON or only the name of its outcome.
    pub(super) fn mirror_doubts(&self, changes: Vec<(String, String)>) {
        for (id, row) in changes {
            if let Ok(doubt) = serde_json::from_str(&row) {
                mirror_doubt(&mut self.store.lock(), doubt);
            } else if let Ok(id) = id.parse()
                && row.starts_with(char::is_alphabetic)
                && let Ok(outcome) = serde_json::from_value(row.into())
            {
                let mut store = self.store.lock();
                // If this write is in flight here and was not made, its own end must still be recorded.
                if outcome != Outcome::NotMade || !store.in_flight.contains_key(&id) {
                    store.resolve(id, &Resolution::new(outcome, unix_millis()));
                }
            }
        }
    }

    pub(super) fn mirror_overrides(&self, rows: &[String]) {
        self.overrides.lock().all = rows.iter().filter_map(|row| serde_json::from_str(row).ok()).collect();
        self.adopt_overrides();
    }

    pub(super) fn mirror_members(&self, epoch: &str, rows: &[String]) {
        let members = rows.iter().filter_map(|row| serde_json::from_str(row).ok()).collect();
        let roster = Roster { fleet: self.config.name.clone(), epoch: epoch.to_owned(), members };
        let mut store = self.store.lock();
        if store.roster != roster {
            for event in roster.events() {
                store.record(event);
            }
        }
    }
}

fn mirror_doubt(store: &mut LockedStore<'_>, doubt: Doubt) {
    let id = doubt.write.id;
    let is_news = match (doubt.resolutions.last(), store.doubts.get(id)) {
        // The other replicas took this write for lost, but it is still in flight here.
        _ if store.in_flight.contains_key(&id) => false,
        (Some(resolution), open) => {
            open.is_some() || resolution.outcome == Outcome::Made && store.made.get(id).is_none()
        }
        (None, Some((_, known))) => known != doubt && detail(&doubt) >= detail(&known),
        (None, None) => !store.just_closed.contains(&id),
    };
    if is_news {
        store.record(Event::Doubted(doubt));
    }
}

/// Ranks two copies of one doubt, as `batch.lua` does. The previous release drops a fingerprint from the copies that it
/// restores, and only the replica that sent a write knows how it ended.
fn detail(doubt: &Doubt) -> (bool, bool) {
    (doubt.grounds.cause != Cause::ReplicaLost, doubt.write.fingerprint.is_some())
}
