//! Copies the fleet's doubts, overrides, scopes and members into this replica's store, so that they outlast both Valkey and the
//! replica that they came from.

use std::sync::Arc;

use super::fleet::Fleet;
use super::outbox::Operation;
use crate::journal::doubt::{Doubt, FollowUp, Outcome, Resolution};
use crate::journal::doubt_log;
use crate::journal::record::{Event, Roster};
use crate::journal::store::LockedStore;
use crate::key::Id;
use crate::policy::outcome::Cause;

/// Epochs that follow each other quickly may all end before a restore does.
const MOST_EPOCHS: usize = 8;

impl Fleet {
    /// Applies changes to the doubts. Each has an id, the doubt's JSON or only the name of its outcome, and a follow-up.
    ///
    /// `are_recent` says that the changes were made since the last batch, and are not part of reading the whole list.
    pub(super) fn mirror_doubts(&self, changes: Vec<(String, String, String)>, are_recent: bool) {
        for (id, row, follow_up) in changes {
            if let Ok(id) = id.parse() {
                let follow_up = serde_json::from_str(&follow_up).unwrap_or_default();
                let closed = mirror_row(&mut self.store.lock(), id, &row, &follow_up, are_recent);
                // The other replicas may never have seen the doubt open, so the one that made it gives them its record.
                if let Some(record) = closed.filter(|record| record.write.replica == self.replica) {
                    self.outbox.lock().push(Operation::resolving(&record));
                }
            }
        }
    }

    /// Takes in the resolution that `stands` in place of the one that this operation offered.
    pub(super) fn mirror_refused_resolution(&self, operation: &Operation, stands: &str) {
        let Ok(offered) = serde_json::from_str::<Doubt>(&operation.json) else { return };
        let mut store = self.store.lock();
        // The resolution that stands may not cover these attempts, so Valkey sends them again.
        for other in offered.followers {
            store.inner.state.just_closed.remove(&other);
        }
        mirror_row(&mut store, offered.write.id, stands, &FollowUp::default(), false);
    }

    /// Records a route's scopes. The first line is its name, and each other has a scope after the time that it has left.
    pub(super) fn mirror_scopes(&self, text: &str) {
        let mut lines = text.lines();
        let route: Arc<str> = lines.next().unwrap_or_default().into();
        for (lasts, scope) in lines.filter_map(|line| line.split_once(' ')) {
            let until = self.store.clock.steady().saturating_add(lasts.parse().unwrap_or(0));
            self.store.lock().record(Event::ScopeUsed { route: route.clone(), scope: scope.into(), until });
        }
    }

    pub(super) fn mirror_overrides(&self, rows: &[String]) {
        self.overrides.lock().all = rows.iter().filter_map(|row| serde_json::from_str(row).ok()).collect();
        self.adopt_overrides();
    }

    pub(super) fn mirror_members(&self, epoch: &str, read_at: u64, rows: &[String]) {
        let members = rows.iter().filter_map(|row| serde_json::from_str(row).ok()).collect();
        let roster = Roster {
            fleet: self.config.name.clone(),
            epoch: epoch.to_owned(),
            read_at,
            address: self.address(),
            members,
        };
        self.note_witnessed(epoch);
        let mut store = self.store.lock();
        // An unchanged roster keeps its time, so that a hold or a doubt doesn't write it to the disk again.
        if store.roster != (Roster { read_at: store.roster.read_at, ..roster.clone() }) {
            for event in roster.events() {
                store.record(event);
            }
        }
    }

    pub(super) fn note_witnessed(&self, epoch: &str) {
        let mut epochs = self.store.witnessed_epochs.lock();
        if !epochs.iter().any(|known| known == epoch) {
            epochs.insert(0, epoch.to_owned());
            epochs.truncate(MOST_EPOCHS);
        }
    }
}

