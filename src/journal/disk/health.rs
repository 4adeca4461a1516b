//! Tracks whether the folder has every record, and keeps its status file saying so.

use std::fs::File;
use std::io;
use std::io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::folder::{Condition, Folder};
use crate::journal::record::Event;
use crate::telemetry::{REPEAT_WARNING_AFTER, Throttle};
use crate::threads::spawn_vital;

/// What the calls and the journal's threads share about the folder.
pub struct Disk {
    pub folder: Folder,
    pub(super) writer: OnceLock<Thread>,
    /// The writer has written the records up to this one, or has reported that it couldn't.
    written: AtomicU64,
    has_written: Notify,
    /// This is the latest record that reached no file. The loss is repaired once `in_snapshot` has caught up with it.
    lost: AtomicU64,
    in_snapshot: AtomicU64,
    pub(super) is_stalled: AtomicBool,
    /// A stall is over, but the last calls that didn't wait may not be in the log yet.
    pub(super) is_catching_up: AtomicBool,
    /// The status file says this. `None` means that it could be neither written nor removed.
    condition: Mutex<Option<Condition>>,
    /// The status file tells the next run that records are missing.
    admits_loss: AtomicBool,
    pub(super) log: ArcSwapOption<File>,
    pub(super) needs_sync: AtomicBool,
    pub(super) is_compacting: AtomicBool,
    pub(super) snapshot_size: AtomicU64,
    warning: Throttle,
}

impl Disk {
    /// Marks the folder as running in this format. With a gap, the status keeps saying so until a snapshot records it.
    pub fn new(folder: Folder, has_gap: bool) -> io::Result<Self> {
        let condition = if has_gap { Condition::Unrecorded } else { Condition::Running };
        let condition = match folder.set_condition(condition).and_then(|status| status.sync_all()) {
            Err(error) if matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge) => {
                folder.remove_status().ok().map(|()| Condition::Unrecorded)
            }
            written => written.map(|()| Some(condition))?,
        };
        Ok(Self {
            folder,
            writer: OnceLock::new(),
            written: AtomicU64::new(0),
            has_written: Notify::new(),
            lost: AtomicU64::new(has_gap.into()),
            in_snapshot: AtomicU64::new(0),
            is_stalled: AtomicBool::new(false),
            is_catching_up: AtomicBool::new(false),
            condition: Mutex::new(condition),
            admits_loss: AtomicBool::new(condition == Some(Condition::Unrecorded)),
            log: ArcSwapOption::empty(),
            needs_sync: AtomicBool::new(false),
            is_compacting: AtomicBool::new(false),
            snapshot_size: AtomicU64::new(0),
            warning: Throttle::new(),
        })
    }

    pub fn wake_writer(&self) {
        if let Some(writer) = self.writer.get() {
            writer.unpark();
        }
    }

    /// Waits until the writer has dealt with this record. If the writer is stuck or dead, the wait never ends.
    pub async fn until_written(&self, record: u64) {
        loop {
            let progress = self.has_written.notified();
            if self.written.load(Acquire) >= record {
                return;
            }
            self.wake_writer();
            progress.await;
        }
    }

    pub(super) fn announce_written(&self, record: u64) {
        self.written.store(record, Release);
        self.has_written.notify_waiters();
    }

    pub fn is_stalled(&self) -> bool {
        self.is_stalled.load(Acquire)
    }

    /// Stops calls from waiting for the disk until it is quick again.
    pub(super) fn note_stall(self: &Arc<Self>) {
        if !self.is_stalled.swap(true, Release) {
            tracing::error!("the journal's disk has stalled: payments go on, and a crash now would leave a gap");
            let disk = self.clone();
            let _ = spawn_vital("journal-status", move || disk.update_status());
        }
    }

    pub(super) fn has_lost_records(&self) -> bool {
        self.lost.load(Acquire) > self.in_snapshot.load(Acquire)
    }

    pub fn is_failing(&self) -> bool {
        self.is_stalled() || self.is_catching_up.load(Acquire) || self.has_lost_records()
    }

    /// Returns whether the next run would either have every write, or know that it lacks some.
    pub fn is_accountable(&self) -> bool {
        !self.is_failing() || self.admits_loss.load(Acquire)
    }

    /// Notes that this record will reach no log.
    pub fn lose(&self, record: u64) {
        self.lost.fetch_max(record, Release);
    }

    pub(super) fn fail(&self, record: u64, cause: &io::Error) {
        self.lose(record);
        self.update_status();
        if self.warning.allows(REPEAT_WARNING_AFTER) {
            tracing::error!(%cause, "the journal cannot be written: payments go on, and a crash now would leave a gap");
        }
    }

    pub(super) fn update_status(&self) {
        let mut written = self.condition.lock();
        let condition = if self.is_failing() { Condition::Unrecorded } else { Condition::Running };
        if *written != Some(condition) && *written != Some(Condition::Stopped) {
            self.admits_loss.store(false, Release);
            *written = match self.folder.set_condition(condition) {
                Ok(_) => Some(condition),
                Err(_) => self.folder.remove_status().ok().map(|()| Condition::Unrecorded),
            };
            self.admits_loss.store(*written == Some(Condition::Unrecorded), Release);
        }
    }

    pub(super) fn sync_log(&self, log: Option<Arc<File>>) {
        if let Some(Err(cause)) = log.map(|log| log.sync_data()) {
            self.fail(self.written.load(Acquire), &cause);
        }
    }

    /// Writes the snapshot that replaces the files before log `number`. It holds the records up to `latest`.
    pub(super) fn compact(&self, number: u64, events: impl Iterator<Item = Event>, latest: u64) {
        match self.folder.write_snapshot(number, events) {
            Ok(size) => {
                self.snapshot_size.store(size, Relaxed);
                self.in_snapshot.store(latest, Release);
                self.update_status();
            }
            Err(cause) if self.warning.allows(REPEAT_WARNING_AFTER) => {
                tracing::error!(%cause, "the journal cannot be compacted");
            }
            Err(_) => {}
        }
        self.is_compacting.store(false, Relaxed);
    }

    /// Syncs the log and marks the folder as stopped. Call it once every record has been written.
    pub async fn close(self: Arc<Self>) {
        let (closed, is_closed) = oneshot::channel();
        let _ = spawn_vital("journal-close", move || {
            self.sync_log(self.log.load_full());
            let mut written = self.condition.lock();
            if !self.has_lost_records()
                && self.folder.set_condition(Condition::Stopped).and_then(|file| file.sync_all()).is_ok()
            {
                *written = Some(Condition::Stopped);
            }
            let _ = closed.send(());
        });
        let _ = is_closed.await;
    }
}
