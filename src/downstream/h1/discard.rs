//! The body of a refused request, which stands between the connection and its next request.

use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Body;

use super::session::Session;
use crate::call::{Inbound, Upload};

/// Up to this size, throwing a body away costs less than a new connection.
const SMALL: u64 = 256 << 10;
const DISCARD_WITHIN: Duration = Duration::from_secs(10);

/// Says whether the body is gone.
pub type Discarding = Pin<Box<dyn Future<Output = bool> + Send>>;

impl Session<'_> {
    /// Gets rid of what is unread without delaying the refusal, or has the connection closed after it.
    pub fn discard(&mut self, mut upload: Upload) {
        if upload.is_whole || upload.body.is_end_stream() {
            return;
        }
        // hyper would send the `100 Continue` when the body is first polled.
        if upload.was_asked_for || self.expects_continue || upload.body.size_hint().lower() > SMALL {
            self.has_input_unread = true;
            return;
        }
        match upload.arrived() {
            Poll::Ready(None) => {}
            Poll::Ready(Some(Err(_))) => self.has_input_unread = true,
            _ if upload.body.is_end_stream() => {}
            _ => {
                let discarded = tokio::time::timeout(DISCARD_WITHIN, discard_small(upload.body));
                self.discarding = Some(Box::pin(async { discarded.await == Ok(true) }));
            }
        }
    }
}

async fn discard_small(mut body: Inbound) -> bool {
    let mut discarded = 0;
    while discarded <= SMALL {
        match body.frame().await {
            Some(Ok(frame)) => discarded += frame.data_ref().map_or(0, Bytes::len) as u64,
            Some(Err(_)) => break,
            None => return true,
        }
    }
    false
}
