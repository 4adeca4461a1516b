//! The HTTP/2 connections that one worker's calls are opening to an upstream. Other calls wait to share them.

use std::sync::Arc;

use tokio::sync::watch;

use crate::upstream::error::ConnectFailure;

/// Until a gateway has stated its stream limit, we assume the least that RFC 9113 (6.5.2) recommends.
const USUAL_LIMIT: usize = 100;

#[derive(Default)]
pub struct Openings {
    opening: Vec<Arc<watch::Sender<Option<ConnectFailure>>>>,
    /// This is the stream limit of the latest connection.
    pub stream_limit: Option<usize>,
}

/// What a call should do when no open connection has room for its stream.
pub enum Vacancy {
    /// The call opens a connection, and then passes this sender to [`Openings::opened`].
    Open(Arc<watch::Sender<Option<ConnectFailure>>>),
    /// The call waits until this channel closes, for another call's connection. A burst then doesn't open one for each.
    Await(watch::Receiver<Option<ConnectFailure>>),
}

impl Openings {
    pub fn vacancy(&mut self) -> Vacancy {
        let limit = self.stream_limit.unwrap_or(USUAL_LIMIT);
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

    pub fn is_empty(&self) -> bool {
        self.opening.is_empty()
    }
}
