//! A bounded queue of lines with a thread that writes them, so that a log nobody reads can't hold up a call.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Count;

/// The most that waits to be written. As much again can be in the writer's hands.
const CAPACITY: usize = 1 << 20;
/// A pipe keeps a write of this size in one piece, so lines stay whole where two logs share one.
const ATOMIC_WRITE: usize = 4096;
/// Lines gather for this long after a write, so that a busy log doesn't wake the thread for each one.
const GATHER: Duration = Duration::from_millis(10);

static DROPPED: Count = Count::new();

pub fn dropped_lines() -> u64 {
    DROPPED.get()
}

#[derive(Default)]
pub struct Sink {
    queue: Mutex<Queue>,
    filled: Condvar,
    emptied: Condvar,
}

#[derive(Default)]
struct Queue {
    lines: Vec<u8>,
    dropped: u64,
    /// How many of the dropped lines a warning has told of.
    reported: u64,
    writing: bool,
    closed: bool,
}

/// Owns a sink's thread, which writes what is left and ends once this is dropped.
pub struct Output {
    pub sink: Arc<Sink>,
}

impl Output {
    pub fn start(output: impl Write + Send + 'static) -> io::Result<Self> {
        Self::start_named("the log", output)
    }

    /// `name` is what warnings about dropped lines call it.
    pub fn start_named(name: &'static str, output: impl Write + Send + 'static) -> io::Result<Self> {
        let output = Writer { name, output, is_mid_line: false, is_failing: false };
        let sink = Arc::new(Sink::default());
        let writer = sink.clone();
        std::thread::Builder::new()
            .name("log".to_owned())
            .stack_size(256 << 10)
            .spawn(move || writer.write_until_closed(output))?;
        Ok(Self { sink })
    }

    /// Waits for the lines to be written, but not for a reader that has stopped.
    pub fn flush(&self) {
        let unfinished = |queue: &mut Queue| queue.writing || !queue.lines.is_empty();
        self.sink.emptied.wait_while_for(&mut self.sink.queue.lock(), unfinished, Duration::from_millis(400));
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.sink.queue.lock().closed = true;
        self.sink.filled.notify_one();
    }
}

impl Sink {
    pub fn push(&self, line: &[u8]) {
        let mut queue = self.queue.lock();
        if queue.lines.len() + line.len() > CAPACITY {
            queue.dropped += 1;
            return DROPPED.add(1);
        }
        queue.lines.extend_from_slice(line);
        self.filled.notify_one();
    }

    fn write_until_closed(&self, mut writer: Writer<impl Write>) {
        let mut lines = Vec::new();
        let mut queue = self.queue.lock();
        loop {
            self.filled.wait_while(&mut queue, |queue| queue.lines.is_empty() && !queue.closed);
            if queue.lines.is_empty() {
                return;
            }
            std::mem::swap(&mut queue.lines, &mut lines);
            queue.writing = true;
            writer.report_dropped(&mut queue);
            let dropped = MutexGuard::unlocked(&mut queue, || writer.write_lines(&lines));
            queue.dropped += dropped;
            writer.report_dropped(&mut queue);
            lines.clear();
            queue.writing = false;
            self.emptied.notify_all();
            MutexGuard::unlocked(&mut queue, || std::thread::sleep(GATHER));
        }
    }
}

struct Writer<W> {
    name: &'static str,
    output: W,
    /// A failed write has left part of a line behind.
    is_mid_line: bool,
    is_failing: bool,
}

impl<W: Write> Writer<W> {
    /// The warning may come to this very queue, so it waits for an empty one. A disk that fills again can still
    /// cost it, and then the next one's `total` makes up for that.
    fn report_dropped(&self, queue: &mut MutexGuard<'_, Queue>) {
        if self.is_failing || !queue.lines.is_empty() || queue.dropped == queue.reported {
            return;
        }
        let total = queue.dropped;
        let lines = total - std::mem::replace(&mut queue.reported, total);
        MutexGuard::unlocked(queue, || tracing::warn!(lines, total, "{} has dropped lines", self.name));
    }

    /// Gives the number of lines that it had to drop.
    fn write_lines(&mut self, mut lines: &[u8]) -> u64 {
        let result = self.write_all(&mut lines);
        let dropped = lines.iter().filter(|&&byte| byte == b'\n').count() as u64;
        DROPPED.add(dropped);
        if let (Err(cause), false) = (&result, self.is_failing) {
            tracing::error!(%cause, "{} cannot be written: its lines are dropped until it can", self.name);
        }
        self.is_failing = result.is_err();
        dropped
    }

    /// Leaves in `lines` what was not written.
    fn write_all(&mut self, lines: &mut &[u8]) -> io::Result<()> {
        if self.is_mid_line {
            self.write_some(b"\n")?;
        }
        while !lines.is_empty() {
            let fitting = &lines[..lines.len().min(ATOMIC_WRITE)];
            let end = fitting.iter().rposition(|&byte| byte == b'\n').map_or(fitting.len(), |last| last + 1);
            *lines = &lines[self.write_some(&fitting[..end])?..];
        }
        Ok(())
    }

    fn write_some(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match self.output.write(bytes) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => {
                    self.is_mid_line = bytes[written - 1] != b'\n';
                    return Ok(written);
                }
                // Another process that shares the pipe may have made it non-blocking, as Node does.
                Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                    std::thread::sleep(GATHER)
                }
                Err(error) => return Err(error),
            }
        }
    }
}

/// `tracing-subscriber` hands over each event in one write.
impl Write for &Sink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
