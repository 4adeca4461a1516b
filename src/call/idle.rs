//! The list of callers' HTTP/1.1 connections that are waiting for a request, and so can be closed to make room.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::policy::Moment;

/// A connection loses its permit only after it has been idle for this long. One that was opened or used a moment ago is
/// the likeliest to be used just as we close it.
const SHORTEST_IDLE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub enum IdleKind {
    /// The connection is past `max_connections`, and has never sent anything.
    SilentOverflow,
    /// The connection is within `max_connections`, and has never sent anything.
    Silent,
    /// The connection is within `max_connections`, and is between requests.
    Established,
}

#[derive(Default)]
pub struct IdleConnections(Mutex<Lists>);

#[derive(Default)]
struct Lists {
    /// Each kind has its connections in the order in which they became idle.
    by_kind: [BTreeMap<u64, Listed>; 3],
    next_number: u64,
}

struct Listed {
    since: Moment,
    /// Taking the entry off the list drops this, which tells the connection's task that it has been chosen to close.
    _wake: oneshot::Sender<()>,
}

/// A connection's handle on its entry in the list. It must be given back with [`IdleConnections::remove`].
pub struct IdleEntry {
    kind: IdleKind,
    number: u64,
    chosen: oneshot::Receiver<()>,
}

impl IdleEntry {
    /// Returns once the connection has been chosen to close.
    pub async fn until_chosen(&mut self) {
        let _ = (&mut self.chosen).await;
    }
}

impl IdleConnections {
    pub fn add(&self, kind: IdleKind, now: Moment) -> IdleEntry {
        let (_wake, chosen) = oneshot::channel();
        let mut lists = self.0.lock();
        let number = lists.next_number;
        lists.next_number += 1;
        lists.by_kind[kind as usize].insert(number, Listed { since: now, _wake });
        IdleEntry { kind, number, chosen }
    }

    /// Takes a connection off the list. Returns whether it had been chosen to close.
    pub fn remove(&self, entry: IdleEntry) -> bool {
        self.0.lock().by_kind[entry.kind as usize].remove(&entry.number).is_none()
    }

    /// Chooses the connection that has been idle for longest to close, and returns whether there was one. Its permit
    /// then belongs to the caller of this method. No established connection is chosen while a silent one has a permit.
    pub fn take_permit(&self, now: Moment) -> bool {
        let mut lists = self.0.lock();
        let has_silent = !lists.by_kind[IdleKind::Silent as usize].is_empty();
        let kind = if has_silent { IdleKind::Silent } else { IdleKind::Established };
        let oldest = lists.by_kind[kind as usize].first_entry();
        oldest.filter(|oldest| now >= oldest.get().since + SHORTEST_IDLE).map(|oldest| oldest.remove()).is_some()
    }

    /// Chooses all but the newest `kept` of the silent overflow connections to close.
    pub fn close_silent_overflow(&self, kept: usize) {
        let silent = &mut self.0.lock().by_kind[IdleKind::SilentOverflow as usize];
        while silent.len() > kept {
            silent.pop_first();
        }
    }
}
