//! Idle connections, kept only for as long as the upstream can be trusted to keep them too.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::Link;
use crate::clock;
use crate::policy::Moment;

/// Only for tidiness: a connection is checked again when it is taken.
const SWEEP_EVERY: Duration = Duration::from_secs(1);

pub struct Pool {
    /// One for each worker, since a socket belongs to the runtime that opened it.
    stacks: Box<[Stack]>,
}

#[derive(Default)]
struct Stack {
    idle: Mutex<Vec<Idle>>,
    swept: AtomicBool,
}

struct Idle {
    link: Box<Link>,
    since: Moment,
}

impl Idle {
    fn is_good(&mut self, now: Moment) -> bool {
        now < self.link.retires.min(self.since + self.link.idle_timeout) && self.link.is_usable()
    }
}

impl Pool {
    pub fn new(workers: usize) -> Self {
        Self { stacks: (0..workers).map(|_| Stack::default()).collect() }
    }

    /// The most recently used connection: it is the least likely to be closing as it is written to.
    pub fn take(&self, worker: usize, now: Moment) -> Option<Box<Link>> {
        let mut idle = self.stacks[worker].idle.lock();
        std::iter::from_fn(|| idle.pop()).find_map(|mut idle| idle.is_good(now).then_some(idle.link))
    }

    /// Call it on `worker`'s own runtime.
    pub fn put(self: &Arc<Self>, worker: usize, mut link: Box<Link>) {
        let since = clock::now();
        if since < link.retires && (link.is_idle() || link.is_usable()) {
            let stack = &self.stacks[worker];
            stack.idle.lock().push(Idle { link, since });
            if !stack.swept.load(Relaxed) {
                stack.swept.store(true, Relaxed);
                tokio::spawn(sweep_until_empty(Arc::downgrade(self), worker));
            }
        }
    }

    /// What broke one connection without a word has likely broken those that have not been heard from since.
    pub fn drop_idle_since(&self, moment: Moment) {
        self.stacks.iter().for_each(|stack| stack.idle.lock().retain(|idle| idle.since > moment));
    }

    pub fn clear(&self) {
        self.drop_idle_since(Moment::MAX);
    }

    /// Frees a descriptor, if it can.
    pub fn drop_one(&self) -> bool {
        self.stacks.iter().any(|stack| stack.idle.lock().pop().is_some())
    }
}

async fn sweep_until_empty(pool: Weak<Pool>, worker: usize) {
    loop {
        tokio::time::sleep(SWEEP_EVERY).await;
        let Some(pool) = pool.upgrade() else { return };
        let (stack, now) = (&pool.stacks[worker], clock::now());
        let mut idle = stack.idle.lock();
        idle.retain_mut(|idle| idle.is_good(now));
        if idle.is_empty() {
            return stack.swept.store(false, Relaxed);
        }
    }
}
