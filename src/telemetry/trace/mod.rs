//! OpenTelemetry traces. A worker only notes times and queues them: spans are made and sent on the exporter's thread.
//!
//! This is not the OpenTelemetry SDK, whose batch exporter needs a second HTTP client and bounds its queue by count.

mod collector;
mod context;
mod exporter;
mod otlp;
mod queue;
mod recording;
mod settings;
mod spans;
mod target;

use std::io;
use std::sync::Arc;

use arc_swap::ArcSwap;
use context::Sampler;
use exporter::Exporter;
use queue::Queue;
pub use recording::{End, Trace, Wait};
pub use settings::Settings;
use target::Targets;

use crate::config::Config;

pub struct Tracer {
    sampler: Sampler,
    propagates: bool,
    targets: ArcSwap<Targets>,
    queue: Arc<Queue>,
    exporter: Exporter,
}

impl Tracer {
    /// `None` unless the variables ask for traces. They may be the service's, so no mistake in them is an error.
    pub fn from_environment() -> io::Result<Option<Self>> {
        let (settings, warnings) = Settings::from_environment();
        warnings.iter().for_each(|cause| tracing::warn!(cause, "an OTEL_ variable can't be used"));
        let Some(settings) = settings else { return Ok(None) };
        tracing::info!(collector = %settings.collector.origin, "exporting traces");
        let (sampler, propagates) = (settings.sampler, settings.propagates);
        let queue = Arc::new(Queue::new(settings.queue_spans, settings.batch_spans));
        let exporter = Exporter::start(settings, queue.clone())?;
        Ok(Some(Self { sampler, propagates, targets: ArcSwap::default(), queue, exporter }))
    }

    pub fn set_routes(&self, config: &Config) {
        self.targets.store(Arc::new(Targets::of(config)));
    }

    pub fn exported_spans(&self) -> u64 {
        self.queue.exported.get()
    }

    pub fn dropped_spans(&self) -> u64 {
        self.queue.dropped.get()
    }

    /// From now on no span waits for others, so that few are left at the end.
    pub fn begin_stop(&self) {
        self.queue.stop_batching();
    }

    /// For when the last call has ended.
    pub async fn flush(&self) {
        self.queue.close();
        self.exporter.until_done().await;
    }
}
