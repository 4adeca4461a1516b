//! What a call asks of the journal: to begin a write, to end it, and to look up its keys.

use std::future::poll_fn;
use std::sync::Arc;

use super::open::Journal;
use super::record::{Ending, Event, Grounds, Outcome, Resolution};
use super::state::{EarlierWrites, KnownWrite, Lookup, WriteState};
use super::valkey::{Confirmation, Fleet};
use super::write::{RequestFacts, Write};
use crate::clock::unix_millis;
use crate::key::KeyHash;
use crate::policy::outcome::WriteOutcome;
use crate::policy::repeat::{KeyRules, Repeat};

/// A write that is in flight. Its call must pass it to [`Journal::end`].
pub struct Entry {
    write: Arc<Write>,
    rules: KeyRules,
    /// This has the call's worker, and the number of the record that must be written before the write is sent.
    on_disk: Option<(usize, u64)>,
    in_fleet: Option<Box<Confirmation>>,
    earlier: Option<Box<EarlierWrites>>,
}

impl Entry {
    /// Returns whether the call has to await [`Journal::until_recorded`] before it sends the write.
    pub fn must_wait(&self) -> bool {
        self.on_disk.is_some() || self.in_fleet.is_some()
    }
}

impl Journal {
    /// Gives a request its id, and reduces it to what the journal may keep.
    pub fn describe(&self, facts: RequestFacts<'_>) -> Arc<Write> {
        Arc::new(Write::new(self.next_id(), facts))
    }

    /// Describes a request that has no route, so that its keys can be looked up. It must not be passed to `begin`.
    pub fn describe_keys(&self, keys: Vec<KeyHash>) -> Arc<Write> {
        Arc::new(Write { id: self.next_id(), keys, ..Write::default() })
    }

    /// Records that a write is about to be sent. An error says why it must not be.
    pub async fn begin(&self, write: &Arc<Write>, rules: KeyRules, worker: usize) -> Result<Entry, Lookup> {
        let fleet = self.fleet.load_full();
        if let Some(fleet) = fleet.as_ref().filter(|_| self.is_forbidden_by_doubt(write, rules)) {
            Box::pin(fleet.refresh()).await;
        }
        let mut store = self.store.lock();
        if let Some(original) = store.originals_of(write, rules).next() {
            return Err(Lookup::Duplicate(original));
        }
        let has_gap =
            || fleet.as_ref().map_or_else(|| store.claim_gap_until() > unix_millis(), |fleet| !fleet.is_usable());
        if write.claim.is_some() && has_gap() {
            return Err(Lookup::Unchecked);
        }
        let earlier = store.earlier_writes(write, Vec::new());
        store.record(Event::Began(write.clone()));
        let on_disk = self.store.disk.is_some().then_some((worker, store.inner.recorded));
        drop(store);
        let in_fleet = fleet.map(|fleet| Box::new(fleet.begin(write)));
        Ok(Entry { write: write.clone(), rules, on_disk, in_fleet, earlier })
    }

    /// Waits until the write would outlast a kill and the fleet knows of it. An error says why it must not be sent after all.
    pub async fn until_recorded(&self, entry: &mut Entry) -> Result<(), Lookup> {
        if let Some((worker, record)) = entry.on_disk.take() {
            poll_fn(|context| self.committers[worker].poll_committed(record, context)).await;
        }
        if let Some(confirmation) = entry.in_fleet.take() {
            return Box::pin(self.until_recorded_in_fleet(entry, *confirmation)).await;
        }
        let may_be_forgotten = || self.store.disk.as_ref().is_some_and(|disk| !disk.is_accountable());
        if entry.write.claim.is_some() && may_be_forgotten() { Err(Lookup::Unchecked) } else { Ok(()) }
    }

    async fn until_recorded_in_fleet(&self, entry: &mut Entry, confirmation: Confirmation) -> Result<(), Lookup> {
        let (lookup, elsewhere) = confirmation.lookup().await;
        let (write, store) = (&entry.write, self.store.lock());
        // Valkey's reply may have brought doubts that this replica lacked. Its own later writes were refused for this one.
        let doubt = store.originals_of(write, entry.rules).find(|original| original.state != WriteState::InFlight);
        // A replica with another configuration makes another claim for the same payment, so Valkey has granted both.
        let flight = elsewhere.iter().find(|other| write.claim.is_some() && write.may_duplicate(other));
        let flight = flight.map(|other| KnownWrite::in_flight(other, 0).original);
        if let Some(original) = doubt.or(flight) {
            return Err(Lookup::Duplicate(original));
        }
        entry.earlier = store.earlier_writes(write, elsewhere);
        if write.claim.is_some() && lookup != Lookup::New { Err(lookup) } else { Ok(()) }
    }

