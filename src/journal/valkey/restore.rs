//! Gives Valkey all that this replica knows. It goes a piece at a time, so that calls' operations can pass in between.

use std::collections::HashSet;

use serde_json::json;

use super::fleet::Fleet;
use super::outbox::{Operation, Outbox};
use crate::clock::unix_millis;
use crate::journal::record::Outcome;
use crate::journal::state::{OriginalRequest, Piece, Scan, WriteState};
use crate::journal::store::Store;
use crate::key::{Id, KeyHash};

const ITEMS_PER_OPERATION: usize = 1000;
/// A write begins at most this many milliseconds after the time in its id.
const SLOWEST_UPLOAD: u64 = 600_000;

pub struct Restore {
    pub epoch: String,
    scan: Scan,
}

impl Restore {
    /// Queues the small parts of the state, and prepares to read the rest.
    ///
    /// Valkey already has all that happened before `since`. `granted` has the writes in flight that got their claims.
    pub fn begin(fleet: &Fleet, epoch: String, since: u64, granted: &HashSet<Id>) -> Self {
        let (mut outbox, mut state) = (fleet.outbox.lock(), fleet.store.lock());
        // The operations that closed these may have been dropped, and then Valkey's open doubts are the truth.
        state.inner.state.just_closed.clear();
        if state.roster.fleet == fleet.config.name && state.roster.epoch != epoch {
            outbox.push_restoring(Operation::new("restore_members", &state.roster.members));
        }
        for given in state.overrides.values().filter(|given| !given.is_local) {
            outbox.push_restoring(Operation::new("restore_override", given));
        }
        // A write that is about to be refused would take the claim from its owner, and then free it.
        let writes = state.in_flight.values().map(|flight| &flight.write);
        for write in writes.filter(|write| write.claim.is_none() || granted.contains(&write.id)) {
            outbox.push_restoring(Operation::new("restore_flight", write));
        }
        // A replica with no doubts of its own would only give back the ones that it is reading from Valkey.
        let first_doubt = Id::new(since.saturating_sub(SLOWEST_UPLOAD), 0);
        let doubts_after = (state.doubts.len() + state.made.len() > 0).then_some(first_doubt);
        Self { epoch, scan: Scan::new(doubts_after, since) }
    }

    /// Queues the next piece, and returns whether it was the last. The outbox is locked so that no write's end overtakes it.
    pub fn step(&mut self, store: &Store, outbox: &mut Outbox) -> bool {
        let state = store.lock();
        let now = unix_millis();
        let Some(piece) = self.scan.next(&state) else {
            let in_flight: Vec<_> = state.in_flight.keys().collect();
            let done = json!({
                "epoch": self.epoch, "in_flight": in_flight,
                "gap_lasts": state.claim_gap_until().saturating_sub(now),
                "key_gap_lasts": state.key_gap_until().saturating_sub(now),
            });
            outbox.push_restoring(Operation::new("restored", &done));
            return true;
        };
        let keep = state.limits.keep;
        drop(state);
        let lasts = |at: u64| (at + keep).saturating_sub(now) + 1;
        match piece {
            Piece::Doubts(doubts) => {
                for doubt in &doubts {
                    outbox.push_restoring(if doubt.resolutions.is_empty() {
                        Operation::new("restore_doubt", doubt)
                    } else {
                        Operation::resolving("restore_made", doubt.write.id, Outcome::Made, Some(doubt))
                    });
                }
            }
            Piece::Claims { at, claims } => {
                let rows = claims.iter().map(|kept| {
                    let OriginalRequest { time, status, state } = kept.original();
                    let state = if state == WriteState::InDoubt { "in_doubt" } else { "answered" };
                    (kept.claim(), format!("{} {state} {}", Id::new(time, 0), status.unwrap_or(0)))
                });
                push_items(outbox, "restore_claims", &rows.collect::<Vec<_>>(), lasts(at));
            }
            Piece::Keys { at, hashes } => {
                push_items(outbox, "restore_keys", &hashes.into_iter().map(KeyHash).collect::<Vec<_>>(), lasts(at));
            }
        }
        false
    }
}

fn push_items(outbox: &mut Outbox, name: &'static str, items: &[impl serde::Serialize], lasts: u64) {
    for items in items.chunks(ITEMS_PER_OPERATION) {
        outbox.push_restoring(Operation::new(name, &json!({ "items": items, "lasts": lasts })));
    }
}
