//! A stretch of a connection's life in hyper's hands: from some input until it is quiet again, or over.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::server::conn::http1::{self, Builder};
use hyper_util::rt::TokioIo;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep_until};

use super::Connection;
use super::discard::Discarding;
use super::service::{Calls, Progress};
use super::socket::Socket;
use crate::call::{Signal, Signals};
use crate::clock;
use crate::downstream::{LARGEST_HEAD, UNREAD_FOR, h2};

/// The most that hyper keeps of a head, or queues of a response.
const BUFFER: usize = LARGEST_HEAD + (8 << 10);
/// How often a busy connection is looked at. One timer serves all its calls.
pub const TICK: Duration = Duration::from_millis(250);
const MOST_BLOCKED_TICKS: u32 = (UNREAD_FOR.as_millis() / TICK.as_millis()) as u32;

pub enum End {
    /// With the start of the next request, if some of it has come.
    Quiet {
        next_request: Bytes,
        has_served: bool,
    },
    Closed {
        has_input_unread: bool,
    },
    /// With the status that the caller is still to be given.
    Unparsable(Option<StatusCode>),
    /// With what has been read of it.
    Http2(Bytes),
    Broken,
}

/// What hyper's socket, its service and the loop around it share. They take turns on one task, so nobody waits for the lock.
pub struct Session<'a> {
    pub connection: &'a mut Connection,
    /// Read from the stream and not yet by hyper.
    pub unread: Bytes,
    /// Of a head that is not yet whole.
    pub head_bytes: usize,
    /// Of the latest call.
    pub call: Option<Arc<Signals>>,
    pub progress: Progress,
    pub expects_continue: bool,
    /// If hyper is to be dropped while the call waits: what the next is given in place of its request.
    pub stand_in: Option<Bytes>,
    /// The session ends with the response, and doesn't wait for a further request.
    pub is_frugal: bool,
    /// From a request's head until the last byte of its response has been written.
    pub owes_response: bool,
    /// The status of hyper's own refusal, which is kept from the wire.
    pub unparsable: Option<StatusCode>,
    pub discarding: Option<Discarding>,
    pub has_input_unread: bool,
    /// The next response is the last.
    pub is_retired: bool,
    /// Zero while writes go through. A blocked write makes it one, and the ticks count on from there.
    pub blocked_ticks: u32,
    pub was_active_this_tick: bool,
}

impl Session<'_> {
    pub fn active_call(&self) -> Option<&Signals> {
        self.call.as_deref().filter(|call| !call.has(Signal::Finished))
    }

    fn has_caller_left(&self) -> bool {
        self.call.as_ref().is_some_and(|call| call.has(Signal::CallerLeft))
    }

    /// hyper has read the request and has nothing to write, so polling it would be a waste.
    fn waits_only_for_call(&self) -> bool {
        matches!(self.progress, Progress::Running(_))
            && self.blocked_ticks == 0
            && self.call.as_ref().is_some_and(|call| call.has(Signal::RequestRead))
    }

    pub fn is_between_calls(&self) -> bool {
        !self.owes_response && self.discarding.is_none()
    }

    fn poll_discarding(&mut self, context: &mut Context<'_>) {
        if let Some(Poll::Ready(is_gone)) = self.discarding.as_mut().map(|rest| rest.as_mut().poll(context)) {
            self.has_input_unread |= !is_gone;
            self.discarding = None;
        }
    }
}

pub async fn run(connection: &mut Connection, unread: Bytes) -> End {
    let kept_case = connection.permit.proxy.preserve_header_case.load(Relaxed);
    let shared = Mutex::new(Session {
        connection,
        head_bytes: unread.len(),
        unread,
        call: None,
        progress: Progress::None,
        expects_continue: false,
        stand_in: None,
        is_frugal: false,
        owes_response: false,
        unparsable: None,
        discarding: None,
        has_input_unread: false,
        is_retired: false,
        blocked_ticks: 0,
        was_active_this_tick: false,
    });
    let new_hyper = || {
        Builder::new()
            .preserve_header_case(kept_case)
            .auto_date_header(false)
            .half_close(true)
            .max_buf_size(BUFFER)
            .max_header_size(LARGEST_HEAD)
            .serve_connection(TokioIo::new(Socket(&shared)), Calls(&shared))
    };
    let (mut http, mut tick) = (None, pin!(sleep_until(next_tick())));
    let ended = poll_fn(|context| {
        let mut session = shared.lock();
        // First, so that whatever wakes a call, it knows whether its caller is still there.
        if session.notice_close() {
            return Poll::Ready(Some(End::Broken));
        }
        let polled = if session.waits_only_for_call() && session.poll_call(context).is_pending() {
            if let Some(stand_in) = session.stand_in.take() {
                session.unread = [&stand_in[..], &read_by(http.take()), &session.unread].concat().into();
            }
            session.watch_for_close(context);
            Poll::Pending
        } else {
            MutexGuard::unlocked(&mut session, || Pin::new(http.get_or_insert_with(new_hyper)).poll(context))
        };
        session.poll_discarding(context);
        match polled {
            Poll::Ready(Ok(())) => {
                let has_input_unread = session.has_input_unread || session.discarding.is_some();
                return Poll::Ready(Some(End::Closed { has_input_unread }));
            }
            Poll::Ready(Err(error)) if error.is_parse() => {
                return Poll::Ready(Some(End::Unparsable(session.unparsable)));
            }
            Poll::Ready(Err(_)) => return Poll::Ready(Some(End::Broken)),
            Poll::Pending if session.has_caller_left() => return Poll::Ready(Some(End::Broken)),
            Poll::Pending if session.is_frugal && session.is_between_calls() => return Poll::Ready(None),
            Poll::Pending => {}
        }
        while tick.as_mut().poll(context).is_ready() {
            let is_busy = session.active_call().is_some() || session.discarding.is_some();
            let was_active = std::mem::replace(&mut session.was_active_this_tick, is_busy);
            match session.blocked_ticks {
                0 if !is_busy && !was_active => return Poll::Ready(None),
                0 => {}
                MOST_BLOCKED_TICKS.. => return Poll::Ready(Some(End::Broken)),
                _ => session.blocked_ticks += 1,
            }
            session.is_retired |= session.connection.permit.proxy.preserve_header_case.load(Relaxed) != kept_case;
            tick.as_mut().reset(next_tick());
        }
        Poll::Pending
    });
    let end = ended.await;
    let read_by_hyper = read_by(http);
    let session = shared.lock();
    let has_served = session.call.is_some();
    // Copied, to let go of hyper's buffer.
    let unread = || [&read_by_hyper[..], &session.unread].concat();
    match end {
        Some(End::Unparsable(_)) if !has_served && read_by_hyper.starts_with(h2::PREFACE_START) => {
            End::Http2(unread().into())
        }
        Some(end) => end,
        // Some clients end a body with a line break of their own.
        None => End::Quiet { next_request: Bytes::copy_from_slice(unread().trim_ascii_start()), has_served },
    }
}

/// What hyper has read and not yet used.
fn read_by(http: Option<http1::Connection<TokioIo<Socket<'_, '_>>, Calls<'_, '_>>>) -> Bytes {
    http.map(|http| http.into_parts().read_buf).unwrap_or_default()
}

/// On one grid for all connections, so that they share a wake-up.
fn next_tick() -> Instant {
    let uptime = clock::uptime().as_micros();
    Instant::now() + Duration::from_micros((TICK.as_micros() - uptime % TICK.as_micros()) as u64)
}
