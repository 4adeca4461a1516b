//! What this replica has yet to tell Valkey, in the order in which it happened.

use std::collections::VecDeque;

use serde::Serialize;
use tokio::sync::oneshot;

use crate::key::Id;

/// One of the operations in `exchange.lua`.
pub struct Operation {
    pub name: &'static str,
    pub json: String,
    pub reply: Option<oneshot::Sender<String>>,
    /// Its result depends on what Valkey lacks, so Valkey must first show that it has lost nothing.
    pub needs_proof: bool,
    /// The write for which it asks for a claim.
    pub claimant: Option<Id>,
}

impl Operation {
    pub fn new(name: &'static str, value: &impl Serialize) -> Self {
        let json = serde_json::to_string(value).unwrap_or_default();
        Self { name, json, reply: None, needs_proof: false, claimant: None }
    }

    pub fn with_proof(self, needs_proof: bool) -> Self {
        Self { needs_proof, ..self }
    }

    /// With its place in a queue that may be half empty.
    fn bytes(&self) -> usize {
        self.json.capacity() + 2 * size_of::<Self>()
    }

    /// A question is of no use later, and an operator who was told that a gap wasn't accepted must be able to rely on it.
    fn outlasts_failure(&self) -> bool {
        !matches!(self.name, "look_up" | "pool" | "replicas" | "heartbeat" | "accept_gap")
    }
}

#[derive(Default)]
pub struct Outbox {
    waiting: VecDeque<Operation>,
    waiting_bytes: usize,
    /// Past this, what is waiting is dropped, and made up for by restoring everything.
    pub most_bytes: usize,
    /// What restoring has added on top, or its own operations could overflow, and start it again without end.
    restoring_bytes: usize,
    /// Of the operations that have been taken and not answered.
    sent_bytes: usize,
    pub has_overflowed: bool,
    /// Only the latest matters.
    status: String,
    pub is_status_due: bool,
}

impl Outbox {
    pub fn push(&mut self, operation: Operation) {
        if self.bytes() + operation.bytes() > self.most_bytes + self.restoring_bytes {
            // The journal keeps no record of these that restoring could send.
            self.waiting.retain(|operation| operation.name == "resolve");
            self.waiting.truncate(self.most_bytes / 1024);
            self.waiting.shrink_to_fit();
            (self.waiting_bytes, self.restoring_bytes) = (bytes(&self.waiting), 0);
            self.has_overflowed = true;
        }
        self.waiting_bytes += operation.bytes();
        self.waiting.push_back(operation);
    }

    /// These are few at a time, or one for each call in flight.
    pub fn push_restoring(&mut self, operation: Operation) {
        self.restoring_bytes += operation.bytes();
        self.waiting_bytes += operation.bytes();
        self.waiting.push_back(operation);
    }

    pub fn bytes(&self) -> usize {
        self.waiting_bytes + self.sent_bytes
    }

    /// What is on its way has a second copy in the connection.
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
        let taken = self.waiting.drain(..most.min(self.waiting.len()));
        let operations = status.into_iter().chain(taken.inspect(|taken| self.waiting_bytes -= taken.bytes())).collect();
        if self.waiting.is_empty() {
            self.waiting.shrink_to(most);
        }
        operations
    }

    pub fn replace_status(&mut self, json: String) {
        self.is_status_due |= json != self.status;
        self.status = json;
    }

    /// After a connection has failed: those that were sent go first again, and nobody is kept waiting.
    pub fn put_back(&mut self, sent: Vec<Operation>) {
        sent.into_iter().rev().for_each(|operation| self.waiting.push_front(operation));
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
