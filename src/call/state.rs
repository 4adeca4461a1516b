//! What a call knows and holds between its phases, and the one guard that ends it.

use std::sync::Arc;
use std::time::Duration;

use hyper::HeaderMap;
use hyper::header::HeaderValue;

use super::error::{DELIVERY, Error, ErrorKind};
use super::grpc::GrpcCall;
use super::proxy::Proxy;
use super::signals::{Signal, Signals};
use crate::clock::{self, PauseWatch};
use crate::journal::{Confirmation, Entry, Write};
use crate::memory::Reservation;
use crate::policy::admission::Permit;
use crate::policy::code::Code;
use crate::policy::delivery::Delivery;
use crate::policy::grpc::Status;
use crate::policy::health::CallOutcome;
use crate::policy::outcome::{Receipt, WriteOutcome};
use crate::route::Route;
use crate::telemetry::CallRecord;
use crate::telemetry::trace::Trace;
use crate::upstream::Version;

/// If breakerd was frozen for this long during a call, a gateway that hung up on it is not at fault.
const LONG_PAUSE: Duration = Duration::from_secs(1);

/// What the connection that received a request tells the call.
pub struct Caller {
    pub proxy: Arc<Proxy>,
    pub worker: usize,
    /// This is the index of the address that the caller connected to, among the configuration's addresses.
    pub address: usize,
    pub signals: Arc<Signals>,
    /// This is set if the connection is past a limit, and was accepted only so that its request can be refused.
    pub refusal: Option<ErrorKind>,
}

/// One request on its way through breakerd. Each phase fills in some of the fields.
///
/// Dropping it is the only way that a call ends. Wherever that happens, its permit is released, it is counted and
/// logged once, and its journal entry gets an outcome. A write that was sent is in doubt, unless its caller is
/// confirmed to have the response or it is known to have made no payment.
pub struct Call {
    pub caller: Caller,
    pub route: Option<Arc<Route>>,
    pub is_http2_caller: bool,
    pub grpc: Option<GrpcCall>,
    /// The request's head takes this many bytes of memory.
    pub head_size: usize,
    /// The request's head is so large that a gateway might end a whole HTTP/2 connection over it.
    pub is_head_oversized: bool,
    /// This describes the request to the journal. A read has one only if it has an idempotency key.
    pub write: Option<Arc<Write>>,
    /// The idempotency key is in a body that could not be read, so nothing is known about earlier calls with it.
    pub is_key_unread: bool,
    pub permit: Option<Permit>,
    pub memory: CallMemory,
    pub entry: Option<Entry>,
    pub delivery: Delivery,
    pub record: CallRecord,
    pub trace: Trace,
    pub progress: FinishProgress,
    pub _pauses: PauseWatch,
}

/// The memory that a call needs beyond its connections' own. It stays reserved until the caller has the response.
#[derive(Default)]
pub struct CallMemory {
    pub reservation: Reservation,
    /// The reservation includes room to hold back or buffer a large response.
    pub fits_large_response: bool,
    pub has_large_head: bool,
}

/// The steps at the end of a call that have happened. Each may come early, and must not happen twice.
#[derive(Default)]
pub struct FinishProgress {
    is_counted: bool,
    has_warned: bool,
    was_received: bool,
}

/// A call whose whole response has been handed to its connection, which may not have written it yet.
pub struct UnconfirmedCall(pub(super) Box<Call>);

impl UnconfirmedCall {
    /// Ends the call once the operating system has taken the last byte of its response.
    pub fn confirm_receipt(mut self) {
        self.0.progress.was_received = true;
    }
}

impl Call {
    pub fn caller_has_left(&self) -> bool {
        self.caller.signals.has(Signal::CallerLeft)
    }

    /// Returns whether the caller has cancelled its gRPC call, so that the gateway should be told to stop.
    pub fn is_cancelled(&self) -> bool {
        // At the deadline the gateway stops by itself, and the breaker must see how that ends.
        self.caller.signals.has(Signal::Cancelled) && self.grpc.is_some_and(|grpc| !grpc.is_near_deadline(clock::now()))
    }

    pub fn upstream_version(&self, route: &Route) -> Version {
        route.upstream.version_for(self.is_http2_caller, self.grpc.is_some(), self.is_head_oversized)
    }

    /// Notes that the caller is given the gateway's response. `fields` get `Breakerd-Delivery` if it needs one.
    pub fn note_response(&mut self, fields: &mut HeaderMap) {
        let response = self.delivery.response().unwrap_or_default();
        self.record.outcome = self.delivery.call_outcome();
        self.record.grpc_status = response.grpc_status;
        self.record.retry_after = response.retry_after;
        if self.delivery.is_write() {
            self.record.verdict = self.delivery.outcome(Receipt::Received).verdict();
        }
        if let Some(verdict) = self.record.verdict {
            fields.insert(DELIVERY, HeaderValue::from_static(verdict.name()));
        }
    }

