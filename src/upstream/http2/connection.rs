//! One HTTP/2 connection, which a task of its own drives, and the count of its streams.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use h2::SendStream;
use h2::client::{Builder, ResponseFuture, SendRequest};
use hyper::Request;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::clock;
use crate::http::http2::{Batched, CONNECTION_WINDOW, SEND_BUFFER, SMALL_FRAME_BUDGET, STREAM_WINDOW};
use crate::memory::Reservation;
use crate::policy::Moment;
use crate::policy::memory::{Class, GATEWAY_SIDE};
use crate::upstream::count::Counted;
use crate::upstream::stream::Stream;

/// Half of HTTP/1.1's, since no window holds heads back: each stream must have room for one.
const LARGEST_HEAD: u32 = 32 << 10;
/// Whatever the gateway allows, a connection that dies takes no more calls than this with it.
const MOST_STREAMS: usize = 256;
/// For the last resets and the goodbye to be written.
const CLOSE_WITHIN: Duration = Duration::from_secs(2);
/// A stream that is given up after this long, with nothing heard on any, puts the connection in doubt.
const SUSPICIOUS_SILENCE: Duration = Duration::from_secs(1);

pub struct Connection {
    state: Mutex<State>,
    idle_timeout: Duration,
    _in_use: oneshot::Sender<Infallible>,
}

struct State {
    sender: SendRequest<Bytes>,
    /// Counted here, since h2 takes a request past the gateway's limit and sends it later, even if it was abandoned.
    streams: usize,
    /// Uptimes.
    retires: Duration,
    idle_since: Duration,
    heard: Moment,
    has_just_refused: bool,
    has_failed: bool,
}

/// The right to open one stream.
pub struct Lease {
    connection: Arc<Connection>,
    window: Reservation,
}

impl Connection {
    /// Returns once the gateway's settings have come: before that its limit is unknown, and so is whether it speaks HTTP/2.
    pub async fn over(stream: Stream, retires: Duration, idle_timeout: Duration, counted: Counted) -> io::Result<Self> {
        let (socket, for_h2) = Batched::pair(stream);
        let handshake = Builder::new()
            .initial_max_send_streams(0)
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_send_buffer_size(SEND_BUFFER)
            .data_frame_budget(SMALL_FRAME_BUDGET)
            .max_header_list_size(LARGEST_HEAD)
            .enable_push(false)
            .handshake(for_h2);
        let (sender, mut connection) = handshake.await.map_err(without_gateways_words)?;
        let mut driver = poll_fn(move |context| {
            let polled = Pin::new(&mut connection).poll(context).map_err(without_gateways_words)?;
            let _ = socket.poll_send(context)?;
            polled.map(io::Result::Ok)
        });
        let has_settings = poll_fn(|context| match Pin::new(&mut driver).poll(context) {
            Poll::Ready(ended) => Poll::Ready(ended.and(Err(closed()))),
            Poll::Pending if sender.current_max_send_streams() > 0 => Poll::Ready(Ok(())),
            Poll::Pending => Poll::Pending,
        });
        has_settings.await?;
        let (_in_use, unused) = oneshot::channel();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = &mut driver => {}
                _ = unused => drop(tokio::time::timeout(CLOSE_WITHIN, driver).await),
            }
            drop(counted);
        });
        let clock::Reading { now: heard, uptime: idle_since } = clock::read();
        let state =
            State { sender, streams: 0, retires, idle_since, heard, has_just_refused: false, has_failed: false };
        Ok(Self { state: Mutex::new(state), idle_timeout, _in_use })
    }

    /// The first stream needs no other check, or a connection that is too old from the start would serve nobody.
    pub fn first_lease(self: &Arc<Self>) -> Lease {
        self.state.lock().streams += 1;
        Lease { connection: self.clone(), window: Reservation::default() }
    }

    pub fn lease(self: &Arc<Self>) -> Option<Lease> {
        let mut state = self.state.lock();
        (state.streams < state.limit()).then(|| {
            state.streams += 1;
            Lease { connection: self.clone(), window: Reservation::default() }
        })
    }

    /// Whether it may take further streams. Those that it has go on to their ends either way.
    pub fn is_good(&self, uptime: Duration) -> bool {
        let mut state = self.state.lock();
        let has_expired =
            uptime >= state.retires || state.streams == 0 && uptime >= state.idle_since + self.idle_timeout;
        !has_expired && !matches!(state.sender.poll_ready(&mut Context::from_waker(Waker::noop())), Poll::Ready(Err(_)))
    }

    pub fn limit(&self) -> usize {
        self.state.lock().limit()
    }

    pub fn is_idle(&self) -> bool {
        self.state.lock().streams == 0
    }

    pub fn was_heard_after(&self, moment: Moment) -> bool {
        self.state.lock().heard > moment
    }
}

impl State {
    fn limit(&self) -> usize {
        self.sender.current_max_send_streams().min(MOST_STREAMS)
    }
}

impl Lease {
    /// Says whether there is memory for what the gateway may send.
    pub fn take_memory(&mut self) -> bool {
        self.window.try_grow(GATEWAY_SIDE, Class::Call)
    }

    /// After an error, nothing of the request is left to be sent.
    pub(super) fn open(
        &self,
        head: Request<()>,
        is_whole: bool,
    ) -> Result<(ResponseFuture, SendStream<Bytes>), h2::Error> {
        // A handle of its own, since one handle takes no request while its last is still queued.
        let mut sender = self.connection.state.lock().sender.clone();
        sender.send_request(head, is_whole)
    }

    pub(super) fn note_heard(&self) {
        let mut state = self.connection.state.lock();
        state.heard = clock::now();
        state.has_just_refused = false;
    }

    /// One refusal may be a race at the limit. After two, another connection has the better chance.
    pub(super) fn note_refusal(&self) {
        if std::mem::replace(&mut self.connection.state.lock().has_just_refused, true) {
            self.retire();
        }
    }

    /// Says whether another stream has met the end of the connection before.
    pub(super) fn note_failure(&self) -> bool {
        std::mem::replace(&mut self.connection.state.lock().has_failed, true)
    }

    pub(super) fn note_given_up(&self, sent: Moment) {
        if clock::now() >= self.connection.state.lock().heard.max(sent) + SUSPICIOUS_SILENCE {
            self.retire();
        }
    }

    pub(super) fn retire(&self) {
        self.connection.state.lock().retires = Duration::ZERO;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.connection.state.lock();
        state.streams -= 1;
        if state.streams == 0 {
            state.idle_since = clock::uptime();
        }
    }
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed")
}

/// A GOAWAY carries free text, which may quote a request.
pub fn without_gateways_words(error: h2::Error) -> io::Error {
    match error.reason().filter(|_| error.is_go_away() && error.is_remote()) {
        Some(reason) => io::Error::other(format!("GOAWAY received: {reason}")),
        None if error.is_io() => error.into_io().unwrap_or_else(closed),
        None => io::Error::other(error),
    }
}
