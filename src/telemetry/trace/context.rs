//! W3C Trace Context, and the choice of which calls to trace.

use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};

use crate::key::TraceId;

const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
const TRACESTATE: HeaderName = HeaderName::from_static("tracestate");
const SAMPLED: u8 = 1;
/// The trace id's last 56 bits are random.
const RANDOM: u8 = 2;

/// A place in a trace.
#[derive(Clone, Copy)]
pub struct Context {
    pub trace: TraceId,
    /// The caller's span. `None` if the trace begins here.
    pub parent: Option<u64>,
    flags: u8,
}

impl Context {
    /// The caller's trace, or a new one.
    pub fn of(headers: &HeaderMap) -> Self {
        let mut values = headers.get_all(TRACEPARENT).iter();
        let only = values.next().filter(|_| values.next().is_none());
        only.and_then(|value| Self::parse(value.to_str().ok()?)).unwrap_or_else(|| Self {
            trace: TraceId(fastrand::u128(1..)),
            parent: None,
            flags: 0,
        })
    }

    fn parse(traceparent: &str) -> Option<Self> {
        let mut fields = traceparent.split('-');
        let mut hex = |digits| {
            let field = fields.next().filter(|field| field.len() == digits)?;
            let is_hex = field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
            u128::from_str_radix(field, 16).ok().filter(|_| is_hex)
        };
        let (version, trace, parent, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
        // Only a later version may have more fields.
        let is_valid = version != 0xff && trace != 0 && parent != 0 && (version > 0 || fields.next().is_none());
        is_valid.then_some(Self { trace: TraceId(trace), parent: Some(parent as u64), flags: flags as u8 })
    }

    /// Makes `span` the parent of whatever the gateway records.
    pub fn pass_on(&self, span: u64, headers: &mut HeaderMap) {
        let traceparent = format!("00-{}-{span:016x}-{:02x}", self.trace, self.flags & RANDOM | SAMPLED);
        if let Ok(traceparent) = HeaderValue::try_from(traceparent) {
            headers.insert(TRACEPARENT, traceparent);
        }
        // It belongs to a `traceparent` that was not valid.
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
    pub follows_parent: bool,
    /// From 0 to 1.
    pub ratio: f64,
}

impl Sampler {
    /// By the trace id, so that every replica makes the same choice for a trace.
    pub fn takes(self, context: &Context) -> bool {
        const CHANCES: u64 = 1 << 56;
        match context.parent {
            Some(_) if self.follows_parent => context.flags & SAMPLED != 0,
            _ => context.trace.0 as u64 % CHANCES >= ((1.0 - self.ratio) * CHANCES as f64) as u64,
        }
    }
}
