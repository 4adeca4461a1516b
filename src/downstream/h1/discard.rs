//! Gets rid of a refused request's body, which stands between the connection and its next request.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;

use crate::call::RequestBody;

/// Up to this size, reading a body and throwing it away costs less than a new connection.
const SMALL: u64 = 256 << 10;
const DISCARD_WITHIN: Duration = Duration::from_secs(10);

/// What has become of the part of a request's body that its call did not read.
#[derive(Default)]
pub enum Leftover {
    #[default]
    Gone,
    /// This future is reading it, and returns whether it reached the end.
    Discarding(Pin<Box<dyn Future<Output = bool> + Send>>),
    /// It stays unread, so the connection must close after the response.
    Unread,
}

impl Leftover {
    /// Starts to discard what is left of `body`, without delaying the response.
    pub fn of(mut body: RequestBody, expects_continue: bool) -> Self {
        if body.has_ended() {
            return Self::Gone;
        }
        // Polling the body would make hyper send `100 Continue`, and so invite the upload that was refused.
        if body.was_polled || expects_continue || body.length().is_some_and(|length| length > SMALL) {
            return Self::Unread;
        }
        match body.arrived() {
            Poll::Ready(None) => Self::Gone,
            Poll::Ready(Some(Err(_))) => Self::Unread,
            _ if body.has_ended() => Self::Gone,
            _ => {
                let discarded = tokio::time::timeout(DISCARD_WITHIN, discard_small(body));
                Self::Discarding(Box::pin(async { discarded.await == Ok(true) }))
            }
        }
    }
}

async fn discard_small(mut body: RequestBody) -> bool {
    let mut discarded = 0;
    while discarded <= SMALL {
        match poll_fn(|context| body.poll_frame(context)).await {
            Some(Ok(frame)) => discarded += frame.data_ref().map_or(0, Bytes::len) as u64,
            Some(Err(_)) => break,
            None => return true,
        }
    }
    false
}
