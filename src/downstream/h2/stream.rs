//! One stream of a caller's: hands its request to `call`, and writes the response as the caller makes room.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use h2::server::SendResponse;
use h2::{Reason, RecvStream};
use http_body_util::BodyExt;
use hyper::body::Body;
use hyper::header::{COOKIE, EXPECT, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode, Uri};
use parking_lot::Mutex;

use crate::call::{self, Caller, Reply, Upload};
use crate::call::{Signal, Signals};
use crate::clock::{self, Timer};
use crate::downstream::UNREAD_FOR;
use crate::http::http2::{Closed, Inflow, Outflow};
use crate::memory::Reservation;

const DISCARD_FOR: Duration = Duration::from_secs(2);

/// The responses that h2 has whole, and may not have written yet.
#[derive(Default)]
pub struct Replies(Mutex<Vec<(Outflow, Arc<Signals>, Reservation)>>);

impl Replies {
    /// For when the connection has written all that it had.
    pub fn confirm(&self) {
        for (mut outflow, signals, _memory) in self.0.lock().drain(..) {
            // h2 throws away what is queued for a stream that is reset.
            if outflow.poll_reset(&mut Context::from_waker(Waker::noop())).is_pending() {
                signals.confirm_receipt();
            }
        }
    }
}

/// No `async fn`, which would keep a second copy of the request.
pub fn serve(
    caller: Caller,
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    replies: Arc<Replies>,
    memory: Reservation,
) -> impl Future<Output = ()> {
    let (signals, (mut head, body)) = (caller.signals.clone(), request.into_parts());
    as_for_any_version(&mut head);
    if head.headers.contains_key(EXPECT) && !body.is_end_stream() {
        let mut go_on = Response::new(());
        *go_on.status_mut() = StatusCode::CONTINUE;
        let _ = respond.send_informational(go_on);
    }
    let (wants_body, upload) = (head.method != Method::HEAD, Upload::http2(Inflow::new(body), &head.headers));
    let mut call = Box::pin(call::serve(caller, head, upload));
    async move {
        let (response, mut upload) = {
            // First, so that whatever wakes a call, it knows whether its caller is still there.
            let watched = poll_fn(|context| {
                let _ = notice(respond.poll_reset(context), &signals);
                call.as_mut().poll(context)
            });
            watched.await
        };
        drop(call);
        let (head, mut reply) = response.into_parts();
        let has_ended = !wants_body || reply.is_end_stream();
        let Ok(stream) = respond.send_response(Response::from_parts(head, ()), has_ended) else { return };
        let (mut outflow, mut patience) = (Outflow::new(stream, has_ended), None);
        match poll_fn(|context| poll_write(&mut reply, &mut outflow, &mut patience, &signals, context)).await {
            Ok(()) => replies.0.lock().push((outflow, signals, memory)),
            // Never REFUSED_STREAM, which would invite the caller to send it again.
            Err(Closed) => return outflow.reset(Reason::INTERNAL_ERROR),
        }
        // Dropping an unfinished request resets its stream, and curl then throws the response away.
        if !upload.body.is_end_stream() {
            let discard = async { while let Some(Ok(_)) = upload.body.frame().await {} };
            Box::pin(clock::before(clock::now() + DISCARD_FOR, discard)).await;
        }
    }
}

/// Every request has an authority here, so unlike in HTTP/1.1 it is no sign of a forward proxy's.
fn as_for_any_version(head: &mut Parts) {
    head.uri = std::mem::take(&mut head.uri).into_parts().path_and_query.map(Uri::from).unwrap_or_default();
    // HTTP/1.1 allows only one (RFC 9113, 8.2.3).
    if head.headers.get_all(COOKIE).iter().nth(1).is_some() {
        let crumbs: Vec<_> = head.headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if let Ok(joined) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..])) {
            head.headers.insert(COOKIE, joined);
        }
    }
}

fn notice(reset: Poll<Result<Reason, h2::Error>>, signals: &Signals) -> Result<(), Closed> {
    let Poll::Ready(reset) = reset else { return Ok(()) };
    if reset.is_ok_and(|reason| reason == Reason::CANCEL) {
        signals.raise(Signal::Cancelled);
    }
    signals.raise(Signal::CallerLeft);
    Err(Closed)
}

fn poll_write(
    reply: &mut Reply,
    outflow: &mut Outflow,
    patience: &mut Option<Timer>,
    signals: &Signals,
    context: &mut Context<'_>,
) -> Poll<Result<(), Closed>> {
    if !outflow.has_ended() {
        notice(outflow.poll_reset(context), signals)?;
    }
    loop {
        if outflow.poll_drain(context)?.is_pending() {
            reply.read_ahead(context);
            if outflow.take_has_moved() {
                *patience = None;
            }
            let patience = patience.get_or_insert_with(|| Timer::at(clock::now() + UNREAD_FOR));
            return patience.poll(context).map(|()| Err(Closed));
        }
        if outflow.has_ended() {
            return Poll::Ready(Ok(()));
        }
        let frame = ready!(Pin::new(&mut *reply).poll_frame(context)).transpose().map_err(|_| Closed)?;
        outflow.push(frame, reply.is_end_stream())?;
    }
}
