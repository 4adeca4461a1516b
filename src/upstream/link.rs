//! One HTTP/1.1 connection to an upstream. The call that holds it drives it, so it needs no task of its own.

use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming};
use hyper::client::conn::http1::{Builder, Connection, SendRequest};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::time::Sleep;

use super::stream::Stream;
use crate::clock;
use crate::config::UpstreamConfig;
use crate::payload::Payload;
use crate::policy::Moment;

/// The largest head of an answer, and the most that is read at once.
const BUFFER: usize = 64 << 10;

static OPEN: AtomicUsize = AtomicUsize::new(0);

/// To all upstreams, with those still being opened.
pub fn open_connections() -> usize {
    OPEN.load(Relaxed)
}

/// Counts one connection for as long as it lives.
pub(super) struct Counted(());

impl Counted {
    pub fn new() -> Self {
        OPEN.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Relaxed);
    }
}

pub struct Link {
    sender: SendRequest<Payload>,
    /// `None` once the connection has ended.
    connection: Option<Connection<TokioIo<Stream>, Payload>>,
    /// Why it ended, if there was no request to tell.
    pub(super) ended_by: Option<hyper::Error>,
    pub(super) retires: Moment,
    pub(super) idle_timeout: Duration,
    /// Moving a timer to a later time costs far less than making one for each request.
    timer: Pin<Box<Sleep>>,
    _counted: Counted,
}

pub enum SendError {
    /// hyper handed the request back, which is the only proof that none of it was written.
    NotSent(Box<Request<Payload>>),
    MaybeSent(hyper::Error),
    TimedOut,
}

impl Link {
    pub(super) async fn over(stream: Stream, config: &UpstreamConfig, counted: Counted) -> hyper::Result<Box<Self>> {
        let (sender, connection) = Builder::new()
            .max_buf_size(BUFFER)
            .preserve_header_case(config.preserve_header_case)
            .title_case_headers(config.preserve_header_case)
            .handshake(TokioIo::new(stream))
            .await?;
        let (retires, idle_timeout) = (clock::now() + config.max_connection_age, config.idle_timeout);
        Ok(Box::new(Self {
            sender,
            connection: Some(connection),
            ended_by: None,
            retires,
            idle_timeout,
            timer: Box::pin(tokio::time::sleep(Duration::ZERO)),
            _counted: counted,
        }))
    }

    /// The upstream has said when it closes an idle connection. Ours is dropped well before, so no write meets the close.
    pub fn heed_keep_alive(&mut self, timeout: Duration) {
        self.idle_timeout = self.idle_timeout.min(timeout.saturating_sub(Duration::from_secs(1)).max(timeout / 2));
    }

    /// Whether it can take a request, as far as is known without a system call.
    pub fn is_usable(&mut self) -> bool {
        self.drive(&mut unheard());
        self.is_idle()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.connection.is_some() && self.sender.is_ready()
    }

    pub fn send(
        &mut self,
        request: Request<Payload>,
        deadline: Moment,
    ) -> impl Future<Output = Result<Response<Incoming>, SendError>> {
        let answer = self.sender.try_send_request(request);
        self.timer.as_mut().reset(clock::instant(deadline));
        async move {
            let mut answer = pin!(answer);
            let result = std::future::poll_fn(|context| {
                self.drive(context);
                match answer.as_mut().poll(&mut unheard()) {
                    Poll::Ready(Ok(answer)) => Poll::Ready(Ok(answer)),
                    Poll::Ready(Err(mut error)) => Poll::Ready(Err(match error.take_message() {
                        Some(request) => SendError::NotSent(Box::new(request)),
                        None => SendError::MaybeSent(error.into_error()),
                    })),
                    // An upstream that floods the link uses up the task's turn, and then polling the timer says nothing.
                    Poll::Pending if self.timer.is_elapsed() => Poll::Ready(Err(SendError::TimedOut)),
                    Poll::Pending => self.timer.as_mut().poll(context).map(|()| Err(SendError::TimedOut)),
                }
            });
            result.await
        }
    }

    /// The next frame of the answer that came over this link.
    pub fn poll_frame(
        &mut self,
        body: &mut Incoming,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if let ready @ Poll::Ready(_) = Pin::new(&mut *body).poll_frame(&mut unheard()) {
            return ready;
        }
        self.drive(context);
        Pin::new(body).poll_frame(&mut unheard())
    }

    fn drive(&mut self, context: &mut Context<'_>) {
        if let Some(Poll::Ready(ended)) = self.connection.as_mut().map(|connection| Pin::new(connection).poll(context))
        {
            (self.connection, self.ended_by) = (None, ended.err());
        }
    }
}

/// For polling what only [`Link::drive`] can complete: a real waker would make the task wake itself.
fn unheard() -> Context<'static> {
    Context::from_waker(Waker::noop())
}
