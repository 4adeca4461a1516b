//! The idempotency keys that failed recently. One bad request that is sent again and again must not be mistaken for an
//! outage of the gateway.

use std::collections::VecDeque;
use std::time::Duration;

use crate::policy::Moment;

/// The most keys that a route remembers.
const KEPT: usize = 256;
/// How long a key is remembered after its latest failure.
const REMEMBER: Duration = Duration::from_secs(300);
/// A call that is likely to fail may not be a probe if a more promising call has arrived within this time.
pub const YIELD_FOR: Duration = Duration::from_secs(5);

/// The keys' hashes and when each last failed, oldest first. A linear search is enough, because it is needed only for a
/// failure or while a circuit isn't closed.
#[derive(Debug, Default)]
pub struct FailedKeys(VecDeque<(u64, Moment)>);

impl FailedKeys {
    /// Records that a call with this key failed. Returns whether the key had already failed recently.
    pub fn add(&mut self, key: u64, now: Moment) -> bool {
        let earlier = self.0.iter().rposition(|&(failed, _)| failed == key).and_then(|index| self.0.remove(index));
        if self.0.len() == KEPT {
            self.0.pop_front();
        }
        self.0.push_back((key, now));
        earlier.is_some_and(|(_, at)| now < at + REMEMBER)
    }

    pub fn contains(&self, key: Option<u64>, now: Moment) -> bool {
        key.is_some_and(|key| self.0.iter().any(|&(failed, at)| failed == key && now < at + REMEMBER))
    }
}
