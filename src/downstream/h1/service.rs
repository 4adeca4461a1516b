//! The service that hyper calls with each request. The session does the work.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::body::Incoming;
use hyper::service::Service;
use hyper::{Request, Response};
use parking_lot::Mutex;

use super::body::Http1Body;
use super::session::Session;

pub struct SessionService<'a, 'b>(pub &'a Mutex<Session<'b>>);

pub struct ResponseFuture<'a, 'b>(&'a Mutex<Session<'b>>);

impl<'a, 'b> Service<Request<Incoming>> for SessionService<'a, 'b> {
    type Response = Response<Http1Body>;
    type Error = Infallible;
    type Future = ResponseFuture<'a, 'b>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        self.0.lock().begin_call(request);
        ResponseFuture(self.0)
    }
}

impl Future for ResponseFuture<'_, '_> {
    type Output = Result<Response<Http1Body>, Infallible>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut session = self.0.lock();
        ready!(session.poll_call(context));
        session.take_response().map_or(Poll::Pending, |response| Poll::Ready(Ok(response)))
    }
}
