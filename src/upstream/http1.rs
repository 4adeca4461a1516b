//! One HTTP/1.1 connection to a gateway. The call that holds it also drives it, so it needs no task of its own.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming};
use hyper::client::conn::http1::{Builder, Connection, SendRequest};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use rustls::AlertDescription;

use super::count::OpenConnection;
use super::error::io_errors;
use super::socket::UpstreamSocket;
use super::tls_buffers::TlsBuffers;
use crate::clock::{self, Timer};
use crate::config::UpstreamConfig;
use crate::http::payload::Payload;
use crate::memory::{self, Reservation};
use crate::policy::Moment;
use crate::policy::memory::LARGE_HEAD;
use crate::policy::pool::{ConnectionAge, Pooled};

const LARGEST_HEAD: usize = 64 << 10;

pub struct Http1Connection {
    sender: SendRequest<Payload>,
    /// This is `None` once the connection has ended.
    connection: Option<Connection<TokioIo<UpstreamSocket>, Payload>>,
    /// This is the error that ended the connection, if no request was there to receive it.
    pub ended_by: Option<hyper::Error>,
    pub(super) age: ConnectionAge,
    /// The pool's keeper has polled the connection since its last request, and so has left its waker in it.
    is_watched: bool,
    timer: Timer,
    /// The gateway may still refuse our client certificate. Under TLS 1.3 only its first response rules that out.
    pub(super) may_be_in_handshake: bool,
    /// This is `None` without TLS.
    pub(super) tls_buffers: Option<TlsBuffers>,
    large_buffers: Option<Reservation>,
    _counted: OpenConnection,
}

/// Why a request got no response head.
pub enum SendError {
    /// hyper returned the request, which is the only proof that none of it was written.
    HandedBack(Box<Request<Payload>>),
    /// A TLS 1.3 client writes before the server has looked at its certificate. A server that refuses the certificate
    /// never finishes the handshake, and so reads no request (RFC 8446, 4.4.2.4).
    CertificateRefused(hyper::Error),
    MaybeSent(hyper::Error),
    TimedOut,
}

impl Http1Connection {
    pub(super) async fn over(
        stream: UpstreamSocket,
        config: &UpstreamConfig,
        counted: OpenConnection,
    ) -> hyper::Result<Box<Self>> {
        let (sender, connection) = Builder::new()
            .max_buf_size(LARGEST_HEAD)
            // An odd header must not turn an approval into a doubt. `Framing` keeps the lines that matter strict.
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .ignore_invalid_headers_in_responses(true)
            .preserve_header_case(config.preserve_header_case)
            .title_case_headers(config.preserve_header_case)
            .handshake(TokioIo::new(stream))
            .await?;
        Ok(Box::new(Self {
            sender,
            connection: Some(connection),
            ended_by: None,
            age: ConnectionAge::new(Moment::MAX, config.idle_timeout, clock::uptime()),
            is_watched: false,
            timer: Timer::at(Moment::ZERO),
            may_be_in_handshake: false,
            tls_buffers: None,
            large_buffers: None,
            _counted: counted,
        }))
    }

    /// Returns whether the connection can take a request, as far as is known without a system call.
    pub fn is_usable(&mut self) -> bool {
        self.drive(&mut no_waker());
        self.is_idle()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.connection.is_some() && self.sender.is_ready()
    }

    /// Returns whether the idle connection has ended. If it has not, the task of `context` is woken when it does.
    pub(super) fn poll_closed(&mut self, context: &mut Context<'_>) -> bool {
        self.is_watched = true;
        self.drive(context);
        !self.is_idle()
    }

    /// Returns whether a connection from the pool is still usable. Its request won't wake the keeper for nothing.
    pub(super) fn leave_pool(&mut self) -> bool {
        if std::mem::take(&mut self.is_watched) { self.is_usable() } else { self.is_idle() }
    }

