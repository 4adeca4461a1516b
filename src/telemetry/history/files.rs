//! The history's two files in the journal's folder, and the thread that rewrites them.
//!
//! Each file has a line that names its format, a heading, and then one line of JSON for each outage or route. Damage
//! therefore costs only the lines that it touches.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::ops::Bound;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::{MappedMutexGuard, MutexGuard};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::to_vec;
use tokio::sync::watch;

use super::{Bucket, History, OutageRecord};
use crate::clock::unix_millis;

const FIRST_LINE: &str = "breakerd history 1\n";
pub(super) const OUTAGES: &str = "history-outages";
pub(super) const FIGURES: &str = "history-figures";
/// The most bytes that are read as one line. A longer line is damage, and must not fill the memory.
const LONGEST_LINE: u64 = 256 << 10;
/// Roughly how much is encoded each time the lock is taken. A circuit's change of state needs the same lock.
const BATCH_BYTES: usize = 16 << 10;
/// After each save, a file isn't saved again until its size at this rate has passed. That leaves the disk to the
/// journal.
const BYTES_A_SECOND: f64 = 131_072.0;
const SHORTEST_REST: Duration = Duration::from_millis(20);
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// The longest that closing waits for the last save, so that a stalled disk can't keep the process from ending.
const CLOSE_WITHIN: Duration = Duration::from_secs(3);

/// A file's heading, which tells the next run of breakerd how this one ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PreviousRun {
    /// When the file was written, in Unix milliseconds.
    pub saved: u64,
    /// Whether the file was written during a clean exit. If not, the process was still running and may have been
    /// killed.
    pub stopped: bool,
}

/// The state that the history shares with the thread that saves it.
pub(super) struct Saver {
    thread: Thread,
    previous_run: Option<PreviousRun>,
    is_closing: AtomicBool,
    /// The latest version of the outages that the thread has tried to save. It is `u64::MAX` once the thread has ended.
    saved: watch::Sender<u64>,
}

impl History {
    /// Loads the history from the folder, and saves it there from now on. Call [`Self::set_limit`] first.
    pub fn open(self: &Arc<Self>, folder: PathBuf) {
        let previous_run = self.load(&folder, unix_millis() / 1000);
        let history = self.clone();
        let builder = thread::Builder::new().name("history".into()).stack_size(256 << 10);
        let thread = match builder.spawn(move || history.keep_saving(&folder, history.saver.wait())) {
            Ok(spawned) => spawned.thread().clone(),
            Err(cause) => return tracing::warn!(%cause, "the history of outages is only in memory"),
        };
        let _ = self.saver.set(Saver { thread, previous_run, is_closing: false.into(), saved: watch::Sender::new(0) });
    }

    pub fn previous_run(&self) -> Option<PreviousRun> {
        self.saver.get()?.previous_run
    }

    /// Wakes the thread to save whatever has changed.
    pub fn save_soon(&self) {
        if let Some(saver) = self.saver.get() {
            saver.thread.unpark();
        }
    }

    /// Waits until the outages as they are now would survive a kill, or until saving them has failed.
    pub async fn until_saved(&self) {
        let version = self.outages.lock().version;
        self.until_version(version).await;
    }

    /// Saves both files one last time, marked as a clean exit, and waits for the thread to finish.
    pub async fn close(&self) {
        let Some(saver) = self.saver.get() else { return };
        saver.is_closing.store(true, Relaxed);
        let _ = tokio::time::timeout(CLOSE_WITHIN, self.until_version(u64::MAX)).await;
    }

    async fn until_version(&self, version: u64) {
        if let Some(saver) = self.saver.get().filter(|saver| *saver.saved.borrow() < version) {
            saver.thread.unpark();
            let _ = saver.saved.subscribe().wait_for(|&saved| saved >= version).await;
        }
    }

    /// Reads both files into memory, and returns the heading of the outages' file. `now` is in Unix seconds.
    pub(super) fn load(&self, folder: &Path, now: u64) -> Option<PreviousRun> {
        read(&folder.join(FIGURES), |(route, buckets): (Arc<str>, Vec<Bucket>)| {
            for bucket in buckets {
                self.figures.lock().add(&route, bucket, now);
            }
        });
        self.figures.lock().tidy(now);
        read(&folder.join(OUTAGES), |outage: OutageRecord| self.outages.lock().insert(outage))
    }

    fn keep_saving(&self, folder: &Path, saver: &Saver) {
        let mut outages = SaveSchedule::new(None);
        let mut figures = SaveSchedule::new(Some(self.figures.lock().version));
        loop {
            let stopped = saver.is_closing.load(Relaxed);
            let version = self.outages.lock().version;
            let outages_due = outages.save(version, stopped, || self.save_outages(folder, stopped));
            saver.saved.send_replace(outages.tried);
            let version = self.figures.lock().version;
            let figures_due = figures.save(version, stopped, || self.save_figures(folder, stopped));
            match outages_due.into_iter().chain(figures_due).min() {
                _ if stopped => break,
                Some(due) => thread::park_timeout(due.saturating_duration_since(Instant::now())),
                None => thread::park(),
            }
        }
        saver.saved.send_replace(u64::MAX);
    }