/// Applies one change. If that ends an open doubt for which Valkey has no record, it returns the record that it has made.
fn mirror_row(store: &mut LockedStore<'_>, id: Id, row: &str, follow_up: &FollowUp, is_recent: bool) -> Option<Doubt> {
    if let Ok(mut doubt) = serde_json::from_str::<Doubt>(row) {
        doubt.follow_up.merge(follow_up);
        mirror_doubt(store, doubt, is_recent);
        return None;
    }
    store.follow_up(id, follow_up);
    let outcome = row.starts_with(char::is_alphabetic).then(|| serde_json::from_value(row.into()).ok())??;
    let was_open = store.doubts.get(id).is_some();
    mirror_outcome(store, id, outcome);
    store.doubt(id).filter(|_| was_open)
}

/// Applies an outcome that came with no record, as the previous release's do.
fn mirror_outcome(store: &mut LockedStore<'_>, id: Id, outcome: Outcome) {
    let now = store.clock.now();
    let resolution = Resolution::new(outcome, now.shared);
    let is_contradicted = |known: &Doubt| {
        let is_opposite = |first: &Resolution| (first.outcome == Outcome::NotMade) != (outcome == Outcome::NotMade);
        outcome.is_recorded() && known.resolutions.first().is_some_and(is_opposite)
    };
    match store.doubt(id) {
        Some(known) if known.resolutions.is_empty() => store.record(Event::Resolved { id, resolution, at: now.steady }),
        Some(known) if is_contradicted(&known) => {
            doubt_log::overruled(&known, Some(outcome));
            store.record(Event::Doubted(Doubt { resolutions: vec![resolution], ..known }));
        }
        // If this write is in flight here and was not made, its own end must still be recorded.
        None if outcome != Outcome::NotMade && outcome.is_recorded() => store.resolve_flight(id, outcome),
        _ => {}
    }
}

fn mirror_doubt(store: &mut LockedStore<'_>, mut doubt: Doubt, is_recent: bool) {
    let id = doubt.write.id;
    // The lead and the time of change that come with the doubt belong to another replica's steady clock.
    let lead = &mut Arc::make_mut(&mut doubt.write).lead;
    let Some(known) = store.doubt(id) else {
        *lead = store.clock.lead_for_others();
        let is_open = doubt.resolutions.is_empty();
        // The other replicas may have taken a write for lost that is still in flight here.
        if store.in_flight.contains_key(&id) || is_open && store.just_closed.contains(&id) {
            return;
        }
        // The replica that sent this write can't log its doubt.
        if is_recent && is_open && doubt.grounds.cause == Cause::ReplicaLost {
            doubt_log::made(&doubt);
        }
        return store.record(Event::Doubted(doubt));
    };
    (*lead, doubt.changed_at) = (known.write.lead, known.changed_at);
    // A copy that adds resolutions to Valkey's is on its way there.
    let is_extended =
        known.resolutions.len() > doubt.resolutions.len() && known.resolutions.starts_with(&doubt.resolutions);
    if is_extended || doubt.resolutions.is_empty() && detail(&doubt) < detail(&known) {
        return store.follow_up(id, &doubt.follow_up);
    }
    if known.resolutions.last().is_some_and(|own| !doubt.resolutions.contains(own) && own.by.is_some())
        && known.outcome() != doubt.outcome()
    {
        doubt_log::overruled(&known, doubt.outcome());
    }
    doubt.follow_up.merge(&known.follow_up);
    if known.outcome() == Some(Outcome::NotMade) && doubt.follow_up.repeat_got_2xx && !known.follow_up.repeat_got_2xx {
        doubt_log::made_after_all(&doubt);
    }
    if doubt != known {
        store.record(Event::Doubted(doubt));
    }
}

/// Ranks two copies of one doubt, as `doubts.lua` does. The previous release drops a fingerprint from the copies that it
/// restores, and only the replica that sent a write knows how it ended.
fn detail(doubt: &Doubt) -> (bool, bool) {
    (doubt.grounds.cause != Cause::ReplicaLost, doubt.write.fingerprint.is_some())
}
