//! The journal's folder: a snapshot, the logs that follow it, and a status that says how the last run ended.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::format::{self, Damage, VERSION};
use crate::journal::record::Event;
use crate::key::Id;

const STATUS: &str = "status";
const DRAFT: &str = "snapshot.draft";
/// The status has a fixed length so that it can be overwritten in place, which works on a full disk.
const STATUS_LENGTH: usize = 256;
/// The size of a memory page is a multiple of this on every system.
const PAGE: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    Running,
    /// Some writes are being sent that the files don't have.
    Unrecorded,
    Stopped,
}

#[derive(Serialize, Deserialize)]
struct Status {
    id: Id,
    /// The boot id tells a kill, after which the system still has every byte that was written, from a power cut.
    boot: Option<String>,
    condition: Condition,
}

#[derive(derive_more::Display, derive_more::From)]
pub enum OpenError {
    #[display("another breakerd is using it, and each needs a folder of its own")]
    Locked,
    #[display(
        "it has format {_0}, from a later release, and this one reads {VERSION}: run that release, or name another folder"
    )]
    NewerFormat(u32),
    #[from]
    Unusable(io::Error),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
enum Part {
    /// A snapshot holds all that came before the log of the same number.
    Snapshot,
    Log,
}

pub struct Folder {
    pub path: PathBuf,
    /// The folder stays locked through this handle for as long as the process lives.
    handle: File,
    /// The journal's id stays the same across restarts.
    pub id: Id,
    /// This run's first log gets this number.
    pub next_number: u64,
    boot: Option<String>,
}