    pub(super) fn save_outages(&self, folder: &Path, stopped: bool) -> io::Result<u64> {
        let all = || MutexGuard::map(self.outages.lock(), |outages| &mut outages.all);
        replace(&folder.join(OUTAGES), stopped, all, |_, outage| to_vec(outage))
    }

    pub(super) fn save_figures(&self, folder: &Path, stopped: bool) -> io::Result<u64> {
        let routes = || MutexGuard::map(self.figures.lock(), |figures| &mut figures.routes);
        replace(&folder.join(FIGURES), stopped, routes, |route, buckets| to_vec(&(route, buckets)))
    }
}

/// Decides when one file is saved: after a change, but not while it is resting after the last save.
struct SaveSchedule {
    /// The version that the file holds, if that is known.
    saved: Option<u64>,
    /// The version of the latest attempt to save, whether or not it worked.
    tried: u64,
    rests_until: Instant,
    is_failing: bool,
}

impl SaveSchedule {
    fn new(saved: Option<u64>) -> Self {
        Self { saved, tried: 0, rests_until: Instant::now(), is_failing: false }
    }

    /// Calls `save` if a save is due or this is the last chance. Returns when to call again, if `version` is still
    /// unsaved.
    fn save(&mut self, version: u64, is_last: bool, save: impl FnOnce() -> io::Result<u64>) -> Option<Instant> {
        if is_last || self.saved != Some(version) && Instant::now() >= self.rests_until {
            let result = save();
            if !self.is_failing
                && let Err(cause) = &result
            {
                tracing::warn!(%cause, "cannot save the history of outages: it is kept in memory meanwhile");
            }
            let rest_after = |&size: &u64| Duration::from_secs_f64(size as f64 / BYTES_A_SECOND).max(SHORTEST_REST);
            self.saved = result.is_ok().then_some(version);
            self.is_failing = result.is_err();
            self.tried = version;
            self.rests_until = Instant::now() + result.as_ref().map_or(RETRY_AFTER, rest_after);
        }
        (self.saved != Some(version)).then_some(self.rests_until)
    }
}

/// Writes a new file with a `line` for each entry of a map, and returns its size in bytes. `lock_map` is called once for
/// each batch of lines, so the map is never locked during a write. The file is renamed into place, so a kill at any
/// instant leaves either the old file or the new. `stopped` records in its heading that this is a clean exit.
fn replace<'a, K: Ord + Clone + 'a, V: 'a>(
    path: &Path,
    stopped: bool,
    lock_map: impl Fn() -> MappedMutexGuard<'a, BTreeMap<K, V>>,
    line: impl Fn(&K, &V) -> serde_json::Result<Vec<u8>>,
) -> io::Result<u64> {
    let draft = path.with_extension("draft");
    let write = || {
        let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        let heading = serde_json::to_string(&PreviousRun { saved: unix_millis(), stopped })?;
        let mut batch = format!("{FIRST_LINE}{heading}\n").into_bytes();
        let mut after = Bound::Unbounded;
        while !batch.is_empty() {
            file.write_all(&batch)?;
            batch.clear();
            for (key, value) in lock_map().range((after.clone(), Bound::Unbounded)) {
                batch.extend(line(key, value)?);
                batch.push(b'\n');
                after = Bound::Excluded(key.clone());
                if batch.len() >= BATCH_BYTES {
                    break;
                }
            }
        }
        file.sync_data()?;
        fs::rename(&draft, path)?;
        Ok(file.metadata()?.len())
    };
    write().inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// Passes every undamaged line of the file to `apply`, and returns the file's heading. Damage causes only a warning.
fn read<T: DeserializeOwned>(path: &Path, mut apply: impl FnMut(T)) -> Option<PreviousRun> {
    let mut heading = None;
    let mut read = || {
        let mut file = BufReader::new(File::open(path)?);
        let mut line = Vec::new();
        let mut next = |line: &mut Vec<u8>| {
            line.clear();
            file.by_ref().take(LONGEST_LINE).read_until(b'\n', line).map(|length| length > 0)
        };
        if !next(&mut line)? || line != FIRST_LINE.as_bytes() {
            return Err(io::Error::other("it is damaged, or from a later release"));
        }
        next(&mut line)?;
        heading = serde_json::from_slice(&line).ok();
        let mut is_whole = heading.is_some();
        while next(&mut line)? {
            is_whole &= serde_json::from_slice(&line).map(&mut apply).is_ok();
        }
        if is_whole { Ok(()) } else { Err(io::Error::other("some lines are damaged")) }
    };
    if let Some(cause) = read().err().filter(|cause| cause.kind() != ErrorKind::NotFound) {
        let file = path.file_name().and_then(|name| name.to_str());
        tracing::warn!(file, %cause, "some of the history of outages is lost");
    }
    heading
}
