//! The thread that talks to Valkey: it sends the outbox in exchanges, and takes in what each brings back.

use std::collections::{HashSet, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use redis::{ErrorKind, RedisError, RedisResult, Script};
use serde_json::json;

use super::Fleet;
use super::connect::Connection;
use super::outbox::Operation;
use super::restore::Restore;
use crate::clock::{self, Timer};
use crate::journal::store::{Doubts, KEEP_DOUBTS, MOST_DOUBTS};
use crate::key::Id;
use crate::policy::Moment;
use crate::telemetry::{REPEAT_WARNING_AFTER, Throttle};

const HEARTBEAT: Duration = Duration::from_millis(250);
const RECONNECT_AFTER: Duration = Duration::from_millis(100);
const OPERATIONS_AN_EXCHANGE: usize = 128;
/// Several, so that a call waits for one round trip and not for the one before it too.
const MOST_EXCHANGES: usize = 32;
/// While there are doubts to read, each exchange on its way brings a page of them.
const EXCHANGES_WHILE_READING: usize = 2;

const SOURCE: &str = include_str!("exchange.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// In the order in which the script returns them.
type Reply = (String, u64, u64, u64, u64, bool, bool, Vec<String>, Vec<(String, String)>, Vec<String>, Vec<String>);

struct Sent {
    at: Moment,
    operations: Vec<Operation>,
}

pub struct Link {
    fleet: Arc<Fleet>,
    run: Id,
    exchanges: u64,
    unanswered: VecDeque<Sent>,
    /// Changes when Valkey may have lost data. The first is the latest seen, and the second has all that this replica knows.
    seen_epoch: String,
    restored_epoch: String,
    restore: Option<Restore>,
    /// How far the changes to the doubts have been read, and which members and orders were.
    cursor: u64,
    version: u64,
    has_all_doubts: bool,
    in_touch_since: Option<Moment>,
    next_heartbeat: Moment,
    /// Valkey's time in its latest reply, and when that came.
    valkey_time: (u64, Moment),
    /// The writes in flight that were given their claims.
    granted: HashSet<Id>,
    /// These two are of the present connection.
    has_sent_script: bool,
    has_sent_goodbye: bool,
    loss_warning: Throttle,
}

impl Link {
    pub fn new(fleet: Arc<Fleet>) -> Self {
        let (seen_epoch, restored_epoch, unanswered) = Default::default();
        let run = fleet.store.next_id();
        // Those that began before a reload.
        let granted = fleet.store.state().contents.in_flight.keys().copied().collect();
        Self {
            fleet,
            run,
            exchanges: 0,
            unanswered,
            seen_epoch,
            restored_epoch,
            restore: None,
            cursor: 0,
            version: 0,
            has_all_doubts: false,
            in_touch_since: None,
            next_heartbeat: Moment::ZERO,
            valkey_time: (0, Moment::ZERO),
            granted,
            has_sent_script: false,
            has_sent_goodbye: false,
            loss_warning: Throttle::new(),
        }
    }

    pub async fn run(mut self) {
        let warning = Throttle::new();
        loop {
            let cause = match Connection::open(&self.fleet.config).await {
                Ok(connection) => self.converse(connection).await,
                Err(error) => error,
            };
            self.lose_touch();
            self.fleet.outbox.lock().put_back(self.unanswered.drain(..).flat_map(|sent| sent.operations).collect());
            self.fleet.health.send_modify(|health| health.error = Some(cause.to_string()));
            if warning.allows(REPEAT_WARNING_AFTER) {
                tracing::warn!(%cause, "the fleet's Valkey can't be used, so this replica works alone");
            }
            tokio::time::sleep(RECONNECT_AFTER).await;
        }
    }

    async fn converse(&mut self, connection: Connection) -> RedisError {
        let (fleet, mut replies, mut timer) = (self.fleet.clone(), FuturesOrdered::new(), Timer::at(Moment::ZERO));
        // The first goes alone, since it loads the script.
        let mut most_exchanges = 1;
        self.next_heartbeat = Moment::ZERO;
        (self.has_sent_script, self.has_sent_goodbye) = (false, false);
        loop {
            // Any exchange after the goodbye would join the fleet again.
            while self.unanswered.len() < most_exchanges
                && !self.has_sent_goodbye
                && fleet.outbox.lock().may_send_more()
                && let Some(operations) = self.next_operations()
            {
                replies.push_back(self.send(operations, connection.clone()));
            }
            let due = match self.unanswered.front() {
                Some(oldest) if self.in_touch_since.is_some() => oldest.at + fleet.config.timeout,
                Some(oldest) => oldest.at + 20 * fleet.config.timeout.max(RECONNECT_AFTER),
                None if self.has_sent_goodbye => return std::future::pending().await,
                None => self.next_heartbeat,
            };
            timer.reset(due);
            tokio::select! {
                biased;
                Some(reply) = replies.next() => match reply {
                    Ok(reply) => self.take_in(reply),
                    Err(error) => return error,
                },
                () = fleet.has_work.notified() => continue,
                () = std::future::poll_fn(|context| timer.poll(context)) => match self.unanswered.front() {
                    Some(_) if self.in_touch_since.is_some() => self.lose_touch(),
                    Some(_) => return (ErrorKind::Io, "it has stopped answering").into(),
                    None => {}
                },
            }
            most_exchanges = match self.in_touch_since {
                Some(_) if self.has_all_doubts => MOST_EXCHANGES,
                Some(_) => EXCHANGES_WHILE_READING,
                None => 1,
            };
        }
    }

    fn next_operations(&mut self) -> Option<Vec<Operation>> {
        let (mut outbox, now) = (self.fleet.outbox.lock(), clock::now());
        if std::mem::take(&mut outbox.has_overflowed) {
            (self.seen_epoch, self.restored_epoch, self.restore) = Default::default();
        }
        let is_restoring =
            self.unanswered.iter().flat_map(|sent| &sent.operations).any(|sent| sent.name.starts_with("restore"));
        if let Some(restore) = self.restore.as_mut().filter(|_| !is_restoring && outbox.len() < OPERATIONS_AN_EXCHANGE)
            && restore.step(&self.fleet.store, &mut outbox)
        {
            self.restored_epoch = std::mem::take(&mut restore.epoch);
            self.restore = None;
        }
        let mut operations = outbox.take(OPERATIONS_AN_EXCHANGE);
        // The two have the same rhythm, so they share an exchange.
        let early =
            if operations.iter().any(|operation| operation.name == "pool") { HEARTBEAT / 2 } else { Duration::ZERO };
        if now + early >= self.next_heartbeat {
            self.next_heartbeat = now + HEARTBEAT + HEARTBEAT / 8;
            let in_flight = &self.fleet.store.state().contents.in_flight;
            self.granted.retain(|id| in_flight.contains_key(id));
            operations.insert(0, Operation::new("heartbeat", &()).with_proof(true));
        }
        outbox.note_sent(&operations);
        (!operations.is_empty()).then_some(operations)
    }

    fn send(
        &mut self,
        operations: Vec<Operation>,
        mut connection: Connection,
    ) -> impl Future<Output = RedisResult<Reply>> + use<> {
        let (fleet, now) = (&self.fleet, clock::now());
        // A call that gave up waiting has gone ahead without Valkey.
        if !fleet.is_usable.load(Relaxed) {
            self.in_touch_since = None;
        }
        let (limits, has_history) = {
            let state = fleet.store.state();
            let known = &state.contents;
            (state.limits, !known.keys.is_empty() || !known.in_flight.is_empty() || !known.doubts.is_empty())
        };
        // Valkey drops no doubt on this replica's account before it has been read, and so counted and logged, here.
        let most_open = if self.has_all_doubts { Doubts::capacity(limits.doubts) } else { MOST_DOUBTS };
        self.exchanges += 1;
        self.has_sent_goodbye |= operations.iter().any(|operation| operation.name == "goodbye");
        let valkey_now = self.valkey_time.0 + now.saturating_sub(self.valkey_time.1).as_millis() as u64;
        let asker = json!({
            "id": fleet.store.id, "name": fleet.replica, "run": self.run, "number": self.exchanges,
            "keep": limits.keep, "keep_doubts": KEEP_DOUBTS, "most_open": most_open, "most_closed": MOST_DOUBTS,
            "has_history": has_history,
            "epoch": self.restored_epoch, "seen_epoch": self.seen_epoch, "cursor": self.cursor, "version": self.version,
            "is_in_touch": self.in_touch_since.is_some(), "sent_at": valkey_now,
            "has_worked_alone": operations.iter().any(|operation| operation.name == "begin"),
            "in_touch_for": self.in_touch_since.map_or(0, |since| now.saturating_sub(since).as_millis() as u64),
            "needs_proof": operations.iter().any(|operation| operation.needs_proof),
        });
        // SCRIPT LOAD would go to every node of a Cluster, and fail while any is down.
        let (command, code) = if self.has_sent_script { ("EVALSHA", SCRIPT.get_hash()) } else { ("EVAL", SOURCE) };
        self.has_sent_script = true;
        let mut script = redis::cmd(command);
        script.arg(code).arg(1).arg(format!("breakerd:{{{}}}:meta", fleet.config.name)).arg(asker.to_string());
        for operation in &operations {
            script.arg(operation.name).arg(&operation.json);
        }
        self.unanswered.push_back(Sent { at: now, operations });
        async move { connection.run(&script).await }
    }

    fn take_in(&mut self, reply: Reply) {
        let (epoch, time, complete_until, version, cursor, has_more, is_settled, results, changes, members, orders) =
            reply;
        let (fleet, now) = (self.fleet.clone(), clock::now());
        let Some(sent) = self.unanswered.pop_front() else { return };
        fleet.outbox.lock().note_answered(&sent.operations);
        self.valkey_time = (time, now);
        self.has_all_doubts = !has_more;
        if epoch != self.seen_epoch {
            if !self.seen_epoch.is_empty() && self.loss_warning.allows(REPEAT_WARNING_AFTER) {
                tracing::warn!("the fleet's Valkey may have lost data, so this replica gives it what it knows");
            }
            let (name, mut outbox, state) = (&fleet.config.name, fleet.outbox.lock(), fleet.store.state());
            self.restore =
                Some(Restore::begin(epoch.clone(), name, complete_until, &self.granted, &state, &mut outbox));
            (self.seen_epoch, self.cursor) = (epoch, 0);
        }
        self.cursor = self.cursor.max(cursor);
        fleet.mirror_doubts(changes);
        // Until Valkey has been told who was in the fleet before a loss, that must not be forgotten.
        let is_restored = self.restored_epoch == self.seen_epoch && self.restore.is_none();
        if !members.is_empty() {
            fleet.mirror_orders(&orders);
            // The fleet drops the status of a replica that it takes for gone.
            fleet.outbox.lock().is_status_due |= is_restored;
            if is_restored {
                fleet.mirror_members(&self.seen_epoch, &members);
                self.version = version;
            }
        }

        let is_quick = now.saturating_sub(sent.at) < fleet.config.timeout;
        if self.in_touch_since.is_none() && is_quick && fleet.outbox.lock().len() < OPERATIONS_AN_EXCHANGE {
            fleet.is_usable.store(true, Relaxed);
            self.in_touch_since = Some(now);
            self.next_heartbeat = now;
        }
        if has_more {
            self.next_heartbeat = now;
        }
        for (operation, mut result) in sent.operations.into_iter().zip(results) {
            // Keys in doubt are kept by each replica, so one that hasn't read them all can't tell that a key is new.
            if has_more && operation.needs_proof && result == "new" {
                result = "unchecked".to_owned();
            }
            self.granted.extend(operation.claimant.filter(|_| result == "new"));
            if operation.name == "heartbeat" {
                let is_steady = self.in_touch_since.is_some_and(|since| now >= since + 2 * HEARTBEAT);
                self.report(is_steady && is_settled && is_restored && !has_more, result == "new");
            }
            if operation.name == "resolve" && !result.is_empty() {
                tracing::error!(
                    verdict = operation.json,
                    stands = result,
                    "a doubt had been resolved the other way on another replica: check that payment with the gateway"
                );
            }
            operation.reply.map(|reply| reply.send(result));
        }
    }

    fn lose_touch(&mut self) {
        self.fleet.is_usable.store(false, Relaxed);
        self.in_touch_since = None;
        self.report(false, false);
    }

    fn report(&self, is_connected: bool, can_vouch: bool) {
        self.fleet.health.send_if_modified(|health| {
            match (health.is_connected, is_connected) {
                (false, true) => tracing::info!(fleet = self.fleet.config.name, "connected to the fleet"),
                (true, false) => tracing::warn!(fleet = self.fleet.config.name, "out of touch with the fleet"),
                _ => {}
            }
            health.error = health.error.take().filter(|_| !is_connected);
            health.can_vouch = can_vouch;
            std::mem::replace(&mut health.is_connected, is_connected) != is_connected
        });
    }
}
