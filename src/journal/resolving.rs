//! Resolves doubts, corrects them, and releases keys. The rules for when that may be done are the callers' business.

use std::time::Duration;

use super::controls::Reach;
use super::doubt::{Outcome, Resolution};
use super::list::DoubtState;
use super::open::Journal;
use super::record::Event;
use super::state::{Filter, OriginalRequest, Row, WriteState};
use super::valkey::{Confirmation, Release};
use crate::key::{Claim, Id};
use crate::policy::reconcile::KeyHistory;

/// Why a key was not released.
pub enum ReleaseError {
    NotTaken,
    InFlight,
    /// An open doubt holds the key. This replica may not have its id yet.
    InDoubt(Option<Id>),
    /// This doubt holds the key, because it was resolved as made.
    Made(Id),
    FleetIsAway,
}

/// A key that was released.
pub struct Released {
    pub original: OriginalRequest,
    /// The write had been in doubt, and this is its record.
    pub record: Option<Row>,
    pub reach: Reach,
}

impl Journal {
    /// Returns a doubt's row as it is now, with the history of its key, and whether that covers the whole fleet.
    ///
    /// `timeout` is the longest that one of the route's writes runs.
    pub async fn key_history(&self, id: Id, timeout: Duration) -> Option<(Row, KeyHistory, bool)> {
        let write = self.row(id)?.first.write;
        // Valkey's reply also brings the doubts of the attempts that have just ended.
        let elsewhere = match self.fleet.load_full() {
            Some(fleet) => fleet.flights_with_keys(&write).await,
            None => Some(Vec::new()),
        };
        let store = self.store.lock();
        let row = store.row(id)?;
        let history = store.key_history(&row, elsewhere.as_deref().unwrap_or_default(), timeout);
        Some((row, history, elsewhere.is_some()))
    }

    /// Resolves the attempts that a row had when it was `seen`, or corrects a record. It does nothing if someone else
    /// has resolved or corrected the row since.
    ///
    /// In a fleet, the first resolution to reach Valkey stands. Once the result is confirmed, [`Self::row`] has that one.
    pub fn resolve(&self, seen: &Row, resolution: Resolution, must_deliver: bool) -> Option<Confirmation> {
        let mut store = self.store.lock();
        let first = store.doubt(seen.first.write.id).filter(|first| first.resolutions == seen.first.resolutions)?;
        let followers = seen.followers.iter().filter_map(|follower| store.doubts.get(follower.write.id));
        let row = Row { first, followers: followers.map(|(_, follower)| follower).collect() };
        let record = store.resolve_row(row, resolution, must_deliver);
        drop(store);
        self.fleet.load().as_ref().map(|fleet| fleet.resolve(&record.doubt))
    }

    /// Frees the key of an answered write, so that a route which refuses repeats sends it again.
    pub async fn release(&self, claim: Claim) -> Result<Released, ReleaseError> {
        if self.refresh().await == Reach::FleetIsAway {
            return Err(ReleaseError::FleetIsAway);
        }
        let filter = Filter { claim: Some(claim), ..Filter::default() };
        let mut record = None;
        for row in self.search(Id(0), DoubtState::All, &filter).filter_map(|id| self.row(id)) {
            match row.first.outcome() {
                None => return Err(ReleaseError::InDoubt(Some(row.first.write.id))),
                Some(Outcome::Made) => return Err(ReleaseError::Made(row.first.write.id)),
                Some(_) => record = Some(row),
            }
        }
        let here = {
            let store = self.store.lock();
            if store.in_flight.values().any(|flight| flight.write.claim == Some(claim)) {
                return Err(ReleaseError::InFlight);
            }
            store.claims.get(claim)
        };
        let fleet = self.fleet.load_full();
        let original = match &fleet {
            None => here,
            Some(fleet) => match fleet.release(claim, here).await.ok_or(ReleaseError::FleetIsAway)? {
                Release::Done(holder) => holder.or(here),
                Release::Refused(WriteState::InFlight) => return Err(ReleaseError::InFlight),
                Release::Refused(_) => return Err(ReleaseError::InDoubt(None)),
            },
        };
        let original = original.ok_or(ReleaseError::NotTaken)?;
        self.store.lock().record(Event::Released { claim, time: original.time });
        let reach = self.until_stored(if fleet.is_some() { Reach::Fleet } else { Reach::Replica }).await;
        Ok(Released { original, record, reach })
    }
}
