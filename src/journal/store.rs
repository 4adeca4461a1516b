//! This replica's own copy of the journal. One lock covers the state and the queue of records for the disk.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::disk::{Disk, Folder, OpenError, append_record, upgrade};
use super::record::{Doubt, Ending, Event, Grounds, Outcome, Resolution};
use super::state::{KEEP_DOUBTS, Limits, State, TRANSIENT};
use super::write::Write;
use crate::clock::unix_millis;
use crate::key::Id;
use crate::policy::outcome::Cause;
use crate::telemetry::{Count, REPEAT_WARNING_AFTER, Throttle};

/// Each doubt that is forgotten gets a line in the log, which can queue only so many lines at once.
const MOST_FORGOTTEN_AT_ONCE: usize = 1000;
const LOG_PAUSE: Duration = Duration::from_millis(30);
/// No record of a call is as large as this.
const ROOM_FOR_A_RECORD: usize = 8 << 10;

#[derive(Default)]
pub struct Store {
    /// The id stays the same across restarts, if there is a folder.
    pub id: Id,
    pub disk: Option<Arc<Disk>>,
    pub dropped_doubts: Count,
    pub expired_doubts: Count,
    pub has_new_overrides: Notify,
    inner: Mutex<Inner>,
    full_warning: Throttle,
}

#[derive(Default)]
pub struct Inner {
    pub state: State,
    /// These records are waiting for the writer thread.
    pub unwritten: Vec<u8>,
    /// This is the number of the latest record. Each run numbers its records from 1.
    pub recorded: u64,
    /// The writer has stopped looking for records by itself, so the next record must wake it.
    pub is_writer_idle: bool,
}

/// The store while it is locked, so that looking at the state and recording an event are one step.
pub struct LockedStore<'a> {
    store: &'a Store,
    pub inner: MutexGuard<'a, Inner>,
}

impl Store {
    pub fn in_memory(limits: Limits) -> Arc<Self> {
        Self::new(State::new(limits), Id::random(), None)
    }

    /// Creates the journal's folder if it is missing, locks it, and rebuilds the state from its records. Nothing more
    /// is written to it until the writer is started.
    pub fn open(path: &Path, limits: Limits) -> Result<Arc<Self>, OpenError> {
        let mut state = State::new(limits);
        let mut dropped = 0;
        let (folder, gap) = Folder::open(path, Id::random(), |event| {
            for event in upgrade(event, &state) {
                // The folder may have been written with more memory. If not, its next record drops the surplus doubt.
                while !matches!(event, Event::Resolved { .. })
                    && let Some(doubt) = state.surplus_doubt()
                {
                    state.apply(forgetting(&doubt, Outcome::Dropped));
                    dropped += 1;
                    if dropped % MOST_FORGOTTEN_AT_ONCE == 0 {
                        std::thread::sleep(LOG_PAUSE);
                    }
                }
                state.apply(event);
            }
        })?;
        let in_flight: Vec<_> = state.in_flight.values().map(|flight| flight.write.clone()).collect();
        let store = Self::new(state, folder.id, Some(Arc::new(Disk::new(folder, gap.is_some())?)));
        store.dropped_doubts.add(dropped as u64);
        if let Some(cause) = gap {
            store.note_gap(cause);
        }
        if !in_flight.is_empty() {
            let writes = in_flight.len();
            tracing::warn!(writes, "writes were in flight when breakerd died: `breakerd doubts` lists them");
        }
        for write in in_flight {
            store.lock().end_in_doubt(&write, Cause::SidecarDied.into());
        }
        store.expire();
        Ok(store)
    }

    fn new(state: State, id: Id, disk: Option<Arc<Disk>>) -> Arc<Self> {
        Arc::new(Self { id, disk, inner: Mutex::new(Inner { state, ..Inner::default() }), ..Self::default() })
    }

    pub fn lock(&self) -> LockedStore<'_> {
        LockedStore { store: self, inner: self.inner.lock() }
    }

    /// Waits until the operating system has every record so far, or the writer has failed to hand them over.
    pub async fn until_written(&self) {
        let recorded = self.inner.lock().recorded;
        if let Some(disk) = &self.disk {
            disk.until_written(recorded).await;
        }
    }

    pub fn note_gap(&self, cause: &str) {
        let mut store = self.lock();
        store.record(Event::Gap { until: unix_millis() + store.limits.keep });
        tracing::warn!(cause, "the journal may lack some writes, so for keep_keys it can't vouch that a key is new");
    }

    pub fn accept_gap(&self) {
        let mut store = self.lock();
        store.record(Event::Forgot { keys: store.keys.loss.accept(), claims: store.claims.loss.accept() });
        store.record(Event::Gap { until: 0 });
    }

    /// Forgets what has been kept for long enough, and the doubts that a lowered limit has no room for.
    pub fn expire(&self) {
        let now = unix_millis();
        let mut store = self.lock();
        store.inner.state.expire(now);
        for _ in 0..MOST_FORGOTTEN_AT_ONCE {
            if let Some(doubt) = store.doubts.oldest().filter(|doubt| doubt.write.id.millis() + KEEP_DOUBTS < now) {
                store.append(forgetting(&doubt, Outcome::Expired));
                self.expired_doubts.add(1);
            } else if !store.drop_surplus_doubt() {
                break;
            }
        }
        let lacks_claims = store.claims.loss.gap_until() > now;
        if (lacks_claims || store.keys.loss.gap_until() > now) && self.full_warning.allows(REPEAT_WARNING_AFTER) {
            let memory = if lacks_claims { "refused repeats" } else { "keys" };
            tracing::warn!(
                "the memory of {memory} is full, so it can't vouch that a key is new: raise max_memory or shorten keep_keys"
            );
        }
        if store.has_forgotten_made && self.full_warning.allows(REPEAT_WARNING_AFTER) {
            store.inner.state.has_forgotten_made = false;
            tracing::warn!(
                "doubts resolved as made are forgotten early, so a late repeat may be sent: raise max_memory"
            );
        }
    }

    /// Returns the bytes in use, with room for what may be copied next.
    pub fn memory_used(&self) -> usize {
        let store = self.lock();
        let is_failing = self.disk.as_deref().is_some_and(Disk::is_failing);
        let being_written = if is_failing { store.limits.unwritten } else { 0 };
        store.bytes() + store.inner.unwritten.capacity() + being_written + TRANSIENT
    }
}

