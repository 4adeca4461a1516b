//! OpenTelemetry traces. A worker only notes a call's times in a [`Trace`] and queues them. The exporter's thread turns
//! them into spans and sends those to the collector.
//!
//! The OpenTelemetry SDK's batch exporter isn't used, because it needs a second HTTP client and bounds its queue by
//! count and not by memory.

mod collector;
mod context;
mod exporter;
mod labels;
mod otlp;
mod queue;
mod recording;
mod settings;
mod spans;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use context::{Sampler, TraceContext, new_span_id};
use exporter::Exporter;
use hyper::HeaderMap;
use hyper::http::request::Parts;
use labels::RouteLabels;
use queue::SpanQueue;
use recording::{AttemptRecord, Recording};
pub use recording::{SpanEnd, Wait};
pub use settings::TraceSettings;
use tokio::sync::watch;

use super::CallRecord;
use crate::config::Config;

/// The longest that stopping waits for the last spans to be exported.
const LAST_EXPORT: Duration = Duration::from_millis(500);

/// The process's tracing state. It exists only while traces are on.
pub struct Tracer {
    sampler: Sampler,
    /// Whether each attempt's span is named to the gateway in a `traceparent` header.
    propagates: bool,
    labels: ArcSwap<HashMap<Arc<str>, Arc<RouteLabels>>>,
    queue: Arc<SpanQueue>,
    /// Whether the latest export failed. The channel closes when the exporter's thread ends.
    is_failing: watch::Receiver<bool>,
}

impl Tracer {
    /// Starts the exporter, or returns `None` if the `OTEL_` variables don't ask for traces. A wrong variable only
    /// causes a warning, since it may have been meant for the service beside breakerd.
    pub fn from_environment() -> io::Result<Option<Self>> {
        let (settings, warnings) = TraceSettings::from_environment();
        for cause in warnings {
            tracing::warn!(cause, "an OTEL_ variable can't be used");
        }
        let Some(settings) = settings else { return Ok(None) };
        tracing::info!(collector = %settings.collector.origin, "exporting traces");
        let TraceSettings { sampler, propagates, .. } = settings;
        let queue = Arc::new(SpanQueue::new(settings.queue_spans, settings.batch_spans));
        let is_failing = Exporter::start(settings, queue.clone())?;
        Ok(Some(Self { sampler, propagates, labels: ArcSwap::default(), queue, is_failing }))
    }

    /// Updates what spans say about each route. Call it whenever a configuration comes into force.
    pub fn set_routes(&self, config: &Config) {
        let labels = config.routes.iter().map(|route| (route.name.clone(), Arc::new(RouteLabels::of(route, config))));
        self.labels.store(Arc::new(labels.collect()));
    }

    pub fn exported_spans(&self) -> u64 {
        self.queue.exported.get()
    }

    pub fn dropped_spans(&self) -> u64 {
        self.queue.dropped.get()
    }

    /// Makes spans go out as soon as their calls end, so that few are left when the process exits.
    pub fn begin_stop(&self) {
        self.queue.stop_batching();
    }

    /// Waits briefly for the last spans to be exported, unless the collector is failing. Call it after the last call.
    pub async fn flush(&self) {
        self.queue.close();
        let _ = tokio::time::timeout(LAST_EXPORT, self.is_failing.clone().wait_for(|&is_failing| is_failing)).await;
    }
}

/// One call's trace. If traces are off or the call was not sampled, it is empty and its methods do nothing.
///
/// Call [`begin`](Self::begin) when the call arrives and [`finish`](Self::finish) when it has ended. In between, put
/// [`begin_attempt`](Self::begin_attempt) and [`end_attempt`](Self::end_attempt) around each attempt, and call
/// [`wait`](Self::wait) before anything that may hold the call up.
pub struct Trace(Option<Box<Recording>>);

impl Trace {
    /// Starts tracing a call, if it is sampled. The trace's id goes into `record`, so that logs and doubts lead to it.
    #[inline]
    pub fn begin(
        tracer: Option<&Tracer>,
        head: &Parts,
        route: Option<&str>,
        is_grpc: bool,
        record: &mut CallRecord,
    ) -> Self {
        let Some(tracer) = tracer else { return Self(None) };
        let context = TraceContext::of(&head.headers);
        Self(tracer.sampler.takes(&context).then(|| {
            record.trace_id = Some(context.trace);
            Box::new(Recording {
                context,
                propagates: tracer.propagates,
                labels: route.and_then(|route| tracer.labels.load().get(route).cloned()),
                version: head.version,
                is_grpc,
                waiting: None,
                waits: Vec::new(),
                attempts: Vec::with_capacity(1),
            })
        }))
    }

    /// Notes the start of a wait. The next call of any method on this trace ends it.
    #[inline]
    pub fn wait(&mut self, wait: Wait) {
        if let Some(recording) = &mut self.0 {
            let now = recording.end_wait();
            recording.waiting = Some((wait, now));
        }
    }

    #[inline]
    pub fn end_wait(&mut self) {
        if let Some(recording) = &mut self.0 {
            recording.end_wait();
        }
    }

    /// Notes the start of an attempt, and sets `traceparent` in the `headers` of the request that it will send.
    #[inline]
    pub fn begin_attempt(&mut self, headers: Option<&mut HeaderMap>) {
        let Some(recording) = &mut self.0 else { return };
        let id = new_span_id();
        let began = recording.end_wait();
        recording.attempts.push(AttemptRecord { id, began, ended: None, streams: false });
        if let Some(headers) = headers.filter(|_| recording.propagates) {
            recording.context.pass_on(id, headers);
        }
    }

    /// Notes how the attempt ended. If its response `streams` to the caller, its span lasts as long as the call's.
    #[inline]
    pub fn end_attempt(&mut self, streams: bool, end: impl FnOnce() -> SpanEnd) {
        let Some(recording) = &mut self.0 else { return };
        let now = recording.end_wait();
        if let Some(attempt) = recording.attempts.last_mut() {
            attempt.ended = Some((now, end()));
            attempt.streams = streams;
        }
    }

    /// Queues the finished call for export.
    #[inline]
    pub fn finish(&mut self, tracer: Option<&Tracer>, record: &CallRecord) {
        if let Some((recording, tracer)) = self.0.take().zip(tracer) {
            tracer.queue.push(recording.finish(record));
        }
    }
}
