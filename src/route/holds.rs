//! Which hold is in force at a time of day: an operator's, or one that the file plans.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use crate::clock;
use crate::config::PlannedHold;
use crate::journal::Override;
use crate::policy::breaker::{Control, Reason};

#[derive(Default)]
pub struct Holds {
    pub order: Option<Override>,
    /// In order of their starts.
    pub planned: Vec<PlannedHold>,
}

#[derive(Clone, PartialEq)]
pub struct InForce {
    pub open: bool,
    pub until: Option<Timestamp>,
    pub reason: Reason,
    /// In the words of whoever set it.
    pub note: Option<Arc<str>>,
}

impl Holds {
    /// An operator's hold beats a planned one, and a reset ends the planned ones that have begun.
    pub fn at(&self, now: Timestamp) -> Option<InForce> {
        let ordered = self.order.as_ref().and_then(|order| {
            let (open, until) = (order.open?, order.until.map(clock::from_unix_millis));
            let duration = order.until.map(|until| Duration::from_millis(until.saturating_sub(order.id.millis())));
            let reason = Reason::Control(if open { Control::ForceOpen } else { Control::ForceClose }, duration);
            until.is_none_or(|until| now < until).then(|| InForce { open, until, reason, note: order.reason.clone() })
        });
        let reset = self
            .order
            .as_ref()
            .filter(|order| order.open.is_none())
            .map(|order| clock::from_unix_millis(order.id.millis()));
        let is_on =
            |hold: &&PlannedHold| (hold.from..hold.until).contains(&now) && reset.is_none_or(|reset| reset < hold.from);
        ordered.or_else(|| {
            let hold = self.planned.iter().filter(is_on).max_by_key(|hold| hold.until)?;
            Some(InForce {
                open: hold.open,
                until: Some(hold.until),
                reason: Reason::PlannedHold,
                note: hold.reason.clone(),
            })
        })
    }

    pub fn next_start(&self, now: Timestamp) -> Option<Timestamp> {
        self.planned.iter().map(|hold| hold.from).find(|&from| from > now)
    }
}
