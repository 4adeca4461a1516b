//! One HTTP/1.1 connection to an upstream. The call that holds it drives it, so it needs no task of its own.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming};
use hyper::client::conn::http1::{Builder, Connection, SendRequest};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::payload::Payload;

/// The largest head of an answer, and the most that is read at once.
const BUFFER: usize = 64 << 10;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub struct Link {
    sender: SendRequest<Payload>,
    /// `None` once the connection has ended.
    connection: Option<Connection<TokioIo<Box<dyn Stream>>, Payload>>,
}

pub enum SendError {
    /// hyper handed the request back, which is the only proof that none of it was written.
    NotSent(Box<Request<Payload>>),
    MaybeSent(hyper::Error),
}

impl Link {
    pub(super) async fn over(stream: Box<dyn Stream>) -> hyper::Result<Box<Self>> {
        let (sender, connection) = Builder::new().max_buf_size(BUFFER).handshake(TokioIo::new(stream)).await?;
        Ok(Box::new(Self { sender, connection: Some(connection) }))
    }

    /// Whether it can take a request, as far as is known without a system call.
    pub fn is_usable(&mut self) -> bool {
        self.drive(&mut unheard());
        self.is_idle()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.connection.is_some() && self.sender.is_ready()
    }

    pub fn send(&mut self, request: Request<Payload>) -> impl Future<Output = Result<Response<Incoming>, SendError>> {
        let answer = self.sender.try_send_request(request);
        async move {
            let mut answer = pin!(answer);
            let result = std::future::poll_fn(|context| {
                self.drive(context);
                answer.as_mut().poll(&mut unheard())
            });
            result.await.map_err(|mut error| match error.take_message() {
                Some(request) => SendError::NotSent(Box::new(request)),
                None => SendError::MaybeSent(error.into_error()),
            })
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

    /// Errors reach the answer or its body, so the connection's own result says nothing new.
    fn drive(&mut self, context: &mut Context<'_>) {
        self.connection.take_if(|connection| Pin::new(connection).poll(context).is_ready());
    }
}

/// For polling what only [`Link::drive`] can complete: a real waker would make the task wake itself.
fn unheard() -> Context<'static> {
    Context::from_waker(Waker::noop())
}
