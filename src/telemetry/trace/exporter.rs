//! The thread that takes batches of calls from the queue, and sends their spans to the collector.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use super::collector::{CollectorClient, ExportError};
use super::queue::SpanQueue;
use super::recording::FinishedCall;
use super::{TraceSettings, spans};
use crate::telemetry::{REPEAT_WARNING_AFTER, Throttle};

/// The pause before each retry of a batch, before jitter. A collector's `Retry-After` can lengthen it.
const BACKOFFS: [Duration; 3] = [Duration::from_secs(1), Duration::from_secs(2), Duration::from_secs(4)];
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

pub struct Exporter {
    collector: CollectorClient,
    /// The attributes that describe this process in every export.
    resource: BTreeMap<String, String>,
    queue: Arc<SpanQueue>,
    is_failing: watch::Sender<bool>,
    warning: Throttle,
}

impl Exporter {
    /// Starts the thread. The returned channel tells whether the latest export failed, and closes when the thread ends.
    pub fn start(settings: TraceSettings, queue: Arc<SpanQueue>) -> io::Result<watch::Receiver<bool>> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(1).build()?;
        let (is_failing, receiver) = watch::channel(false);
        let TraceSettings { collector, resource, delay, .. } = settings;
        let collector = CollectorClient::new(collector);
        let exporter = Self { collector, resource, queue, is_failing, warning: Throttle::new() };
        std::thread::Builder::new().name("traces".into()).spawn(move || runtime.block_on(exporter.run(delay)))?;
        Ok(receiver)
    }

    async fn run(mut self, delay: Duration) {
        let warning = Throttle::new();
        let mut reported = 0;
        while let Some(batch) = self.queue.next_batch(delay).await {
            if !batch.is_empty() {
                let spans = batch.iter().map(FinishedCall::spans).sum::<usize>() as u64;
                let lost = self.export(batch).await.map_or(spans, |rejected| rejected.min(spans));
                self.queue.dropped.add(lost);
                self.queue.exported.add(spans - lost);
            }
            let dropped = self.queue.dropped.get();
            if dropped > reported && warning.allows(REPEAT_WARNING_AFTER) {
                tracing::warn!(spans = dropped - reported, "spans were dropped");
                reported = dropped;
            }
        }
    }

    /// Sends a batch, with retries. Returns how many spans the collector rejected, or `None` if it never took the
    /// batch.
    async fn export(&mut self, batch: Vec<FinishedCall>) -> Option<u64> {
        let body = self.collector.encode(&self.resource, batch.into_iter().flat_map(spans::of).collect());
        let mut backoffs = BACKOFFS.into_iter();
        loop {
            let result = self.collector.send(body.clone()).await;
            self.is_failing.send_replace(result.is_err());
            let ExportError { cause, is_retryable, retry_after } = match result {
                Ok(rejected) => return Some(rejected),
                Err(failure) => failure,
            };
            if self.warning.allows(REPEAT_WARNING_AFTER) {
                tracing::warn!(cause, likely_cause = self.collector.likely_cause(), "cannot export spans");
            }
            let backoff = backoffs.next().filter(|_| is_retryable)?.mul_f64(0.5 + fastrand::f64());
            sleep(retry_after.map_or(backoff, |asked| asked.clamp(backoff, LONGEST_BACKOFF))).await;
        }
    }
}