impl LockedStore<'_> {
    /// Applies an event, and queues it for the disk.
    pub fn record(&mut self, event: Event) {
        let bytes_before = self.doubts.bytes();
        self.append(event);
        self.make_room(bytes_before);
    }

    /// Ends a write that may have been made. Returns its doubt, with the ids of the doubts that were merged into it.
    /// Returns `None` if a repeat has already resolved the write.
    pub fn end_in_doubt(&mut self, write: &Arc<Write>, grounds: Grounds) -> Option<(Doubt, Vec<Id>)> {
        let (id, at, bytes_before) = (write.id, unix_millis(), self.doubts.bytes());
        if self.in_flight.get(&id).is_some_and(|flight| flight.is_resolved) {
            self.append(Event::Ended { id, at, ending: Ending::Answered { status: grounds.status, frees_key: false } });
            return None;
        }
        let mut doubt =
            Doubt { ended_after: at.saturating_sub(id.millis()).max(1), ..Doubt::new(write.clone(), grounds) };
        let merged = self.join_row(&mut doubt, self.store.id);
        // The new doubt comes first, so that a kill between these records loses no attempt.
        self.append(Event::Doubted(doubt.clone()));
        for &id in &merged {
            self.append(Event::Resolved { id, resolution: Resolution::new(Outcome::Merged, at) });
        }
        self.make_room(bytes_before);
        Some((doubt, merged))
    }

    /// Resolves a doubt or a write in flight. Returns the resolved doubt, if there was one.
    pub fn resolve(&mut self, id: Id, resolution: &Resolution) -> Option<Doubt> {
        if self.in_flight.get(&id).is_some_and(|flight| !flight.is_resolved) {
            self.append(Event::FlightResolved { id });
        }
        let (_, mut doubt) = self.doubts.get(id)?;
        doubt.resolutions.push(resolution.clone());
        self.append(Event::Resolved { id, resolution: resolution.clone() });
        Some(doubt)
    }

    /// Drops only as many doubts as a new one needs. [`Store::expire`] drops the rest, at a pace that the log can take.
    fn make_room(&mut self, bytes_before: usize) {
        while self.doubts.bytes() > bytes_before && self.drop_surplus_doubt() {}
    }

    /// Drops the oldest doubt if the doubts don't all fit, and returns whether it did.
    fn drop_surplus_doubt(&mut self) -> bool {
        let Some(doubt) = self.surplus_doubt() else { return false };
        self.append(forgetting(&doubt, Outcome::Dropped));
        self.store.dropped_doubts.add(1);
        true
    }

    fn append(&mut self, event: Event) {
        let inner = &mut *self.inner;
        if let Some(disk) = &self.store.disk {
            inner.recorded += 1;
            let (length, most) = (inner.unwritten.len(), inner.state.limits.unwritten);
            if length + ROOM_FOR_A_RECORD < most {
                // Letting the buffer double would take it past its limit.
                if length + ROOM_FOR_A_RECORD > most / 2 {
                    inner.unwritten.reserve_exact(most - length);
                }
                append_record(&event, &mut inner.unwritten);
            } else {
                // The next snapshot makes up for a record that doesn't fit.
                disk.lose(inner.recorded);
            }
            if std::mem::take(&mut inner.is_writer_idle) {
                disk.wake_writer();
            }
        }
        if matches!(event, Event::Overridden(_)) {
            self.store.has_new_overrides.notify_one();
        }
        inner.state.apply(event);
    }
}

impl std::ops::Deref for LockedStore<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.inner.state
    }
}

/// Logs a doubt that leaves the list unresolved, and returns the event that removes it. Its key stays for `keep_keys`.
fn forgetting(doubt: &Doubt, outcome: Outcome) -> Event {
    let Write { id, route, keys, reference, .. } = &*doubt.write;
    let key_hash = keys.first().map(tracing::field::display);
    let cause = match outcome {
        Outcome::Expired => "a write has been in doubt for 30 days",
        _ => "too many writes are in doubt",
    };
    tracing::warn!(%id, route = &**route, key_hash, reference = reference.as_deref(), "{cause}, so this one is forgotten");
    Event::Resolved { id: *id, resolution: Resolution::new(outcome, unix_millis()) }
}
