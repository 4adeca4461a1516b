//! The journal's folder: a snapshot, the logs that follow it, and a status that says how the last run ended.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::entry::Event;
use super::format::{self, Damage};
use crate::key::Id;

const STATUS: &str = "status";
const DRAFT: &str = "snapshot.draft";
/// It is overwritten in place, which works on a full disk.
const STATUS_LENGTH: usize = 256;
/// Every size of page is a multiple of this.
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
    /// After a kill the system still has every byte that was written. After a power cut it has another boot id.
    boot: Option<String>,
    condition: Condition,
}

pub enum OpenError {
    Locked,
    NewerFormat(u32),
    Unusable(io::Error),
}

impl From<io::Error> for OpenError {
    fn from(error: io::Error) -> Self {
        Self::Unusable(error)
    }
}

impl std::fmt::Display for OpenError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Locked => write!(formatter, "another breakerd is using it, and each needs a folder of its own"),
            Self::NewerFormat(version) => write!(
                formatter,
                "it has format {version}, from a later release, and this one reads {}: run that release, or name another folder",
                format::VERSION
            ),
            Self::Unusable(cause) => cause.fmt(formatter),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    /// Holds all that came before the log of the same number.
    Snapshot,
    Log,
}

pub struct Folder {
    path: PathBuf,
    /// Locked for as long as the process lives.
    handle: File,
    /// Stays the same across restarts.
    pub id: Id,
    boot: Option<String>,
}

/// What opening found.
pub struct Found {
    pub next_number: u64,
    /// Why writes may be missing.
    pub gap: Option<&'static str>,
}

impl Folder {
    /// `id` is for a folder that has none yet.
    pub fn open(path: &Path, id: Id, mut apply: impl FnMut(Event)) -> Result<(Self, Found), OpenError> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let handle = File::open(path)?;
        handle.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => OpenError::Locked,
            TryLockError::Error(cause) => cause.into(),
        })?;
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok().map(|boot| boot.trim().to_owned());
        let mut folder = Self { path: path.to_owned(), handle, id, boot };
        let parts = folder.parts()?;
        let names = parts.iter().map(|&(number, part)| name(number, part));
        names.chain([STATUS.to_owned()]).try_for_each(|name| folder.check_version(&name))?;
        let status = folder.read_status(parts.is_empty())?;
        folder.id = status.as_ref().map_or(id, |status| status.id);
        // A folder that holds others' files isn't ours to close, and a volume's may not be ours to change.
        if fs::read_dir(path)?.count() <= parts.len() + usize::from(path.join(STATUS).exists()) {
            let _ = folder.handle.set_permissions(Permissions::from_mode(0o700));
        }

        let mut gap = match &status {
            None => (!parts.is_empty()).then_some("its status is missing"),
            Some(Status { condition: Condition::Unrecorded, .. }) => {
                Some("the disk was full or stalled when it last ran")
            }
            Some(Status { condition: Condition::Running, boot, .. }) if *boot != folder.boot || boot.is_none() => {
                Some("the machine went down while it ran")
            }
            Some(_) => None,
        };
        let was_killed = gap.is_none() && status.is_some_and(|status| status.condition == Condition::Running);
        let current = &parts[parts.iter().rposition(|&(_, part)| part == Part::Snapshot).unwrap_or(0)..];
        if !is_complete(current) {
            gap = Some("a file is missing");
        }
        for &(number, part) in current {
            if !folder.replay(number, part, was_killed, &mut apply)? {
                gap = Some("a file is cut off or damaged");
            }
        }
        Ok((folder, Found { next_number: parts.last().map_or(1, |(number, _)| number + 1), gap }))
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

    /// Says whether the file has all that was ever waited for.
    fn replay(&self, number: u64, part: Part, was_killed: bool, apply: &mut impl FnMut(Event)) -> io::Result<bool> {
        let (path, mut ends_with_gap) = (self.path.join(name(number, part)), false);
        let damage = format::read(File::open(&path)?, |event| {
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
            Some((version, _)) if version > format::VERSION => Err(OpenError::NewerFormat(version)),
            _ => Ok(()),
        }
    }

    /// In the order in which they were written.
    fn parts(&self) -> io::Result<Vec<(u64, Part)>> {
        let parse = |name: &str| match name.split_once('-')? {
            ("snapshot", number) => Some((number.parse().ok()?, Part::Snapshot)),
            ("log", number) => Some((number.parse().ok()?, Part::Log)),
            _ => None,
        };
        let mut parts = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            parts.extend(
                entry?
                    .file_name()
                    .to_str()
                    .and_then(|found| parse(found).filter(|&(number, part)| name(number, part) == found)),
            );
        }
        parts.sort();
        Ok(parts)
    }

    fn create(&self, name: &str, truncate: bool) -> io::Result<File> {
        OpenOptions::new().write(true).create(true).truncate(truncate).mode(0o600).open(self.path.join(name))
    }

    /// Gives the file, for those who also need the status on the disk itself.
    pub fn set_condition(&self, condition: Condition) -> io::Result<File> {
        let status = serde_json::to_string(&Status { id: self.id, boot: self.boot.clone(), condition })?;
        let file = self.create(STATUS, false)?;
        file.write_all_at(format!("{:STATUS_LENGTH$}\n", format::first_line() + &status).as_bytes(), 0)?;
        Ok(file)
    }

    /// A missing status also means a gap, and needs no room on a disk that can't overwrite in place.
    pub fn remove_status(&self) -> io::Result<()> {
        fs::remove_file(self.path.join(STATUS))
    }

    pub fn create_log(&self, number: u64) -> io::Result<File> {
        let mut log = self.create(&name(number, Part::Log), true)?;
        log.write_all(format::first_line().as_bytes())?;
        Ok(log)
    }

    pub fn sync(&self) -> io::Result<()> {
        self.handle.sync_all()
    }

    /// Removes the files that it takes the place of, and gives its size.
    pub fn write_snapshot(&self, number: u64, events: impl Iterator<Item = Event>) -> io::Result<u64> {
        let draft = self.path.join(DRAFT);
        let size = self.write_draft(events).inspect_err(|_| drop(fs::remove_file(&draft)))?;
        fs::rename(draft, self.path.join(name(number, Part::Snapshot)))?;
        self.sync()?;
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
            format::encode(&event, &mut record);
            draft.write_all(&record)?;
        }
        let file = draft.into_inner()?;
        file.sync_all()?;
        Ok(file.metadata()?.len())
    }
}

/// A snapshot is followed by the log of its number, and each log by the next. With no snapshot they start at 1.
fn is_complete(parts: &[(u64, Part)]) -> bool {
    let (first, logs) = match parts {
        [(_, Part::Snapshot)] => return false,
        [(number, Part::Snapshot), logs @ ..] => (*number, logs),
        logs => (1, logs),
    };
    logs.iter().zip(first..).all(|(&(number, _), expected)| number == expected)
}

fn name(number: u64, part: Part) -> String {
    format!("{}-{number:08}", if part == Part::Log { "log" } else { "snapshot" })
}
