//! What the reconciler needs of the journal: which doubt is due, whose turn it is, and a place for each result.

use std::time::Duration;

use super::doubt::{Check, FollowUp};
use super::open::Journal;
use super::record::Member;
use super::repeat::Change;
use super::state::{Due, RouteKey};
use super::valkey::Turn;
use crate::key::Id;
use crate::policy::rate::Rate;

/// Whether other replicas may ask a handler about the same doubts as this one, and whether it can take turns with them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Company {
    /// No fleet is configured, so this sidecar asks about every doubt.
    Alone,
    /// Valkey is answering, and hands out the turns.
    Fleet,
    /// Valkey has been away since this time on the shared clock. The fleet had this many replicas then.
    CutOff { since: u64, replicas: u32 },
}

impl Journal {
    /// Waits until a doubt has been made or changed, here or by another replica. Only one task may wait.
    pub async fn until_doubts_change(&self) {
        self.store.has_changed_doubts.notified().await;
    }

    /// Returns the routes that have open doubts, or resolutions to deliver.
    pub fn routes_to_reconcile(&self) -> Vec<RouteKey> {
        let store = self.store.lock();
        let mut routes: Vec<_> =
            store.doubts.schedule.routes().chain(store.resolved.schedule.routes()).cloned().collect();
        routes.sort();
        routes.dedup();
        routes
    }

    /// Returns the one or two open doubts of a route among which its next question is.
    pub fn next_questions(&self, route: &RouteKey, is_busy: impl Fn(Id) -> bool) -> Vec<Due> {
        self.store.lock().doubts.schedule.firsts(route, self.time(), is_busy).collect()
    }

    /// Returns the one or two resolved doubts of a route among which its next delivery is.
    pub fn next_deliveries(&self, route: &RouteKey, is_busy: impl Fn(Id) -> bool) -> Vec<Due> {
        self.store.lock().resolved.schedule.firsts(route, self.time(), is_busy).collect()
    }

    /// Asks the fleet whether this replica may POST a doubt now. Returns `None` without a fleet, or while it is away.
    pub async fn take_turn(&self, id: Id, rate: Rate, lasts: Duration) -> Option<Turn> {
        self.fleet.load_full()?.take_turn(id, rate, lasts).await
    }

    /// Lets other replicas POST a doubt again.
    pub fn end_turn(&self, id: Id) {
        if let Some(fleet) = &*self.fleet.load() {
            fleet.end_turn(id);
        }
    }

    pub fn company(&self) -> Company {
        let Some(fleet) = self.fleet.load_full() else { return Company::Alone };
        let Some(away_for) = fleet.away_for() else { return Company::Fleet };
        let is_running = |member: &&Member| member.left.is_none() && member.silent.is_none();
        let replicas = self.store.lock().roster.members.iter().filter(is_running).count() as u32;
        Company::CutOff { since: self.time().saturating_sub(away_for.as_millis() as u64), replicas }
    }

    /// Returns whether the handler has anything left to hear about this route.
    pub fn has_work_for_handler(&self, route: &RouteKey) -> bool {
        let store = self.store.lock();
        store.doubts.schedule.has(route) || store.resolved.schedule.has(route)
    }

    pub fn record_check(&self, id: Id, check: Check) {
        let news = FollowUp { last_check: Some(check), ..FollowUp::default() };
        self.store.lock().follow_up(id, &news);
        if let Some(fleet) = &*self.fleet.load() {
            fleet.tell(&Change::FollowedUp(id, news));
        }
    }
}
