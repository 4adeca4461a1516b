//! The thread that takes batches from the queue to the collector.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::collector::{Collector, Failure};
use super::otlp::{Export, KeyValue};
use super::queue::Queue;
use super::recording::Finished;
use super::{Settings, spans};
use crate::telemetry::{REPEAT_WARNING_AFTER, Throttle};

/// Before each further try of a batch, unless the collector names a time.
const BACKOFFS: [Duration; 3] = [Duration::from_secs(1), Duration::from_secs(2), Duration::from_secs(4)];
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// The most that a stop waits for the last spans.
const LAST_EXPORT: Duration = Duration::from_millis(500);

pub struct Exporter {
    /// Closed when the thread ends.
    is_failing: watch::Receiver<bool>,
}

struct Task {
    collector: Collector,
    resource: Vec<KeyValue>,
    queue: Arc<Queue>,
    is_failing: watch::Sender<bool>,
    warning: Throttle,
}

impl Exporter {
    pub fn start(settings: Settings, queue: Arc<Queue>) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(1).build()?;
        let (sender, is_failing) = watch::channel(false);
        let task = Task {
            collector: Collector::new(settings.collector),
            resource: settings.resource.into_iter().map(|(key, value)| KeyValue::new(key, value)).collect(),
            queue,
            is_failing: sender,
            warning: Throttle::new(),
        };
        std::thread::Builder::new().name("traces".into()).spawn(move || runtime.block_on(task.run(settings.delay)))?;
        Ok(Self { is_failing })
    }

    /// A collector that is failing is not waited for.
    pub async fn until_done(&self) {
        let mut is_failing = self.is_failing.clone();
        let _ = timeout(LAST_EXPORT, is_failing.wait_for(|&is_failing| is_failing)).await;
    }
}

impl Task {
    async fn run(mut self, delay: Duration) {
        let (mut reported, warning) = (0, Throttle::new());
        while let Some(batch) = self.queue.next_batch(delay).await {
            if !batch.is_empty() {
                let spans = batch.iter().map(Finished::spans).sum::<usize>() as u64;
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

    /// Gives the number of spans that the collector rejected, if it took the batch.
    async fn export(&mut self, batch: Vec<Finished>) -> Option<u64> {
        let body = self.collector.encode(Export::new(self.resource.clone(), batch.into_iter().flat_map(spans::of)));
        let mut backoffs = BACKOFFS.into_iter();
        loop {
            let result = self.collector.send(body.clone()).await;
            self.is_failing.send_replace(result.is_err());
            let Failure { cause, may_pass, retry_after } = match result {
                Ok(rejected) => return Some(rejected),
                Err(failure) => failure,
            };
            if self.warning.allows(REPEAT_WARNING_AFTER) {
                tracing::warn!(cause, likely_cause = self.collector.likely_cause(), "cannot export spans");
            }
            let backoff = backoffs.next().filter(|_| may_pass)?.mul_f64(0.5 + fastrand::f64());
            sleep(retry_after.map_or(backoff, |asked| asked.clamp(backoff, LONGEST_BACKOFF))).await;
        }
    }
}
