//! Whether the folder has all that was recorded, and keeping its status and its snapshot up to date.

use std::fs::File;
use std::io;
use std::io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

use super::folder::{Condition, Folder};
use super::writer::Writer;
use super::{Event, Store};
use crate::policy::Moment;
use crate::telemetry::{REPEAT_WARNING_AFTER, Throttle};

const SYNC_EVERY: Duration = Duration::from_millis(500);

/// Records are numbered from 1 in each run.
pub struct Disk {
    pub(super) folder: Folder,
    pub(super) writer: Mutex<Writer>,
    pub(super) on_stuck_worker: OnceLock<Box<dyn Fn() + Send + Sync>>,
    pub(super) has_work: Condvar,
    /// The latest record that the writer has dealt with.
    pub written: watch::Sender<u64>,
    /// The latest record that reached no file, and the latest that a snapshot holds.
    lost: AtomicU64,
    in_snapshot: AtomicU64,
    pub(super) is_stalled: AtomicBool,
    /// A stall is over, but the last calls that didn't wait may not be in the log yet.
    pub(super) is_catching_up: AtomicBool,
    /// What the status file says.
    condition: Mutex<Option<Condition>>,
    admits_loss: AtomicBool,
    pub(super) log: ArcSwapOption<File>,
    pub(super) needs_sync: AtomicBool,
    /// In microseconds.
    pub(super) slow_until: AtomicU64,
    pub(super) is_compacting: AtomicBool,
    pub(super) snapshot_size: AtomicU64,
    warning: Throttle,
}

impl Disk {
    /// With a gap, the status goes on saying so until a snapshot has it.
    pub(super) fn new(folder: Folder, has_gap: bool) -> io::Result<Self> {
        let condition = if has_gap { Condition::Unrecorded } else { Condition::Running };
        let condition = match folder.set_condition(condition).and_then(|status| status.sync_all()) {
            Err(error) if matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge) => {
                folder.remove_status().ok().map(|()| Condition::Unrecorded)
            }
            written => written.map(|()| Some(condition))?,
        };
        Ok(Self {
            folder,
            writer: Mutex::default(),
            on_stuck_worker: OnceLock::new(),
            has_work: Condvar::new(),
            written: watch::Sender::new(0),
            lost: AtomicU64::new(has_gap.into()),
            in_snapshot: AtomicU64::new(0),
            is_stalled: AtomicBool::new(false),
            is_catching_up: AtomicBool::new(false),
            condition: Mutex::new(condition),
            admits_loss: AtomicBool::new(condition == Some(Condition::Unrecorded)),
            log: ArcSwapOption::empty(),
            needs_sync: AtomicBool::new(false),
            slow_until: AtomicU64::new(0),
            is_compacting: AtomicBool::new(false),
            snapshot_size: AtomicU64::new(0),
            warning: Throttle::new(),
        })
    }

    /// `take_over` is called again and again while a worker's write is stuck.
    pub fn on_stuck_worker(&self, take_over: impl Fn() + Send + Sync + 'static) {
        self.on_stuck_worker.get_or_init(|| Box::new(take_over));
    }

    /// Lets the calls go that wait for the records up to this one.
    pub fn announce(&self, latest: u64) {
        self.written.send_if_modified(|written| std::mem::replace(written, latest.max(*written)) < latest);
    }

    pub fn is_stalled(&self) -> bool {
        self.is_stalled.load(Acquire)
    }

    pub(super) fn has_lost_records(&self) -> bool {
        self.lost.load(Acquire) > self.in_snapshot.load(Acquire)
    }

    /// Too slow for a worker to write to it.
    pub fn is_slow(&self, now: Moment) -> bool {
        (now.as_micros() as u64) < self.slow_until.load(Relaxed)
    }

    pub fn is_failing(&self) -> bool {
        self.is_stalled() || self.is_catching_up.load(Acquire) || self.has_lost_records()
    }

    /// Whether the next run would either have each write or know that it lacks some.
    pub fn is_accountable(&self) -> bool {
        !self.is_failing() || self.admits_loss.load(Acquire)
    }

    pub(super) fn lose(&self, record: u64) {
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

    fn sync_log(&self, log: Option<&File>) {
        if let Some(Err(cause)) = log.map(File::sync_data) {
            let written = *self.written.borrow();
            self.fail(written, &cause);
        }
    }

    /// For when all has been written.
    pub(super) fn close(&self) {
        self.sync_log(self.log.load().as_deref());
        let mut written = self.condition.lock();
        if !self.has_lost_records()
            && self.folder.set_condition(Condition::Stopped).and_then(|file| file.sync_all()).is_ok()
        {
            *written = Some(Condition::Stopped);
        }
    }
}

impl Store {
    pub(super) fn start_threads(self: &Arc<Self>, first_log: u64) -> io::Result<()> {
        self.on_thread("journal", move |store, disk| store.write_forever(disk, first_log))?;
        self.on_thread("journal-sync", |_, disk| {
            loop {
                std::thread::sleep(SYNC_EVERY);
                if disk.needs_sync.swap(false, Relaxed) {
                    disk.sync_log(disk.log.load_full().as_deref());
                }
                // In case the last change of status failed.
                disk.update_status();
            }
        })
    }

    pub(super) fn on_thread(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(&Arc<Self>, &Disk) + Send + 'static,
    ) -> io::Result<()> {
        let store = self.clone();
        let work = move || store.disk.as_ref().map(|disk| work(&store, disk));
        std::thread::Builder::new().name(name.into()).stack_size(256 << 10).spawn(work).map(drop)
    }

    /// From now on no call waits for the disk, until it is quick again.
    pub fn note_stall(self: &Arc<Self>) {
        if self.disk.as_ref().is_some_and(|disk| !disk.is_stalled.swap(true, Release)) {
            tracing::error!("the journal's disk has stalled: payments go on, and a crash now would leave a gap");
            let _ = self.on_thread("journal-status", |_, disk| disk.update_status());
        }
    }
}

impl Disk {
    pub(super) fn compact(
        &self,
        old_log: Option<Arc<File>>,
        number: u64,
        events: impl Iterator<Item = Event>,
        latest: u64,
    ) {
        // A snapshot can take longer than the second that a power cut may cost.
        self.sync_log(old_log.as_deref());
        match self.folder.sync().and_then(|()| self.folder.write_snapshot(number, events)) {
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
}
