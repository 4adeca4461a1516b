//! Hands a connection's requests to `call`, and their responses to hyper.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, EXPECT, HeaderValue, TE};
use hyper::http::request::Parts;
use hyper::service::Service;
use hyper::{Method, Request, Response, StatusCode, Version};
use parking_lot::Mutex;

use super::session::Session;
use crate::call::Signal;
use crate::call::{self, Reply, Upload};
use crate::memory::{self, Reservation};
use crate::policy::memory::LARGE_HEAD;

/// With more calls than this in flight, hyper's buffers for a waiting call are worth the time to make them again.
const MANY_CALLS: usize = 128;

/// The session has it, and not hyper, so that it can be polled without hyper and can outlive its caller.
#[derive(Default)]
pub enum Progress {
    #[default]
    None,
    Running(Pin<Box<dyn Future<Output = (Response<Reply>, Upload)> + Send>>),
    Ended(Response<Reply>, Upload),
}

pub struct Calls<'a, 'b>(pub &'a Mutex<Session<'b>>);

impl<'a, 'b> Service<Request<Incoming>> for Calls<'a, 'b> {
    type Response = Response<Reply>;
    type Error = Infallible;
    type Future = Exchange<'a, 'b>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        let mut session = self.0.lock();
        let is_stand_in = !matches!(session.progress, Progress::None);
        if !is_stand_in {
            session.begin_call(request);
        }
        Exchange { session: self.0, has_yielded: is_stand_in }
    }
}

impl Session<'_> {
    fn begin_call(&mut self, request: Request<Incoming>) {
        let (caller, (head, body)) = (self.connection.permit.caller(), request.into_parts());
        // A caller that pipelines may be a response ahead of what has been written.
        if let Some(earlier) = self.call.replace(caller.signals.clone()).filter(|_| self.owes_response) {
            earlier.confirm_receipt();
        }
        self.owes_response = true;
        self.head_bytes = 0;
        self.was_active_this_tick = true;
        self.expects_continue = head.headers.contains_key(EXPECT);
        self.is_frugal = caller.proxy.common.calls.used() > MANY_CALLS;
        self.stand_in = self.is_frugal.then(|| stand_in(&head));
        self.notice_close();
        // With no chunks, only a reset can tell the caller that an answer was cut.
        if head.version == Version::HTTP_10 && !self.connection.resets_on_close {
            self.connection.resets_on_close = self.connection.stream.0.set_zero_linger().is_ok();
        }
        self.progress = Progress::Running(Box::pin(call::serve(caller, head, Upload::http1(body))));
    }

    pub fn poll_call(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if let Progress::Running(call) = &mut self.progress {
            let (response, upload) = ready!(call.as_mut().poll(context));
            self.progress = Progress::Ended(response, upload);
        }
        Poll::Ready(())
    }

    fn prepare(&mut self, response: &mut Response<Reply>, upload: Upload) {
        response.body_mut().signal_end(self.call.clone());
        self.discard(upload);
        if self.call.as_ref().is_some_and(|call| call.has(Signal::LargeHead)) {
            self.connection.large_head.get_or_insert_with(|| Reservation::take(LARGE_HEAD));
        }
        // Or busy connections could keep all the memory in their buffers, and leave none for a call.
        let is_in_the_way =
            memory::is_short() || response.status() == StatusCode::SERVICE_UNAVAILABLE && memory::is_tight();
        let has_place = self.connection.permit.promote() && !is_in_the_way;
        if !has_place || self.has_input_unread || self.is_retired || self.connection.permit.proxy.is_draining() {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        // A connection that ends with the process was not left by its caller.
        if let Progress::Running(call) = std::mem::take(&mut self.progress)
            && !self.connection.permit.proxy.is_exiting()
        {
            self.call.as_ref().inspect(|signals| signals.raise(Signal::CallerLeft));
            call::detach(async move { drop(call.await) });
        }
    }
}

/// A request with no body, to which hyper frames a response just as it would to this one.
fn stand_in(head: &Parts) -> Bytes {
    let method = if head.method == Method::HEAD { "HEAD" } else { "GET" };
    let mut request = format!("{method} / {:?}\r\n", head.version).into_bytes();
    for (name, value) in head.headers.iter().filter(|(name, _)| [CONNECTION, TE].contains(name)) {
        request.extend([name.as_str().as_bytes(), b":", value.as_bytes(), b"\r\n"].concat());
    }
    request.extend(b"\r\n");
    request.into()
}

pub struct Exchange<'a, 'b> {
    session: &'a Mutex<Session<'b>>,
    has_yielded: bool,
}

impl Future for Exchange<'_, '_> {
    type Output = Result<Response<Reply>, Infallible>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        // Only for speed: calls that arrive together all do their reading before any does its writing, so each step's
        // code stays in the cache. hyper wakes the task again after a body anyway.
        if !std::mem::replace(&mut self.has_yielded, true) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let mut session = self.session.lock();
        ready!(session.poll_call(context));
        let Progress::Ended(mut response, upload) = std::mem::take(&mut session.progress) else { return Poll::Pending };
        session.prepare(&mut response, upload);
        Poll::Ready(Ok(response))
    }
}