    /// Notes that no request is under way, and returns the uptime. A connection that carried none keeps its idle time.
    pub(super) fn become_idle(&mut self) -> Moment {
        if let Some(buffers) = &self.tls_buffers {
            buffers.release();
        }
        let now = clock::uptime();
        self.age.idle_since.get_or_insert(now);
        now
    }

    /// Reserves the memory for buffers that have grown. If memory is short, the connection is not used again instead.
    pub(super) fn keep_large_buffers(&mut self) {
        if memory::is_tight() {
            self.age.retires_at = Moment::ZERO;
        } else {
            self.large_buffers.get_or_insert_with(|| Reservation::forced(LARGE_HEAD));
        }
    }

    /// Returns whether a large response is being left unread because `max_memory` has no room for it.
    pub fn waits_for_memory(&self) -> bool {
        self.tls_buffers.as_ref().is_some_and(TlsBuffers::waits_for_memory)
    }

    /// Writes the request, and waits until `deadline` for the head of the response. It calls `on_wait` each time that
    /// it has to wait, with whether that wait is for memory and not for the gateway.
    pub fn send(
        &mut self,
        request: Request<Payload>,
        deadline: Moment,
        mut on_wait: impl FnMut(bool),
    ) -> impl Future<Output = Result<Response<Incoming>, SendError>> {
        let response = self.sender.try_send_request(request);
        self.timer.reset(deadline);
        self.age.idle_since = None;
        self.age.was_used = true;
        async move {
            let mut response = pin!(response);
            let result = std::future::poll_fn(|context| {
                self.drive(context);
                match response.as_mut().poll(&mut no_waker()) {
                    Poll::Ready(Ok(response)) => {
                        self.may_be_in_handshake = false;
                        Poll::Ready(Ok(response))
                    }
                    Poll::Ready(Err(mut error)) => Poll::Ready(Err(match error.take_message() {
                        Some(request) => SendError::HandedBack(Box::new(request)),
                        None if self.may_be_in_handshake && refuses_certificate(error.error()) => {
                            SendError::CertificateRefused(error.into_error())
                        }
                        None => SendError::MaybeSent(error.into_error()),
                    })),
                    Poll::Pending => {
                        on_wait(self.waits_for_memory());
                        self.timer.poll(context).map(|()| Err(SendError::TimedOut))
                    }
                }
            });
            result.await
        }
    }

    /// Returns the next frame of `body`, which must be the response that came over this connection.
    pub fn poll_frame(
        &mut self,
        body: &mut Incoming,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if let ready @ Poll::Ready(_) = Pin::new(&mut *body).poll_frame(&mut no_waker()) {
            return ready;
        }
        self.drive(context);
        Pin::new(body).poll_frame(&mut no_waker())
    }

    fn drive(&mut self, context: &mut Context<'_>) {
        if let Some(Poll::Ready(ended)) = self.connection.as_mut().map(|connection| Pin::new(connection).poll(context))
        {
            (self.connection, self.ended_by) = (None, ended.err());
        }
    }
}

impl Pooled for Box<Http1Connection> {
    const IS_SHARED: bool = false;

    fn age(&self) -> ConnectionAge {
        self.age
    }

    fn capacity(&self) -> usize {
        1
    }
}

/// Returns whether the error is a TLS alert that only a handshake can cause (RFC 8446, 6.2).
fn refuses_certificate(error: &hyper::Error) -> bool {
    use AlertDescription::*;
    let tls = io_errors(error).find_map(|cause| cause.get_ref()?.downcast_ref());
    matches!(
        tls,
        Some(rustls::Error::AlertReceived(
            BadCertificate
                | UnsupportedCertificate
                | CertificateRevoked
                | CertificateExpired
                | CertificateUnknown
                | CertificateRequired
                | UnknownCA
                | AccessDenied
                | DecryptError
        ))
    )
}

