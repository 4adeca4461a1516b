//! This replica's own copy of the journal: in memory, and in a folder where it has one.

mod claims;
mod disk;
mod doubts;
mod entry;
mod folder;
mod format;
mod limits;
mod scan;
mod state;
#[cfg(test)]
mod tests;
mod writer;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub use disk::Disk;
pub use doubts::{Doubts, KEEP_DOUBTS, MOST_DOUBTS};
pub use entry::{Cause, Doubt, Ending, Event, Grounds, OriginalRequest, Override, Roster, Write, WriteState};
use folder::Folder;
pub use folder::OpenError;
pub use limits::{Capacity, Limits};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
pub use scan::{Piece, Scan};
pub use state::{Lookup, State};
use tokio::sync::{Notify, oneshot};

use crate::clock::unix_millis;
use crate::key::Id;
use crate::telemetry::{Count, REPEAT_WARNING_AFTER, Throttle};

/// Each doubt that is dropped has a line in the log, which takes only so many at once.
const DROPS_AT_ONCE: usize = 1000;
const LOG_PAUSE: Duration = Duration::from_millis(30);
/// More than a record of a call takes.
const ROOM_FOR_A_RECORD: usize = 8 << 10;

pub struct Store {
    /// Stays the same across restarts, if there is a folder.
    pub id: Id,
    pub disk: Option<Disk>,
    /// Those that went because there were too many.
    pub dropped_doubts: Count,
    pub has_new_orders: Notify,
    inner: Mutex<Inner>,
    serial: AtomicU64,
    full_warning: Throttle,
}

struct Inner {
    state: State,
    unwritten: Vec<u8>,
    recorded: u64,
    is_urgent: bool,
    is_writer_idle: bool,
}

/// The store while it is locked, so that looking and recording are one step.
pub struct Locked<'a> {
    store: &'a Store,
    inner: MutexGuard<'a, Inner>,
}

impl Store {
    pub fn in_memory(limits: Limits) -> Arc<Self> {
        Self::new(State::new(limits), random_id(), None)
    }

    pub fn open(path: &Path, limits: Limits) -> Result<Arc<Self>, OpenError> {
        let mut state = State::new(limits);
        let mut dropped = 0;
        let (folder, found) = Folder::open(path, random_id(), |event| {
            // The folder may have been written with more memory. If not, it says itself which doubts were dropped.
            while !matches!(event, Event::Resolved { .. })
                && let Some(doubt) = state.surplus_doubt()
            {
                state.apply(dropping(&doubt));
                dropped += 1;
                if dropped % DROPS_AT_ONCE == 0 {
                    std::thread::sleep(LOG_PAUSE);
                }
            }
            state.apply(event);
        })?;
        let in_flight: Vec<Id> = state.contents.in_flight.keys().copied().collect();
        let store = Self::new(state, folder.id, Some(Disk::new(folder, found.gap.is_some())?));
        store.dropped_doubts.add(dropped as u64);
        found.gap.inspect(|cause| store.note_gap(cause));
        if !in_flight.is_empty() {
            tracing::warn!(
                writes = in_flight.len(),
                "writes were in flight when breakerd died: `breakerd doubts` lists them"
            );
        }
        for id in in_flight {
            store.record(Event::Ended { id, at: unix_millis(), ending: Ending::InDoubt(Cause::SidecarDied.into()) });
        }
        store.expire();
        store.start_threads(found.next_number)?;
        Ok(store)
    }

    fn new(state: State, id: Id, disk: Option<Disk>) -> Arc<Self> {
        let inner = Inner { state, unwritten: Vec::new(), recorded: 0, is_urgent: false, is_writer_idle: false };
        let (dropped_doubts, has_new_orders) = Default::default();
        // At random, so that no two replicas' ids are the same.
        let serial = AtomicU64::new(fastrand::u64(..1 << 37));
        Arc::new(Self {
            id,
            disk,
            dropped_doubts,
            has_new_orders,
            inner: Mutex::new(inner),
            serial,
            full_warning: Throttle::new(),
        })
    }

    pub fn next_id(&self) -> Id {
        Id::at(crate::clock::unix_time(), self.serial.fetch_add(1, Relaxed))
    }

