//! What this replica has yet to tell Valkey, in the order in which it happened.

use std::collections::VecDeque;

use serde::Serialize;
use tokio::sync::oneshot;

use crate::journal::record::{Doubt, Outcome};
use crate::key::Id;

/// One of the operations in `batch.lua`.
pub struct Operation {
    pub name: &'static str,
    pub json: String,
    pub reply: Option<oneshot::Sender<String>>,
    /// The result depends on a key being absent, so the script must first check that Valkey has lost no data.
    pub needs_proof: bool,
    /// The operation asks for a claim on behalf of this write.
    pub claimant: Option<Id>,
}

impl Operation {
    pub fn new(name: &'static str, value: &impl Serialize) -> Self {
        let json = serde_json::to_string(value).unwrap_or_default();
        Self { name, json, reply: None, needs_proof: false, claimant: None }
    }

    pub fn heartbeat() -> Self {
        Self { needs_proof: true, ..Self::new("heartbeat", &()) }
    }

    /// Makes an operation that closes a doubt. The resolved doubt goes along as text, which Valkey keeps as it is.
    pub fn resolving(name: &'static str, id: Id, outcome: Outcome, doubt: Option<&Doubt>) -> Self {
        Self::new(name, &(id, outcome, doubt.and_then(|doubt| serde_json::to_string(doubt).ok())))
    }

    /// Returns the memory that the operation takes, with its share of a queue that may be half empty.
    fn bytes(&self) -> usize {
        self.json.capacity() + 2 * size_of::<Self>()
    }

    /// Returns whether the operation is sent again after a connection has failed.
    ///
    /// A query is of no use later, and an operator who was told that a gap wasn't accepted must be able to rely on that.
    fn outlasts_failure(&self) -> bool {
        !matches!(self.name, "look_up" | "gossip" | "replicas" | "heartbeat" | "accept_gap")
    }
}

#[derive(Default)]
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
    /// This replica's status is kept apart from the queue, because only the latest one matters.
    status: String,
    pub is_status_due: bool,
}

impl Outbox {
    pub fn push(&mut self, operation: Operation) {
        if self.bytes() + operation.bytes() > self.most_bytes + self.restoring_bytes {
            // A restore can't repeat an operator's `not_made`, because the journal keeps no record of it.
            self.waiting.retain(|operation| operation.name == "resolve");
            self.waiting.truncate(self.most_bytes / 1024);
            self.waiting.shrink_to_fit();
            (self.waiting_bytes, self.restoring_bytes) = (bytes(&self.waiting), 0);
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
    }

    pub fn note_answered(&mut self, operations: &[Operation]) {
        self.sent_bytes -= bytes(operations);
        let restoring = operations.iter().filter(|operation| operation.name.starts_with("restore"));
        self.restoring_bytes = self.restoring_bytes.saturating_sub(bytes(restoring));
    }

    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    pub fn take(&mut self, most: usize) -> Vec<Operation> {
        let status = (std::mem::take(&mut self.is_status_due) && !self.status.is_empty())
            .then(|| Operation { json: self.status.clone(), ..Operation::new("status", &()) });
        let count = most.min(self.waiting.len());
        self.waiting_bytes -= bytes(self.waiting.range(..count));
        let operations = status.into_iter().chain(self.waiting.drain(..count)).collect();
        if self.waiting.is_empty() {
            self.waiting.shrink_to(most);
        }
        operations
    }

    pub fn replace_status(&mut self, json: String) {
        self.is_status_due |= json != self.status;
        self.status = json;
    }

    /// Requeues the operations of a failed connection ahead of the others, and ends every wait for a result.
    pub fn put_back(&mut self, sent: Vec<Operation>) {
        self.waiting = sent.into_iter().chain(self.waiting.drain(..)).collect();
        self.waiting.retain_mut(|operation| {
            operation.reply = None;
            operation.outlasts_failure()
        });
        (self.waiting_bytes, self.sent_bytes) = (bytes(&self.waiting), 0);
    }
}

fn bytes<'a>(operations: impl IntoIterator<Item = &'a Operation>) -> usize {
    operations.into_iter().map(Operation::bytes).sum()
}
