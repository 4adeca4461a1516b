//! A counter of some limited resource that all workers share, such as calls in flight or buffered bytes.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The amount in use and its limit, which a reload may change. The default limit is zero.
#[derive(Default)]
pub struct Quota {
    used: AtomicUsize,
    limit: AtomicUsize,
}

impl Quota {
    pub const fn unlimited() -> Self {
        Self { used: AtomicUsize::new(0), limit: AtomicUsize::new(usize::MAX) }
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub fn free(&self) -> usize {
        self.limit().saturating_sub(self.used())
    }

    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
    }

    /// Takes `amount`, even if that exceeds the limit.
    pub fn take(&self, amount: usize) {
        self.used.fetch_add(amount, Relaxed);
    }

    /// Takes one unit if the limit allows it. Returns whether it did.
    pub fn try_take_one(&self) -> bool {
        self.take_if(1, |used| used < self.limit())
    }

    /// Atomically takes `amount` if `fits` accepts the amount already in use. Returns whether it did.
    pub fn take_if(&self, amount: usize, fits: impl Fn(usize) -> bool) -> bool {
        self.used.fetch_update(Relaxed, Relaxed, |used| fits(used).then(|| used + amount)).is_ok()
    }

    pub fn release(&self, amount: usize) {
        self.used.fetch_sub(amount, Relaxed);
    }
}
