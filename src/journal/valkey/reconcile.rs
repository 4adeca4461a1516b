//! The fleet's part in ending doubts: whose turn it is to ask, which resolution stands, and which keys are released.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::fleet::{Confirmation, Fleet, Verdict, claim_holder};
use super::outbox::Operation;
use crate::journal::doubt::Doubt;
use crate::journal::record::Event;
use crate::journal::repeat::Change;
use crate::journal::state::{Lookup, OriginalRequest, WriteState};
use crate::journal::write::Write;
use crate::key::{Claim, Id};
use crate::policy::rate::Rate;
use crate::policy::reconcile::Spacing;

/// What a replica is told when it wants to POST a doubt to its handler.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    Granted,
    /// The rate limit has no turn for this long.
    Wait(Duration),
    /// Another replica is POSTing this doubt.
    Taken,
    /// The doubt had changed, and the reply has brought the change.
    Changed,
}

pub enum Release {
    /// The claim is free. It had this holder in Valkey.
    Done(Option<OriginalRequest>),
    Refused(WriteState),
}

impl Fleet {
    pub async fn take_turn(self: &Arc<Self>, id: Id, rate: Rate, lasts: Duration) -> Option<Turn> {
        // Until this replica has restored its resolutions and read the others', it could deliver one that doesn't stand.
        if !self.is_usable() || !self.health.borrow().is_connected {
            return None;
        }
        let Spacing { interval, catch_up } = Spacing::of(rate, 1);
        let turn = json!({
            "id": id, "lasts": lasts.as_millis() as u64, "rate": format!("{}/{}", rate.attempts, rate.per.as_millis()),
            "interval": interval.as_micros() as u64, "catch_up": catch_up.as_micros() as u64,
        });
        Some(match &*self.send_for_operator(Operation::new("take_turn", &turn)).result().await? {
            "granted" => Turn::Granted,
            "taken" => Turn::Taken,
            "changed" => Turn::Changed,
            micros => Turn::Wait(Duration::from_micros(micros.parse().ok()?)),
        })
    }

    pub fn end_turn(self: &Arc<Self>, id: Id) {
        self.send(Operation::new("end_turn", &id));
    }

    /// Returns the writes in flight that have one of this doubt's keys, or `None` if Valkey can't say.
    pub async fn flights_with_keys(self: &Arc<Self>, write: &Write) -> Option<Vec<Arc<Write>>> {
        if !self.is_usable() {
            return None;
        }
        let operation = Operation { needs_proof: true, ..Operation::new("flights", &(write.id, &write.keys)) };
        match self.send_for_operator(operation).verdict().await {
            Verdict::Known(Lookup::New, flights) => Some(flights),
            _ => None,
        }
    }

    pub fn resolve(self: &Arc<Self>, record: &Doubt) -> Confirmation {
        self.send_for_operator(Operation::resolving(record))
    }

    /// Passes on a change that nobody waits for.
    pub fn tell(self: &Arc<Self>, change: &Change) {
        self.send(match change {
            Change::Resolved(record) => Operation::resolving(record),
            Change::ResolvedElsewhere(id, outcome) => Operation::new("close", &(id, outcome)),
            Change::FollowedUp(id, news) => Operation::new("follow_up", &(id, news)),
        });
    }

    /// Lists a write that has made no payment, now that Valkey has said that another replica refused its repeat.
    pub(super) fn list_awaited(&self, json: &str) {
        if let Some(merged) = serde_json::from_str(json).ok().and_then(|write| self.store.list_awaited(&write)) {
            self.outbox.lock().push(Operation::doubting(&merged));
        }
    }

    /// Frees a claim. `here` is its holder in this replica's memory. Returns `None` if Valkey can't be asked.
    pub async fn release(self: &Arc<Self>, claim: Claim, here: Option<OriginalRequest>) -> Option<Release> {
        let operation = Operation::new("release", &(claim, here.map(|original| original.time)));
        let result = self.send_for_operator(operation).result().await?;
        Some(match result.split_once('\n') {
            Some(("refused", holder)) => Release::Refused(claim_holder(holder)?.state),
            _ => Release::Done(claim_holder(&result)),
        })
    }

    /// Takes in any resolution or release by which another replica has freed this write's key.
    pub async fn check_again(self: &Arc<Self>, original: OriginalRequest) {
        let Some(claim) = original.claim.filter(|_| self.is_usable()) else {
            self.refresh().await;
            return;
        };
        let result = self.send(Operation::new("released_until", &claim)).result().await;
        if let Some(time) = result.and_then(|time| time.parse().ok()).filter(|&time| time >= original.time) {
            self.store.lock().record(Event::Released { claim, time });
        }
    }
}
