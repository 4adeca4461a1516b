//! A response's body as hyper sees it. hyper never says when a response has been written, so this and the socket find
//! that out together: the body reports that hyper has taken all of it, and the socket reports the next flush.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use parking_lot::Mutex;

use crate::call::{ResponseBody, UnconfirmedCall};

/// What hyper has been given to write on one connection since its last flush.
#[derive(Default)]
pub struct Unflushed {
    /// hyper holds a body that it has not finished taking.
    pub has_open_body: bool,
    /// hyper holds a frame of a paced body, and gets no other until it has flushed.
    pub has_paced_frame: bool,
    /// hyper has taken these calls' whole responses. There are several only if the caller pipelines.
    pub calls: Vec<UnconfirmedCall>,
}

pub struct Http1Body {
    body: ResponseBody,
    unflushed: Arc<Mutex<Unflushed>>,
}

impl Http1Body {
    pub fn new(body: ResponseBody, unflushed: Arc<Mutex<Unflushed>>) -> Self {
        unflushed.lock().has_open_body = true;
        Self { body, unflushed }
    }
}

impl Body for Http1Body {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let is_paced = self.body.must_be_paced();
        // The flush wakes the task.
        if is_paced && self.unflushed.lock().has_paced_frame {
            return Poll::Pending;
        }
        let frame = Pin::new(&mut self.body).poll_frame(context);
        if is_paced && frame.is_ready() {
            self.unflushed.lock().has_paced_frame = true;
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Http1Body {
    fn drop(&mut self) {
        let mut unflushed = self.unflushed.lock();
        unflushed.has_open_body = false;
        unflushed.calls.extend(self.body.take_call());
    }
}
