//! Group commit: the calls that a worker has in one round wait for the disk together, and cost it one write.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use super::Driver;
use crate::clock::{self, Timer};
use crate::journal::store::{Disk, Store};

/// Together they leave a call's other steps some of the 100 ms that a disk may hold it up.
const STALL: Duration = Duration::from_millis(70);
const STATUS_WITHIN: Duration = Duration::from_millis(15);

pub struct Committer(mpsc::UnboundedSender<oneshot::Sender<()>>);

impl Committer {
    pub fn start(store: Arc<Store>, worker: Arc<Driver>) -> Self {
        let (committer, calls) = mpsc::unbounded_channel();
        worker.store.get_or_init(|| store.clone());
        worker.runtime.spawn(commit_forever(store, worker.clone(), calls));
        Self(committer)
    }

    /// The result ends when what has been recorded so far would outlast a kill, or the disk has stalled.
    pub fn commit(&self) -> oneshot::Receiver<()> {
        let (call, committed) = oneshot::channel();
        let _ = self.0.send(call);
        committed
    }
}

async fn commit_forever(
    store: Arc<Store>,
    worker: Arc<Driver>,
    mut calls: mpsc::UnboundedReceiver<oneshot::Sender<()>>,
) {
    let Some(disk) = &store.disk else { return };
    let (mut batch, mut timer, mut written) = (Vec::new(), Timer::at(clock::now()), disk.written.subscribe());
    let (mut waiting_since, mut was_stalled) = (None, false);
    while calls.recv_many(&mut batch, usize::MAX).await > 0 {
        let (recorded, now) = (store.recorded(), clock::now());
        if disk.is_failing() || disk.is_slow(now) {
            store.hurry();
        } else {
            worker.has_to_write.notify_one();
        }
        if !disk.is_stalled() {
            was_stalled = false;
            // Calls that came during the last commit have waited since then.
            timer.reset(waiting_since.unwrap_or(now) + STALL);
            let mut is_written = pin!(written.wait_for(|&written| written >= recorded));
            let has_stalled = poll_fn(|context| match is_written.as_mut().poll(context) {
                Poll::Ready(_) => Poll::Ready(false),
                Poll::Pending => timer.poll(context).map(|()| true),
            });
            if has_stalled.await {
                store.note_stall();
            }
        }
        if disk.is_stalled() && !std::mem::replace(&mut was_stalled, true) {
            until_accountable(disk).await;
        }
        waiting_since = (!calls.is_empty()).then_some(now);
        batch.clear();
    }
}

/// Often only the writer is late, and the status can still say so before anything is sent unrecorded.
async fn until_accountable(disk: &Disk) {
    let deadline = clock::now() + STATUS_WITHIN;
    while !disk.is_accountable() && clock::now() < deadline {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
