//! What a call asks of the journal: to begin a write, to end it, and to look up its keys.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use super::doubt::Grounds;
use super::doubt_log;
use super::gap::Gap;
use super::open::Journal;
use super::record::{Ending, Event};
use super::scope::Scope;
use super::state::{EarlierWrites, KnownWrite, Lookup, OriginalRequest, State, WriteState};
use super::valkey::{CLAIM_WAIT, Confirmation, Fleet, Verdict};
use super::write::{Checks, RequestFacts, Write};
use crate::clock;
use crate::key::KeyHash;
use crate::policy::Moment;
use crate::policy::outcome::WriteOutcome;
use crate::policy::repeat::{KeyRules, Repeat};
use crate::policy::sent_keys::KeyEnding;

/// A claim that Valkey can't decide yet is offered again after this long.
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(50);
/// The last offer leaves this long for its reply, or Valkey would be taken to be away.
const LAST_REPLY_WITHIN: Duration = Duration::from_millis(100);

/// A write that is in flight. Its call must pass it to [`Journal::end`].
pub struct Entry {
    write: Arc<Write>,
    rules: KeyRules,
    /// This has the call's worker, and the number of the record that must be written before the write is sent.
    on_disk: Option<(usize, u64)>,
    in_fleet: Option<Box<Confirmation>>,
    earlier: Option<Box<EarlierWrites>>,
    /// A claim waits for the disk or for Valkey until this moment.
    claim_due: Moment,
}