/// Returns a context for polling what only [`Http1Connection::drive`] can complete. A real waker would make the task wake itself.
fn no_waker() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::time::Duration;

    use tokio::io::{AsyncRead, ReadBuf};

    use super::super::socket::Transport;
    use super::*;
    use crate::config::{Origin, Source};

    async fn link(transport: impl Transport + 'static) -> Box<Http1Connection> {
        let origin = Origin::Text("upstreams.gateway.url = 'http://127.0.0.1:1'".to_owned());
        let config = Source::new(origin).load().unwrap();
        let mut link = Http1Connection::over(
            UpstreamSocket::http1(Box::new(transport)),
            &config.upstreams[0],
            OpenConnection::new(0).unwrap(),
        )
        .await
        .unwrap();
        assert!(link.is_usable());
        link
    }

    #[tokio::test]
    async fn a_request_is_handed_back_by_a_connection_that_closed_before_it_was_written() {
        let (ours, theirs) = tokio::io::duplex(1024);
        let mut link = link(ours).await;
        drop(theirs);
        let request = Request::post("/").body(Payload { data: "a=1".into(), trailers: None }).unwrap();
        let sent = link.send(request, clock::now() + Duration::from_secs(20), drop).await;
        assert!(matches!(sent, Err(SendError::HandedBack(request)) if request.body().data == "a=1"));
    }

    /// This transport reads nothing until its cell is set, and then fails with an alert about our certificate.
    struct Alert(std::sync::Arc<std::sync::OnceLock<()>>);

    impl AsyncRead for Alert {
        fn poll_read(self: Pin<&mut Self>, _: &mut Context<'_>, _: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
            let alert = rustls::Error::AlertReceived(AlertDescription::AccessDenied);
            self.0.get().map_or(Poll::Pending, |()| Poll::Ready(Err(io::Error::new(io::ErrorKind::InvalidData, alert))))
        }
    }

    #[tokio::test]
    async fn an_alert_proves_nothing_once_the_handshake_is_known_to_have_ended() {
        for may_be_in_handshake in [true, false] {
            let starts = std::sync::Arc::<std::sync::OnceLock<()>>::default();
            let mut link = link(tokio::io::join(Alert(starts.clone()), tokio::io::sink())).await;
            link.may_be_in_handshake = may_be_in_handshake;
            let deadline = clock::now() + Duration::from_secs(20);
            let mut sent = pin!(link.send(Request::new(Payload::default()), deadline, drop));
            assert!(sent.as_mut().poll(&mut no_waker()).is_pending());
            starts.get_or_init(|| ());
            match sent.await {
                Err(SendError::CertificateRefused(_)) => assert!(may_be_in_handshake),
                other => assert!(!may_be_in_handshake && matches!(other, Err(SendError::MaybeSent(_)))),
            }
        }
    }

    /// This transport uses up its task's budget in every round, as a flooded socket sometimes does.
    struct Flood {
        starts: std::sync::Arc<std::sync::OnceLock<()>>,
        ends: Moment,
    }

    impl AsyncRead for Flood {
        fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
            if self.starts.get().is_none() {
                return Poll::Pending;
            }
            std::task::ready!(tokio::task::coop::poll_proceed(context)).made_progress();
            if clock::now() < self.ends {
                into.put_slice(b"HTTP/1.1 102 Processing\r\n\r\n");
            }
            Poll::Ready(Ok(()))
        }
    }

    #[tokio::test]
    async fn a_flood_of_interim_answers_does_not_hold_off_the_timeout() {
        let starts = std::sync::Arc::<std::sync::OnceLock<()>>::default();
        let flood = Flood { starts: starts.clone(), ends: clock::now() + Duration::from_secs(20) };
        let mut link = link(tokio::io::join(flood, tokio::io::sink())).await;
        let mut sent =
            pin!(link.send(Request::new(Payload::default()), clock::now() + Duration::from_millis(200), drop));
        assert!(sent.as_mut().poll(&mut no_waker()).is_pending());
        starts.get_or_init(|| ());
        assert!(matches!(sent.await, Err(SendError::TimedOut)));
    }
}
