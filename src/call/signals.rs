//! What others can tell one call while it runs: its connection, and its route's limiter.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::Context;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;

use super::entry::Receipt;
use crate::memory::{AnswerGrant, Reservation};
use crate::policy::limiter::Waiter;

#[derive(Clone, Copy)]
pub enum Signal {
    CallerLeft = 1,
    CutOff = 2,
    ReleaseBody = 4,
    /// From the call itself, for its connection.
    Finished = 8,
    /// All of the response has been handed to the connection.
    Replied = 16,
    /// The caller has left by cancelling its stream.
    Cancelled = 32,
    /// From the call: a head has enlarged the connection's buffers.
    LargeHead = 64,
    /// From the call: it needs nothing more of its connection until it has a response.
    RequestRead = 128,
}

#[derive(Default)]
pub struct Signals {
    raised: AtomicU8,
    waker: AtomicWaker,
    kept: Mutex<Kept>,
}

/// Until the system has all of the response.
#[derive(Default)]
struct Kept {
    receipt: Option<Receipt>,
    answer: Option<AnswerGrant>,
    heads: Reservation,
}

impl Signals {
    pub fn raise(&self, signal: Signal) {
        self.raised.fetch_or(signal as u8, Release);
    }

    pub fn has(&self, signal: Signal) -> bool {
        self.raised.load(Acquire) & signal as u8 != 0
    }

    pub fn leave_receipt(&self, receipt: Receipt) {
        self.kept.lock().receipt = Some(receipt);
    }

    pub fn keep_answers_memory(&self, grant: Option<AnswerGrant>) {
        if grant.is_some() {
            self.kept.lock().answer = grant;
        }
    }

    pub fn keep_heads_memory(&self, grant: Reservation) {
        self.kept.lock().heads.merge(grant);
        self.raise(Signal::LargeHead);
    }

    /// From the connection, once the system has all of the response.
    pub fn confirm_receipt(&self) {
        let kept = std::mem::take(&mut *self.kept.lock());
        kept.receipt.into_iter().for_each(Receipt::confirm);
    }

    /// Has the task woken when the limiter raises a signal.
    pub fn watch(&self, context: &Context<'_>) {
        self.waker.register(context.waker());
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
