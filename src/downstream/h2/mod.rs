//! A caller's HTTP/2 connection. Each stream has a task of its own, so a call needs no help to outlive its caller.

mod socket;
mod stream;

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use h2::Reason;
use h2::server::Builder;
use socket::{Http2Socket, SocketTraffic};
use stream::UnflushedCalls;
use tokio::time::{sleep, timeout};

use super::limits::{HEAD_WITHIN, IDLE, LARGEST_HEAD, UNREAD_FOR};
use super::permit::{ConnectionPermit, reserve_to_read};
use super::socket::CallerSocket;
use crate::clock;
use crate::http::http2::{Batched, CONNECTION_WINDOW, SEND_BUFFER, SMALL_FRAME_BUDGET};
use crate::memory::{self, Reservation};
use crate::policy::code::Code;
use crate::policy::flow_control::FIRST_WINDOW;
use crate::policy::limiter::SPARE;
use crate::policy::memory::{BUSY_HTTP2_CONNECTION, CALLER_SIDE, HTTP2_CONNECTION, ORDINARY, Priority};

/// A client queues its calls past the streams that we announce. Those are this many, or as many as all routes together
/// may have calls, so that one hung route can't fill a connection and hold up the others.
const FEWEST_STREAMS: usize = 1024;
/// A caller may reset this many streams before we have accepted them, and may send this many malformed ones.
const MOST_RESETS: usize = 1024;
/// After accepting this many streams we let them run, so that those which are refused give their memory back.
const ACCEPT_AT_ONCE: usize = 64;
/// h2 may read this much in each round. It decodes all that it has read before it hands over a stream, and a decoded
/// head can be a hundred times its size on the wire.
const READ_AT_ONCE: usize = 32 << 10;
const TICK: Duration = Duration::from_secs(1);
/// A connection with no streams waits this long for its caller to acknowledge a GOAWAY.
const CLOSE_WITHIN: Duration = Duration::from_secs(2);

struct Http2Caller<'a> {
    http: h2::server::Connection<Batched<Http2Socket<'a>>, Bytes>,
    socket: Batched<Http2Socket<'a>>,
    traffic: &'a SocketTraffic,
    permit: &'a mut ConnectionPermit,
    unflushed: Arc<UnflushedCalls>,
    busy_buffers: Option<Reservation>,
    is_closing: bool,
    idle_for: Duration,
    blocked_for: Duration,
}

