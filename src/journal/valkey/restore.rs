//! Gives Valkey all that this replica knows. It goes a piece at a time, so that calls' operations can pass in between.

use serde_json::json;

use super::fleet::Fleet;
use super::outbox::{Operation, Outbox};
use crate::journal::doubt::FollowUp;
use crate::journal::gap::{Gap, GapCause};
use crate::journal::state::{OriginalRequest, Piece, Scan, WriteState};
use crate::journal::store::Store;
use crate::key::{Id, KeyHash};
use crate::policy::recent::{Batch, SLICES};

const ITEMS_PER_OPERATION: usize = 1000;

/// What the reply that showed a new epoch says of where to begin.
pub struct RestoreFrom {
    pub epoch: String,
    /// Valkey has all that this replica had recorded by this time on its steady clock.
    pub complete_until: u64,
    /// This replica last heard from Valkey at this time before the epoch, on Valkey's clock.
    pub connected_until: u64,
}

pub struct Restore {
    pub epoch: String,
    since: u64,
    scan: Scan,
}

impl Restore {
    /// Queues the small parts of the state, and prepares to read the rest.
    pub fn begin(fleet: &Fleet, from: RestoreFrom) -> Self {
        let RestoreFrom { epoch, complete_until, connected_until } = from;
        let witnessed = fleet.store.witnessed_epochs.lock().clone();
        if !witnessed.is_empty() {
            fleet.note_witnessed(&epoch);
        }
        let (mut outbox, mut state) = (fleet.outbox.lock(), fleet.store.lock());
        // The operations that closed these may have been dropped, and then Valkey's open doubts are the truth.
        state.inner.state.just_closed.clear();
        let (roster, now) = (&state.roster, state.clock.steady());
        if roster.epoch != epoch && !roster.members.is_empty() {
            let has_moved =
                roster.fleet != fleet.config.name || ![KeyHash(0), fleet.address()].contains(&roster.address);
            let roster = json!({
                "members": roster.members, "read_at": roster.read_at, "has_moved": has_moved,
                "witnessed": witnessed, "connected_until": connected_until,
            });
            outbox.push_restoring(Operation::new("restore_members", &roster));
        }
        for given in state.overrides.values().filter(|given| !given.is_local) {
            outbox.push_restoring(Operation::new("restore_override", given));
        }
        for (route, scope, until) in state.scopes.all() {
            let used = json!({ "route": route, "scope": scope, "lasts": until.saturating_sub(now) + 1 });
            outbox.push_restoring(Operation::new("restore_scope", &used));
        }
        // A write that is about to be refused would take the claim from its owner, and then free it.
        let granted = fleet.store.granted_claims.lock().clone();
        let writes = state.in_flight.values().map(|flight| &flight.write);
        for write in writes.filter(|write| write.claim.is_none() || granted.contains(&write.id)) {
            outbox.push_restoring(Operation::new("restore_flight", write));
        }
        // A replica with no doubts of its own would only give back the ones that it is reading from Valkey.
        let doubts_after = (state.doubts.len() + state.resolved.len() > 0).then_some(Id(0));
        // After a power cut the steady clock goes on from the last record, which may be before `complete_until`.
        let resumed = Some(state.gaps.keys).filter(|gap| gap.cause == GapCause::PowerCut && witnessed.is_empty());
        let since = complete_until.min(resumed.map_or(now, |gap| gap.latest));
        Self { epoch, since, scan: Scan::new(doubts_after, since) }
    }

    /// Returns whether all that is left to queue is keys and claims, of which there may be millions.
    pub fn has_only_keys_left(&self) -> bool {
        self.scan.has_read_doubts()
    }

    /// Queues the next piece, and returns whether it was the last. The outbox is locked so that no write's end overtakes it.
    pub fn step(&mut self, store: &Store, outbox: &mut Outbox) -> bool {
        let state = store.lock();
        let now = store.clock.now();
        let Some(piece) = self.scan.next(&state) else {
            let in_flight: Vec<_> = state.in_flight.keys().collect();
            // A gap from before `since` is harmless, because Valkey still has those writes.
            let lasts = |gaps: [Gap; 2]| {
                let ends = gaps.into_iter().filter(|gap| gap.latest >= self.since).map(|gap| gap.until);
                ends.max().unwrap_or(0).saturating_sub(now.steady)
            };
            let done = json!({
                "epoch": self.epoch, "in_flight": in_flight,
                "gap_lasts": lasts(state.claim_gaps(now)),
                "key_gap_lasts": lasts(state.key_gaps(now)),
            });
            outbox.push_restoring(Operation::new("restored", &done));
            return true;
        };
        drop(state);
        let lasts = |at: u64, keep: u64| (at + keep + keep / SLICES).saturating_sub(now.steady) + 1;
        match piece {
            Piece::Doubts(doubts) => {
                for doubt in &doubts {
                    outbox.push_restoring(if doubt.resolutions.is_empty() {
                        Operation::new("restore_doubt", doubt)
                    } else {
                        Operation::new("restore_resolved", doubt)
                    });
                    if doubt.follow_up != FollowUp::default() {
                        outbox.push_restoring(Operation::new("restore_follow_up", &(doubt.write.id, &doubt.follow_up)));
                    }
                }
            }
            Piece::Claims(Batch { at, keep, items }) => {
                let rows = items.iter().map(|kept| {
                    let OriginalRequest { time, status, state, .. } = kept.original();
                    let state = if state == WriteState::InDoubt { "in_doubt" } else { "answered" };
                    (kept.claim(), format!("{} {state} {}", Id::new(time, 0), status.unwrap_or(0)))
                });
                push_items(outbox, "restore_claims", &rows.collect::<Vec<_>>(), lasts(at, keep.wanted));
            }
            Piece::Keys(Batch { at, keep, items }) => {
                push_items(
                    outbox,
                    "restore_keys",
                    &items.into_iter().map(KeyHash).collect::<Vec<_>>(),
                    lasts(at, keep.wanted),
                );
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
