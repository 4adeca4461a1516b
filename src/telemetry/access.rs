//! The access log: one JSON line a call.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{OFlags, fcntl_setfl};

use super::record::Line;
use super::sink::Output;
use crate::config;

pub struct AccessLog(Output);

impl AccessLog {
    pub fn open(target: &config::AccessLog) -> io::Result<Option<Self>> {
        let file = match target {
            config::AccessLog::Off => return Ok(None),
            config::AccessLog::Stdout => io::stdout().as_fd().try_clone_to_owned()?.into(),
            config::AccessLog::File(file) => append_to(&file.path)
                .map_err(|cause| io::Error::new(cause.kind(), format!("access_log: cannot open {file}: {cause}")))?,
        };
        let output = Output::start_named("the access log", file)?;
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

/// As a full disk leaves it. The next line must not be joined to that one.
fn ends_mid_line(path: &Path) -> bool {
    let length = path.metadata().ok().filter(|file| file.is_file()).map_or(0, |file| file.len());
    let mut last = [0];
    length > 0 && File::open(path).and_then(|file| file.read_exact_at(&mut last, length - 1)).is_ok() && last != *b"\n"
}

/// Opens without waiting, as a named pipe with no reader would make it.
fn append_to(path: &Path) -> io::Result<File> {
    let file = OpenOptions::new()
        .append(true)
        .create(true)
        .mode(0o640)
        .custom_flags(OFlags::NONBLOCK.bits() as i32)
        .open(path)?;
    fcntl_setfl(&file, OFlags::APPEND)?;
    Ok(file)
}
