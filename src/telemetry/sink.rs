//! A bounded queue of log lines, and a thread that writes them out. When the output is slow or broken, lines are
//! dropped and counted, so that logging never holds up a call.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Count;

/// The most bytes that wait in the queue. The thread may be writing as many again.
const CAPACITY: usize = 1 << 20;
/// The most bytes in one write. A pipe keeps such a write in one piece, so lines stay whole when two logs share a pipe.
const ATOMIC_WRITE: usize = 4096;
/// How long the thread sleeps after a write, so that a busy log doesn't wake it for every line.
const GATHER: Duration = Duration::from_millis(10);

static DROPPED: Count = Count::new();

/// Returns how many lines all the logs together have dropped.
pub fn dropped_lines() -> u64 {
    DROPPED.get()
}

/// The queue between the code that logs lines and the thread that writes them.
#[derive(Default)]
pub struct Sink {
    queue: Mutex<PendingLines>,
    filled: Condvar,
    emptied: Condvar,
}

#[derive(Default)]
struct PendingLines {
    lines: Vec<u8>,
    dropped: u64,
    /// How many of the dropped lines a warning has already reported.
    reported: u64,
    writing: bool,
    closed: bool,
}

/// Owns a sink's thread. When this is dropped, the thread writes the remaining lines and ends.
pub struct LogThread {
    pub sink: Arc<Sink>,
}

impl LogThread {
    /// Starts a thread that writes to `output`. Warnings about dropped lines call the log by `name`.
    pub fn start(name: &'static str, output: impl Write + Send + 'static) -> io::Result<Self> {
        let output = Destination { name, output, is_mid_line: false, is_failing: false };
        let sink = Arc::new(Sink::default());
        let shared = sink.clone();
        let thread = std::thread::Builder::new().name("log".to_owned()).stack_size(256 << 10);
        thread.spawn(move || shared.write_until_closed(output))?;
        Ok(Self { sink })
    }

    /// Waits for the queued lines to be written, but only briefly, in case the output's reader has stopped.
    pub fn flush(&self) {
        let unfinished = |queue: &mut PendingLines| queue.writing || !queue.lines.is_empty();
        self.sink.emptied.wait_while_for(&mut self.sink.queue.lock(), unfinished, Duration::from_millis(400));
    }
}

impl Drop for LogThread {
    fn drop(&mut self) {
        self.sink.queue.lock().closed = true;
        self.sink.filled.notify_one();
    }
}

impl Sink {
    /// Queues a line, which must end with a newline. If the queue is full, the line is dropped.
    pub fn push(&self, line: &[u8]) {
        let mut queue = self.queue.lock();
        if queue.lines.len() + line.len() > CAPACITY {
            queue.dropped += 1;
            return DROPPED.add(1);
        }
        queue.lines.extend_from_slice(line);
        self.filled.notify_one();
    }

    fn write_until_closed(&self, mut writer: Destination<impl Write>) {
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

/// The file or pipe that a log is written to.
struct Destination<W> {
    name: &'static str,
    output: W,
    /// Whether the last write ended partway through a line. After a failure, a newline must then come first.
    is_mid_line: bool,
    is_failing: bool,
}

impl<W: Write> Destination<W> {
    /// Warns of newly dropped lines. The warning may go into this same queue, so it waits until the queue is empty. If
    /// the warning is lost too, the `total` in the next one makes up for it.
    fn report_dropped(&self, queue: &mut MutexGuard<'_, PendingLines>) {
        if self.is_failing || !queue.lines.is_empty() || queue.dropped == queue.reported {
            return;
        }
        let total = queue.dropped;
        let lines = total - std::mem::replace(&mut queue.reported, total);
        MutexGuard::unlocked(queue, || tracing::warn!(lines, total, "{} has dropped lines", self.name));
    }

    /// Writes the lines, and returns how many were dropped because the output failed.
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

    /// Writes `lines` in pieces that end at a line's end. After an error, `lines` holds what was not written.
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

    /// Writes at least one byte, waiting if the output is full, and returns how many.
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

/// Lets `tracing-subscriber` write to the sink. It passes each event in one write, so a write is a whole line.
impl Write for &Sink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
