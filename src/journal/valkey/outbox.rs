//! What this replica has yet to tell Valkey, in the order in which it happened.

use std::collections::VecDeque;

use serde::Serialize;
use smart_default::SmartDefault;
use tokio::sync::oneshot;

use crate::journal::doubt::Doubt;
use crate::journal::store::Merged;
use crate::journal::write::{Checks, Write};
use crate::key::Id;

/// One of the operations of the script.
pub struct Operation {
    pub name: &'static str,
    pub json: String,
    /// This is the JSON of a write's `Checks`, which is not stored with the write. It is empty if there are none.
    pub checks: String,
    pub reply: Option<oneshot::Sender<String>>,
    /// The result depends on a key being absent, so the script must first check that Valkey has lost no data.
    pub needs_proof: bool,
    /// The operation asks for a claim on behalf of this write.
    pub claimant: Option<Id>,
}

impl Operation {
    pub fn new(name: &'static str, value: &impl Serialize) -> Self {
        let json = serde_json::to_string(value).unwrap_or_default();
        Self { name, json, checks: String::new(), reply: None, needs_proof: false, claimant: None }
    }

    /// Makes an operation that asks whether a write's key is new.
    pub fn checking(name: &'static str, write: &Write) -> Self {
        // The script needs the key's age as it is now.
        let checks = write.checks.as_deref().map(|checks| Checks { key_age: write.key_age(), ..checks.clone() });
        let checks = checks.and_then(|checks| serde_json::to_string(&checks).ok()).unwrap_or_default();
        Self { checks, needs_proof: true, ..Self::new(name, write) }
    }

    pub fn is_restoring(&self) -> bool {
        self.name.starts_with("restore")
    }

    /// Returns whether the operation may be one of thousands. A batch of these leaves the members and the overrides to
    /// the next heartbeat, or each would bring back every override.
    pub fn is_bulk(&self) -> bool {
        self.name == "override" || self.name.starts_with("restore_")
    }

    pub fn heartbeat() -> Self {
        Self { needs_proof: true, ..Self::new("heartbeat", &()) }
    }

    pub fn doubting(Merged { doubt, others }: &Merged) -> Self {
        Self::new("doubt", &(serde_json::to_string(doubt).ok(), others))
    }

    /// Makes an operation that offers a resolved doubt. Valkey keeps it unless another resolution came first.
    pub fn resolving(record: &Doubt) -> Self {
        Self::new("resolve", record)
    }

    /// Returns the memory that the operation takes, with its share of a queue that may be half empty.
    fn bytes(&self) -> usize {
        self.json.capacity() + self.checks.capacity() + 2 * size_of::<Self>()
    }

    /// Returns whether the operation is sent again after a connection has failed.
    ///
    /// A query is of no use later, and an operator who was told that a gap wasn't accepted must be able to rely on that.
    /// A release that was sent again could free the claim of a later write.
    fn outlasts_failure(&self) -> bool {
        let is_query = matches!(self.name, "look_up" | "flights" | "released_until" | "replicas" | "heartbeat");
        !is_query && !matches!(self.name, "gossip" | "take_turn" | "end_turn" | "accept_gap" | "release" | "clean_exit")
    }
}

#[derive(SmartDefault)]
pub struct Outbox {
    waiting: VecDeque<Operation>,
    waiting_bytes: usize,
    /// Past this limit the waiting operations are dropped, and a full restore makes up for them.
    pub most_bytes: usize,
    /// A restore's operations don't count against the limit, or they could overflow it and start the restore again.
    restoring_bytes: usize,
    /// The operations that have been sent to Valkey, and have no reply yet, take this many bytes.
    sent_bytes: usize,
    pub has_overflowed: bool,
    /// Valkey hasn't been given all that this replica knew when its present epoch began.
    #[default(true)]
    pub is_restore_due: bool,
    /// This many operations that change what Valkey has are on their way to it.
    sent_changes: usize,
    /// These two are kept apart from the queue, because only the latest of each matters.
    routes: Latest,
    status: Latest,
}

#[derive(Default)]
struct Latest {
    json: String,
    is_due: bool,
}

