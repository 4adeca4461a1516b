//! Gives Valkey all that this replica knows, a piece at a time, so that calls get their turn in between.

use std::collections::HashSet;

use serde_json::json;

use super::outbox::{Operation, Outbox};
use crate::clock::unix_millis;
use crate::journal::store::{OriginalRequest, Piece, Scan, State, Store};
use crate::key::{Id, KeyHash};

const ITEMS_AN_OPERATION: usize = 1000;
/// In milliseconds: how long after it got its id a write may be entered.
const SLOWEST_UPLOAD: u64 = 600_000;

pub struct Restore {
    pub epoch: String,
    scan: Scan,
}

impl Restore {
    /// Valkey has all that happened until `since`. `granted` are the writes in flight that were given their claims.
    pub fn begin(
        epoch: String,
        fleet: &str,
        since: u64,
        granted: &HashSet<Id>,
        state: &State,
        outbox: &mut Outbox,
    ) -> Self {
        let contents = &state.contents;
        if contents.roster.fleet == fleet && contents.roster.epoch != epoch {
            outbox.push_restoring(Operation::new("restore_members", &contents.roster.members));
        }
        for order in contents.orders.values().filter(|order| !order.is_local) {
            outbox.push_restoring(Operation::new("restore_order", order));
        }
        // A write that is about to be refused would take the claim from its owner, and then free it.
        let writes = contents.in_flight.values().map(|flight| &flight.write);
        for write in writes.filter(|write| write.claim.is_none() || granted.contains(&write.id)) {
            outbox.push_restoring(Operation::new("restore_flight", write));
        }
        // A newcomer would only give back the doubts that it is reading.
        let first_doubt = Id::new(since.saturating_sub(SLOWEST_UPLOAD), 0);
        let doubts_after = (!contents.doubts.is_empty()).then_some(first_doubt);
        Self { epoch, scan: Scan::new(doubts_after, since) }
    }

    /// Says whether that was the last step. The outbox stays locked, so that no write's end overtakes it.
    pub fn step(&mut self, store: &Store, outbox: &mut Outbox) -> bool {
        let state = store.state();
        let now = unix_millis();
        let Some(piece) = self.scan.next(&state) else {
            let in_flight: Vec<_> = state.contents.in_flight.keys().collect();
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
                doubts.iter().for_each(|doubt| outbox.push_restoring(Operation::new("restore_doubt", doubt)));
            }
            Piece::Claims { at, claims } => {
                let rows = claims.iter().map(|answered| {
                    let OriginalRequest { time, status, .. } = answered.first();
                    (answered.claim(), format!("{} answered {}", Id::new(time, 0), status.unwrap_or(0)))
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
    for items in items.chunks(ITEMS_AN_OPERATION) {
        outbox.push_restoring(Operation::new(name, &json!({ "items": items, "lasts": lasts })));
    }
}
