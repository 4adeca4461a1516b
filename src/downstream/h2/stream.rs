//! One HTTP/2 stream from a caller. This hands its request to `call`, and writes the response as the caller makes room.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use h2::server::SendResponse;
use h2::{Reason, RecvStream};
use hyper::body::Body;
use hyper::header::{COOKIE, EXPECT, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode, Uri};
use parking_lot::Mutex;

use crate::call::{self, Caller, RequestBody, ResponseBody, Signal, Signals, UnconfirmedCall};
use crate::clock::{self, Timer};
use crate::downstream::limits::UNREAD_FOR;
use crate::http::headers;
use crate::http::http2::{Closed, Inflow, Outflow};
use crate::memory::Reservation;

const DISCARD_FOR: Duration = Duration::from_secs(2);

/// The calls whose responses h2 has taken whole, and may not have written yet.
#[derive(Default)]
pub struct UnflushedCalls(Mutex<Vec<(Outflow, Option<UnconfirmedCall>, Reservation)>>);

impl UnflushedCalls {
    /// Confirms that their callers have them. Call this when the connection has written all that it had.
    pub fn confirm(&self) {
        for (mut outflow, call, _memory) in self.0.lock().drain(..) {
            // h2 throws away what is queued for a stream that is reset.
            let was_reset = outflow.poll_reset(&mut Context::from_waker(Waker::noop())).is_ready();
            if let Some(call) = call.filter(|_| !was_reset) {
                call.confirm_receipt();
            }
        }
    }
}

/// Serves one stream. This is not an `async fn`, which would keep a second copy of the request in memory.
pub fn serve(
    caller: Caller,
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    unflushed: Arc<UnflushedCalls>,
    memory: Reservation,
) -> impl Future<Output = ()> {
    let signals = caller.signals.clone();
    let (mut head, body) = request.into_parts();
    normalize_head(&mut head);
    if head.headers.contains_key(EXPECT) && !body.is_end_stream() {
        let mut go_on = Response::new(());
        *go_on.status_mut() = StatusCode::CONTINUE;
        let _ = respond.send_informational(go_on);
    }
    let wants_body = head.method != Method::HEAD;
    let request_body = RequestBody::http2(Inflow::new(body), headers::content_length(&head.headers));
    let mut call = Box::pin(call::serve(caller, head, request_body));
    async move {
        let (response, mut request_body) = {
            // This comes first, so that whatever wakes a call, it knows whether its caller is still there.
            let watched = poll_fn(|context| {
                let _ = notice_reset(respond.poll_reset(context), &signals);
                call.as_mut().poll(context)
            });
            watched.await
        };
        drop(call);
        let (head, mut response_body) = response.into_parts();
        let has_ended = !wants_body || response_body.is_end_stream();
        let Ok(stream) = respond.send_response(Response::from_parts(head, ()), has_ended) else { return };
        let mut outflow = Outflow::new(stream, has_ended);
        let mut blocked = None;
        match poll_fn(|context| poll_write(&mut response_body, &mut outflow, &mut blocked, &signals, context)).await {
            Ok(()) => unflushed.0.lock().push((outflow, response_body.take_call(), memory)),
            // The reason must not be REFUSED_STREAM, which would invite the caller to send the request again.
            Err(Closed) => return outflow.reset(Reason::INTERNAL_ERROR),
        }
        // Dropping an unfinished request resets its stream, and curl then throws the response away.
        if !request_body.has_ended() {
            let discard =
                async { while let Some(Ok(_)) = poll_fn(|context| request_body.poll_frame(context)).await {} };
            Box::pin(clock::before(clock::now() + DISCARD_FOR, discard)).await;
        }
    }
}

/// Makes the head look like an HTTP/1.1 one. Every HTTP/2 request has an authority, which over HTTP/1.1 would mean that
/// the caller takes breakerd for a forward proxy.
fn normalize_head(head: &mut Parts) {
    head.uri = std::mem::take(&mut head.uri).into_parts().path_and_query.map(Uri::from).unwrap_or_default();
    // HTTP/1.1 allows only one Cookie header (RFC 9113, 8.2.3).
    if head.headers.get_all(COOKIE).iter().nth(1).is_some() {
        let crumbs: Vec<_> = head.headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if let Ok(joined) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..])) {
            head.headers.insert(COOKIE, joined);
        }
    }
}

/// Tells the call if its caller has reset the stream, and then returns an error.
fn notice_reset(reset: Poll<Result<Reason, h2::Error>>, signals: &Signals) -> Result<(), Closed> {
    let Poll::Ready(reset) = reset else { return Ok(()) };
    if reset.is_ok_and(|reason| reason == Reason::CANCEL) {
        signals.raise(Signal::Cancelled);
    }
    signals.raise(Signal::CallerLeft);
    Err(Closed)
}

fn poll_write(
    response_body: &mut ResponseBody,
    outflow: &mut Outflow,
    blocked: &mut Option<Timer>,
    signals: &Signals,
    context: &mut Context<'_>,
) -> Poll<Result<(), Closed>> {
    if !outflow.has_ended() {
        notice_reset(outflow.poll_reset(context), signals)?;
    }
    loop {
        if outflow.poll_drain(context)?.is_pending() {
            response_body.read_ahead(context);
            if outflow.take_has_moved() {
                *blocked = None;
            }
            let blocked = blocked.get_or_insert_with(|| Timer::at(clock::now() + UNREAD_FOR));
            return blocked.poll(context).map(|()| Err(Closed));
        }
        if outflow.has_ended() {
            return Poll::Ready(Ok(()));
        }
        let frame = ready!(Pin::new(&mut *response_body).poll_frame(context)).transpose().map_err(|_| Closed)?;
        outflow.push(frame, response_body.is_end_stream())?;
    }
}
