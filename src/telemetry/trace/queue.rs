//! The queue in which finished calls wait for the exporter. When it is full, new calls' spans are dropped, so that
//! tracing never holds up a call.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::recording::FinishedCall;
use crate::telemetry::Count;

/// The most memory that the queued calls may take, in bytes.
const CAPACITY: usize = 1 << 20;

pub struct SpanQueue {
    contents: Mutex<QueuedCalls>,
    most_spans: usize,
    wake: Notify,
    pub exported: Count,
    pub dropped: Count,
}

#[derive(Default)]
struct QueuedCalls {
    calls: VecDeque<FinishedCall>,
    spans: usize,
    bytes: usize,
    /// How many spans make a full batch.
    batch_spans: usize,
    /// Whether the process is stopping, so that spans no longer wait for a full batch.
    is_stopping: bool,
    /// Whether the last call has ended.
    is_closed: bool,
}

impl QueuedCalls {
    fn has_batch(&self) -> bool {
        self.spans >= if self.is_stopping { 1 } else { self.batch_spans }
    }
}

impl SpanQueue {
    pub fn new(most_spans: usize, batch_spans: usize) -> Self {
        // A batch is at most half of the queue, so that a short queue is emptied before it fills up.
        let batch_spans = batch_spans.min(most_spans.div_ceil(2));
        let contents = Mutex::new(QueuedCalls { batch_spans, ..QueuedCalls::default() });
        Self { contents, most_spans, wake: Notify::new(), exported: Count::new(), dropped: Count::new() }
    }

    pub fn push(&self, call: FinishedCall) {
        let (spans, bytes) = (call.spans(), call.bytes());
        let mut contents = self.contents.lock();
        if contents.spans + spans > self.most_spans || contents.bytes + bytes > CAPACITY {
            return self.dropped.add(spans as u64);
        }
        let had_batch = contents.has_batch();
        contents.spans += spans;
        contents.bytes += bytes;
        contents.calls.push_back(call);
        let must_wake = !had_batch && contents.has_batch();
        drop(contents);
        if must_wake {
            self.wake.notify_one();
        }
    }

    pub fn stop_batching(&self) {
        self.contents.lock().is_stopping = true;
        self.wake.notify_one();
    }

    pub fn close(&self) {
        self.contents.lock().is_closed = true;
        self.wake.notify_one();
    }

    /// Waits for a full batch, but no longer than `delay`, so the batch may be empty. Returns `None` once the queue is
    /// closed and empty.
    pub async fn next_batch(&self, delay: Duration) -> Option<Vec<FinishedCall>> {
        let is_due = |contents: &QueuedCalls| contents.has_batch() || contents.is_closed;
        let due = async {
            while !is_due(&self.contents.lock()) {
                self.wake.notified().await;
            }
        };
        let _ = timeout(delay, due).await;

        let mut contents = self.contents.lock();
        let mut batch = Vec::new();
        let mut room = contents.batch_spans;
        // A call's spans are never split between batches.
        while let Some(call) = contents.calls.pop_front_if(|call| batch.is_empty() || call.spans() <= room) {
            room = room.saturating_sub(call.spans());
            contents.spans -= call.spans();
            contents.bytes -= call.bytes();
            batch.push(call);
        }
        (!batch.is_empty() || !contents.is_closed).then_some(batch)
    }
}