/// Why the journal won't let a write be sent.
#[derive(Clone, Copy, Debug, derive_more::From)]
pub enum Refusal {
    /// The write may repeat an earlier one.
    #[from]
    Known(Lookup),
    /// There is no room for another claim until some expire.
    MemoryFull,
    /// The claim did not reach the disk in time.
    NotSynced,
    /// The route has had other scopes. The write can begin again once it has [`Checks`] for those.
    NewScopes,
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
        let id = self.next_id();
        Arc::new(Write::new(id, id.millis() as i64 - self.store.clock.steady_at(facts.arrived) as i64, facts))
    }

    /// Describes a request that has no route, so that its keys can be looked up. It must not be passed to `begin`.
    pub fn describe_keys(&self, keys: Vec<KeyHash>) -> Arc<Write> {
        Arc::new(Write { id: self.next_id(), keys, ..Write::default() })
    }

    /// Describes a write again with other checks, after its first entry has ended as not sent.
    pub fn describe_again(&self, write: &Write, checks: Option<Box<Checks>>) -> Arc<Write> {
        Arc::new(Write { id: self.next_id(), checks, ..write.clone() })
    }

    /// Returns the scopes other than `own` in which a route's claims may have been made.
    pub fn other_scopes(&self, route: &str, own: &Scope) -> Vec<Arc<Scope>> {
        let store = self.store.lock();
        store
            .scopes
            .of_route(route)
            .iter()
            .map(|(scope, _)| scope)
            .filter(|scope| scope.text != own.text)
            .cloned()
            .collect()
    }

    /// Records that a write is about to be sent. An error says why it must not be. A claim waits until `latest` at most.
    pub async fn begin(
        &self,
        write: &Arc<Write>,
        rules: KeyRules,
        worker: usize,
        latest: Moment,
    ) -> Result<Entry, Refusal> {
        let fleet = self.fleet.load_full();
        if let Some(fleet) = &fleet
            && let Some(original) = self.ended_original(write, rules)
        {
            Box::pin(fleet.check_again(original)).await;
        }
        let mut store = self.store.lock();
        if let Some(original) = store.originals_of(write, rules).next() {
            return Err(Lookup::Duplicate(original).into());
        }
        let mut claim_due = Moment::ZERO;
        if write.claim.is_some() {
            may_claim(write, &store, fleet.as_deref())?;
            let wait = fleet.as_ref().map_or(CLAIM_WAIT, |fleet| fleet.config.timeout.max(CLAIM_WAIT));
            claim_due = latest.min(clock::now() + wait);
        }
        let earlier = store.earlier_writes(write, Vec::new());
        store.record(Event::Began(write.clone()));
        let on_disk = self.store.disk.is_some().then_some((worker, store.inner.recorded));
        drop(store);
        let in_fleet = fleet.map(|fleet| Box::new(fleet.begin(write, claim_due)));
        Ok(Entry { write: write.clone(), rules, on_disk, in_fleet, earlier, claim_due })
    }

    /// Waits until the write would outlast a kill and the fleet knows of it. With no fleet, a claim also waits until it
    /// would outlast a power cut. An error says why the write must not be sent after all.
    pub async fn until_recorded(&self, entry: &mut Entry) -> Result<(), Refusal> {
        let on_disk = entry.on_disk.take();
        if let Some((worker, record)) = on_disk {
            poll_fn(|context| self.committers[worker].poll_committed(record, context)).await;
        }
        if let Some(confirmation) = entry.in_fleet.take() {
            return Box::pin(self.until_recorded_in_fleet(entry, *confirmation)).await;
        }
        match self.store.disk.as_ref().zip(on_disk).filter(|_| entry.write.claim.is_some()) {
            Some((disk, (_, record))) if !Box::pin(disk.until_synced(record, entry.claim_due)).await => {
                Err(Refusal::NotSynced)
            }
            _ => Ok(()),
        }
    }

    async fn until_recorded_in_fleet(&self, entry: &mut Entry, mut confirmation: Confirmation) -> Result<(), Refusal> {
        let fleet = confirmation.fleet.clone();
        let write = &entry.write;
        let (lookup, elsewhere) = loop {
            match confirmation.verdict().await {
                Verdict::Known(lookup, elsewhere) => break (lookup, elsewhere),
                Verdict::NewScopes => return Err(Refusal::NewScopes),
                Verdict::AskAgain if clock::now() + ASK_AGAIN_AFTER + LAST_REPLY_WITHIN > entry.claim_due => {
                    break (Lookup::Unchecked, Vec::new());
                }
                Verdict::AskAgain => tokio::time::sleep(ASK_AGAIN_AFTER).await,
            }
            // A reload may have replaced the fleet meanwhile.
            confirmation = self.fleet.load_full().unwrap_or_else(|| fleet.clone()).begin(write, entry.claim_due);
        };
        let store = self.store.lock();
        // Valkey's reply may have brought doubts that this replica lacked. Its own later writes were refused for this one.
        let doubt = store.originals_of(write, entry.rules).find(|original| original.state != WriteState::InFlight);
        // A replica of the previous release checks no other scope, so Valkey may have granted two claims for one payment.
        let flight = elsewhere.iter().find(|other| write.claim.is_some() && write.may_duplicate(other));
        let flight = flight.map(|other| KnownWrite::in_flight(other, 0).original);
        if let Some(original) = doubt.or(flight) {
            return Err(Lookup::Duplicate(original).into());
        }
        entry.earlier = store.earlier_writes(write, elsewhere);
        if write.claim.is_some() && lookup != Lookup::New { Err(lookup.into()) } else { Ok(()) }
    }

    /// Records what became of a write, and resolves the earlier writes that its response accounts for.
    ///
    /// In a fleet, the result lets the call wait until the other replicas can see this. `ended` is an uptime.
    pub fn end(
        &self,
        entry: Entry,
        outcome: WriteOutcome,
        request_id: Option<Arc<str>>,
        ended: Duration,
    ) -> Option<Confirmation> {
        let at = self.store.clock.steady_at(ended);
        let fleet = self.fleet.load();
        let write = &entry.write;
        let mut store = self.store.lock();
        let is_awaited = outcome.frees_key() && store.in_flight.get(&write.id).is_some_and(|flight| flight.is_awaited);
        let confirmation = match outcome {
            WriteOutcome::NotSent => {
                store.record(Event::Ended { id: write.id, at, ending: Ending::NotSent });
                drop(store);
                fleet.as_ref().map(|fleet| fleet.end_not_sent(write))
            }
            WriteOutcome::InDoubt { cause, status, .. } => {
                let merged = store.end_in_doubt(write, Grounds { cause, status, upstream_request_id: request_id });
                drop(store);
                // The call itself warns of a write whose caller didn't hear how it ended.
                if !outcome.is_unheard() {
                    doubt_log::made(&merged.doubt);
                }
                fleet.as_ref().map(|fleet| fleet.end_in_doubt(&merged))
            }
            WriteOutcome::Answered { status, frees_key, .. } => {
                let mut changes = Vec::new();
                if entry.earlier.is_some() || store.doubts.len() > 0 {
                    let repeat = Repeat { identity: write.identity(), outcome, rules: entry.rules };
                    changes = store.apply_repeat(write, repeat, entry.earlier.as_deref());
                }
                let ending = Ending::Answered { status: Some(status), frees_key };
                store.record(Event::Ended { id: write.id, at, ending });
                drop(store);
                fleet.as_ref().map(|fleet| {
                    changes.iter().for_each(|change| fleet.tell(change));
                    fleet.end_answered(write, Some(status), frees_key)
                })
            }
        };
        if is_awaited
            && let Some(merged) = self.store.list_awaited(write)
            && let Some(fleet) = &*fleet
        {
            return Some(fleet.end_in_doubt(&merged));
        }
        confirmation
    }

    /// Remembers the keys of a read that is about to be sent.
    pub fn note_read_sent(&self, read: &Write) {
        let at = self.store.clock.steady();
        let hashes = read.keys.iter().map(|key| key.0);
        let mark = hashes.clone().next().and_then(|hash| KeyEnding::Unanswered.mark(hash));
        self.store.lock().record(Event::keys(at, read.keep.promised, hashes.chain(mark)));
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
        if lookup != Lookup::New || !store.has_had_gap() {
            return lookup;
        }
        let now = self.store.clock.now();
        let claim_gaps = write.claim.map(|_| store.claim_gaps(now)).unwrap_or_default();
        let has_gap = could_hide(store.key_gaps(now), write, &store) || could_hide(claim_gaps, write, &store);
        if has_gap { Lookup::Unchecked } else { Lookup::New }
    }

    async fn look_up_in_fleet(&self, write: &Write, rules: KeyRules, fleet: Arc<Fleet>) -> Lookup {
        if let Some(original) = self.ended_original(write, rules) {
            fleet.check_again(original).await;
        }
        let here = self.store.lock().look_up(write, rules);
        // Valkey can add something only if this replica knows nothing, or if another replica may hold the claim.
        let is_sent = matches!(here, Lookup::SentBefore | Lookup::SentUnanswered);
        if matches!(here, Lookup::Duplicate(_)) || is_sent && write.claim.is_none() {
            return here;
        }
        match (fleet.look_up(write).await, self.store.lock().look_up(write, rules)) {
            (duplicate @ Lookup::Duplicate(_), _) | (_, duplicate @ Lookup::Duplicate(_)) => duplicate,
            (lookup, Lookup::New) | (_, lookup) => lookup,
        }
    }

    /// Returns an ended write that forbids this one. In a fleet, another replica may have freed its key just now.
    fn ended_original(&self, write: &Write, rules: KeyRules) -> Option<OriginalRequest> {
        self.store.lock().originals_of(write, rules).find(|original| original.state != WriteState::InFlight)
    }
}

/// Checks what can be known before a claim is recorded. In a fleet, Valkey decides the rest.
fn may_claim(write: &Write, state: &State, fleet: Option<&Fleet>) -> Result<(), Refusal> {
    let now = state.clock.now();
    match fleet {
        Some(fleet) if fleet.is_away() => Err(Lookup::Unchecked.into()),
        None if could_hide(state.claim_gaps(now), write, state) => Err(Lookup::Unchecked.into()),
        None if state.claims_full_until(now.steady).is_some() => Err(Refusal::MemoryFull),
        _ => Ok(()),
    }
}

/// Returns whether an earlier write with this one's key could be missing because of these gaps.
fn could_hide(gaps: [Gap; 2], write: &Write, state: &State) -> bool {
    let (keep, now) = (write.keep.or(state.limits.longest_keep()).wanted, state.clock.steady());
    gaps.into_iter().any(|gap| gap.could_hide(keep, write.key_age(), now))
}
