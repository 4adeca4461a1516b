//! The one interface that a call and an operator see: enter a write, end it, look one up. Behind it is always this
//! replica's store, and the fleet where there is one.

mod commit;
mod controls;
mod driver;
mod open;
mod store;
mod valkey;

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use commit::Committer;
pub use controls::Reach;
pub use driver::{Driver, Running};
use hyper::{HeaderMap, Method};
use percent_encoding::percent_decode_str;
pub use store::{Capacity, Disk, Doubt, Event, Grounds, Lookup, OriginalRequest, Override, Store, Write, WriteState};
use tokio::sync::oneshot;
pub use valkey::{Confirmation, Fleet, Replica, RouteStatus, Status, Values};

use crate::clock::unix_millis;
use crate::journal::store::Ending;
use crate::key::{Claim, KeyHash, TraceId};
use crate::policy::outcome::{Finality, WriteOutcome};

/// What a call tells the journal about its request.
pub struct RequestFacts<'a> {
    /// The route's name, which is empty if no route matched.
    pub route: &'a Arc<str>,
    pub upstream: KeyHash,
    pub replica: &'a Arc<str>,
    pub method: &'a Method,
    pub method_name: &'static str,
    /// The path, as the caller sent it.
    pub path: &'a str,
    /// The journal reads only `Authorization` and `X-API-Key`.
    pub headers: &'a HeaderMap,
    /// The first key stands for the payment.
    pub keys: Vec<KeyHash>,
    /// The first key in clear. Only a write under `repeats = "refuse"` has this.
    pub claimed_key: Option<&'a [u8]>,
    pub reference: Option<Arc<str>>,
    /// The tenant as it is shown, which may be dropped or shortened.
    pub tenant: Option<Arc<str>>,
    /// The tenant as the caller sent it. It is hashed, and never stored.
    pub whole_tenant: Option<&'a str>,
    pub trace_id: Option<TraceId>,
}

/// What the configuration says about how the gateway treats idempotency keys.
#[derive(Clone, Copy, Debug, Default)]
pub struct KeyRules {
    /// The upstream's `key_lifetime`.
    pub lifetime: Option<Duration>,
    /// Whether the route has `resend_writes_with_header`.
    pub resends: bool,
}

pub struct Journal {
    pub store: Arc<Store>,
    pub fleet: ArcSwapOption<Fleet>,
    /// Why it is only in memory, if nobody asked for that.
    pub fallback: Option<String>,
    /// One for each worker, if there is a disk.
    committers: OnceLock<Box<[Committer]>>,
}

/// A write that is in flight. Its call must pass it to [`Journal::end`].
pub struct Entry {
    write: Arc<Write>,
    on_disk: Option<oneshot::Receiver<()>>,
    in_fleet: Option<Confirmation>,
}

impl Journal {
    /// Gives the request an id, and reduces it to what the journal may keep.
    pub fn describe(&self, facts: RequestFacts<'_>) -> Arc<Write> {
        let claim = facts.claimed_key.map(|key| {
            let segments = facts.path.split('/').filter(|segment| !segment.is_empty());
            let segments: Vec<Cow<'_, [u8]>> = segments.map(|segment| percent_decode_str(segment).into()).collect();
            let (upstream, tenant) = (facts.upstream.0.to_be_bytes(), facts.whole_tenant.unwrap_or_default());
            let parts = [&upstream, key, tenant.as_bytes(), facts.method.as_str().as_bytes()];
            Claim::of(parts.into_iter().chain(segments.iter().map(|segment| &**segment)))
        });
        Arc::new(Write {
            id: self.store.next_id(),
            route: facts.route.clone(),
            upstream: facts.upstream,
            replica: facts.replica.clone(),
            method: facts.method_name.into(),
            keys: facts.keys,
            claim,
            reference: facts.reference,
            tenant: facts.tenant,
            trace_id: facts.trace_id,
        })
    }

    /// Records that the write is about to be sent. An error says why it must not be.
    pub async fn begin(&self, write: &Arc<Write>, _: KeyRules, worker: usize) -> Result<Entry, Lookup> {
        let fleet = self.fleet.load_full();
        if write.claim.is_some() {
            Box::pin(self.refresh_doubt(write)).await;
        }
        let mut store = self.store.lock();
        if write.claim.is_some() {
            if let Some(first) = store.first_with_claim(write) {
                return Err(Lookup::Duplicate(first));
            }
            if fleet.as_ref().map_or_else(|| store.claim_gap_until() > unix_millis(), |fleet| !fleet.is_usable()) {
                return Err(Lookup::Unchecked);
            }
        }
        store.record(Event::Began(write.clone()));
        drop(store);
        let on_disk = self.committers.get().map(|committers| committers[worker].commit());
        let in_fleet = fleet.map(|fleet| fleet.begin(write));
        Ok(Entry { write: write.clone(), on_disk, in_fleet })
    }

