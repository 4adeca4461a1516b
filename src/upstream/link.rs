//! One HTTP/1.1 connection to an upstream. The call that holds it drives it, so it needs no task of its own.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming};
use hyper::client::conn::http1::{Builder, Connection, SendRequest};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use rustls::AlertDescription;

use super::count::Counted;
use super::metered::Allowance;
use super::stream::Stream;
use crate::clock::{self, Timer};
use crate::config::UpstreamConfig;
use crate::http::payload::Payload;
use crate::memory::{AnswerGrant, Meter};
use crate::policy::Moment;
use crate::policy::memory::ORDINARY;

const LARGEST_HEAD: usize = 64 << 10;

pub struct Link {
    sender: SendRequest<Payload>,
    /// `None` once the connection has ended.
    connection: Option<Connection<TokioIo<Stream>, Payload>>,
    /// Why it ended, if there was no request to tell.
    pub(super) ended_by: Option<hyper::Error>,
    /// An uptime.
    pub(super) retires: Duration,
    pub(super) idle_timeout: Duration,
    timer: Timer,
    allowance: Allowance,
    pub(super) meter: Meter,
    /// The upstream has not shown that its side of the handshake has ended. Before TLS 1.3, connecting shows that.
    pub(super) may_be_in_handshake: bool,
    _counted: Counted,
}

pub enum SendError {
    /// The only proof that none of the request was written.
    HandedBack(Box<Request<Payload>>),
    /// A TLS 1.3 client writes before the server has looked at its certificate. A server that refuses it never ends the
    /// handshake, and so reads no request (RFC 8446, 4.4.2.4).
    CertificateRefused(hyper::Error),
    MaybeSent(hyper::Error),
    TimedOut,
}

impl Link {
    pub(super) async fn over(
        stream: Stream,
        allowance: Allowance,
        config: &UpstreamConfig,
        counted: Counted,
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
        let (retires, idle_timeout) = (clock::uptime() + config.max_connection_age, config.idle_timeout);
        Ok(Box::new(Self {
            sender,
            connection: Some(connection),
            ended_by: None,
            retires,
            idle_timeout,
            timer: Timer::at(Moment::ZERO),
            allowance,
            meter: Meter::default(),
            may_be_in_handshake: false,
            _counted: counted,
        }))
    }

    /// The upstream has said when it closes an idle connection. Ours is dropped well before, so no write meets the close.
    pub fn honour_keep_alive(&mut self, timeout: Duration) {
        self.idle_timeout = self.idle_timeout.min(timeout.saturating_sub(Duration::from_secs(1)).max(timeout / 2));
    }

    /// Whether it can take a request, as far as is known without a system call.
    pub fn is_usable(&mut self) -> bool {
        self.drive(&mut no_waker());
        self.is_idle()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.connection.is_some() && self.sender.is_ready()
    }

    /// `on_held_up` is called while the head of the answer waits for memory. The deadline doesn't apply then.
    pub fn send(
        &mut self,
        request: Request<Payload>,
        deadline: Moment,
        mut on_held_up: impl FnMut(),
    ) -> impl Future<Output = Result<Response<Incoming>, SendError>> {
        let answer = self.sender.try_send_request(request);
        self.timer.reset(deadline);
        self.allowance.set(ORDINARY);
        async move {
            let mut answer = pin!(answer);
            let result = std::future::poll_fn(|context| {
                self.drive(context);
                match answer.as_mut().poll(&mut no_waker()) {
                    Poll::Ready(Ok(answer)) => {
                        self.may_be_in_handshake = false;
                        Poll::Ready(Ok(answer))
                    }
                    Poll::Ready(Err(mut error)) => Poll::Ready(Err(match error.take_message() {
                        Some(request) => SendError::HandedBack(Box::new(request)),
                        None if self.may_be_in_handshake && refuses_certificate(error.error()) => {
                            SendError::CertificateRefused(error.into_error())
                        }
                        None => SendError::MaybeSent(error.into_error()),
                    })),
                    Poll::Pending if self.allowance.is_used_up() => {
                        self.ask_for_memory(context);
                        if self.meter.is_waiting() {
                            on_held_up();
                        }
                        Poll::Pending
                    }
                    Poll::Pending => self.timer.poll(context).map(|()| Err(SendError::TimedOut)),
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
        if let ready @ Poll::Ready(_) = Pin::new(&mut *body).poll_frame(&mut no_waker()) {
            return ready;
        }
        self.drive(context);
        let polled = Pin::new(body).poll_frame(&mut no_waker());
        if polled.is_pending() && self.allowance.is_used_up() {
            self.ask_for_memory(context);
        }
        polled
    }

    /// Has the task woken once it may read on.
    fn ask_for_memory(&mut self, context: &mut Context<'_>) {
        if self.meter.poll_grant(context).is_ready() {
            self.allowance.set(usize::MAX);
            context.waker().wake_by_ref();
        }
    }

    /// Gives the memory that the answer has needed, if it was large.
    pub(super) fn end_answer(&mut self) -> Option<AnswerGrant> {
        // To see a close while it is idle.
        self.allowance.set(ORDINARY);
        self.meter.finish()
    }

    fn drive(&mut self, context: &mut Context<'_>) {
        if let Some(Poll::Ready(ended)) = self.connection.as_mut().map(|connection| Pin::new(connection).poll(context))
        {
            (self.connection, self.ended_by) = (None, ended.err());
        }
    }
}

/// These alerts have no meaning outside a handshake (RFC 8446, 6.2).
fn refuses_certificate(error: &hyper::Error) -> bool {
    use AlertDescription::*;
    let tls =
        crate::http::causes(error).find_map(|cause| cause.downcast_ref::<std::io::Error>()?.get_ref()?.downcast_ref());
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

/// For polling what only [`Link::drive`] can complete: a real waker would make the task wake itself.
fn no_waker() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

#[cfg(test)]
mod tests {
    use std::io;

    use tokio::io::{AsyncRead, ReadBuf};

    use super::super::stream::Transport;
    use super::*;
    use crate::config::{Origin, Source};

    async fn link(transport: impl Transport + 'static) -> Box<Link> {
        let origin = Origin::Text("upstreams.gateway.url = 'http://127.0.0.1:1'".to_owned());
        let config = Source::new(origin).load().unwrap();
        let mut link = Link::over(
            Stream::http1(Box::new(transport)),
            Allowance::unlimited(),
            &config.upstreams[0],
            Counted::new(0).unwrap(),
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
        let sent = link.send(request, clock::now() + Duration::from_secs(20), || ()).await;
        assert!(matches!(sent, Err(SendError::HandedBack(request)) if request.body().data == "a=1"));
    }

    /// Ends in an alert about our certificate, once it has been let.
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
            let mut sent = pin!(link.send(Request::new(Payload::default()), deadline, || ()));
            assert!(sent.as_mut().poll(&mut no_waker()).is_pending());
            starts.get_or_init(|| ());
            match sent.await {
                Err(SendError::CertificateRefused(_)) => assert!(may_be_in_handshake),
                other => assert!(!may_be_in_handshake && matches!(other, Err(SendError::MaybeSent(_)))),
            }
        }
    }

    /// Like a socket that is never drained, it uses up its task's budget in every round. A real one can't be relied on to.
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
            pin!(link.send(Request::new(Payload::default()), clock::now() + Duration::from_millis(200), || ()));
        assert!(sent.as_mut().poll(&mut no_waker()).is_pending());
        starts.get_or_init(|| ());
        assert!(matches!(sent.await, Err(SendError::TimedOut)));
    }
}
