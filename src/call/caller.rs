//! What a caller's connection and its calls know of each other.

use std::future::poll_fn;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::task::Poll;

use super::Proxy;

/// Lives as long as the connection or a call that it began, and counts as a connection for that long.
pub struct Caller {
    pub proxy: Arc<Proxy>,
    pub worker: usize,
    /// An index into the configuration's addresses.
    pub address: usize,
    /// Within `max_connections`.
    seated: AtomicBool,
    left: AtomicBool,
    retired: AtomicBool,
    input_unread: AtomicBool,
    turns: AtomicU32,
    stirred: AtomicBool,
}

impl Caller {
    pub fn new(proxy: Arc<Proxy>, worker: usize, address: usize) -> Arc<Self> {
        let seated = proxy.connections.take_one();
        proxy.turned_away.take_if(1, |_| !seated);
        let (left, retired, input_unread, turns, stirred) = Default::default();
        Arc::new(Self { proxy, worker, address, seated: seated.into(), left, retired, input_unread, turns, stirred })
    }

    pub fn is_seated(&self) -> bool {
        self.seated.load(Relaxed)
    }

    /// A seat may have come free since the connection was accepted.
    pub(super) fn take_seat(&self) -> bool {
        if !self.is_seated() && self.proxy.connections.take_one() {
            self.proxy.turned_away.give_back(1);
            self.seated.store(true, Relaxed);
        }
        self.is_seated()
    }

    /// Has the connection closed after its next response.
    pub fn retire(&self) {
        self.retired.store(true, Relaxed);
    }

    pub fn turn(self: &Arc<Self>) -> Turn {
        self.turns.fetch_add(1, Relaxed);
        Turn(self.clone())
    }

    /// Whether no request is being served, and none has been since this was last asked.
    pub fn is_quiet(&self) -> bool {
        !self.stirred.swap(false, Relaxed) && !self.is_being_served()
    }

    pub fn is_being_served(&self) -> bool {
        self.turns.load(Relaxed) > 0
    }

    pub fn leave(&self) {
        // A connection that ends with the process was not left by its caller.
        if !self.proxy.is_exiting() {
            self.left.store(true, Relaxed);
        }
    }

    /// Goes to the back of the worker's queue. That gives the connection a round in which to notice a close, so
    /// [`Self::has_left`] is up to date afterwards.
    ///
    /// It also saves CPU under load. Calls that arrive together then do all their reading before any does its writing,
    /// and each step's code stays in the cache. hyper wakes the task again after a body anyway, so the round is free.
    pub(super) async fn step_aside(&self) {
        let mut has_waited = false;
        let step_aside = poll_fn(|context| {
            if std::mem::replace(&mut has_waited, true) {
                return Poll::Ready(());
            }
            // tokio's own yield_now would wait for a further system call.
            context.waker().wake_by_ref();
            Poll::Pending
        });
        step_aside.await;
    }

    pub fn has_left(&self) -> bool {
        self.left.load(Relaxed)
    }

    pub fn close_with_input_unread(&self) {
        self.input_unread.store(true, Relaxed);
    }

    pub fn has_input_unread(&self) -> bool {
        self.input_unread.load(Relaxed)
    }

    /// Whether the response now being made is the last on this connection.
    pub fn is_closing(&self) -> bool {
        self.has_input_unread() || !self.is_seated() || self.retired.load(Relaxed) || self.proxy.is_draining()
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        if self.is_seated() { &self.proxy.connections } else { &self.proxy.turned_away }.give_back(1);
    }
}

/// Held while a request is being read or answered.
pub struct Turn(Arc<Caller>);

impl Deref for Turn {
    type Target = Caller;

    fn deref(&self) -> &Caller {
        &self.0
    }
}

impl Clone for Turn {
    fn clone(&self) -> Self {
        self.0.turn()
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.turns.fetch_sub(1, Relaxed);
        self.0.stirred.store(true, Relaxed);
    }
}
