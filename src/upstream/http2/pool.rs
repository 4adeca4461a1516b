//! One worker's HTTP/2 connections to an upstream, and those that are being opened.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::connection::{Http2Connection, StreamLease};
use crate::policy::Moment;
use crate::upstream::error::ConnectFailure;

/// Until a gateway has stated its stream limit, we assume the least that RFC 9113 (6.5.2) recommends.
const USUAL_LIMIT: usize = 100;

#[derive(Default)]
pub struct Http2Pool {
    connections: Vec<Arc<Http2Connection>>,
    opening: Vec<Arc<watch::Sender<Option<ConnectFailure>>>>,
    /// This is the stream limit of the latest connection.
    limit: Option<usize>,
}

/// What a call should do when no open connection has room for its stream.
pub enum Vacancy {
    /// The call opens a connection, and then passes this sender to [`Http2Pool::opened`].
    Open(Arc<watch::Sender<Option<ConnectFailure>>>),
    /// The call waits until this channel closes, for another call's connection. A burst then doesn't open one for each.
    Await(watch::Receiver<Option<ConnectFailure>>),
}

impl Http2Pool {
    /// Leases a stream on the oldest connection with room, so that those opened for a peak fall idle and are closed.
    pub fn lease(&mut self, uptime: Duration) -> Option<StreamLease> {
        self.sweep(uptime);
        self.connections.iter().find_map(Http2Connection::lease)
    }

    pub fn vacancy(&mut self) -> Vacancy {
        let limit = self.limit.unwrap_or(USUAL_LIMIT);
        if let Some(opening) = self.opening.iter().find(|opening| opening.receiver_count() + 1 < limit) {
            return Vacancy::Await(opening.subscribe());
        }
        let opening = Arc::new(watch::Sender::new(None));
        self.opening.push(opening.clone());
        Vacancy::Open(opening)
    }

    pub fn opened(&mut self, opening: &Arc<watch::Sender<Option<ConnectFailure>>>) {
        self.opening.retain(|other| !Arc::ptr_eq(other, opening));
    }

    pub fn adopt(&mut self, connection: Http2Connection) -> StreamLease {
        let connection = Arc::new(connection);
        self.limit = Some(connection.limit());
        self.connections.push(connection.clone());
        connection.first_lease()
    }

    pub fn sweep(&mut self, uptime: Duration) {
        self.connections.retain(|connection| connection.is_good(uptime));
    }

    pub fn retire_silent_since(&mut self, moment: Moment) {
        self.connections.retain(|connection| connection.was_heard_after(moment));
    }

    pub fn drop_one(&mut self) -> bool {
        let idle = self.connections.iter().position(|connection| connection.is_idle());
        idle.map(|index| self.connections.remove(index)).is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.connections.is_empty()
    }
}