    /// Notes that the call ends with one of breakerd's own errors.
    pub fn note_error(&mut self, error: Error) {
        let code = error.code();
        let may_be_ours = code == Code::ConnectionLost && clock::read().paused_since(self.record.started) >= LONG_PAUSE;
        self.delivery.broke_off(code);
        self.record.outcome = if may_be_ours { CallOutcome::Ignored } else { error.counts_as };
        self.record.error = Some(code);
        self.record.grpc_status = self.grpc.map(|_| Status::of_error(code));
        self.record.verdict = Some(error.verdict);
    }

    /// Ends the journal entry now, unless its outcome still depends on whether the caller receives the response.
    /// In a fleet, the result can be awaited until the other replicas know.
    pub fn end_entry_if_decided(&mut self) -> Option<Confirmation> {
        self.entry.as_ref()?;
        let outcome = self.expected_outcome();
        if outcome.is_in_doubt() || outcome.frees_key() { self.end_entry(outcome) } else { None }
    }

    /// Releases the permit, and counts and logs the call. The gateway's part must be over.
    ///
    /// This comes before the response is written, so that a caller that has its response also finds it counted.
    pub fn finish(&mut self) {
        self.report(self.expected_outcome());
    }

    /// Returns the outcome on the assumption that a caller that is still connected will receive the response.
    fn expected_outcome(&self) -> WriteOutcome {
        self.delivery.outcome(if self.caller_has_left() { Receipt::CallerLeft } else { Receipt::Received })
    }

    fn end_entry(&mut self, outcome: WriteOutcome) -> Option<Confirmation> {
        let entry = self.entry.take()?;
        let request_id = if outcome.is_in_doubt() { self.record.request_id().map(Into::into) } else { None };
        let CallRecord { started, duration, .. } = &self.record;
        let ended = if self.progress.is_counted { started.uptime + *duration } else { clock::uptime() };
        self.caller.proxy.journal.end(entry, outcome, request_id, ended)
    }

    /// Gives the outcome to the breaker, the counters and the logs. A second call adds only what has become true.
    fn report(&mut self, outcome: WriteOutcome) {
        let is_first = !std::mem::replace(&mut self.progress.is_counted, true);
        let warns = self.delivery.is_write() && outcome.is_unheard() && !self.progress.has_warned;
        if !is_first && !warns {
            return;
        }
        self.record.caller_left |= self.caller_has_left();
        if is_first {
            self.release_permit(outcome);
        }
        let proxy = &self.caller.proxy;
        let counters = self.route.as_ref().map_or(&proxy.unrouted, |route| &route.live.counters);
        let route_name = self.route.as_ref().map(|route| &*route.config.name);
        if warns {
            self.progress.has_warned = true;
            counters.unheard_writes.add(1);
            self.record.line(route_name).warn_unheard(self.write.as_ref().map(|write| write.id));
        }
        if is_first {
            counters.count(&self.record);
            if let Some(log) = &*proxy.access_log.load() {
                log.write(&self.record.line(route_name));
            }
            self.trace.finish(proxy.tracer.as_ref(), &self.record);
        }
    }

    /// Completes the record, and tells the route's breaker and limiter how the call ended.
    fn release_permit(&mut self, outcome: WriteOutcome) {
        let end = clock::read();
        let record = &mut self.record;
        record.duration = end.uptime.saturating_sub(record.started.uptime);
        record.attempts = self.delivery.attempt_count();
        record.is_in_doubt = self.delivery.is_write() && outcome.is_in_doubt();
        if record.status.is_none() || self.caller.proxy.is_exiting() && !record.caller_left {
            record.verdict = outcome.verdict().or(record.verdict);
        }
        let Some((route, permit)) = self.route.as_ref().zip(self.permit.take()) else { return };
        if self.grpc.is_some_and(|grpc| grpc.failed_by_short_deadline(record, route, &permit, end.now)) {
            record.outcome = CallOutcome::Ignored;
        }
        route.release(permit, record, end.now);
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let receipt = if self.progress.was_received {
            Receipt::Received
        } else if self.caller.proxy.is_exiting() && !self.caller_has_left() {
            Receipt::SidecarStopped
        } else {
            Receipt::CallerLeft
        };
        self.record.caller_left |= receipt == Receipt::CallerLeft;
        let outcome = self.delivery.outcome(receipt);
        self.end_entry(outcome);
        self.report(outcome);
    }
}
