//! Flags that pass between a running call, its caller's connection and its route's limiter.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Context, Poll};

use futures_util::task::AtomicWaker;

use crate::policy::limiter::Waiter;

#[derive(Clone, Copy)]
pub enum Signal {
    /// The connection raises this when the caller has gone.
    CallerLeft = 1,
    /// The connection raises this as well if the caller left by cancelling its HTTP/2 stream.
    Cancelled = 2,
    /// The limiter raises this to end a hung call, whose permit another call needs.
    CutOff = 4,
    /// The limiter raises this to have a hung call drop the copy of its request that it keeps for a retry.
    ReleaseBody = 8,
    /// The call raises this once it has read the request, and needs nothing more from the connection.
    RequestRead = 16,
}

/// The signals of one call. A signal that has been raised stays raised.
#[derive(Default)]
pub struct Signals {
    raised: AtomicU8,
    waker: AtomicWaker,
}

impl Signals {
    pub fn raise(&self, signal: Signal) {
        self.raised.fetch_or(signal as u8, Release);
    }

    pub fn has(&self, signal: Signal) -> bool {
        self.raised.load(Acquire) & signal as u8 != 0
    }

    /// Has this task woken when the limiter raises a signal. The connection shares the task, so it wakes nobody.
    pub fn watch(&self, context: &Context<'_>) {
        self.waker.register(context.waker());
    }

    /// Runs `future`, and gives up with `None` if it is still waiting when `signal` has been raised.
    pub fn unless<T>(
        &self,
        signal: Signal,
        mut future: Pin<&mut impl Future<Output = T>>,
    ) -> impl Future<Output = Option<T>> {
        poll_fn(move |context| {
            self.watch(context);
            match future.as_mut().poll(context) {
                Poll::Pending if self.has(signal) => Poll::Ready(None),
                polled => polled.map(Some),
            }
        })
    }
}

impl Waiter for Signals {
    fn is_abandoned(&self) -> bool {
        self.has(Signal::CallerLeft)
    }

    fn cut_off(&self) {
        self.raise(Signal::CutOff);
        self.waker.wake();
    }

    fn release_body(&self) {
        self.raise(Signal::ReleaseBody);
        self.waker.wake();
    }
}
