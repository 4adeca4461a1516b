//! The part of `max_memory` that calls share. Whatever takes a known amount asks for it here first.

use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use tokio::sync::Notify;

use crate::policy::memory::{self, Class, LARGE_ANSWER};
use crate::quota::Quota;

static SHARED: Quota = Quota::unlimited();
static LARGE_ANSWERS: AtomicUsize = AtomicUsize::new(0);
static READERS: Queue = Queue::new();
static ANSWERS: Queue = Queue::new();

/// Given back when it is dropped.
#[derive(Debug, Default)]
pub struct Reservation(usize);

/// For one answer that is larger than an ordinary call has room for.
#[derive(Debug)]
pub struct AnswerGrant(#[expect(dead_code, reason = "kept for its drop")] Reservation);

struct Queue {
    waiting: AtomicUsize,
    freed: Notify,
}

pub fn set_limit(bytes: usize) {
    SHARED.set_limit(bytes);
    wake_waiting();
}

pub fn limit() -> usize {
    SHARED.limit()
}

pub fn used() -> usize {
    SHARED.used()
}

/// For new work.
pub fn has_room(bytes: usize) -> bool {
    memory::fits(Class::Call, SHARED.used() + bytes, SHARED.limit())
}

/// Time to give back what is idle.
pub fn is_tight() -> bool {
    !has_room(SHARED.limit() / 8)
}

pub fn is_short() -> bool {
    !has_room(0)
}

impl Reservation {
    pub fn try_take(bytes: usize, class: Class) -> Option<Self> {
        let mut grant = Self::default();
        grant.try_grow(bytes, class).then_some(grant)
    }

    /// For what is in memory already.
    pub fn take(bytes: usize) -> Self {
        SHARED.take(bytes);
        Self(bytes)
    }

    /// For reading requests.
    pub async fn wait_for(bytes: usize) -> Self {
        READERS.until(|| Self::try_take(bytes, Class::Reading)).await
    }

    pub fn merge(&mut self, mut other: Self) {
        self.0 += std::mem::take(&mut other.0);
    }

    pub fn try_grow(&mut self, bytes: usize, class: Class) -> bool {
        let fits = SHARED.take_if(bytes, |used| memory::fits(class, used.saturating_add(bytes), SHARED.limit()));
        self.0 += if fits { bytes } else { 0 };
        fits
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.0 > 0 {
            SHARED.release(self.0);
            wake_waiting();
        }
    }
}

impl AnswerGrant {
    pub fn try_take() -> Option<Self> {
        // Some have room of their own, so that calls in flight can always end.
        let is_assured = LARGE_ANSWERS.load(Relaxed) < memory::ASSURED_LARGE_ANSWERS;
        let grant = if is_assured {
            Reservation::take(LARGE_ANSWER)
        } else {
            Reservation::try_take(LARGE_ANSWER, Class::Call)?
        };
        LARGE_ANSWERS.fetch_add(1, Relaxed);
        Some(Self(grant))
    }
}

impl Drop for AnswerGrant {
    fn drop(&mut self) {
        LARGE_ANSWERS.fetch_sub(1, Relaxed);
    }
}

/// Lets the start of an answer be read freely, and the rest once there is memory for it.
#[derive(Default)]
pub struct Meter {
    grant: Option<AnswerGrant>,
    waiting: Option<Pin<Box<dyn Future<Output = AnswerGrant> + Send + Sync>>>,
}

impl Meter {
    pub fn poll_grant(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if self.grant.is_none() {
            let waiting = self.waiting.get_or_insert_with(|| Box::pin(ANSWERS.until(AnswerGrant::try_take)));
            self.grant = Some(ready!(waiting.as_mut().poll(context)));
            self.waiting = None;
        }
        Poll::Ready(())
    }

    /// While it is, the answer's silence is breakerd's own doing.
    pub fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    pub fn finish(&mut self) -> Option<AnswerGrant> {
        self.waiting = None;
        self.grant.take()
    }
}

impl Queue {
    const fn new() -> Self {
        Self { waiting: AtomicUsize::new(0), freed: Notify::const_new() }
    }

    async fn until<T>(&self, take: impl Fn() -> Option<T>) -> T {
        if let Some(taken) = take() {
            return taken;
        }
        self.waiting.fetch_add(1, Relaxed);
        let _counted = Waiting(self);
        loop {
            let mut freed = pin!(self.freed.notified());
            freed.as_mut().enable();
            if let Some(taken) = take() {
                return taken;
            }
            freed.await;
        }
    }

    fn wake_one(&self) {
        if self.waiting.load(Relaxed) > 0 {
            self.freed.notify_one();
        }
    }
}

struct Waiting<'a>(&'a Queue);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, Relaxed);
        // There may be room for the next too.
        self.0.wake_one();
    }
}

fn wake_waiting() {
    ANSWERS.wake_one();
    READERS.wake_one();
}
