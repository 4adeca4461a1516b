//! Idle connections.

use parking_lot::Mutex;

use super::Link;

type Stack = Vec<Box<Link>>;

pub struct Pool {
    /// A stack for each worker, since a socket belongs to the runtime that opened it.
    idle: Box<[Mutex<Stack>]>,
}

impl Pool {
    pub fn new(workers: usize) -> Self {
        Self { idle: (0..workers).map(|_| Mutex::default()).collect() }
    }

    /// The most recently used connection: it is the least likely to be closing as it is written to.
    pub fn take(&self, worker: usize) -> Option<Box<Link>> {
        let mut idle = self.idle[worker].lock();
        std::iter::from_fn(|| idle.pop()).find_map(|mut link| link.is_usable().then_some(link))
    }

    pub fn put(&self, worker: usize, mut link: Box<Link>) {
        if link.is_idle() || link.is_usable() {
            self.idle[worker].lock().push(link);
        }
    }

    pub fn clear(&self) {
        self.idle.iter().for_each(|idle| idle.lock().clear());
    }
}