    pub fn lock(&self) -> Locked<'_> {
        Locked { store: self, inner: self.inner.lock() }
    }

    pub fn state(&self) -> MappedMutexGuard<'_, State> {
        MutexGuard::map(self.inner.lock(), |inner| &mut inner.state)
    }

    pub fn record(&self, event: Event) {
        self.lock().record(event);
    }

    /// The number of the latest record.
    pub fn recorded(&self) -> u64 {
        self.inner.lock().recorded
    }

    /// Has the writer start at once.
    pub fn hurry(&self) {
        self.inner.lock().is_urgent = true;
        if let Some(disk) = &self.disk {
            disk.has_work.notify_one();
        }
    }

    /// Ends when the system has all that is recorded so far, or the writer has failed to give it.
    pub async fn until_written(&self) {
        if let Some(disk) = &self.disk {
            let recorded = self.recorded();
            self.hurry();
            let _ = disk.written.subscribe().wait_for(|&written| written >= recorded).await;
        }
    }

    pub fn note_gap(&self, cause: &str) {
        let mut store = self.lock();
        store.record(Event::Gap { until: unix_millis() + store.limits.keep });
        tracing::warn!(cause, "the journal may lack some writes, so for keep_keys it can't vouch that a key is new");
    }

    pub fn accept_gap(&self) {
        let mut store = self.lock();
        let (keys, claims) = (store.contents.keys.loss.accept(), store.contents.claims.loss.accept());
        store.record(Event::Forgot { keys, claims });
        store.record(Event::Gap { until: 0 });
    }

    /// Forgets what has had its time, and the doubts that a lowered limit has no room for. Call it every second or so.
    pub fn expire(&self) {
        let (mut store, now) = (self.lock(), unix_millis());
        store.inner.state.expire_keys(now);
        store.drop_surplus_doubts(DROPS_AT_ONCE);
        while let Some(id) = store.contents.doubts.oldest().filter(|id| id.millis() + KEEP_DOUBTS < now) {
            store.record(Event::Resolved { id, at: now, was_made: true });
        }
        let lacks_keys = store.contents.keys.loss.gap_until() > now;
        let lacks_claims = store.contents.claims.loss.gap_until() > now;
        if (lacks_keys || lacks_claims) && self.full_warning.allows(REPEAT_WARNING_AFTER) {
            let memory = if lacks_claims { "refused repeats" } else { "keys" };
            tracing::warn!(
                "the memory of {memory} is full, so it can't vouch that a key is new: raise max_memory or shorten keep_keys"
            );
        }
    }

    /// What it takes now, with room for what it may copy next.
    pub fn memory_used(&self) -> usize {
        let inner = self.inner.lock();
        let is_failing = self.disk.as_ref().is_some_and(Disk::is_failing);
        let being_written = if is_failing { inner.state.limits.unwritten } else { 0 };
        inner.state.bytes() + inner.unwritten.capacity() + being_written + limits::TRANSIENT
    }

    pub async fn close(self: &Arc<Self>) {
        self.until_written().await;
        let (closed, is_closed) = oneshot::channel();
        let _ = self.on_thread("journal-close", |_, disk| {
            disk.close();
            let _ = closed.send(());
        });
        let _ = is_closed.await;
    }
}

impl Locked<'_> {
    pub fn record(&mut self, event: Event) {
        let doubts = self.contents.doubts.bytes();
        self.append(event);
        // Only to make room for this one: `expire` sees to the rest.
        while self.contents.doubts.bytes() > doubts && self.drop_surplus_doubts(1) > 0 {}
    }

    /// Gives how many it dropped.
    fn drop_surplus_doubts(&mut self, most: usize) -> usize {
        for dropped in 0..most {
            let Some(doubt) = self.surplus_doubt() else { return dropped };
            self.append(dropping(&doubt));
            self.store.dropped_doubts.add(1);
        }
        most
    }

    fn append(&mut self, event: Event) {
        let inner = &mut *self.inner;
        if let Some(disk) = &self.store.disk {
            inner.recorded += 1;
            let (length, most) = (inner.unwritten.len(), inner.state.limits.unwritten);
            // What doesn't fit is made up for by a snapshot.
            if length + ROOM_FOR_A_RECORD < most {
                // Doubling would pass the limit.
                if length + ROOM_FOR_A_RECORD > most / 2 {
                    inner.unwritten.reserve_exact(most - length);
                }
                format::encode(&event, &mut inner.unwritten);
            } else {
                disk.lose(inner.recorded);
            }
            if std::mem::take(&mut inner.is_writer_idle) {
                disk.has_work.notify_one();
            }
        }
        if matches!(event, Event::Overridden(_)) {
            self.store.has_new_orders.notify_one();
        }
        inner.state.apply(event);
    }

    pub fn has_gap(&self) -> bool {
        self.key_gap_until().max(self.claim_gap_until()) > unix_millis()
    }
}

impl std::ops::Deref for Locked<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.inner.state
    }
}

/// Logs a doubt that doesn't fit, and gives the event that drops it. It counts as made, so its key stays for `keep_keys`.
fn dropping(doubt: &Doubt) -> Event {
    let Write { id, route, keys, reference, .. } = &*doubt.write;
    let (key_hash, reference) = (keys.first().map(tracing::field::display), reference.as_deref());
    tracing::warn!(%id, route = &**route, key_hash, reference, "too many writes are in doubt, so this one is forgotten");
    Event::Resolved { id: *id, at: unix_millis(), was_made: true }
}

fn random_id() -> Id {
    Id::new(unix_millis(), fastrand::u64(..))
}
