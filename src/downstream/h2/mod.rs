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
use socket::{Socket, Traffic};
use stream::Replies;
use tokio::time::{Instant, sleep, timeout};

use super::permit::ConnectionPermit;
use super::{HEAD_WITHIN, IDLE, LARGEST_HEAD, UNREAD_FOR};
use crate::http::http2::{Batched, CONNECTION_WINDOW, SEND_BUFFER, SMALL_FRAME_BUDGET, STREAM_WINDOW};
use crate::memory::{self, Reservation};
use crate::net::Tcp;
use crate::policy::code::Code;
use crate::policy::memory::{BUSY_HTTP2_CONNECTION, CALLER_SIDE, Class, HTTP2_CONNECTION, ORDINARY};

pub const PREFACE_START: &[u8] = b"PRI * HTTP/2";
/// Twice a route's default limit: past this a client queues its calls, and one route's hang would hold up the others.
const MOST_STREAMS: u32 = 1024;
/// Streams that a caller may open and reset before any is looked at, and streams that it may get wrong.
const MOST_RESETS: usize = 1024;
/// Before they get to run, so that those that are refused give their memory back.
const ACCEPT_AT_ONCE: usize = 64;
/// h2 decodes all that it can read before it hands over a stream, and a head can be a hundred times its size on the wire.
const READ_AT_ONCE: usize = 32 << 10;
const TICK: Duration = Duration::from_secs(1);
/// How long a connection with no streams waits for its caller to take in a GOAWAY.
const GOODBYE: Duration = Duration::from_secs(2);

struct Connection<'a> {
    http: h2::server::Connection<Batched<Socket<'a>>, Bytes>,
    socket: Batched<Socket<'a>>,
    traffic: &'a Traffic,
    permit: &'a mut ConnectionPermit,
    replies: Arc<Replies>,
    busy_buffers: Option<Reservation>,
    is_closing: bool,
    idle_for: Duration,
    blocked_for: Duration,
}

/// `unread` is what has been read of the connection so far. It still has the memory of an HTTP/1.1 one.
pub async fn serve(stream: &mut Tcp, permit: &mut ConnectionPermit, unread: Bytes) {
    let Ok(_buffers) = timeout(HEAD_WITHIN, Reservation::wait_for(HTTP2_CONNECTION - CALLER_SIDE)).await else {
        return;
    };
    let traffic = Traffic::default();
    traffic.allow_reading(ORDINARY.saturating_sub(unread.len()));
    let (socket, for_h2) = Batched::pair(Socket { stream, unread, traffic: &traffic });
    let handshake = Builder::new()
        .max_concurrent_streams(MOST_STREAMS)
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_send_buffer_size(SEND_BUFFER)
        .data_frame_budget(SMALL_FRAME_BUDGET)
        .max_header_list_size(LARGEST_HEAD as u32)
        .max_pending_accept_reset_streams(MOST_RESETS)
        .max_local_error_reset_streams(Some(MOST_RESETS))
        .handshake(for_h2);
    let Ok(Ok(http)) = timeout(HEAD_WITHIN, handshake).await else { return permit.proxy.unparsable.add(1) };
    let proxy = permit.proxy.clone();
    let mut connection = Connection {
        http,
        socket,
        traffic: &traffic,
        permit,
        replies: Arc::default(),
        busy_buffers: None,
        is_closing: false,
        idle_for: Duration::ZERO,
        blocked_for: Duration::ZERO,
    };
    let (mut draining, mut tick) = (pin!(proxy.until_draining()), pin!(sleep(TICK)));
    let ended = poll_fn(|context| {
        if !connection.is_closing && draining.as_mut().poll(context).is_ready() {
            connection.close();
        }
        while tick.as_mut().poll(context).is_ready() {
            if !connection.tick() {
                return Poll::Ready(());
            }
            tick.as_mut().reset(Instant::now() + TICK);
        }
        connection.poll(context)
    });
    ended.await;
}

impl Connection<'_> {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let accepted = self.accept(context);
        // h2 has left nothing queued unless the socket was blocked while it ran.
        let has_taken_all = self.traffic.has_written_all() && !matches!(accepted, Poll::Ready(Err(_)));
        match self.socket.poll_send(context) {
            Poll::Ready(Err(_)) => return Poll::Ready(()),
            Poll::Ready(Ok(())) if has_taken_all => self.replies.confirm(),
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
                    self.read_on(context);
                    return Poll::Pending;
                }
            };
            self.idle_for = Duration::ZERO;
            match Reservation::try_take(CALLER_SIDE, Class::Reading) {
                Some(memory) => drop(tokio::spawn(stream::serve(
                    self.permit.caller(),
                    request,
                    respond,
                    self.replies.clone(),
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

    /// With no memory for that, it asks again at the next tick.
    fn read_on(&mut self, context: &Context<'_>) {
        let was_stopped = !self.traffic.may_read();
        if was_stopped && self.busy_buffers.is_none() {
            // Calls in flight need what their caller says.
            self.busy_buffers = match self.has_streams() {
                true => Some(Reservation::take(BUSY_HTTP2_CONNECTION)),
                false => Reservation::try_take(BUSY_HTTP2_CONNECTION, Class::Reading),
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
        Arc::strong_count(&self.replies) > 1
    }

    /// In two steps, so that a request that is on its way is still served.
    fn close(&mut self) {
        if !std::mem::replace(&mut self.is_closing, true) {
            self.idle_for = Duration::ZERO;
            self.http.graceful_shutdown();
        }
    }

    /// Says whether the connection goes on.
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
        self.blocked_for < UNREAD_FOR && !(self.is_closing && self.idle_for >= GOODBYE)
    }
}
