//! What a configuration needs from whatever runs it.

use std::time::Duration;

use super::Config;
use crate::policy::limits::Seats;

/// The program, the memory of sent keys, the log queues, the admin port and each worker's thread.
const BASE: usize = 24 << 20;
const WORKER: usize = 1 << 20;
const ROUTE: usize = 16 << 10;
/// With the largest head, and buffers grown to their limits in both directions.
const CALLER_CONNECTION: usize = 192 << 10;
/// The same, with a held answer and TLS.
const UPSTREAM_CONNECTION: usize = 320 << 10;
/// For the last calls to be answered and the logs written.
const STOP_MARGIN: Duration = Duration::from_secs(2);

impl Config {
    /// With every limit reached at once.
    pub fn worst_case_memory(&self) -> usize {
        let in_flight: usize = self.routes.iter().map(|route| route.max_in_flight as usize).sum();
        // The allocator keeps freed bodies for a while.
        let bodies = 2 * self.max_buffered;
        BASE + self.workers * WORKER
            + self.routes.len() * ROUTE
            + bodies
            + (self.max_connections + Seats::MOST_TURNED_AWAY.min(self.max_connections)) * CALLER_CONNECTION
            + (in_flight * self.workers).min(self.max_connections) * UPSTREAM_CONNECTION
    }

    pub fn longest_timeout(&self) -> Duration {
        self.routes.iter().map(|route| route.timeout).max().unwrap_or_default()
    }

    /// From SIGTERM to the latest exit.
    pub fn stop_grace(&self) -> Duration {
        self.shutdown_delay + self.longest_timeout() + STOP_MARGIN
    }
}
