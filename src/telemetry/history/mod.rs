//! What an operator reads afterwards: each route's outages and its last hour of calls, in bounded memory and in two
//! files. No call waits for any of it, and nothing that goes wrong here stops a start or a payment.

mod counts;
mod figures;
mod files;
mod outages;
#[cfg(test)]
mod tests;

use std::sync::OnceLock;
use std::time::Duration;

pub use counts::{Counter, Counts, Samples};
use figures::Figures;
pub use figures::{Bucket, HOUR, SAMPLE_EVERY};
use files::Writer;
use outages::Outages;
pub use outages::{Cost, Outage};
use parking_lot::Mutex;

use crate::clock;

/// The history's part of `max_memory`.
const SHARE: usize = 32;
/// What each route holds itself: its samples, and the counts of its latest outage.
const BYTES_A_ROUTE: usize = 256;

#[derive(Default)]
pub struct History {
    pub outages: Mutex<Outages>,
    pub figures: Mutex<Figures>,
    /// The uptimes of the last two samples, older first.
    sampled_at: Mutex<[Duration; 2]>,
    /// Unset if there is no folder.
    writer: OnceLock<Writer>,
}

impl History {
    pub fn set_limit(&self, max_memory: usize, routes: usize) {
        let whole = max_memory / SHARE;
        let each = whole.saturating_sub(routes * BYTES_A_ROUTE).max(whole / 8) / 2;
        self.outages.lock().set_limit(each);
        self.figures.lock().set_limit(each, clock::unix_millis() / 1000);
    }

    /// Call it once every route has been sampled.
    pub fn note_sample(&self) {
        let mut times = self.sampled_at.lock();
        *times = [times[1], clock::uptime()];
    }

    /// The time that [`Samples::present`] covers.
    pub fn present_span(&self) -> Duration {
        clock::uptime().saturating_sub(self.sampled_at.lock()[0]).max(Duration::from_secs(1))
    }

    /// The Unix second of the latest sample, where the calls since then belong.
    pub fn latest_sample(&self) -> u64 {
        let age = clock::uptime().saturating_sub(self.sampled_at.lock()[1]);
        clock::unix_millis().saturating_sub(age.as_millis() as u64) / 1000
    }
}
