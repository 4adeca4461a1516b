//! The threads that serve calls, each with a runtime of its own. The main thread keeps the admin port and signals.

use std::io;
use std::thread::JoinHandle;

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::threads::spawn_vital;

/// A busy worker runs this many tasks before it asks the system for more events, so that it finishes a round of calls first.
const TASKS_BETWEEN_POLLS: u32 = 512;

pub struct Worker {
    pub runtime: Handle,
    stop: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

impl Worker {
    pub fn start(index: usize) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().event_interval(TASKS_BETWEEN_POLLS).build()?;
        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel();
        let thread = spawn_vital(&format!("worker-{index}"), move || {
            let _ = runtime.block_on(stopped);
            runtime.shutdown_background();
        })?;
        Ok(Self { runtime: handle, stop, thread })
    }

    /// Drops whatever still runs on the worker, and waits for its thread to end.
    pub fn stop(self) {
        drop(self.stop);
        let _ = self.thread.join();
    }
}
