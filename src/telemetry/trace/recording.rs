//! What a call notes as it goes. Like a `CallRecord`, it has no place for a body, a path or a header.

use std::sync::Arc;
use std::time::Duration;

use hyper::http::request::Parts;
use hyper::{HeaderMap, Version};
use jiff::Timestamp;

use super::Tracer;
use super::context::{Context, new_span_id};
use super::target::Target;
use crate::clock;
use crate::key::KeyHash;
use crate::policy::code::{Code, Verdict};
use crate::policy::grpc;
use crate::policy::health::CallOutcome;
use crate::telemetry::CallRecord;

/// Every call passes through most kinds of wait. A shorter one is not worth telling.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);

/// Empty if traces are off, or the call was not sampled.
pub struct Trace(Option<Box<Recording>>);

/// Its times are uptimes.
pub(super) struct Recording {
    pub context: Context,
    propagates: bool,
    pub target: Option<Arc<Target>>,
    pub version: Version,
    pub is_grpc: bool,
    waiting: Option<(Wait, Duration)>,
    pub waits: Vec<Waited>,
    pub attempts: Vec<Attempt>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Upload,
    RateLimit,
    Silence,
    Journal,
    Connect,
    Backoff,
}

pub(super) struct Waited {
    pub wait: Wait,
    pub began: Duration,
    pub ended: Duration,
}

pub(super) struct Attempt {
    pub id: u64,
    pub began: Duration,
    /// `None` only while the call goes on.
    pub ended: Option<(Duration, End)>,
    /// Its answer had more to come.
    streams: bool,
}

/// How a call or an attempt ended.
#[derive(Clone, Copy)]
pub struct End {
    pub status: Option<u16>,
    pub grpc_status: Option<grpc::Status>,
    pub error: Option<Code>,
    pub outcome: CallOutcome,
}

/// A call that has ended, as it waits in the queue.
pub(super) struct Finished {
    pub recording: Box<Recording>,
    pub method: &'static str,
    pub began: Duration,
    pub ended: Duration,
    pub ended_at: Timestamp,
    pub end: End,
    pub verdict: Option<Verdict>,
    pub caller_left: bool,
    pub would_block: bool,
    pub would_wait: bool,
    pub key: Option<KeyHash>,
    pub upstream_request_id: Option<Box<str>>,
}

impl Trace {
    /// Gives `record` the id of a trace that begins here, so that the logs and the doubts lead to it.
    #[inline]
    pub fn begin(
        tracer: Option<&Tracer>,
        head: &Parts,
        route: Option<&str>,
        is_grpc: bool,
        record: &mut CallRecord,
    ) -> Self {
        Self(tracer.and_then(|tracer| Recording::begin(tracer, head, route, is_grpc, record)))
    }

    /// The wait lasts until whatever is noted next.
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

    /// `headers` are those of the request that it will send.
    #[inline]
    pub fn begin_attempt(&mut self, headers: Option<&mut HeaderMap>) {
        if let Some(recording) = &mut self.0 {
            recording.begin_attempt(headers);
        }
    }

    /// If its answer `streams`, and is the one that the caller gets, it lasts as long as the call.
    #[inline]
    pub fn end_attempt(&mut self, streams: bool, end: impl FnOnce() -> End) {
        if let Some(recording) = &mut self.0 {
            let now = recording.end_wait();
            if let Some(attempt) = recording.attempts.last_mut() {
                attempt.ended = Some((now, end()));
                attempt.streams = streams;
            }
        }
    }

    #[inline]
    pub fn finish(&mut self, tracer: Option<&Tracer>, record: &CallRecord) {
        if let Some((recording, tracer)) = self.0.take().zip(tracer) {
            tracer.queue.push(recording.finish(record));
        }
    }
}

impl Recording {
    fn begin(
        tracer: &Tracer,
        head: &Parts,
        route: Option<&str>,
        is_grpc: bool,
        record: &mut CallRecord,
    ) -> Option<Box<Self>> {
        let context = Some(Context::of(&head.headers)).filter(|context| tracer.sampler.takes(context))?;
        record.trace_id = Some(context.trace);
        Some(Box::new(Self {
            context,
            propagates: tracer.propagates,
            target: route.and_then(|route| tracer.targets.load().get(route)),
            version: head.version,
            is_grpc,
            waiting: None,
            waits: Vec::new(),
            attempts: Vec::with_capacity(1),
        }))
    }

    /// Gives the time.
    fn end_wait(&mut self) -> Duration {
        let ended = clock::uptime();
        if let Some((wait, began)) = self.waiting.take()
            && (ended.saturating_sub(began) >= SHORTEST_WAIT || matches!(wait, Wait::Connect | Wait::Backoff))
        {
            self.waits.push(Waited { wait, began, ended });
        }
        ended
    }

    fn begin_attempt(&mut self, headers: Option<&mut HeaderMap>) {
        let (id, began) = (new_span_id(), self.end_wait());
        self.attempts.push(Attempt { id, began, ended: None, streams: false });
        if let Some(headers) = headers.filter(|_| self.propagates) {
            self.context.pass_on(id, headers);
        }
    }

    fn finish(mut self: Box<Self>, record: &CallRecord) -> Finished {
        let ended = self.end_wait();
        let end = End {
            status: record.status,
            grpc_status: record.grpc_status,
            error: record.error,
            outcome: record.outcome,
        };
        if let Some(last) = self.attempts.last_mut() {
            match last.ended {
                // It was cut off, so any status is breakerd's own.
                None => last.ended = Some((ended, End { status: None, ..end })),
                Some((_, own)) if last.streams && own.status == end.status => last.ended = Some((ended, end)),
                Some(_) => {}
            }
        }
        Finished {
            ended,
            ended_at: Timestamp::now(),
            recording: self,
            method: record.method,
            began: record.started.uptime,
            end,
            verdict: record.verdict,
            caller_left: record.caller_left,
            would_block: record.would_block,
            would_wait: record.would_wait,
            key: record.key,
            upstream_request_id: record.request_id().map(Into::into),
        }
    }
}

impl Finished {
    pub fn spans(&self) -> usize {
        1 + self.recording.attempts.len()
    }

    /// With its place in a queue that may be half empty, and what the allocator adds to four blocks.
    pub fn bytes(&self) -> usize {
        2 * size_of::<Self>()
            + size_of::<Recording>()
            + self.recording.waits.capacity() * size_of::<Waited>()
            + self.recording.attempts.capacity() * size_of::<Attempt>()
            + self.upstream_request_id.as_ref().map_or(0, |id| id.len())
            + 4 * 16
    }
}
