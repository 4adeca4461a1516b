//! The history's two files in the journal's folder, and the thread that replaces them. Each has a line that names its
//! format, a heading, and then a line of JSON for each outage or route, so that damage costs only the lines it touches.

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

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{Bucket, History, Outage};
use crate::clock::unix_millis;

const FIRST_LINE: &str = "breakerd history 1\n";
pub(super) const OUTAGES: &str = "history-outages";
pub(super) const FIGURES: &str = "history-figures";
/// A longer one is damage, and must not fill the memory.
const LONGEST_LINE: u64 = 256 << 10;
/// The most that is encoded under a lock which a change of state needs too.
const BATCH: usize = 16 << 10;
/// A file rests after each save in proportion to its size, which keeps the disk for the journal.
const BYTES_A_SECOND: f64 = 131_072.0;
const SHORTEST_REST: Duration = Duration::from_millis(20);
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// A disk that has stalled must not keep the process from ending.
const CLOSE_WITHIN: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PreviousRun {
    /// When the file was written.
    pub saved: u64,
    /// As against killed, or still running.
    pub stopped: bool,
}

pub(super) struct Writer {
    thread: Thread,
    previous_run: Option<PreviousRun>,
    progress: Arc<Progress>,
}

#[derive(Default)]
struct Progress {
    is_closing: AtomicBool,
    /// The version of the outages that the writer has dealt with. It is the greatest once the writer has ended.
    saved: watch::Sender<u64>,
}

impl History {
    /// Reads what the folder has, and keeps the history there from now on. Set the limit first.
    pub fn open(self: &Arc<Self>, folder: PathBuf) {
        let (previous_run, progress) = (self.load(&folder, unix_millis() / 1000), Arc::<Progress>::default());
        let (history, shared) = (self.clone(), progress.clone());
        let builder = thread::Builder::new().name("history".into()).stack_size(256 << 10);
        match builder.spawn(move || history.keep_saving(&folder, &shared)) {
            Ok(spawned) => drop(self.writer.set(Writer { thread: spawned.thread().clone(), previous_run, progress })),
            Err(cause) => tracing::warn!(%cause, "the history of outages is only in memory"),
        }
    }

    pub fn previous_run(&self) -> Option<PreviousRun> {
        self.writer.get()?.previous_run
    }

    /// Has what has changed saved in the background.
    pub fn save_soon(&self) {
        self.writer.get().inspect(|writer| writer.thread.unpark());
    }

    /// Ends when the outages as they now are would outlast a kill, or saving them has failed.
    pub async fn until_saved(&self) {
        let version = self.outages.lock().version;
        self.until_version(version).await;
    }

    pub async fn close(&self) {
        self.writer.get().inspect(|writer| writer.progress.is_closing.store(true, Relaxed));
        let _ = tokio::time::timeout(CLOSE_WITHIN, self.until_version(u64::MAX)).await;
    }

    async fn until_version(&self, version: u64) {
        if let Some(writer) = self.writer.get().filter(|writer| *writer.progress.saved.borrow() < version) {
            writer.thread.unpark();
            let _ = writer.progress.saved.subscribe().wait_for(|&saved| saved >= version).await;
        }
    }

    pub(super) fn load(&self, folder: &Path, now: u64) -> Option<PreviousRun> {
        read(&folder.join(FIGURES), |(route, buckets): (Arc<str>, Vec<Bucket>)| {
            buckets.into_iter().for_each(|bucket| self.figures.lock().add(&route, bucket, now));
        });
        self.figures.lock().tidy(now);
        read(&folder.join(OUTAGES), |outage: Outage| self.outages.lock().insert(outage))
    }

    fn keep_saving(&self, folder: &Path, progress: &Progress) {
        let (mut outages, mut figures) = (Pace::new(None), Pace::new(Some(self.figures.lock().version)));
        loop {
            let stopped = progress.is_closing.load(Relaxed);
            let version = self.outages.lock().version;
            let outages_due = outages.save(version, stopped, || self.save_outages(folder, stopped));
            progress.saved.send_replace(outages.tried);
            let version = self.figures.lock().version;
            let figures_due = figures.save(version, stopped, || self.save_figures(folder, stopped));
            match outages_due.into_iter().chain(figures_due).min() {
                _ if stopped => break,
                Some(due) => thread::park_timeout(due.saturating_duration_since(Instant::now())),
                None => thread::park(),
            }
        }
        progress.saved.send_replace(u64::MAX);
    }

