//! Reads and writes the W3C Trace Context headers, and chooses which calls to trace.

use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};

use crate::key::TraceId;

const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
const TRACESTATE: HeaderName = HeaderName::from_static("tracestate");
/// The `traceparent` flag that says the caller is recording this trace.
const SAMPLED: u8 = 1;
/// The `traceparent` flag that says the trace id's last 56 bits are random.
const RANDOM: u8 = 2;

/// The trace that a call belongs to, and where in that trace.
#[derive(Clone, Copy)]
pub struct TraceContext {
    pub trace: TraceId,
    /// The id of the caller's span, or `None` if the trace begins at breakerd.
    pub parent: Option<u64>,
    flags: u8,
}

impl TraceContext {
    /// Returns the caller's trace if the request has exactly one valid `traceparent`, and otherwise starts a new trace.
    pub fn of(headers: &HeaderMap) -> Self {
        let mut values = headers.get_all(TRACEPARENT).iter();
        let only = values.next().filter(|_| values.next().is_none());
        let new_trace = || Self { trace: TraceId(fastrand::u128(1..)), parent: None, flags: 0 };
        only.and_then(|value| Self::parse(value.to_str().ok()?)).unwrap_or_else(new_trace)
    }

    fn parse(traceparent: &str) -> Option<Self> {
        let mut fields = traceparent.split('-');
        let mut hex = |digits| {
            let field = fields.next().filter(|field| field.len() == digits)?;
            let is_hex = field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
            u128::from_str_radix(field, 16).ok().filter(|_| is_hex)
        };
        let (version, trace, parent, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
        // Version 0 has exactly four fields, but later versions may add more.
        let is_valid = version != 0xff && trace != 0 && parent != 0 && (version > 0 || fields.next().is_none());
        is_valid.then_some(Self { trace: TraceId(trace), parent: Some(parent as u64), flags: flags as u8 })
    }

    /// Sets `traceparent` in `headers`, so that `span` becomes the parent of whatever the gateway records.
    pub fn pass_on(&self, span: u64, headers: &mut HeaderMap) {
        let traceparent = format!("00-{}-{span:016x}-{:02x}", self.trace, self.flags & RANDOM | SAMPLED);
        if let Ok(traceparent) = HeaderValue::try_from(traceparent) {
            headers.insert(TRACEPARENT, traceparent);
        }
        // Without a valid `traceparent` from the caller, any `tracestate` belongs to some other trace.
        if self.parent.is_none() {
            headers.remove(TRACESTATE);
        }
    }
}

pub fn new_span_id() -> u64 {
    fastrand::u64(1..)
}

#[derive(Clone, Copy)]
pub struct Sampler {
    /// Whether a call with a `traceparent` is traced exactly when its caller's span is.
    pub follows_parent: bool,
    /// The share of the other calls that is traced, from 0 to 1.
    pub ratio: f64,
}

impl Sampler {
    /// Returns whether to trace the call. With `follows_parent`, a parent span's sampled flag decides. Otherwise the
    /// ratio is applied to the trace id, so every replica chooses alike.
    pub fn takes(self, context: &TraceContext) -> bool {
        const CHANCES: u64 = 1 << 56;
        match context.parent {
            Some(_) if self.follows_parent => context.flags & SAMPLED != 0,
            _ => context.trace.0 as u64 % CHANCES >= ((1.0 - self.ratio) * CHANCES as f64) as u64,
        }
    }
}
