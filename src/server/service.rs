//! Hands a connection's requests to `call`, and keeps a call alive when its caller leaves.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use hyper::body::Incoming;
use hyper::service::Service;
use hyper::{Request, Response};

use crate::call::{self, Caller, Reply};

pub struct Calls<'a>(pub &'a Arc<Caller>);

impl<'a> Service<Request<Incoming>> for Calls<'a> {
    type Response = Response<Reply>;
    type Error = Infallible;
    type Future = RunsOn<'a>;

    fn call(&self, request: Request<Incoming>) -> RunsOn<'a> {
        RunsOn { caller: self.0, call: Some(Box::pin(call::serve(self.0.turn(), request))) }
    }
}

/// hyper drops this when the caller leaves. Only then does the call get a task of its own.
pub struct RunsOn<'a> {
    caller: &'a Caller,
    call: Option<Pin<Box<dyn Future<Output = Response<Reply>> + Send>>>,
}

impl Future for RunsOn<'_> {
    type Output = Result<Response<Reply>, Infallible>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Some(call) = &mut self.call else { return Poll::Pending };
        let response = ready!(call.as_mut().poll(context));
        self.call = None;
        Poll::Ready(Ok(response))
    }
}

impl Drop for RunsOn<'_> {
    fn drop(&mut self) {
        if let Some(call) = self.call.take() {
            self.caller.leave();
            call::run_on(async move { drop(call.await) });
        }
    }
}