    pub(super) fn save_outages(&self, folder: &Path, stopped: bool) -> io::Result<u64> {
        let mut after = Bound::Unbounded;
        replace(&folder.join(OUTAGES), stopped, |batch| {
            encode(&self.outages.lock().all, &mut after, batch, |batch, _, outage| serde_json::to_writer(batch, outage))
        })
    }

    pub(super) fn save_figures(&self, folder: &Path, stopped: bool) -> io::Result<u64> {
        let mut after = Bound::Unbounded;
        replace(&folder.join(FIGURES), stopped, |batch| {
            let line = |batch: &mut Vec<u8>, route: &_, buckets: &_| serde_json::to_writer(batch, &(route, buckets));
            encode(&self.figures.lock().routes, &mut after, batch, line)
        })
    }
}

/// When one file is saved.
struct Pace {
    saved: Option<u64>,
    tried: u64,
    rests_until: Instant,
    is_failing: bool,
}

impl Pace {
    fn new(saved: Option<u64>) -> Self {
        Self { saved, tried: 0, rests_until: Instant::now(), is_failing: false }
    }

    /// Gives the time to ask again, if something is left unsaved.
    fn save(&mut self, version: u64, is_last: bool, save: impl FnOnce() -> io::Result<u64>) -> Option<Instant> {
        if is_last || self.saved != Some(version) && Instant::now() >= self.rests_until {
            let result = save();
            let rest = match &result {
                Ok(size) => Duration::from_secs_f64(*size as f64 / BYTES_A_SECOND).max(SHORTEST_REST),
                Err(_) if self.is_failing => RETRY_AFTER,
                Err(cause) => {
                    tracing::warn!(%cause, "cannot save the history of outages: it is kept in memory meanwhile");
                    RETRY_AFTER
                }
            };
            self.saved = result.is_ok().then_some(version);
            self.is_failing = result.is_err();
            self.tried = version;
            self.rests_until = Instant::now() + rest;
        }
        (self.saved != Some(version)).then_some(self.rests_until)
    }
}

/// Adds the lines that follow `after`, up to a batch of them.
fn encode<K: Ord + Clone, V>(
    map: &BTreeMap<K, V>,
    after: &mut Bound<K>,
    batch: &mut Vec<u8>,
    line: impl Fn(&mut Vec<u8>, &K, &V) -> serde_json::Result<()>,
) -> io::Result<()> {
    for (key, value) in map.range((after.clone(), Bound::Unbounded)) {
        line(batch, key, value)?;
        batch.push(b'\n');
        *after = Bound::Excluded(key.clone());
        if batch.len() >= BATCH {
            break;
        }
    }
    Ok(())
}

/// Writes batches until one is empty, and gives the size. A kill at any instant leaves the old file or the new.
fn replace(path: &Path, stopped: bool, mut fill: impl FnMut(&mut Vec<u8>) -> io::Result<()>) -> io::Result<u64> {
    let draft = path.with_extension("draft");
    let mut write = || {
        let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        let heading = serde_json::to_string(&PreviousRun { saved: unix_millis(), stopped })?;
        let mut batch = format!("{FIRST_LINE}{heading}\n").into_bytes();
        while !batch.is_empty() {
            file.write_all(&batch)?;
            batch.clear();
            fill(&mut batch)?;
        }
        file.sync_data()?;
        fs::rename(&draft, path)?;
        Ok(file.metadata()?.len())
    };
    write().inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// Applies every line that is whole, and gives the heading.
fn read<T: DeserializeOwned>(path: &Path, mut apply: impl FnMut(T)) -> Option<PreviousRun> {
    let mut heading = None;
    let mut read = || {
        let (mut file, mut line) = (BufReader::new(File::open(path)?), Vec::new());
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
