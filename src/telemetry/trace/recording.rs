//! The times and facts that are noted about a traced call. Like a [`CallRecord`], these types have no field for a body,
//! a path or a header, so that spans can't leak them.

use std::sync::Arc;
use std::time::Duration;

use hyper::Version;
use jiff::Timestamp;

use super::context::TraceContext;
use super::labels::RouteLabels;
use crate::clock;
use crate::key::KeyHash;
use crate::policy::code::{Code, Verdict};
use crate::policy::grpc;
use crate::policy::health::CallOutcome;
use crate::telemetry::CallRecord;

/// A shorter wait is left out of the trace, since every call passes through most kinds of wait. Waits to connect and
/// backoffs are always shown.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);

/// What has been noted about one call so far. All its times are values of [`clock::uptime`].
pub(super) struct Recording {
    pub context: TraceContext,
    pub propagates: bool,
    pub labels: Option<Arc<RouteLabels>>,
    pub version: Version,
    pub is_grpc: bool,
    /// The wait that is going on, and when it began.
    pub waiting: Option<(Wait, Duration)>,
    pub waits: Vec<WaitInterval>,
    pub attempts: Vec<AttemptRecord>,
}

/// Something that a call can wait for. Each wait becomes an event on a span, with its `Display` as the name.
#[derive(Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(prefix = "breakerd.wait.", serialize_all = "snake_case")]
pub enum Wait {
    Upload,
    RateLimit,
    Silence,
    Journal,
    Connect,
    Backoff,
}

pub(super) struct WaitInterval {
    pub wait: Wait,
    pub began: Duration,
    pub ended: Duration,
}

pub(super) struct AttemptRecord {
    pub id: u64,
    pub began: Duration,
    /// When and how the attempt ended. This is `None` only while the attempt is in progress.
    pub ended: Option<(Duration, SpanEnd)>,
    /// Whether the response's body was still arriving when the attempt was noted as ended.
    pub streams: bool,
}

/// How a call or an attempt ended.
#[derive(Clone, Copy)]
pub struct SpanEnd {
    pub status: Option<u16>,
    pub grpc_status: Option<grpc::Status>,
    pub error: Option<Code>,
    pub outcome: CallOutcome,
}

/// A call that has ended and is waiting in the queue to be turned into spans.
pub(super) struct FinishedCall {
    pub recording: Box<Recording>,
    pub method: &'static str,
    pub began: Duration,
    pub ended: Duration,
    pub ended_at: Timestamp,
    pub end: SpanEnd,
    pub verdict: Option<Verdict>,
    pub caller_left: bool,
    pub would_block: bool,
    pub would_wait: bool,
    pub key: Option<KeyHash>,
    pub upstream_request_id: Option<Box<str>>,
}

impl Recording {
    /// Ends the wait that is going on, if any, and returns the present uptime.
    pub fn end_wait(&mut self) -> Duration {
        let ended = clock::uptime();
        if let Some((wait, began)) = self.waiting.take()
            && (ended.saturating_sub(began) >= SHORTEST_WAIT || matches!(wait, Wait::Connect | Wait::Backoff))
        {
            self.waits.push(WaitInterval { wait, began, ended });
        }
        ended
    }

    pub fn finish(mut self: Box<Self>, record: &CallRecord) -> FinishedCall {
        let ended = self.end_wait();
        let &CallRecord { status, grpc_status, error, outcome, .. } = record;
        let end = SpanEnd { status, grpc_status, error, outcome };
        if let Some(last) = self.attempts.last_mut() {
            match last.ended {
                // The attempt was cut off, so the call's status is breakerd's own and not the gateway's.
                None => last.ended = Some((ended, SpanEnd { status: None, ..end })),
                Some((_, own)) if last.streams && own.status == end.status => last.ended = Some((ended, end)),
                Some(_) => {}
            }
        }
        FinishedCall {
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

impl FinishedCall {
    pub fn spans(&self) -> usize {
        1 + self.recording.attempts.len()
    }

    /// Estimates the memory that the call takes in the queue. It allows for the queue's buffer being half empty, and
    /// for the allocator's overhead on four blocks.
    pub fn bytes(&self) -> usize {
        2 * size_of::<Self>()
            + size_of::<Recording>()
            + self.recording.waits.capacity() * size_of::<WaitInterval>()
            + self.recording.attempts.capacity() * size_of::<AttemptRecord>()
            + self.upstream_request_id.as_ref().map_or(0, |id| id.len())
            + 4 * 16
    }
}