impl Latest {
    fn replace(&mut self, json: String) {
        self.is_due |= json != self.json;
        self.json = json;
    }

    fn take(&mut self, name: &'static str) -> Option<Operation> {
        (std::mem::take(&mut self.is_due) && !self.json.is_empty())
            .then(|| Operation { json: self.json.clone(), ..Operation::new(name, &()) })
    }
}

impl Outbox {
    pub fn push(&mut self, operation: Operation) {
        if self.bytes() + operation.bytes() > self.most_bytes + self.restoring_bytes {
            (self.waiting, self.waiting_bytes, self.restoring_bytes) = Default::default();
            self.has_overflowed = true;
        }
        self.waiting_bytes += operation.bytes();
        self.waiting.push_back(operation);
    }

    /// Queues an operation of a restore. There are only a few at a time, or one for each call in flight.
    pub fn push_restoring(&mut self, operation: Operation) {
        self.restoring_bytes += operation.bytes();
        self.waiting_bytes += operation.bytes();
        self.waiting.push_back(operation);
    }

    pub fn bytes(&self) -> usize {
        self.waiting_bytes + self.sent_bytes
    }

    /// Returns whether another batch may be sent. The connection holds a second copy of each batch that is on its way.
    pub fn may_send_more(&self) -> bool {
        self.sent_bytes < self.most_bytes / 4
    }

    pub fn note_sent(&mut self, operations: &[Operation]) {
        self.sent_bytes += bytes(operations);
        self.sent_changes += changes(operations);
    }

    pub fn note_answered(&mut self, operations: &[Operation]) {
        self.sent_bytes -= bytes(operations);
        self.sent_changes -= changes(operations);
        let restoring = operations.iter().filter(|operation| operation.is_restoring());
        self.restoring_bytes = self.restoring_bytes.saturating_sub(bytes(restoring));
    }

    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    pub fn take(&mut self, most: usize) -> Vec<Operation> {
        let latest = [self.routes.take("routes"), self.status.take("status")];
        let count = most.min(self.waiting.len());
        self.waiting_bytes -= bytes(self.waiting.range(..count));
        let operations = latest.into_iter().flatten().chain(self.waiting.drain(..count)).collect();
        if self.waiting.is_empty() {
            self.waiting.shrink_to(most);
        }
        operations
    }

    pub fn replace_status(&mut self, json: String) {
        self.status.replace(json);
    }

    pub fn replace_routes(&mut self, json: String) {
        self.routes.replace(json);
    }

    /// Sends the status and the routes again. The fleet drops those of a replica that it takes for gone.
    pub fn repeat_status(&mut self) {
        (self.routes.is_due, self.status.is_due) = (true, true);
    }

    /// Returns whether Valkey may lack something that this replica knows.
    pub fn has_unconfirmed(&self) -> bool {
        self.is_restore_due || self.has_overflowed || self.sent_changes + changes(&self.waiting) > 0
    }

    /// Requeues operations that got no reply, ahead of the others. Unless Valkey `is_still_there`, this ends every wait
    /// for a result but a claim's, since a claim can't go ahead without Valkey.
    pub fn put_back(&mut self, sent: Vec<Operation>, is_still_there: bool) {
        self.waiting = sent.into_iter().chain(self.waiting.drain(..)).collect();
        self.waiting.retain_mut(|operation| {
            operation.reply.take_if(|_| !is_still_there && operation.claimant.is_none());
            operation.reply.is_some() || operation.outlasts_failure()
        });
        (self.waiting_bytes, self.sent_bytes, self.sent_changes) = (bytes(&self.waiting), 0, 0);
    }
}

fn changes<'a>(operations: impl IntoIterator<Item = &'a Operation>) -> usize {
    let is_change =
        |operation: &&Operation| operation.outlasts_failure() && !matches!(operation.name, "status" | "routes");
    operations.into_iter().filter(is_change).count()
}

fn bytes<'a>(operations: impl IntoIterator<Item = &'a Operation>) -> usize {
    operations.into_iter().map(Operation::bytes).sum()
}
