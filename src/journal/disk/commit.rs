//! Group commit: the calls that a worker runs in one round wait for the disk together.
//!
//! Each worker has a task that runs after the round's calls. It wakes the writer thread once, is woken once in return,
//! and then wakes the calls. So a call needs no system call, timer or allocation of its own.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::health::Disk;
use crate::clock;
use crate::threads::ExitOnPanic;

/// A call waits this long for the log, and then for the status. Together they stay under the 100 ms that is promised.
const STALL: Duration = Duration::from_millis(70);
const STATUS_WITHIN: Duration = Duration::from_millis(15);

#[derive(Default)]
pub struct Committer {
    /// This has the calls that are waiting, and the latest record that any of them waits for.
    waiting: Mutex<(Vec<Waker>, u64)>,
    has_waiting_calls: Notify,
    /// Calls whose records are at most this one may go on.
    released: AtomicU64,
}

impl Committer {
    /// Is ready once the record would outlast a kill, or the disk has been declared stalled.
    pub fn poll_committed(&self, record: u64, context: &Context<'_>) -> Poll<()> {
        if self.released.load(Acquire) >= record {
            return Poll::Ready(());
        }
        let (calls, latest) = &mut *self.waiting.lock();
        if calls.is_empty() {
            self.has_waiting_calls.notify_one();
        }
        calls.push(context.waker().clone());
        *latest = record.max(*latest);
        Poll::Pending
    }

    pub async fn run(self: Arc<Self>, disk: Arc<Disk>) {
        let _guard = ExitOnPanic("journal-commit".to_owned());
        let mut round = Vec::new();
        let mut waiting_since = None;
        let mut was_stalled = false;
        loop {
            self.has_waiting_calls.notified().await;
            let now = clock::now();
            let latest = {
                let (calls, latest) = &mut *self.waiting.lock();
                std::mem::swap(calls, &mut round);
                *latest
            };
            if disk.is_stalled() {
                disk.written.wake_thread();
            } else {
                was_stalled = false;
                // Calls that arrived during the previous commit have been waiting since then.
                let due = waiting_since.unwrap_or(now) + STALL;
                // Each commit has a new timer, because one that was kept would wake a quiet worker for nothing.
                if clock::before(due, disk.written.until(latest)).await.is_none() {
                    disk.note_stall();
                }
            }
            if disk.is_stalled() && !std::mem::replace(&mut was_stalled, true) {
                // Often only the log is late, and the status can say so before any write is sent unrecorded.
                let deadline = clock::now() + STATUS_WITHIN;
                while !disk.is_accountable() && clock::now() < deadline {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
            }
            waiting_since = (!self.waiting.lock().0.is_empty()).then_some(now);
            self.released.store(latest, Release);
            for call in round.drain(..) {
                call.wake();
            }
        }
    }
}
