//! The thread that talks to Valkey. It sends the outbox in batches, each one run of the script, and takes in the replies.

use std::collections::{HashSet, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use redis::{Cmd, ErrorKind, RedisError, Script};
use serde_json::json;

use super::connection::Connection;
use super::fleet::Fleet;
use super::outbox::Operation;
use super::restore::Restore;
use crate::clock::{self, Timer};
use crate::journal::state::{Doubts, KEEP_DOUBTS, MOST_DOUBTS};
use crate::key::Id;
use crate::policy::Moment;
use crate::telemetry::{REPEAT_WARNING_AFTER, Throttle};
use crate::threads::spawn_vital;

const HEARTBEAT: Duration = Duration::from_millis(250);
const RECONNECT_AFTER: Duration = Duration::from_millis(100);
const OPERATIONS_PER_BATCH: usize = 128;
/// Several batches may be on their way at once, so that a call waits only for its own round trip.
const MOST_BATCHES: usize = 32;
/// Fewer are sent while there are doubts to read, because each reply then brings a whole page of them.
const BATCHES_WHILE_READING: usize = 2;

const SOURCE: &str = include_str!("batch.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// The script's reply. `take_in` names its parts.
type Reply = (String, u64, u64, u64, u64, bool, bool, Vec<String>, Vec<(String, String)>, Vec<String>, Vec<String>);

struct SentBatch {
    at: Moment,
    operations: Vec<Operation>,
}

/// Starts the fleet's own thread, so that neither a busy worker nor a reload makes this replica look disconnected.
///
/// `run` is a new id, by which Valkey tells this thread's batches from an earlier thread's.
pub fn start_fleet(fleet: Arc<Fleet>, run: Id) -> std::io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let work = move || {
        runtime.block_on(async {
            tokio::select! {
                () = BatchSender { run, ..BatchSender::default() }.run(&fleet) => {}
                () = fleet.stop.notified() => {}
            }
        });
        runtime.shutdown_background();
    };
    spawn_vital("fleet", work).map(drop)
}

#[derive(Default)]
struct BatchSender {
    run: Id,
    batches_sent: u64,
    unanswered: VecDeque<SentBatch>,
    /// Valkey's epoch changes whenever it may have lost data. This is the latest one seen.
    seen_epoch: String,
    /// In this epoch, Valkey has been given all that this replica knows.
    restored_epoch: String,
    restore: Option<Restore>,
    /// The changes to the doubts have been read up to this number.
    cursor: u64,
    /// The members and the overrides were last read at this version.
    version: u64,
    has_all_doubts: bool,
    connected_since: Option<Moment>,
    next_heartbeat: Moment,
    /// This has Valkey's time in its latest reply, and the moment when that reply came.
    valkey_time: (u64, Moment),
    /// These writes in flight were given their claims.
    granted: HashSet<Id>,
    /// These two flags start afresh with each connection.
    has_sent_script: bool,
    has_sent_clean_exit: bool,
    loss_warning: Throttle,
}

impl BatchSender {
    async fn run(mut self, fleet: &Fleet) {
        // A reload may have replaced the fleet while writes were in flight.
        self.granted = fleet.store.lock().in_flight.keys().copied().collect();
        let warning = Throttle::new();
        loop {
            let cause = match Connection::open(&fleet.config).await {
                Ok(connection) => self.use_connection(fleet, connection).await,
                Err(error) => error,
            };
            self.note_disconnected(fleet);
            fleet.outbox.lock().put_back(self.unanswered.drain(..).flat_map(|sent| sent.operations).collect());
            fleet.health.send_modify(|health| health.error = Some(cause.to_string()));
            if warning.allows(REPEAT_WARNING_AFTER) {
                tracing::warn!(%cause, "the fleet's Valkey can't be used, so this replica works alone");
            }
            tokio::time::sleep(RECONNECT_AFTER).await;
        }
    }

    /// Sends batches until the connection fails, and returns why it did.
    async fn use_connection(&mut self, fleet: &Fleet, connection: Connection) -> RedisError {
        let (mut replies, mut timer) = (FuturesOrdered::new(), Timer::at(Moment::ZERO));
        // The first batch goes alone, because it loads the script.
        let mut most_batches = 1;
        self.next_heartbeat = Moment::ZERO;
        (self.has_sent_script, self.has_sent_clean_exit) = (false, false);
        loop {
            // Any batch after the clean exit would join the fleet again.
            while self.unanswered.len() < most_batches
                && !self.has_sent_clean_exit
                && fleet.outbox.lock().may_send_more()
                && let Some(operations) = self.next_operations(fleet)
            {
                replies.push_back(connection.clone().run::<Reply>(self.begin_batch(fleet, operations)));
            }
            let due = match self.unanswered.front() {
                Some(oldest) if self.connected_since.is_some() => oldest.at + fleet.config.timeout,
                Some(oldest) => oldest.at + 20 * fleet.config.timeout.max(RECONNECT_AFTER),
                None if self.has_sent_clean_exit => return std::future::pending().await,
                None => self.next_heartbeat,
            };
            timer.reset(due);
            tokio::select! {
                biased;
                Some(reply) = replies.next() => match reply {
                    Ok(reply) => self.take_in(fleet, reply),
                    Err(error) => return error,
                },
                () = fleet.has_work.notified() => continue,
                () = std::future::poll_fn(|context| timer.poll(context)) => match self.unanswered.front() {
                    Some(_) if self.connected_since.is_some() => self.note_disconnected(fleet),
                    Some(_) => return (ErrorKind::Io, "it has stopped answering").into(),
                    None => {}
                },
            }
            most_batches = match self.connected_since {
                Some(_) if self.has_all_doubts => MOST_BATCHES,
                Some(_) => BATCHES_WHILE_READING,
                None => 1,
            };
        }
    }

    fn next_operations(&mut self, fleet: &Fleet) -> Option<Vec<Operation>> {
        let (mut outbox, now) = (fleet.outbox.lock(), clock::now());
        if std::mem::take(&mut outbox.has_overflowed) {
            (self.seen_epoch, self.restored_epoch, self.restore) = Default::default();
        }
        let is_restoring =
            self.unanswered.iter().flat_map(|sent| &sent.operations).any(|sent| sent.name.starts_with("restore"));
        if let Some(restore) = self.restore.as_mut().filter(|_| !is_restoring && outbox.len() < OPERATIONS_PER_BATCH)
            && restore.step(&fleet.store, &mut outbox)
        {
            self.restored_epoch = std::mem::take(&mut restore.epoch);
            self.restore = None;
        }
        let mut operations = outbox.take(OPERATIONS_PER_BATCH);
        // Gossip comes as often as the heartbeat, so the two share a batch.
        let early =
            if operations.iter().any(|operation| operation.name == "gossip") { HEARTBEAT / 2 } else { Duration::ZERO };
        if now + early >= self.next_heartbeat {
            self.next_heartbeat = now + HEARTBEAT + HEARTBEAT / 8;
            let in_flight = &fleet.store.lock().in_flight;
            self.granted.retain(|id| in_flight.contains_key(id));
            operations.insert(0, Operation::heartbeat());
        }
        outbox.note_sent(&operations);
        (!operations.is_empty()).then_some(operations)
    }

    /// Notes that these operations await a reply, and returns the command that runs the script on them.
    fn begin_batch(&mut self, fleet: &Fleet, operations: Vec<Operation>) -> Cmd {
        let now = clock::now();
        // A call that gave up waiting has gone ahead without Valkey.
        if !fleet.is_usable() {
            self.connected_since = None;
        }
        let (limits, has_history) = {
            let state = fleet.store.lock();
            (state.limits, !state.keys.is_empty() || state.in_flight.len() + state.doubts.len() > 0)
        };
        // Valkey forgets a doubt only after this replica has read it, so that the doubt is counted and logged here.
        let most_open = if self.has_all_doubts { Doubts::capacity(limits.doubts) } else { MOST_DOUBTS };
        self.batches_sent += 1;
        self.has_sent_clean_exit |= operations.iter().any(|operation| operation.name == "clean_exit");
        let valkey_now = self.valkey_time.0 + now.saturating_sub(self.valkey_time.1).as_millis() as u64;
        let sender = json!({
            "id": fleet.store.id, "name": fleet.replica, "run": self.run, "number": self.batches_sent,
            "keep": limits.keep, "keep_doubts": KEEP_DOUBTS, "most_open": most_open, "most_closed": MOST_DOUBTS,
            "has_history": has_history, "has_all_doubts": self.has_all_doubts,
            "epoch": self.restored_epoch, "seen_epoch": self.seen_epoch, "cursor": self.cursor, "version": self.version,
            "is_connected": self.connected_since.is_some(), "sent_at": valkey_now,
            "has_worked_alone": operations.iter().any(|operation| operation.name == "begin"),
            "connected_for": self.connected_since.map_or(0, |since| now.saturating_sub(since).as_millis() as u64),
            "needs_proof": operations.iter().any(|operation| operation.needs_proof),
        });
        // SCRIPT LOAD would go to every node of a Cluster, and fail while any is down.
        let (command, code) = if self.has_sent_script { ("EVALSHA", SCRIPT.get_hash()) } else { ("EVAL", SOURCE) };
        self.has_sent_script = true;
        let mut script = redis::cmd(command);
        script.arg(code).arg(1).arg(format!("breakerd:{{{}}}:meta", fleet.config.name)).arg(sender.to_string());
        for operation in &operations {
            script.arg(operation.name).arg(&operation.json);
        }
        self.unanswered.push_back(SentBatch { at: now, operations });
        script
    }

    fn take_in(&mut self, fleet: &Fleet, reply: Reply) {
        let (epoch, time, complete_until, version, cursor, has_more, is_warm, results, changes, members, overrides) =
            reply;
        let now = clock::now();
        let Some(sent) = self.unanswered.pop_front() else { return };
        fleet.outbox.lock().note_answered(&sent.operations);
        self.valkey_time = (time, now);
        self.has_all_doubts = !has_more;
        if epoch != self.seen_epoch {
            if !self.seen_epoch.is_empty() && self.loss_warning.allows(REPEAT_WARNING_AFTER) {
                tracing::warn!("the fleet's Valkey may have lost data, so this replica gives it what it knows");
            }
            self.restore = Some(Restore::begin(fleet, epoch.clone(), complete_until, &self.granted));
            (self.seen_epoch, self.cursor) = (epoch, 0);
        }
        self.cursor = self.cursor.max(cursor);
        fleet.mirror_doubts(changes);
        // The old roster is kept until Valkey has been told who was in the fleet before its loss.
        let is_restored = self.restored_epoch == self.seen_epoch && self.restore.is_none();
        if !members.is_empty() {
            fleet.mirror_overrides(&overrides);
            // The fleet drops the status of a replica that it takes for gone.
            fleet.outbox.lock().is_status_due |= is_restored;
            if is_restored {
                fleet.mirror_members(&self.seen_epoch, &members);
                self.version = version;
            }
        }

        let is_quick = now.saturating_sub(sent.at) < fleet.config.timeout;
        if self.connected_since.is_none() && is_quick && fleet.outbox.lock().len() < OPERATIONS_PER_BATCH {
            fleet.is_usable.store(true, Relaxed);
            self.connected_since = Some(now);
            self.next_heartbeat = now;
        }
        if has_more {
            self.next_heartbeat = now;
        }
        for (operation, mut result) in sent.operations.into_iter().zip(results) {
            // Keys in doubt are kept by each replica, so one that hasn't read them all can't tell that a key is new.
            if has_more && operation.needs_proof && result.starts_with("new") {
                result = "unchecked".to_owned();
            }
            self.granted.extend(operation.claimant.filter(|_| result.starts_with("new")));
            if operation.name == "heartbeat" {
                let is_steady = self.connected_since.is_some_and(|since| now >= since + 2 * HEARTBEAT);
                report(fleet, is_steady && is_warm && is_restored && !has_more, result == "new");
            }
            if operation.name == "resolve" && !result.is_empty() {
                tracing::error!(
                    verdict = operation.json,
                    stands = result,
                    "a doubt had been resolved the other way on another replica: check that payment with the gateway"
                );
            }
            if let Some(reply) = operation.reply {
                let _ = reply.send(result);
            }
        }
    }

    fn note_disconnected(&mut self, fleet: &Fleet) {
        fleet.is_usable.store(false, Relaxed);
        self.connected_since = None;
        report(fleet, false, false);
    }
}

/// Updates the health that operators see, and logs when this replica connects or disconnects.
fn report(fleet: &Fleet, is_connected: bool, has_every_key: bool) {
    fleet.health.send_if_modified(|health| {
        match (health.is_connected, is_connected) {
            (false, true) => tracing::info!(fleet = fleet.config.name, "connected to the fleet"),
            (true, false) => tracing::warn!(fleet = fleet.config.name, "out of touch with the fleet"),
            _ => {}
        }
        health.error = health.error.take().filter(|_| !is_connected);
        health.has_every_key = has_every_key;
        std::mem::replace(&mut health.is_connected, is_connected) != is_connected
    });
}
