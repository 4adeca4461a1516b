//! The log on standard error: readable on a terminal, JSON lines elsewhere.

use std::io::{self, IsTerminal};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use super::record::UNHEARD_TARGET;
use super::sink::Output;

/// Writes out the last lines when dropped.
pub struct Log(Output);

pub fn start(level: LevelFilter) -> io::Result<Log> {
    let output = Output::start(io::stderr())?;
    // Dependencies stay silent at every level: theirs may quote a request.
    let own = Targets::new().with_target("breakerd", level).with_target(UNHEARD_TARGET, LevelFilter::WARN);
    let format = tracing_subscriber::fmt()
        .with_max_level(LevelFilter::TRACE)
        .with_target(false)
        .with_writer(output.sink.clone());
    if io::stderr().is_terminal() {
        format.finish().with(own).init();
    } else {
        format.json().flatten_event(true).finish().with(own).init();
    }
    // A panic's message may quote a request too.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!(at = panic.location().map(tracing::field::display), "panicked: this is a bug in breakerd");
    }));
    Ok(Log(output))
}

impl Drop for Log {
    fn drop(&mut self) {
        self.0.flush();
    }
}
