//! One HTTP/2 connection to a gateway. A task of its own drives it, and this file counts its streams.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use h2::SendStream;
use h2::client::{Builder, ResponseFuture, SendRequest};
use hyper::Request;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::clock;
use crate::http::http2::{Batched, CONNECTION_WINDOW, SEND_BUFFER, SMALL_FRAME_BUDGET};
use crate::memory::{self, Reservation};
use crate::policy::Moment;
use crate::policy::flow_control::{FIRST_WINDOW, Windows};
use crate::policy::pool::{ConnectionAge, Idleness, Pooled};
use crate::upstream::count::OpenConnection;
use crate::upstream::socket::UpstreamSocket;

/// This is half the limit for HTTP/1.1. Flow control doesn't apply to heads, so every stream must have room for one.
const LARGEST_HEAD: u32 = 32 << 10;
/// Whatever the gateway allows, a connection that dies takes no more calls than this with it.
const MOST_STREAMS: usize = 256;
/// A connection that is no longer used gets this long to write its last resets and its GOAWAY.
const CLOSE_WITHIN: Duration = Duration::from_secs(2);
/// If a stream is abandoned after the whole connection was silent for this long, the connection may be dead.
const SUSPICIOUS_SILENCE: Duration = Duration::from_secs(1);

pub struct Http2Connection {
    state: Mutex<ConnectionState>,
    /// The connection's task announces this window when it next runs. The data that made it grow will wake that task.
    wanted_window: Arc<AtomicU32>,
}

struct ConnectionState {
    sender: SendRequest<Bytes>,
    /// We count streams ourselves. Past the gateway's limit h2 queues a request, and sends it even if it was abandoned.
    streams: usize,
    age: ConnectionAge,
    windows: Windows,
    /// This is the memory for the windows, once they have grown.
    grown_windows: Reservation,
    /// Dropping this tells the connection's task to end, and the task's end closes it.
    task: oneshot::Sender<Infallible>,
    heard: Moment,
    has_just_refused: bool,
    has_failed: bool,
}

/// The right to open one stream.
pub struct StreamLease {
    connection: Arc<Http2Connection>,
    /// This is `None` if the connection was opened for this stream.
    pub idle: Option<Idleness>,
}

impl Http2Connection {
    /// Starts HTTP/2, and waits for the gateway's settings. Only they show that it speaks HTTP/2, and its stream limit.
    pub async fn over(
        stream: UpstreamSocket,
        retires_at: Duration,
        idle_timeout: Duration,
        counted: OpenConnection,
    ) -> io::Result<Self> {
        let (socket, for_h2) = Batched::pair(stream);
        let handshake = Builder::new()
            .initial_max_send_streams(0)
            .initial_window_size(FIRST_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_send_buffer_size(SEND_BUFFER)
            .data_frame_budget(SMALL_FRAME_BUDGET)
            .max_header_list_size(LARGEST_HEAD)
            .enable_push(false)
            .handshake(for_h2);
        let (sender, mut connection) = handshake.await.map_err(without_gateways_words)?;
        let wanted_window = Arc::new(AtomicU32::new(FIRST_WINDOW));
        let wanted = wanted_window.clone();
        let mut announced = FIRST_WINDOW;
        let mut driver = poll_fn(move |context| {
            // h2 refuses new settings until the gateway has acknowledged the last, and then we try again.
            let window = wanted.load(Relaxed);
            if window != announced && connection.set_initial_window_size(window).is_ok() {
                announced = window;
            }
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
        let (task, unused) = oneshot::channel();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = &mut driver => {}
                _ = unused => drop(tokio::time::timeout(CLOSE_WITHIN, driver).await),
            }
            drop(counted);
        });
        let clock::Reading { now: heard, uptime } = clock::read();
        let state = ConnectionState {
            sender,
            streams: 0,
            age: ConnectionAge::new(retires_at, idle_timeout, uptime),
            windows: Windows { size: FIRST_WINDOW, most_streams: MOST_STREAMS },
            grown_windows: Reservation::default(),
            task,
            heard,
            has_just_refused: false,
            has_failed: false,
        };
        Ok(Self { state: Mutex::new(state), wanted_window })
    }

    /// Leases the first stream with no checks, because a connection that is too old from the start would serve nobody.
    pub fn first_lease(self: &Arc<Self>) -> StreamLease {
        self.state.lock().add_stream();
        StreamLease { connection: self.clone(), idle: None }
    }

