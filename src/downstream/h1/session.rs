//! The state of a session, which lasts while hyper has the connection. It starts each call and keeps it running.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use hyper::body::Incoming;
use hyper::header::{CONNECTION, EXPECT, HeaderValue};
use hyper::{Request, Response, StatusCode, Version};
use parking_lot::Mutex;
use tokio::io::Interest;
use tokio_util::sync::ReusableBoxFuture;

use super::body::{Http1Body, Unflushed};
use super::connection::Http1Caller;
use super::discard::Leftover;
use crate::call::{self, RequestBody, ResponseBody, Signal, Signals};
use crate::memory::{self, Reservation};
use crate::policy::memory::LARGE_HEAD;

/// At most about this many bytes of the next request are read while one is being served.
const READ_AHEAD: usize = 4096;

/// What hyper's socket, hyper's service and the loop around hyper share. All three take turns on one task, so none of
/// them ever waits for the lock around this.
pub struct Session<'a> {
    pub connection: &'a mut Http1Caller,
    /// This many bytes of the next request's head have been read.
    pub head_bytes: usize,
    /// These are the signals of the latest call.
    pub signals: Option<Arc<Signals>>,
    call: CallState,
    /// The session owns the call's future, where hyper would drop it, so that a call can outlive its caller. The next
    /// call takes over its box, which is too large for the allocator's quick path.
    future: Option<ReusableBoxFuture<'static, (Response<ResponseBody>, RequestBody)>>,
    expects_continue: bool,
    pub unflushed: Arc<Mutex<Unflushed>>,
    /// This is true from a request's head until the last byte of its response has been written.
    pub owes_response: bool,
    /// hyper tried to refuse a request with this status. We withhold that response, and write a full error instead.
    pub unparsable: Option<StatusCode>,
    pub leftover: Leftover,
    /// The connection must close after the next response.
    pub is_retired: bool,
    /// This counts the ticks for which a write has been blocked, starting from one. It is zero while writes go through.
    pub blocked_ticks: u32,
    pub was_active_this_tick: bool,
}

#[derive(Default)]
enum CallState {
    #[default]
    None,
    Running,
    Responded(Response<ResponseBody>, RequestBody),
}

impl<'a> Session<'a> {
    pub fn new(connection: &'a mut Http1Caller) -> Self {
        Self {
            connection,
            head_bytes: 0,
            signals: None,
            call: CallState::None,
            future: None,
            expects_continue: false,
            unflushed: Arc::default(),
            owes_response: false,
            unparsable: None,
            leftover: Leftover::Gone,
            is_retired: false,
            blocked_ticks: 0,
            was_active_this_tick: false,
        }
    }

    pub fn begin_call(&mut self, request: Request<Incoming>) {
        let caller = self.connection.permit.caller();
        let (head, body) = request.into_parts();
        self.signals = Some(caller.signals.clone());
        self.owes_response = true;
        self.head_bytes = 0;
        self.was_active_this_tick = true;
        self.expects_continue = head.headers.contains_key(EXPECT);
        // HTTP/1.0 has no chunks, so only a reset can tell the caller that a response was cut off.
        if head.version == Version::HTTP_10 && !self.connection.resets_on_close {
            self.connection.resets_on_close = self.connection.socket.tcp.0.set_zero_linger().is_ok();
        }
        let call = call::serve(caller, head, RequestBody::http1(body));
        match &mut self.future {
            Some(future) => future.set(call),
            None => self.future = Some(ReusableBoxFuture::new(call)),
        }
        self.call = CallState::Running;
        self.notice_close();
    }

    /// Runs the call until it has a response.
    pub fn poll_call(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if let (CallState::Running, Some(call)) = (&self.call, &mut self.future) {
            let (response, body) = ready!(call.poll(context));
            self.call = CallState::Responded(response, body);
        }
        Poll::Ready(())
    }

    /// Returns the call's response, if it has one, and decides whether the connection stays open afterwards.
    pub fn take_response(&mut self) -> Option<Response<Http1Body>> {
        let CallState::Responded(mut response, body) = std::mem::take(&mut self.call) else { return None };
        self.leftover = Leftover::of(body, self.expects_continue);
        if response.body().has_large_head() {
            self.connection.large_head.get_or_insert_with(|| Reservation::forced(LARGE_HEAD));
        }
        // Busy connections must not keep all the memory in their buffers, and leave none for a call.
        let is_in_the_way =
            memory::is_full() || response.status() == StatusCode::SERVICE_UNAVAILABLE && memory::is_tight();
        let has_room = self.connection.permit.promote() && !is_in_the_way;
        let is_ending = self.is_retired || self.connection.permit.proxy.is_draining();
        if !has_room || is_ending || matches!(self.leftover, Leftover::Unread) {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Some(response.map(|body| Http1Body::new(body, self.unflushed.clone())))
    }

    /// Returns whether a call is running, or its response is still being handed to hyper.
    pub fn is_serving(&self) -> bool {
        !matches!(self.call, CallState::None) || self.unflushed.lock().has_open_body
    }

    /// Returns whether hyper has read the request and has nothing to write, so that polling it would be a waste.
    pub fn waits_only_for_call(&self) -> bool {
        matches!(self.call, CallState::Running) && self.blocked_ticks == 0 && self.has_signal(Signal::RequestRead)
    }

    pub fn has_signal(&self, signal: Signal) -> bool {
        self.signals.as_ref().is_some_and(|signals| signals.has(signal))
    }

    /// Returns whether the caller is known to have closed during a call, and tells the call. It makes no system call.
    ///
    /// hyper's own watch for a close is switched off. It costs a new buffer for each request, and it is blind while
    /// hyper holds any byte of a further request, even a stray line break.
    pub fn notice_close(&self) -> bool {
        let stream = &self.connection.socket.tcp.0;
        // This test is far cheaper than asking what the socket is ready for.
        if stream.try_io(Interest::READABLE, || Ok(())).is_err() {
            return false;
        }
        let readiness = pin!(stream.ready(Interest::READABLE)).poll(&mut Context::from_waker(Waker::noop()));
        let has_left = matches!(readiness, Poll::Ready(Ok(ready)) if ready.is_read_closed()) && self.is_serving();
        if has_left {
            self.tell_call_that_caller_left();
        }
        has_left
    }

    /// Has the task woken if the caller closes. It reads early bytes of the next request, because bytes left in the
    /// kernel would hide the close, and would turn our own close into a reset.
    pub fn watch_for_close(&mut self, context: &mut Context<'_>) {
        let socket = &mut self.connection.socket;
        while socket.unread.len() < READ_AHEAD && socket.tcp.0.poll_read_ready(context).is_ready() {
            let mut early = [0; READ_AHEAD];
            match socket.tcp.0.try_read(&mut early) {
                Ok(length @ 1..) => socket.unread = [&socket.unread, &early[..length]].concat().into(),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => return self.tell_call_that_caller_left(),
            }
        }
    }

    fn tell_call_that_caller_left(&self) {
        if let Some(signals) = &self.signals {
            signals.raise(Signal::CallerLeft);
        }
    }
}

/// A call whose caller has left runs on, so that the breaker and the journal learn how it ends.
impl Drop for Session<'_> {
    fn drop(&mut self) {
        // A connection that ends with the process was not left by its caller.
        if let (CallState::Running, Some(call)) = (&self.call, self.future.take())
            && !self.connection.permit.proxy.is_exiting()
        {
            self.tell_call_that_caller_left();
            call::detach(async move { drop(call.await) });
        }
    }
}
