//! The access log: one JSON line a call.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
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
            config::AccessLog::File(path) => append_to(path).map_err(|cause| {
                io::Error::new(cause.kind(), format!("access_log: cannot open {}: {cause}", path.display()))
            })?,
        };
        Ok(Some(Self(Output::start(file)?)))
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
