//! The thread that runs a worker's runtime. Between two rounds of tasks it writes the log itself, which costs one system
//! call, where handing that to another thread costs four and two sleeps. It lays the runtime aside meanwhile, so if the
//! disk stalls, a new thread takes over and the worker's calls go on.

use std::io;
use std::sync::{Arc, OnceLock, mpsc};

use parking_lot::Mutex;
use tokio::runtime::{Handle, Runtime};
use tokio::sync::{Notify, oneshot};

use crate::journal::store::Store;

pub struct Driver {
    pub(super) runtime: Handle,
    pub(super) store: OnceLock<Arc<Store>>,
    pub(super) has_to_write: Notify,
    name: String,
    /// Whichever thread takes it runs the worker.
    unattended: Mutex<Option<Work>>,
}

struct Work {
    runtime: Runtime,
    stopped: oneshot::Receiver<()>,
    _until_ended: mpsc::Sender<()>,
}

/// Dropping it ends whatever still runs on the worker. It doesn't wait for a thread that the disk has kept.
pub struct Running {
    stop: Option<oneshot::Sender<()>>,
    ended: mpsc::Receiver<()>,
}

impl Driver {
    pub fn start(name: String, runtime: Runtime) -> io::Result<(Arc<Self>, Running)> {
        let ((stop, stopped), (_until_ended, ended)) = (oneshot::channel(), mpsc::channel());
        let driver = Arc::new(Self {
            runtime: runtime.handle().clone(),
            store: OnceLock::new(),
            has_to_write: Notify::new(),
            name,
            unattended: Mutex::new(Some(Work { runtime, stopped, _until_ended })),
        });
        driver.take_over()?;
        Ok((driver, Running { stop: Some(stop), ended }))
    }

    /// Starts a thread for the worker, if its own is at the disk.
    pub(super) fn take_over(self: &Arc<Self>) -> io::Result<()> {
        if self.unattended.lock().is_some() {
            let driver = self.clone();
            std::thread::Builder::new().name(self.name.clone()).spawn(move || driver.run())?;
        }
        Ok(())
    }

    fn run(&self) {
        let mut written = None;
        while let Some(mut work) = self.take_work() {
            let has_to_write = work.runtime.block_on(async {
                // From inside the runtime, waking its tasks takes no system call.
                self.announce(written);
                tokio::select! {
                    biased;
                    _ = &mut work.stopped => false,
                    () = self.has_to_write.notified() => true,
                }
            });
            if !has_to_write {
                return work.runtime.shutdown_background();
            }
            *self.unattended.lock() = Some(work);
            written = self.store.get().and_then(|store| store.write_here());
        }
        self.announce(written);
    }

    fn take_work(&self) -> Option<Work> {
        self.unattended.lock().take()
    }

    fn announce(&self, written: Option<u64>) {
        if let Some((disk, written)) = self.store.get().and_then(|store| store.disk.as_ref()).zip(written) {
            disk.announce(written);
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stop = None;
        let _ = self.ended.recv();
    }
}