    /// Records what became of a write, and resolves the earlier writes that its response accounts for.
    ///
    /// In a fleet, the result lets the call wait until the other replicas can see this.
    pub fn end(&self, entry: Entry, outcome: WriteOutcome, request_id: Option<Arc<str>>) -> Option<Confirmation> {
        let fleet = self.fleet.load();
        let write = &entry.write;
        let (status, frees_key) = match outcome {
            WriteOutcome::NotSent => {
                self.store.lock().record(Event::Ended { id: write.id, at: unix_millis(), ending: Ending::NotSent });
                return fleet.as_ref().map(|fleet| fleet.end_not_sent(write));
            }
            WriteOutcome::InDoubt { cause, status, .. } => {
                let grounds = Grounds { cause, status, upstream_request_id: request_id };
                let doubt = self.store.lock().end_in_doubt(write, grounds);
                return fleet.as_ref().map(|fleet| match doubt {
                    Some((doubt, merged)) => fleet.end_in_doubt(&doubt, &merged),
                    None => fleet.end_answered(write, status, false),
                });
            }
            WriteOutcome::Answered { status, frees_key, .. } => (status, frees_key),
        };
        let at = unix_millis();
        if let Some(earlier) = &entry.earlier {
            let result = if frees_key || status >= 400 { Outcome::Declined } else { Outcome::Made };
            let resolution = Resolution { by: Some("repeat".into()), ..Resolution::new(result, at) };
            let repeat = Repeat { identity: write.identity(), outcome, rules: entry.rules };
            let mut store = self.store.lock();
            let ids = store.resolved_by(write, repeat, earlier);
            let mut resolved: Vec<_> = ids.into_iter().map(|id| (id, store.resolve(id, &resolution))).collect();
            // Valkey hears of this replica's own writes in flight when they end.
            resolved.retain(|(id, _)| !store.in_flight.contains_key(id));
            drop(store);
            for (fleet, (id, doubt)) in fleet.iter().cycle().zip(resolved) {
                fleet.resolve_by_repeat(id, result, doubt.as_ref());
            }
        }
        let ending = Ending::Answered { status: Some(status), frees_key };
        self.store.lock().record(Event::Ended { id: write.id, at, ending });
        fleet.as_ref().map(|fleet| fleet.end_answered(write, Some(status), frees_key))
    }

    /// Remembers the keys of a read that is about to be sent.
    pub fn note_read_sent(&self, read: &Write) {
        self.store.lock().record(Event::keys(read.id.millis(), read.keys.iter().map(|key| key.0)));
    }

    /// Returns what this replica knows of the keys of a read that is about to be refused.
    pub fn look_up_read(&self, read: &Write) -> Lookup {
        self.store.lock().look_up(read, KeyRules::default())
    }

    /// Returns what is known of the keys of a write that is about to be refused.
    pub async fn look_up(&self, write: &Write, rules: KeyRules) -> Lookup {
        if write.keys.is_empty() {
            return Lookup::New;
        }
        if let Some(fleet) = self.fleet.load_full() {
            return Box::pin(self.look_up_in_fleet(write, rules, fleet)).await;
        }
        let store = self.store.lock();
        let lookup = store.look_up(write, rules);
        if lookup == Lookup::New && store.key_gap_until() > unix_millis() { Lookup::Unchecked } else { lookup }
    }

    async fn look_up_in_fleet(&self, write: &Write, rules: KeyRules, fleet: Arc<Fleet>) -> Lookup {
        if self.is_forbidden_by_doubt(write, rules) {
            fleet.refresh().await;
        }
        let here = self.store.lock().look_up(write, rules);
        // Valkey can add something only if this replica knows nothing, or if another replica may hold the claim.
        if matches!(here, Lookup::Duplicate(_)) || here == Lookup::SentBefore && write.claim.is_none() {
            return here;
        }
        match (fleet.look_up(write).await, self.store.lock().look_up(write, rules)) {
            (duplicate @ Lookup::Duplicate(_), _) | (_, duplicate @ Lookup::Duplicate(_)) => duplicate,
            (lookup, Lookup::New) | (_, lookup) => lookup,
        }
    }

    /// Returns whether a doubt forbids this write. In a fleet, another replica may have resolved that doubt just now.
    fn is_forbidden_by_doubt(&self, write: &Write, rules: KeyRules) -> bool {
        self.store.lock().originals_of(write, rules).any(|original| original.state == WriteState::InDoubt)
    }
}