    /// Remembers the keys of a read that is about to be sent.
    pub fn note_read_sent(&self, read: &Write) {
        self.store.record(Event::keys(read.id.millis(), read.keys.iter().map(|key| key.0)));
    }

    /// Returns what this replica knows of the keys of a read that is about to be refused.
    pub fn look_up_read(&self, read: &Write) -> Lookup {
        self.store.state().look_up(read)
    }

    /// Returns what is known of the keys of a write that is about to be refused.
    pub async fn look_up(&self, write: &Write, _: KeyRules) -> Lookup {
        if write.keys.is_empty() {
            return Lookup::New;
        }
        let Some(fleet) = self.fleet.load_full() else {
            let store = self.store.lock();
            let known = store.look_up(write);
            return if known == Lookup::New && store.key_gap_until() > unix_millis() {
                Lookup::Unchecked
            } else {
                known
            };
        };
        let in_fleet = async {
            self.refresh_doubt(write).await;
            let known = self.store.state().look_up(write);
            // Valkey can add to that only if this replica knows nothing, or another may hold the claim.
            if matches!(known, Lookup::Duplicate(_)) || known == Lookup::SentBefore && write.claim.is_none() {
                return known;
            }
            match (fleet.look_up(write).await, self.store.state().look_up(write)) {
                (duplicate @ Lookup::Duplicate(_), _) | (_, duplicate @ Lookup::Duplicate(_)) => duplicate,
                (known, Lookup::New) | (_, known) => known,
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
            || self.store.state().first_with_claim(write).is_some_and(|first| first.state == WriteState::InDoubt);
        if let Some(fleet) = self.fleet.load_full().filter(|_| is_in_doubt()) {
            fleet.refresh().await;
        }
    }
}

impl Entry {
    /// Returns whether the call has to await [`Journal::until_recorded`] before it sends the write.
    pub fn must_wait(&self) -> bool {
        self.on_disk.is_some() || self.in_fleet.is_some()
    }
}

impl Journal {
    /// Waits until the write would outlast a kill. An error says why it must not be sent after all.
    pub async fn until_recorded(&self, entry: &mut Entry) -> Result<(), Lookup> {
        if let Some(on_disk) = entry.on_disk.take() {
            let _ = on_disk.await;
        }
        let claimed = match entry.in_fleet.take() {
            Some(asked) => Box::pin(asked.known()).await,
            None if self.store.disk.as_ref().is_none_or(|disk| disk.is_accountable()) => Lookup::New,
            None => Lookup::Unchecked,
        };
        if entry.write.claim.is_none() {
            return Ok(());
        }
        // Valkey's reply may have brought an old doubt with the same claim.
        match self.store.state().first_with_claim(&entry.write).filter(|first| first.state == WriteState::InDoubt) {
            Some(first) => Err(Lookup::Duplicate(first)),
            None if claimed == Lookup::New => Ok(()),
            None => Err(claimed),
        }
    }

    /// Records what became of the write. In a fleet, the result tells when the other replicas can see that.
    pub fn end(
        &self,
        entry: Entry,
        outcome: WriteOutcome,
        upstream_request_id: Option<Arc<str>>,
    ) -> Option<Confirmation> {
        let ending = match outcome {
            WriteOutcome::NotSent => Ending::NotSent,
            WriteOutcome::InDoubt { cause, status, .. } => {
                Ending::InDoubt(Grounds { cause, status, upstream_request_id })
            }
            WriteOutcome::Answered { status, frees_key, finality } => {
                // Format 1 tells by the status alone whether the key is free.
                let status = match status {
                    401 | 403 | 429 if !frees_key => 200,
                    _ if frees_key => 429,
                    status => status,
                };
                Ending::Answered { status, is_final: finality != Finality::NotFinal }
            }
        };
        let for_fleet = self.fleet.load().as_ref().map(|fleet| (fleet.clone(), ending.clone()));
        self.store.record(Event::Ended { id: entry.write.id, at: unix_millis(), ending });
        for_fleet.map(|(fleet, ending)| fleet.end(entry.write, ending))
    }
}
