//! The task that looks after one worker's connections to one upstream. It closes those that expire, and opens spares.
//!
//! It sleeps until a deadline of the pool's, or until the gateway closes a connection.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use super::connect::{Connected, Version};
use super::count::has_room_for_spare;
use super::error::ConnectFailure;
use super::gateway::Upstream;
use crate::clock;
use crate::policy::Moment;

/// Runs until a reload retires the upstream.
pub async fn keep(upstream: Arc<Upstream>, worker: usize) {
    let mut timer = pin!(tokio::time::sleep(Duration::ZERO));
    let mut was_limited = false;
    let keeping = poll_fn(|context| {
        loop {
            let has_room = has_room_for_spare();
            // An HTTP/2 connection that a call is opening will serve the next calls too.
            let may_open = [has_room, has_room && !upstream.is_opening_http2(worker)];
            let is_connecting = upstream.handshakes.count() > 0;
            let Some(reviews) = upstream.pool.review(worker, may_open, is_connecting, context) else {
                return Poll::Ready(());
            };
            let is_limited = reviews.iter().any(|review| review.is_limited);
            if is_limited && !was_limited {
                tracing::warn!(
                    upstream = &*upstream.config.name,
                    "the upstream seems to allow only a few connections, so fewer are kept ready for ten minutes"
                );
            }
            was_limited = is_limited;
            for (review, version) in reviews.iter().zip([Version::Http1, Version::Http2]) {
                for _ in 0..review.spares {
                    let wait = upstream.begin_wait(clock::now(), Moment::MAX);
                    let opening = upstream.clone().open(version, wait, "cannot open a spare connection");
                    tokio::spawn(finish_spare(upstream.clone(), worker, version, opening));
                }
            }
            let Some(next) = reviews.iter().filter_map(|review| review.next).min() else { return Poll::Pending };
            timer.as_mut().reset(clock::instant_of_uptime(next));
            ready!(timer.as_mut().poll(context));
        }
    });
    keeping.await;
}

/// Waits for a spare to open, and gives it to the pool. A failure concerns no call, so no circuit hears of it.
pub async fn finish_spare(
    upstream: Arc<Upstream>,
    worker: usize,
    version: Version,
    opening: impl Future<Output = Result<Connected, ConnectFailure>>,
) {
    upstream.pool.end_opening(worker, version, opening.await.ok());
}