/// Serves a connection that has sent HTTP/2's preface. It still holds the memory that it reserved for HTTP/1.1.
pub async fn serve(socket: &mut CallerSocket, permit: &mut ConnectionPermit) {
    let Ok(_buffers) = timeout(HEAD_WITHIN, reserve_to_read(HTTP2_CONNECTION - CALLER_SIDE)).await else { return };
    let traffic = SocketTraffic::default();
    traffic.allow_reading(ORDINARY.max(socket.unread.len()));
    let (socket, for_h2) = Batched::pair(Http2Socket { socket, traffic: &traffic });
    let most_streams = (permit.proxy.shared.calls.limit() + SPARE).max(FEWEST_STREAMS);
    let handshake = Builder::new()
        .max_concurrent_streams(most_streams.try_into().unwrap_or(u32::MAX))
        .initial_window_size(FIRST_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_send_buffer_size(SEND_BUFFER)
        .data_frame_budget(SMALL_FRAME_BUDGET)
        .max_header_list_size(LARGEST_HEAD as u32)
        .max_pending_accept_reset_streams(MOST_RESETS)
        .max_local_error_reset_streams(Some(MOST_RESETS))
        .handshake(for_h2);
    let Ok(Ok(http)) = timeout(HEAD_WITHIN, handshake).await else { return permit.proxy.unparsable.add(1) };
    let proxy = permit.proxy.clone();
    let mut connection = Http2Caller {
        http,
        socket,
        traffic: &traffic,
        permit,
        unflushed: Arc::default(),
        busy_buffers: None,
        is_closing: false,
        idle_for: Duration::ZERO,
        blocked_for: Duration::ZERO,
    };
    let mut draining = pin!(proxy.until_draining());
    let mut tick = pin!(sleep(TICK));
    let ended = poll_fn(|context| {
        if !connection.is_closing && draining.as_mut().poll(context).is_ready() {
            connection.close();
        }
        while tick.as_mut().poll(context).is_ready() {
            if !connection.tick() {
                return Poll::Ready(());
            }
            tick.as_mut().reset(clock::next_multiple(TICK));
        }
        connection.poll(context)
    });
    ended.await;
}

impl Http2Caller<'_> {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let accepted = self.accept(context);
        // h2 has left nothing queued unless the socket was blocked while it ran.
        let has_taken_all = self.traffic.has_written_all() && !matches!(accepted, Poll::Ready(Err(_)));
        match self.socket.poll_send(context) {
            Poll::Ready(Err(_)) => return Poll::Ready(()),
            Poll::Ready(Ok(())) if has_taken_all => self.unflushed.confirm(),
            Poll::Ready(Ok(())) if accepted.is_pending() && !self.traffic.has_ended() => context.waker().wake_by_ref(),
            _ => {}
        }
        accepted.map(drop)
    }

    fn accept(&mut self, context: &mut Context<'_>) -> Poll<Result<(), h2::Error>> {
        for _ in 0..ACCEPT_AT_ONCE {
            let (request, mut respond) = match self.http.poll_accept(context)? {
                Poll::Ready(Some(stream)) => stream,
                Poll::Ready(None) => return Poll::Ready(Ok(())),
                Poll::Pending => {
                    self.allow_more_reading(context);
                    return Poll::Pending;
                }
            };
            self.idle_for = Duration::ZERO;
            match Reservation::try_new(CALLER_SIDE, Priority::ReadingHead) {
                Some(memory) => drop(tokio::spawn(stream::serve(
                    self.permit.caller(),
                    request,
                    respond,
                    self.unflushed.clone(),
                    memory,
                ))),
                None => {
                    self.permit.proxy.unrouted.errors[Code::Overloaded as usize].add(1);
                    respond.send_reset(Reason::REFUSED_STREAM);
                }
            }
            if self.permit.is_overflow() {
                self.close();
            }
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }

    /// Lets h2 read more, once there is memory for a busy connection. Without that, it tries again at the next tick.
    fn allow_more_reading(&mut self, context: &Context<'_>) {
        let was_stopped = !self.traffic.may_read();
        if was_stopped && self.busy_buffers.is_none() {
            // Calls in flight must be able to read their requests and window updates, so they get the memory regardless.
            self.busy_buffers = if self.has_streams() {
                Some(Reservation::forced(BUSY_HTTP2_CONNECTION))
            } else {
                Reservation::try_new(BUSY_HTTP2_CONNECTION, Priority::ReadingHead)
            };
        }
        if self.busy_buffers.is_some() {
            self.traffic.allow_reading(READ_AT_ONCE);
            if was_stopped {
                context.waker().wake_by_ref();
            }
        }
    }

    fn has_streams(&self) -> bool {
        Arc::strong_count(&self.unflushed) > 1
    }

    /// Starts a graceful close. h2 sends two GOAWAYs, so that a request which is on its way is still served.
    fn close(&mut self) {
        if !std::mem::replace(&mut self.is_closing, true) {
            self.idle_for = Duration::ZERO;
            self.http.graceful_shutdown();
        }
    }

    /// Checks the connection once a second, and returns whether it should stay open.
    fn tick(&mut self) -> bool {
        let has_streams = self.has_streams() || !self.traffic.has_written_all();
        self.idle_for = if has_streams { Duration::ZERO } else { self.idle_for + TICK };
        self.blocked_for = if self.traffic.take_is_stuck() { self.blocked_for + TICK } else { Duration::ZERO };
        let is_needed = !self.permit.promote() || self.permit.proxy.overflow.used() > 0 || memory::is_tight();
        // A connection whose calls are all refused is never idle for long, and keeps the memory that they lack.
        let is_in_the_way = !has_streams && !memory::has_room(4 * BUSY_HTTP2_CONNECTION);
        if self.idle_for >= IDLE || self.idle_for > TICK && is_needed || is_in_the_way {
            self.close();
        }
        self.blocked_for < UNREAD_FOR && !(self.is_closing && self.idle_for >= CLOSE_WITHIN)
    }
}
