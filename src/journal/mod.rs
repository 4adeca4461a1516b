//! The one interface that a call and an operator see: enter a write, end it, look one up. Behind it is always this
//! replica's store, and the fleet where there is one.

mod commit;
mod controls;
mod driver;
mod open;
pub mod store;
pub mod valkey;

use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwapOption;
use commit::Committer;
pub use controls::Reach;
pub use driver::{Driver, Running};
use tokio::sync::oneshot;

use crate::clock::unix_millis;
use crate::journal::store::{Cause, Ending, Event, Grounds, Known, Progress, Store, Write};
use crate::journal::valkey::{Asked, Fleet};

pub struct Journal {
    pub store: Arc<Store>,
    pub fleet: ArcSwapOption<Fleet>,
    /// Why it is only in memory, if nobody asked for that.
    pub fallback: Option<String>,
    /// One for each worker, if there is a disk.
    committers: OnceLock<Box<[Committer]>>,
}

/// A write that has been entered. Dropped before it is ended, it is in doubt.
pub struct Entry {
    journal: Arc<Journal>,
    write: Option<Arc<Write>>,
}

/// What has to happen before a write's first byte.
pub struct WriteAhead {
    on_disk: Option<oneshot::Receiver<()>>,
    in_fleet: Option<Asked>,
}

/// An answer on its way to the caller. Dropped unconfirmed, its write is in doubt.
pub struct Receipt {
    entry: Entry,
    status: u16,
    is_final: bool,
    upstream_request_id: Option<Arc<str>>,
}

impl Journal {
    /// An error says why the write must not be sent, which only one with a claim can get.
    pub async fn enter(self: &Arc<Self>, write: &Arc<Write>, worker: usize) -> Result<(Entry, WriteAhead), Known> {
        let fleet = self.fleet.load_full();
        if write.claim.is_some() {
            Box::pin(self.refresh_doubt(write)).await;
        }
        let mut store = self.store.lock();
        if write.claim.is_some() {
            if let Some(first) = store.first_with_claim(write) {
                return Err(Known::Duplicate(first));
            }
            if fleet.as_ref().map_or_else(|| store.claim_gap_until() > unix_millis(), |fleet| !fleet.is_usable()) {
                return Err(Known::Unchecked);
            }
        }
        store.record(Event::Began(write.clone()));
        drop(store);
        let on_disk = self.committers.get().map(|committers| committers[worker].commit());
        let in_fleet = fleet.map(|fleet| fleet.begin(write));
        Ok((Entry { journal: self.clone(), write: Some(write.clone()) }, WriteAhead { on_disk, in_fleet }))
    }

    pub async fn look_up(&self, write: &Write) -> Known {
        let Some(fleet) = self.fleet.load_full() else {
            let store = self.store.lock();
            let known = store.look_up(write);
            return if known == Known::New && store.key_gap_until() > unix_millis() { Known::Unchecked } else { known };
        };
        let in_fleet = async {
            self.refresh_doubt(write).await;
            let known = self.store.state().look_up(write);
            // Valkey can add to that only if this replica knows nothing, or another may hold the claim.
            if matches!(known, Known::Duplicate(_)) || known == Known::SentBefore && write.claim.is_none() {
                return known;
            }
            match (fleet.look_up(write).await, self.store.state().look_up(write)) {
                (duplicate @ Known::Duplicate(_), _) | (_, duplicate @ Known::Duplicate(_)) => duplicate,
                (known, Known::New) | (_, known) => known,
            }
        };
        Box::pin(in_fleet).await
    }

    /// In bytes: what is remembered and queued now, with room for what may be copied next.
    pub fn memory_used(&self) -> usize {
        self.store.memory_used() + self.fleet.load().as_ref().map_or(0, |fleet| fleet.memory_used())
    }

    /// A doubt that holds this write's claim may just have been resolved on another replica.
    async fn refresh_doubt(&self, write: &Write) {
        let is_in_doubt =
            || self.store.state().first_with_claim(write).is_some_and(|first| first.state == Progress::InDoubt);
        if let Some(fleet) = self.fleet.load_full().filter(|_| is_in_doubt()) {
            fleet.refresh().await;
        }
    }
}

impl WriteAhead {
    pub fn is_pending(&self) -> bool {
        self.on_disk.is_some() || self.in_fleet.is_some()
    }
}

impl Entry {
    /// An error says why the write must not be sent after all.
    pub async fn until_recorded(&self, WriteAhead { on_disk, in_fleet }: WriteAhead) -> Result<(), Known> {
        if let Some(on_disk) = on_disk {
            let _ = on_disk.await;
        }
        let store = &self.journal.store;
        let claimed = match in_fleet {
            Some(asked) => Box::pin(asked.known()).await,
            None if store.disk.as_ref().is_none_or(|disk| disk.is_accountable()) => Known::New,
            None => Known::Unchecked,
        };
        let Some(write) = self.write.as_ref().filter(|write| write.claim.is_some()) else { return Ok(()) };
        // Valkey's reply may have brought an old doubt with the same claim.
        match store.state().first_with_claim(write).filter(|first| first.state == Progress::InDoubt) {
            Some(first) => Err(Known::Duplicate(first)),
            None if claimed == Known::New => Ok(()),
            None => Err(claimed),
        }
    }

    /// The result is for whoever must know that the other replicas can see it.
    pub fn end(&mut self, ending: Ending) -> Option<Asked> {
        let write = self.write.take()?;
        let for_fleet = self.journal.fleet.load().as_ref().map(|fleet| (fleet.clone(), ending.clone()));
        self.journal.store.record(Event::Ended { id: write.id, at: unix_millis(), ending });
        for_fleet.map(|(fleet, ending)| fleet.end(write, ending))
    }

    pub fn receipt(self, status: u16, is_final: bool, upstream_request_id: Option<Arc<str>>) -> Receipt {
        Receipt { entry: self, status, is_final, upstream_request_id }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.end(Ending::InDoubt(Cause::SidecarDied.into()));
    }
}

impl Receipt {
    /// The system has the whole answer, so even a kill won't keep it from the caller.
    pub fn confirm(mut self) {
        self.entry.end(Ending::Answered { status: self.status, is_final: self.is_final });
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        let (status, upstream_request_id) = (Some(self.status), self.upstream_request_id.take());
        self.entry.end(Ending::InDoubt(Grounds { cause: Cause::CallerLeft, status, upstream_request_id }));
    }
}
