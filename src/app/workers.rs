//! The threads that serve calls, each with a runtime of its own. The main thread keeps the admin port and signals.

use std::io;
use std::sync::Arc;

use tokio::runtime::{Builder, Handle};

use crate::journal::{Driver, Running};

/// Lets a busy worker finish one batch of calls before it asks the system for the next.
const TASKS_BETWEEN_POLLS: u32 = 512;

/// Dropping it ends the thread and whatever still runs there.
pub struct Worker {
    pub runtime: Handle,
    pub driver: Arc<Driver>,
    _running: Running,
}

impl Worker {
    pub fn start(index: usize) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().event_interval(TASKS_BETWEEN_POLLS).build()?;
        let handle = runtime.handle().clone();
        let (driver, _running) = Driver::start(format!("worker-{index}"), runtime)?;
        Ok(Self { runtime: handle, driver, _running })
    }
}
