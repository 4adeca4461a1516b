//! Where finished calls wait for the exporter. When it is full a call's spans are dropped: no call waits for it.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::recording::Finished;
use crate::telemetry::Count;

const CAPACITY: usize = 1 << 20;

pub struct Queue {
    state: Mutex<State>,
    most_spans: usize,
    wake: Notify,
    pub exported: Count,
    pub dropped: Count,
}

#[derive(Default)]
struct State {
    calls: VecDeque<Finished>,
    spans: usize,
    bytes: usize,
    batch_spans: usize,
    is_stopping: bool,
    is_closed: bool,
}

impl State {
    fn has_batch(&self) -> bool {
        self.spans >= if self.is_stopping { 1 } else { self.batch_spans }
    }
}

impl Queue {
    pub fn new(most_spans: usize, batch_spans: usize) -> Self {
        // Half, so that a short queue is emptied before it is full.
        let state = Mutex::new(State { batch_spans: batch_spans.min(most_spans.div_ceil(2)), ..State::default() });
        Self { state, most_spans, wake: Notify::new(), exported: Count::new(), dropped: Count::new() }
    }

    pub fn push(&self, call: Finished) {
        let (spans, bytes) = (call.spans(), call.bytes());
        let mut state = self.state.lock();
        if state.spans + spans > self.most_spans || state.bytes + bytes > CAPACITY {
            return self.dropped.add(spans as u64);
        }
        let had_batch = state.has_batch();
        state.spans += spans;
        state.bytes += bytes;
        state.calls.push_back(call);
        let must_wake = !had_batch && state.has_batch();
        drop(state);
        if must_wake {
            self.wake.notify_one();
        }
    }

    pub fn stop_batching(&self) {
        self.state.lock().is_stopping = true;
        self.wake.notify_one();
    }

    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.wake.notify_one();
    }

    /// Waits for a full batch, or for `delay`, and so may give an empty one. `None` once there will be no more.
    pub async fn next_batch(&self, delay: Duration) -> Option<Vec<Finished>> {
        let is_due = || {
            let state = self.state.lock();
            state.has_batch() || state.is_closed
        };
        let due = async {
            while !is_due() {
                self.wake.notified().await;
            }
        };
        let _ = timeout(delay, due).await;

        let mut state = self.state.lock();
        let (mut batch, mut room) = (Vec::new(), state.batch_spans);
        // A call's spans stay together.
        while let Some(call) = state.calls.pop_front_if(|call| batch.is_empty() || call.spans() <= room) {
            room = room.saturating_sub(call.spans());
            state.spans -= call.spans();
            state.bytes -= call.bytes();
            batch.push(call);
        }
        (!batch.is_empty() || !state.is_closed).then_some(batch)
    }
}