impl Folder {
    /// Locks the folder and applies its events. Also returns the reason why writes may be missing, if there is one.
    ///
    /// A folder that has no id yet gets `id`. Files of formats 1 and 2 may be mixed, as they are during a migration.
    pub fn open(path: &Path, id: Id, mut apply: impl FnMut(Event)) -> Result<(Self, Option<&'static str>), OpenError> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let handle = File::open(path)?;
        handle.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => OpenError::Locked,
            TryLockError::Error(cause) => cause.into(),
        })?;
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok().map(|boot| boot.trim().to_owned());
        let mut folder = Self { path: path.to_owned(), handle, id, next_number: 1, boot };
        let parts = folder.parts()?;
        folder.next_number += parts.last().map_or(0, |&(number, _)| number);
        let names = parts.iter().map(|&(number, part)| name(number, part));
        names.chain([STATUS.to_owned()]).try_for_each(|name| folder.check_version(&name))?;
        let status = folder.read_status(parts.is_empty())?;
        folder.id = status.as_ref().map_or(id, |status| status.id);
        // A folder that holds other programs' files keeps its mode. On a mounted volume the change may be refused.
        if fs::read_dir(path)?.count() <= parts.len() + usize::from(path.join(STATUS).exists()) {
            let _ = folder.handle.set_permissions(Permissions::from_mode(0o700));
        }

        let is_same_boot = status.as_ref().is_some_and(|status| status.boot.is_some() && status.boot == folder.boot);
        let condition = status.map(|status| status.condition);
        let mut gap = match condition {
            None if !parts.is_empty() => Some("its status is missing"),
            Some(Condition::Unrecorded) => Some("the disk was full or stalled when it last ran"),
            Some(Condition::Running) if !is_same_boot => Some("the machine went down while it ran"),
            _ => None,
        };
        let was_killed = is_same_boot && condition == Some(Condition::Running);
        let current = &parts[parts.iter().rposition(|&(_, part)| part == Part::Snapshot).unwrap_or(0)..];
        if !is_complete(current) {
            gap = Some("a file is missing");
        }
        for &(number, part) in current {
            if !folder.replay(number, part, was_killed, &mut apply)? {
                gap = Some("a file is cut off or damaged");
            }
        }
        Ok((folder, gap))
    }

    fn read_status(&self, is_only_file: bool) -> io::Result<Option<Status>> {
        let mut bytes = Vec::new();
        let _ = File::open(self.path.join(STATUS)).and_then(|file| file.take(4096).read_to_end(&mut bytes));
        match format::split_first_line(&bytes) {
            None if is_only_file && bytes.iter().any(|&byte| byte != 0) => {
                Err(io::Error::other("it has a file named status that is not breakerd's: name a folder of its own"))
            }
            found => Ok(found.and_then(|(_, rest)| serde_json::from_slice(rest).ok())),
        }
    }

    /// Applies a file's events, and returns whether the file has every record that a call has waited for.
    fn replay(&self, number: u64, part: Part, was_killed: bool, apply: &mut impl FnMut(Event)) -> io::Result<bool> {
        let (path, mut ends_with_gap) = (self.path.join(name(number, part)), false);
        let damage = format::read_records(File::open(&path)?, |event| {
            ends_with_gap = matches!(event, Event::Gap { .. });
            apply(event);
        })?;
        Ok(match (part, damage) {
            (Part::Snapshot, None) => ends_with_gap,
            (Part::Log, None) => true,
            // A kill can end a write between two pages. The calls in it were still waiting, so none was sent.
            (Part::Log, Some(Damage::CutRecord(start))) if was_killed && fs::metadata(&path)?.len() % PAGE == 0 => {
                OpenOptions::new().write(true).open(&path).and_then(|log| log.set_len(start)).is_ok()
            }
            (_, Some(_)) => false,
        })
    }

    fn check_version(&self, name: &str) -> Result<(), OpenError> {
        let mut start = Vec::new();
        match File::open(self.path.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            file => file?.take(64).read_to_end(&mut start)?,
        };
        match format::split_first_line(&start) {
            Some((version, _)) if version > VERSION => Err(OpenError::NewerFormat(version)),
            _ => Ok(()),
        }
    }

    /// Returns the snapshots and logs in the order in which they were written.
    fn parts(&self) -> io::Result<Vec<(u64, Part)>> {
        let parse = |(part, number): (&str, &str)| number.parse().ok().zip(part.parse().ok());
        let mut parts = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let found = entry?.file_name();
            let parsed = found.to_str().and_then(|found| found.split_once('-')).and_then(parse);
            parts.extend(parsed.filter(|&(number, part)| found == *name(number, part)));
        }
        parts.sort();
        Ok(parts)
    }

    fn create(&self, name: &str, truncate: bool) -> io::Result<File> {
        OpenOptions::new().write(true).create(true).truncate(truncate).mode(0o600).open(self.path.join(name))
    }

    /// Overwrites the status, and returns its file so that the caller can sync it.
    pub fn set_condition(&self, condition: Condition) -> io::Result<File> {
        let status = serde_json::to_string(&Status { id: self.id, boot: self.boot.clone(), condition })?;
        let file = self.create(STATUS, false)?;
        file.write_all_at(format!("{:STATUS_LENGTH$}\n", format::first_line() + &status).as_bytes(), 0)?;
        Ok(file)
    }

    /// Removes the status. That also tells the next run of a gap, and works on a full disk that can't overwrite in place.
    pub fn remove_status(&self) -> io::Result<()> {
        fs::remove_file(self.path.join(STATUS))
    }

    pub fn create_log(&self, number: u64) -> io::Result<File> {
        let mut log = self.create(&name(number, Part::Log), true)?;
        log.write_all(format::first_line().as_bytes())?;
        Ok(log)
    }

    /// Writes a snapshot, removes the files that it replaces, and returns its size.
    pub fn write_snapshot(&self, number: u64, events: impl Iterator<Item = Event>) -> io::Result<u64> {
        // The log that follows the snapshot is new, so its name must reach the disk too.
        self.handle.sync_all()?;
        let draft = self.path.join(DRAFT);
        let size = self.write_draft(events).inspect_err(|_| drop(fs::remove_file(&draft)))?;
        fs::rename(draft, self.path.join(name(number, Part::Snapshot)))?;
        self.handle.sync_all()?;
        for (older, part) in self.parts()?.into_iter().filter(|&(other, _)| other < number) {
            fs::remove_file(self.path.join(name(older, part)))?;
        }
        Ok(size)
    }

    fn write_draft(&self, events: impl Iterator<Item = Event>) -> io::Result<u64> {
        let (mut draft, mut record) = (BufWriter::with_capacity(64 << 10, self.create(DRAFT, true)?), Vec::new());
        draft.write_all(format::first_line().as_bytes())?;
        for event in events {
            record.clear();
            format::append_record(&event, &mut record);
            draft.write_all(&record)?;
        }
        let file = draft.into_inner()?;
        file.sync_all()?;
        Ok(file.metadata()?.len())
    }
}

/// Returns whether no file is missing. The logs are numbered from the snapshot, or from 1 if there is no snapshot.
fn is_complete(parts: &[(u64, Part)]) -> bool {
    let (first, logs) = match parts {
        [(_, Part::Snapshot)] => return false,
        [(number, Part::Snapshot), logs @ ..] => (*number, logs),
        logs => (1, logs),
    };
    logs.iter().zip(first..).all(|(&(number, _), expected)| number == expected)
}

fn name(number: u64, part: Part) -> String {
    format!("{part}-{number:08}")
}
