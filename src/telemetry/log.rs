//! breakerd's own log, on standard error. It is plain text on a terminal, and JSON lines elsewhere.

use std::io::{self, IsTerminal};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use super::record::UNHEARD_TARGET;
use super::sink::LogThread;

/// Flushes the log when it is dropped, so keep it until the process exits.
pub struct LogGuard(LogThread);

/// Starts the log and installs a panic hook. Call it only once.
pub fn start(level: LevelFilter) -> io::Result<LogGuard> {
    let output = LogThread::start("the log", io::stderr())?;
    // Dependencies' messages are never logged, at any level, because they may quote a request.
    let own = Targets::new().with_target("breakerd", level).with_target(UNHEARD_TARGET, LevelFilter::WARN);
    let sink = output.sink.clone();
    let format = tracing_subscriber::fmt().with_max_level(LevelFilter::TRACE).with_target(false).with_writer(sink);
    if io::stderr().is_terminal() {
        format.finish().with(own).init();
    } else {
        format.json().flatten_event(true).finish().with(own).init();
    }
    // A panic's message may quote a request too, so only its location is logged.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!(at = panic.location().map(tracing::field::display), "panicked: this is a bug in breakerd");
    }));
    Ok(LogGuard(output))
}

impl Drop for LogGuard {
    fn drop(&mut self) {
        self.0.flush();
    }
}
