//! The access log, which has one line of JSON for each call.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{OFlags, fcntl_setfl};

use super::record::Line;
use super::sink::LogThread;
use crate::config;

pub struct AccessLog(LogThread);

impl AccessLog {
    /// Opens the log that the `access_log` setting names, or returns `None` if it is off.
    pub fn open(target: &config::AccessLog) -> io::Result<Option<Self>> {
        let file = match target {
            config::AccessLog::Off => return Ok(None),
            config::AccessLog::Stdout => io::stdout().as_fd().try_clone_to_owned()?.into(),
            config::AccessLog::File(file) => append_to(&file.path)
                .map_err(|cause| io::Error::new(cause.kind(), format!("access_log: cannot open {file}: {cause}")))?,
        };
        let output = LogThread::start("the access log", file)?;
        if matches!(target, config::AccessLog::File(file) if ends_mid_line(&file.path)) {
            output.sink.push(b"\n");
        }
        Ok(Some(Self(output)))
    }

    pub fn write(&self, line: &Line<'_>) {
        if let Ok(mut text) = serde_json::to_vec(line) {
            text.push(b'\n');
            self.0.sink.push(&text);
        }
    }

    pub fn flush(&self) {
        self.0.flush();
    }
}

/// Returns whether the file ends partway through a line, as after a full disk. The next line must not be joined to it.
fn ends_mid_line(path: &Path) -> bool {
    let length = path.metadata().ok().filter(|file| file.is_file()).map_or(0, |file| file.len());
    let mut last = [0];
    length > 0 && File::open(path).and_then(|file| file.read_exact_at(&mut last, length - 1)).is_ok() && last != *b"\n"
}

/// Opens a file for appending. The open doesn't block, as it otherwise would on a named pipe with no reader, but later
/// writes do.
fn append_to(path: &Path) -> io::Result<File> {
    let non_blocking = OFlags::NONBLOCK.bits() as i32;
    let file = OpenOptions::new().append(true).create(true).mode(0o640).custom_flags(non_blocking).open(path)?;
    fcntl_setfl(&file, OFlags::APPEND)?;
    Ok(file)
}
