//! Runs hyper on a connection for one session: from some input until the connection is quiet again, or over.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::server::conn::http1::Builder;
use hyper_util::rt::TokioIo;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::sleep_until;

use super::connection::{Http1Caller, TICK};
use super::discard::Leftover;
use super::service::SessionService;
use super::session::Session;
use super::socket::SessionSocket;
use crate::call::Signal;
use crate::clock;
use crate::downstream::limits::{LARGEST_HEAD, UNREAD_FOR};

/// hyper keeps at most this much of a request's head, and queues at most this much of a response.
const BUFFER: usize = LARGEST_HEAD + (8 << 10);
const MOST_BLOCKED_TICKS: u32 = (UNREAD_FOR.as_millis() / TICK.as_millis()) as u32;
const HTTP2_PREFACE_START: &[u8] = b"PRI * HTTP/2";

/// Why a session ended. Whatever hyper had read and not used is back in the socket's `unread`.
pub enum SessionEnd {
    /// No request has come for a whole tick, so the connection can be parked.
    Quiet {
        has_served: bool,
    },
    Closed {
        has_input_unread: bool,
    },
    /// A request is not valid HTTP. The caller has yet to be refused with this status, if there is one.
    Unparsable(Option<StatusCode>),
    /// The caller has sent HTTP/2's preface.
    Http2,
    Broken,
}

pub async fn session(connection: &mut Http1Caller) -> SessionEnd {
    let keeps_case = connection.permit.proxy.preserve_header_case.load(Relaxed);
    let shared = Mutex::new(Session::new(connection));
    let mut http = Builder::new()
        .preserve_header_case(keeps_case)
        .auto_date_header(false)
        .half_close(true)
        .max_buf_size(BUFFER)
        .max_header_size(LARGEST_HEAD)
        .serve_connection(TokioIo::new(SessionSocket(&shared)), SessionService(&shared));
    // One timer serves all the calls of the session.
    let mut tick = pin!(sleep_until(clock::next_multiple(TICK)));
    let ended = poll_fn(|context| {
        let mut session = shared.lock();
        // This comes first, so that whatever wakes a call, it knows whether its caller is still there.
        if session.notice_close() {
            return Poll::Ready(SessionEnd::Broken);
        }
        let polled = if session.waits_only_for_call() && session.poll_call(context).is_pending() {
            session.watch_for_close(context);
            Poll::Pending
        } else {
            MutexGuard::unlocked(&mut session, || Pin::new(&mut http).poll(context))
        };
        if let Leftover::Discarding(rest) = &mut session.leftover
            && let Poll::Ready(is_gone) = rest.as_mut().poll(context)
        {
            session.leftover = if is_gone { Leftover::Gone } else { Leftover::Unread };
        }
        match polled {
            Poll::Ready(Ok(())) => {
                let has_input_unread = !matches!(session.leftover, Leftover::Gone);
                return Poll::Ready(SessionEnd::Closed { has_input_unread });
            }
            Poll::Ready(Err(error)) if error.is_parse() => {
                return Poll::Ready(SessionEnd::Unparsable(session.unparsable));
            }
            Poll::Ready(Err(_)) => return Poll::Ready(SessionEnd::Broken),
            Poll::Pending if session.has_signal(Signal::CallerLeft) => return Poll::Ready(SessionEnd::Broken),
            Poll::Pending => {}
        }
        while tick.as_mut().poll(context).is_ready() {
            if let Some(end) = check(&mut session) {
                return Poll::Ready(end);
            }
            // hyper's setting can't change during a session, so after a reload the caller has to reconnect.
            session.is_retired |= session.connection.permit.proxy.preserve_header_case.load(Relaxed) != keeps_case;
            tick.as_mut().reset(clock::next_multiple(TICK));
        }
        Poll::Pending
    });
    let end = ended.await;
    let read_by_hyper = http.into_parts().read_buf;
    let mut session = shared.lock();
    let is_http2 = session.signals.is_none() && read_by_hyper.starts_with(HTTP2_PREFACE_START);
    let socket = &mut session.connection.socket;
    // The copy lets go of hyper's buffer. Some clients end a body with a line break of their own, which is trimmed.
    socket.unread = Bytes::copy_from_slice([&read_by_hyper[..], &socket.unread].concat().trim_ascii_start());
    if is_http2 && matches!(end, SessionEnd::Unparsable(_)) { SessionEnd::Http2 } else { end }
}

/// Checks the connection at each tick, and ends the session if it is quiet or its caller has stopped reading.
fn check(session: &mut Session<'_>) -> Option<SessionEnd> {
    let is_busy = session.is_serving() || matches!(session.leftover, Leftover::Discarding(_));
    let was_active = std::mem::replace(&mut session.was_active_this_tick, is_busy);
    match session.blocked_ticks {
        0 if !is_busy && !was_active => return Some(SessionEnd::Quiet { has_served: session.signals.is_some() }),
        0 => {}
        MOST_BLOCKED_TICKS.. => return Some(SessionEnd::Broken),
        _ => session.blocked_ticks += 1,
    }
    None
}
