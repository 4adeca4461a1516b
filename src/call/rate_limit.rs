//! Takes a token for each attempt from the rate limits of its route and its upstream.

use std::sync::Arc;

use parking_lot::Mutex;

use super::error::Error;
use crate::clock;
use crate::policy::Moment;
use crate::policy::rate::{LONGEST_WAIT, RateLimit};
use crate::route::Route;

/// Waits for a token from each limit, and returns the time. It fails at once if a token would come after `latest`.
pub async fn take_tokens(route: &Route, latest: Moment, mut now: Moment) -> Result<Moment, Error> {
    let latest = latest.min(now + LONGEST_WAIT);
    for (index, limit) in route.rate_limits.iter().enumerate() {
        let due = limit.lock().take(latest, now);
        let due = due.inspect_err(|_| give_back(&route.rate_limits[..index], now))?;
        if due > now {
            tokio::time::sleep(due - now).await;
            now = clock::now();
        }
    }
    Ok(now)
}

/// Returns tokens that were just taken, when no attempt will use them.
pub fn give_back(limits: &[Arc<Mutex<RateLimit>>], now: Moment) {
    for limit in limits {
        limit.lock().give_back(now);
    }
}

/// Returns the moment by which an attempt must stop waiting in breakerd: halfway to its deadline. If it waited longer,
/// the gateway could be blamed for a timeout although it had little of the time.
pub fn halfway(deadline: Moment, now: Moment) -> Moment {
    now + deadline.saturating_sub(now) / 2
}
