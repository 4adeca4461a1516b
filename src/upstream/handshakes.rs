//! The handshakes that are under way with one gateway. `policy/handshakes.rs` decides how long each may take.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::{ConnectError, ConnectFailure};
use crate::clock;
use crate::policy::Moment;
use crate::policy::handshakes::{ConnectWait, HandshakeProgress};

/// Calls start at most this many HTTP/1.1 handshakes at once. A batch could otherwise start so many that the gateway
/// has no time for the connections that are open.
const MOST_AT_ONCE: usize = 256;
/// A call that arrives while this many handshakes are under way is taken to be in a queue.
const SHORTEST_QUEUE: usize = 32;

pub struct Handshakes {
    permits: Arc<Semaphore>,
    /// Each [`Handshake`] holds a clone of this, so the reference count gives the number under way.
    under_way: Arc<()>,
    progress: Mutex<HandshakeProgress>,
}

/// One attempt to open a connection, from the DNS look-up to the end of TLS.
pub struct Handshake<'a> {
    all: &'a Handshakes,
    wait: ConnectWait,
    began: Moment,
    _counted: Arc<()>,
}

impl Default for Handshakes {
    fn default() -> Self {
        Self { permits: Arc::new(Semaphore::new(MOST_AT_ONCE)), under_way: Arc::default(), progress: Mutex::default() }
    }
}

impl Handshakes {
    pub fn count(&self) -> usize {
        Arc::strong_count(&self.under_way) - 1
    }

    /// Returns whether a handshake that began now would be in a queue.
    pub fn have_queue(&self) -> bool {
        self.count() >= SHORTEST_QUEUE || self.permits.available_permits() == 0
    }

    /// Waits for `step`, which ends when handshakes of other calls do.
    pub async fn behind_others<T>(
        &self,
        wait: ConnectWait,
        step: impl Future<Output = T>,
    ) -> Result<T, ConnectFailure> {
        // Every handshake is ahead of one that has yet to begin.
        self.in_time(wait, Moment::MAX, pin!(step)).await
    }

    /// Waits for a permit to start an HTTP/1.1 handshake.
    pub async fn permit(&self, wait: ConnectWait) -> Result<OwnedSemaphorePermit, ConnectFailure> {
        let permit = self.behind_others(wait, self.permits.clone().acquire_owned()).await?;
        permit.map_err(|_| ConnectFailure::Resources)
    }

    pub fn begin(&self, wait: ConnectWait) -> Handshake<'_> {
        Handshake { all: self, wait, began: clock::now(), _counted: self.under_way.clone() }
    }

    /// Runs `step` until the deadline of a handshake that began at `began`, which may move meanwhile.
    async fn in_time<T>(
        &self,
        wait: ConnectWait,
        began: Moment,
        mut step: impl Future<Output = T> + Unpin,
    ) -> Result<T, ConnectFailure> {
        loop {
            let now = clock::now();
            let due = self.progress.lock().deadline(wait, began, now);
            if due <= now {
                let is_moving = self.progress.lock().moved_at(wait, began, now).is_some();
                return Err(if is_moving { ConnectFailure::Queue } else { ConnectFailure::Timeout });
            }
            if let Some(output) = clock::before(due, &mut step).await {
                return Ok(output);
            }
        }
    }
}

impl Handshake<'_> {
    /// Runs one step of the handshake. If time runs out, `stage` is the cause that is logged.
    pub async fn step<T>(&self, stage: &'static str, step: impl Future<Output = T>) -> Result<T, ConnectError> {
        self.all.in_time(self.wait, self.began, pin!(step)).await.map_err(|failure| match failure {
            ConnectFailure::Queue => failure.because("half of the call's timeout passed in a queue of handshakes"),
            _ => {
                self.all.progress.lock().note_timeout();
                failure.because(stage)
            }
        })
    }

    pub fn time_left(&self) -> Duration {
        let now = clock::now();
        self.all.progress.lock().deadline(self.wait, self.began, now).saturating_sub(now)
    }

    /// Notes the success, and returns how long the handshake took. For one that was queued it returns `None`, because
    /// that time says nothing about how far away the gateway is.
    pub fn note_success(self) -> Option<Duration> {
        let now = clock::now();
        self.all.progress.lock().note_success(self.wait, self.began, now);
        (!self.wait.is_queued).then(|| now.saturating_sub(self.began))
    }
}
