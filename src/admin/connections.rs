//! Limits the admin port's connections. A new connection may be a health check, so it is never refused: an idle one is
//! evicted to make room for it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout};

/// A connection has this long to send its request, or to get its response, before it can be evicted.
const GRACE: Duration = Duration::from_millis(100);
/// Only this many large responses may wait for their readers at once. With thousands of routes, each takes megabytes.
const MAX_LARGE_RESPONSES: usize = 4;

pub struct AdminConnections {
    limit: usize,
    permits: Arc<Semaphore>,
    open: Mutex<Vec<Weak<AdminConnection>>>,
}

pub struct AdminConnection {
    activity: Mutex<Activity>,
    /// This is notified when the connection must close to make room.
    pub evicted: Notify,
    _permit: OwnedSemaphorePermit,
}

struct Activity {
    active_at: Instant,
    /// Event streams are not evicted, because they are quiet by nature and have a limit of their own.
    is_stream: bool,
    /// This has a strong reference for as long as a large response to the connection is in memory.
    large_response: Weak<()>,
}

impl AdminConnections {
    pub fn new(limit: usize) -> Self {
        Self { limit, permits: Arc::new(Semaphore::new(limit)), open: Mutex::default() }
    }

    /// Waits for a permit for a newly accepted connection, and evicts another connection if none is free.
    pub async fn admit(&self) -> Arc<AdminConnection> {
        let _permit = loop {
            if self.permits.available_permits() == 0 {
                self.evict_quietest();
            }
            if let Ok(Ok(permit)) = timeout(GRACE / 4, self.permits.clone().acquire_owned()).await {
                break permit;
            }
        };
        let activity =
            Mutex::new(Activity { active_at: Instant::now(), is_stream: false, large_response: Weak::new() });
        let connection = Arc::new(AdminConnection { activity, evicted: Notify::new(), _permit });
        let mut open = self.open.lock();
        open.retain(|other| other.strong_count() > 0);
        open.push(Arc::downgrade(&connection));
        connection
    }

    /// Returns whether few permits are left. Keep-alive is then switched off, or clients that never pause could hold
    /// every permit.
    pub fn is_crowded(&self) -> bool {
        self.permits.available_permits() <= self.limit / 4
    }

    /// Counts a large response as unread until the returned value is dropped. If too many are unread, their oldest
    /// connections are evicted.
    pub fn track_large_response(&self, connection: &AdminConnection) -> Arc<()> {
        let holders = self.quietest_first(|activity| activity.large_response.strong_count() > 0);
        for holder in holders.iter().rev().skip(MAX_LARGE_RESPONSES - 1) {
            holder.evicted.notify_one();
        }
        let tracker = Arc::new(());
        connection.activity.lock().large_response = Arc::downgrade(&tracker);
        tracker
    }

    fn evict_quietest(&self) {
        let idle = self.quietest_first(|activity| !activity.is_stream && activity.active_at.elapsed() >= GRACE);
        if let Some(quietest) = idle.first() {
            quietest.evicted.notify_one();
        }
    }

    /// Returns the open connections that `wanted` accepts, starting with the one that has been idle longest.
    fn quietest_first(&self, wanted: impl Fn(&Activity) -> bool) -> Vec<Arc<AdminConnection>> {
        let mut found: Vec<_> = self.open.lock().iter().filter_map(Weak::upgrade).collect();
        found.retain(|connection| wanted(&connection.activity.lock()));
        found.sort_by_key(|connection| connection.activity.lock().active_at);
        found
    }
}

impl AdminConnection {
    pub fn note_activity(&self, is_stream: bool) {
        let mut activity = self.activity.lock();
        activity.active_at = Instant::now();
        activity.is_stream = is_stream;
    }
}
