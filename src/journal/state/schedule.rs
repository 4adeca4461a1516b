//! The order in which each route's doubts are due to be POSTed to its handler.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::packed_id::PackedId;
use crate::journal::doubt::Doubt;
use crate::key::{Id, KeyHash};
use crate::policy::reconcile::{FIRST_QUESTION_AFTER, LONGEST_PAUSE};

/// A route's name and the hash of its upstream's URL. Only a replica that has both may ask about the route's doubts.
pub type RouteKey = (Arc<str>, KeyHash);

/// Each entry has the Unix second at which it is due, which takes half the room of a millisecond.
type Queue = BTreeSet<(u32, PackedId)>;

/// Each route has two queues, so that a long backlog of old doubts can't delay a new one's first question.
#[derive(Default)]
pub struct Schedule(BTreeMap<RouteKey, [Queue; 2]>);

/// A doubt's next POST. Of those that are due, the least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Due {
    pub can_wait: bool,
    /// This is in milliseconds on the shared clock.
    pub time: u64,
    pub id: Id,
}

impl Schedule {
    pub fn insert(&mut self, doubt: &Doubt) {
        if let Some((queue, entry)) = place_of(doubt) {
            self.0.entry(route_key(doubt)).or_default()[queue].insert(entry);
        }
    }

    pub fn remove(&mut self, doubt: &Doubt) {
        let key = route_key(doubt);
        let Some((queues, (queue, entry))) = self.0.get_mut(&key).zip(place_of(doubt)) else { return };
        queues[queue].remove(&entry);
        if queues.iter().all(Queue::is_empty) {
            self.0.remove(&key);
        }
    }

    pub fn routes(&self) -> impl Iterator<Item = &RouteKey> {
        self.0.keys()
    }

    pub fn has(&self, route: &RouteKey) -> bool {
        self.0.contains_key(route)
    }

    /// Returns the first of each of a route's queues that isn't `is_busy`.
    pub fn firsts(&self, route: &RouteKey, now: u64, is_busy: impl Fn(Id) -> bool) -> impl Iterator<Item = Due> {
        let queues = self.0.get(route).into_iter().flatten().zip([false, true]);
        queues.filter_map(move |(queue, can_wait)| {
            let due = |&(second, id): &(u32, PackedId)| Due { can_wait, time: u64::from(second) * 1000, id: id.id() };
            // No pause is this long, so the clock has stepped back since the entry was made.
            let is_astray = |due: &Due| due.time > now + LONGEST_PAUSE.as_millis() as u64 + 60_000;
            let astray = queue.iter().rev().map(due).take_while(is_astray).map(|due| Due { time: now, ..due });
            astray.chain(queue.iter().map(due)).find(|due| !is_busy(due.id))
        })
    }
}

fn route_key(doubt: &Doubt) -> RouteKey {
    (doubt.write.route.clone(), doubt.write.upstream)
}

/// Returns a doubt's queue and its entry there, or `None` if the handler needn't hear of it again.
fn place_of(doubt: &Doubt) -> Option<(usize, (u32, PackedId))> {
    let is_open = doubt.resolutions.is_empty();
    let (can_wait, time) = match doubt.current_check() {
        _ if !is_open && !doubt.awaits_delivery() => return None,
        Some(check) => (true, check.next),
        None if is_open => (doubt.is_refusal(), doubt.ended().saturating_add(FIRST_QUESTION_AFTER.as_millis() as u64)),
        None => (false, 0),
    };
    Some((can_wait.into(), (time.div_ceil(1000).try_into().unwrap_or(u32::MAX), PackedId::of(doubt.write.id))))
}
