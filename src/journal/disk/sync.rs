//! Syncs the log, so that it outlasts a power cut: twice a second while it is written to, and at once when a claim waits for that.
//!
//! The claims that arrive during one sync share the next.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;

use super::folder::Folder;
use super::progress::Progress;

const SYNC_EVERY: Duration = Duration::from_millis(500);

/// What the writer, the syncing thread and the waiting claims share.
#[derive(Default)]
pub struct Syncer {
    /// These logs may have bytes that aren't synced. The last is the one being written.
    logs: Mutex<Vec<Arc<File>>>,
    has_new_log: AtomicBool,
    has_new_bytes: AtomicBool,
    /// There has been work since the syncing thread last began to wait.
    has_had_work: AtomicBool,
    /// The syncing thread is waiting with no deadline.
    is_asleep: AtomicBool,
    /// The records up to this one are on the disk.
    pub synced: Progress,
    /// A claim gave up waiting for this record.
    overdue: AtomicU64,
}

impl Syncer {
    pub fn note_new_log(&self, log: Arc<File>) {
        self.logs.lock().push(log);
        self.has_new_log.store(true, Release);
        self.note_work();
    }

    /// Notes a write to the log. Call it before announcing the write's records.
    pub fn note_write(&self) {
        self.has_new_bytes.store(true, Release);
        self.note_work();
    }

    /// Notes that the log or the status needs attention, and wakes the syncing thread if it sleeps with no deadline.
    pub fn note_work(&self) {
        self.has_had_work.store(true, SeqCst);
        if self.is_asleep.swap(false, SeqCst) {
            self.synced.wake_thread();
        }
    }

    /// Parks the syncing thread until its next turn, or until there is work if there has been none.
    pub fn wait_for_work(&self) {
        // The flag is set before the work is looked for, so work that comes meanwhile either is seen or wakes us.
        self.is_asleep.store(true, SeqCst);
        let has_had_work = self.has_had_work.swap(false, SeqCst);
        if !has_had_work {
            std::thread::park();
        }
        self.is_asleep.store(false, SeqCst);
        if has_had_work {
            std::thread::park_timeout(SYNC_EVERY);
        }
    }

    /// Syncs all that has been written so far. Only one thread may be in here at a time.
    pub fn sync(&self, folder: &Folder) -> io::Result<()> {
        let has_new_log = self.has_new_log.swap(false, Acquire);
        if self.has_new_bytes.swap(false, Acquire) || has_new_log {
            let logs = {
                let mut logs = self.logs.lock();
                let current = logs.last().cloned();
                std::mem::replace(&mut *logs, current.into_iter().collect())
            };
            logs.iter().try_for_each(|log| log.sync_data())?;
        }
        if has_new_log { folder.sync_names() } else { Ok(()) }
    }

    pub fn note_overdue(&self, record: u64) {
        self.overdue.fetch_max(record, Relaxed);
    }

    pub fn is_overdue(&self) -> bool {
        self.overdue.load(Relaxed) > self.synced.latest()
    }
}
