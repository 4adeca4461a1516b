//! Writing the log. A worker does that itself while the disk is quick. The journal's own thread writes what nobody
//! waits for, and everything while the disk is slow. It also begins each snapshot, and notices a worker that is stuck.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use parking_lot::MutexGuard;

use super::scan::Snapshot;
use super::{Disk, Inner, Store};
use crate::clock;
use crate::policy::Moment;

/// Only the start of a write is waited for. Its end goes with the next start, or after this long.
const GATHER: Duration = Duration::from_millis(20);
/// Together with `GATHER`, the longest that the disk can keep a worker from its other calls.
const STUCK: Duration = Duration::from_millis(10);
/// After a write that took longer, workers leave the log alone for `BACKOFF` times as long. In proportion, since on a
/// busy machine it is more often the scheduler than the disk.
const QUICK_FOR_A_WORKER: Duration = Duration::from_millis(2);
const BACKOFF: u32 = 20;
/// How long a worker waits for another's write.
const LOCK_WITHIN: Duration = Duration::from_micros(200);
/// A stalled disk is waited for again once it has been quick for this long.
const QUICK_FOR: Duration = Duration::from_secs(1);
const QUICK: Duration = Duration::from_millis(50);
/// The log is compacted once it is larger than this and than the snapshot.
const SMALLEST_LOG: u64 = 16 << 20;
/// Whatever its size, so that what has expired leaves the disk too.
const COMPACT_EVERY: Duration = Duration::from_secs(86_400);
const REPAIR_EVERY: Duration = Duration::from_secs(2);

/// Its lock is held from taking a batch until that is written, which keeps the records in order.
#[derive(Default)]
pub struct Writer {
    batch: Vec<u8>,
    log: Option<Arc<File>>,
    log_size: u64,
}

impl Writer {
    /// Gives the number of the batch's latest record.
    fn take_batch(&mut self, inner: &mut Inner) -> u64 {
        std::mem::swap(&mut self.batch, &mut inner.unwritten);
        inner.recorded
    }

    /// Gives the time when it had.
    fn write_batch(&mut self, disk: &Disk, latest: u64, began: Moment) -> Moment {
        if !self.batch.is_empty() {
            match self.log.as_deref().map(|mut log: &File| log.write_all(&self.batch)) {
                Some(Ok(())) => disk.needs_sync.store(true, Relaxed),
                Some(Err(cause)) => disk.fail(latest, &cause),
                None => disk.lose(latest),
            }
            self.log_size += self.batch.len() as u64;
            self.batch.clear();
            self.batch.shrink_to(64 << 10);
        }
        let now = clock::now();
        if now > began + QUICK_FOR_A_WORKER {
            let slow_until = now + QUICK_FOR.min(BACKOFF * (now - began));
            disk.slow_until.store(slow_until.as_micros() as u64, Relaxed);
        }
        now
    }

    fn begin_log(&mut self, disk: &Disk, number: u64, latest: u64) {
        self.log = disk.folder.create_log(number).inspect_err(|cause| disk.fail(latest, cause)).ok().map(Arc::new);
        disk.log.store(self.log.clone());
    }
}

impl Store {
    /// Writes all that is recorded on this thread, and gives the number to announce, or else hurries the journal's own.
    pub fn write_here(&self) -> Option<u64> {
        let (disk, began) = (self.disk.as_ref()?, clock::now());
        let writer = disk.writer.try_lock_for(LOCK_WITHIN);
        let Some(mut writer) = writer.filter(|writer| writer.log.is_some()) else {
            self.hurry();
            return None;
        };
        let latest = writer.take_batch(&mut self.inner.lock());
        writer.write_batch(disk, latest, began);
        if disk.is_failing() {
            disk.update_status();
        }
        Some(latest)
    }

    pub(super) fn write_forever(self: &Arc<Self>, disk: &Disk, mut number: u64) {
        let (mut compacted, mut quick_since, mut previous) = (None::<Moment>, None, 0);
        loop {
            let mut writer = lock_writer(disk);
            let age = compacted.map_or(Duration::MAX, |compacted| clock::now().saturating_sub(compacted));
            let is_due = writer.log_size > SMALLEST_LOG.max(disk.snapshot_size.load(Relaxed))
                || age > if disk.has_lost_records() { REPAIR_EVERY } else { COMPACT_EVERY };
            let compacts = is_due && !disk.is_compacting.swap(true, Relaxed);
            let (latest, snapshot) = {
                let mut inner = self.inner.lock();
                inner.is_urgent = false;
                (writer.take_batch(&mut inner), compacts.then(|| Snapshot::begin(&inner.state)))
            };
            // The first batch is in the first snapshot, but calls don't wait for that.
            if compacted.is_none() {
                writer.begin_log(disk, number, latest);
            }

            let began = clock::now();
            let now = writer.write_batch(disk, latest, began);
            if disk.is_failing() {
                quick_since = quick_since.or(Some(now)).filter(|_| now.saturating_sub(began) < QUICK);
                let recovers = quick_since.take_if(|since| now >= *since + QUICK_FOR).is_some() && disk.is_stalled();
                disk.is_catching_up.store(recovers, Release);
                if recovers {
                    disk.is_stalled.store(false, Release);
                    self.inner.lock().is_urgent = true;
                    tracing::info!("the journal's disk is quick again");
                }
                disk.update_status();
            }
            disk.announce(latest);

            if let Some(snapshot) = snapshot {
                // A number is used again while its log has nothing, or a full disk would gain a file with each repair.
                let has_records = std::mem::take(&mut writer.log_size) > 0;
                let old_log = writer.log.take_if(|_| has_records);
                number += u64::from(old_log.is_some());
                if writer.log.is_none() {
                    writer.begin_log(disk, number, latest);
                }
                compacted = Some(clock::now());
                let compact = move |store: &Arc<Self>, disk: &Disk| {
                    disk.compact(old_log, number, snapshot.events(|| store.state()), latest);
                };
                if self.on_thread("journal-compact", compact).is_err() {
                    disk.is_compacting.store(false, Relaxed);
                }
            }
            drop(writer);
            wait_for_work(&mut self.inner.lock(), disk, std::mem::replace(&mut previous, latest));
        }
    }
}

fn lock_writer(disk: &Disk) -> MutexGuard<'_, Writer> {
    loop {
        if let Some(writer) = disk.writer.try_lock_for(STUCK) {
            return writer;
        }
        disk.on_stuck_worker.get().inspect(|take_over| take_over());
    }
}

/// While nothing has been recorded for a whole round, no worker has anything to get stuck on.
fn wait_for_work(inner: &mut MutexGuard<'_, Inner>, disk: &Disk, before_last_round: u64) {
    if !inner.is_urgent && inner.recorded == before_last_round {
        inner.is_writer_idle = true;
        disk.has_work.wait_for(inner, QUICK_FOR);
        inner.is_writer_idle = false;
    }
    if !inner.is_urgent && inner.recorded != before_last_round {
        disk.has_work.wait_for(inner, GATHER);
    }
}