    pub fn lease(self: &Arc<Self>, uptime: Duration) -> Option<StreamLease> {
        let mut state = self.state.lock();
        (state.streams < state.limit() && !state.takes_no_more()).then(|| {
            let idle = Some(state.age.idleness(uptime));
            state.add_stream();
            StreamLease { connection: self.clone(), idle }
        })
    }

    /// Returns whether the connection takes no more streams. If it does, the task of `context` is woken when it ends.
    pub fn poll_closed(&self, context: &mut Context<'_>) -> bool {
        let mut state = self.state.lock();
        state.takes_no_more() || state.task.poll_closed(context).is_ready()
    }

    pub fn limit(&self) -> usize {
        self.state.lock().limit()
    }

    pub fn streams(&self) -> usize {
        self.state.lock().streams
    }

    pub fn was_heard_after(&self, moment: Moment) -> bool {
        self.state.lock().heard > moment
    }
}

impl Pooled for Arc<Http2Connection> {
    const IS_SHARED: bool = true;

    fn age(&self) -> ConnectionAge {
        self.state.lock().age
    }

    fn capacity(&self) -> usize {
        self.limit()
    }
}

impl ConnectionState {
    fn add_stream(&mut self) {
        self.streams += 1;
        self.age.idle_since = None;
        self.age.was_used = true;
    }

    /// Returns whether the connection has failed, or the gateway has sent GOAWAY. Its streams may still be running.
    fn takes_no_more(&mut self) -> bool {
        matches!(self.sender.poll_ready(&mut Context::from_waker(Waker::noop())), Poll::Ready(Err(_)))
    }

    fn limit(&self) -> usize {
        self.sender.current_max_send_streams().min(self.windows.most_streams)
    }
}

impl StreamLease {
    /// Opens the stream by sending its head. After an error, h2 holds nothing of the request and will never send it.
    pub(super) fn open(
        &self,
        head: Request<()>,
        is_whole: bool,
    ) -> Result<(ResponseFuture, SendStream<Bytes>), h2::Error> {
        // Each stream needs its own handle, because a handle takes no request while its last is still queued.
        let mut sender = self.connection.state.lock().sender.clone();
        sender.send_request(head, is_whole)
    }

    pub(super) fn window(&self) -> u32 {
        self.connection.wanted_window.load(Relaxed)
    }

    /// Enlarges the windows of all the connection's streams, if memory allows.
    pub(super) fn grow_windows(&self) {
        let mut state = self.connection.state.lock();
        let used_by_others = memory::used().saturating_sub(state.grown_windows.bytes());
        if let Some(grown) = state.windows.grown(state.streams, used_by_others, memory::limit()) {
            state.windows = grown;
            state.grown_windows = Reservation::forced(grown.bytes());
            self.connection.wanted_window.store(grown.size, Relaxed);
        }
    }

    pub(super) fn note_heard(&self) {
        let mut state = self.connection.state.lock();
        state.heard = clock::now();
        state.has_just_refused = false;
    }

    /// Notes a refused stream. One may be a race at the limit, but after two in a row a new connection has the better chance.
    pub(super) fn note_refusal(&self) {
        if std::mem::replace(&mut self.connection.state.lock().has_just_refused, true) {
            self.retire();
        }
    }

    /// Notes that the connection has failed, and returns whether another stream had reported that already.
    pub(super) fn note_failure(&self) -> bool {
        std::mem::replace(&mut self.connection.state.lock().has_failed, true)
    }

    pub(super) fn note_given_up(&self, sent: Moment) {
        if clock::now() >= self.connection.state.lock().heard.max(sent) + SUSPICIOUS_SILENCE {
            self.retire();
        }
    }

    pub(super) fn retire(&self) {
        self.connection.state.lock().age.retires_at = Duration::ZERO;
    }
}

impl Drop for StreamLease {
    fn drop(&mut self) {
        let mut state = self.connection.state.lock();
        state.streams -= 1;
        if state.streams == 0 {
            state.age.idle_since = Some(clock::uptime());
        }
    }
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed")
}

/// Converts an h2 error for the log. It leaves out a GOAWAY's free text, which may quote a request.
pub fn without_gateways_words(error: h2::Error) -> io::Error {
    match error.reason().filter(|_| error.is_go_away() && error.is_remote()) {
        Some(reason) => io::Error::other(format!("GOAWAY received: {reason}")),
        None if error.is_io() => error.into_io().unwrap_or_else(closed),
        None => io::Error::other(error),
    }
}
