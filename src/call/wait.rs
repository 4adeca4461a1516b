//! What a call waits for in breakerd, unsent: its turn under a rate limit, and the end of a silence.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Call, Error};
use crate::clock;
use crate::policy::Moment;
use crate::policy::breaker::Step;
use crate::policy::rate::{LONGEST_WAIT, RateLimit};
use crate::route::Route;

/// Gives the time at which an attempt may start, which is no later than `latest`.
pub(super) async fn take_token(route: &Route, latest: Moment, mut now: Moment) -> Result<Moment, Error> {
    let latest = latest.min(now + LONGEST_WAIT);
    for (index, limit) in route.rate_limits.iter().enumerate() {
        let turn = limit.lock().take(latest, now);
        let turn = turn.inspect_err(|_| give_back(&route.rate_limits[..index], now))?;
        if turn > now {
            tokio::time::sleep(turn - now).await;
            now = clock::now();
        }
    }
    Ok(now)
}

/// For a turn that has just come, and makes no attempt.
pub(super) fn give_back(limits: &[Arc<Mutex<RateLimit>>], now: Moment) {
    limits.iter().for_each(|limit| limit.lock().give_back(now));
}

/// All of an attempt's waits end by then, or the gateway would be blamed for a time that it never had.
pub(super) fn halfway(deadline: Moment, now: Moment) -> Moment {
    now + deadline.saturating_sub(now) / 2
}

impl Call {
    /// For a permit that has to wait. Gives the time at which the call may go on.
    pub(super) async fn wait_on_silence(&mut self, route: &Route, latest: Moment) -> Result<Moment, Error> {
        let (began, _counted) = (clock::now(), route.live.count_waiting());
        self.record.waited = Some(Duration::ZERO);
        // By the end of the wait it would be stale, and all that had waited would go past the limit together.
        give_back(&route.rate_limits, began);
        let waited = self.until_cleared(route, latest).await;
        self.record.waited = Some(clock::now().saturating_sub(began));
        waited
    }

    async fn until_cleared(&mut self, route: &Route, latest: Moment) -> Result<Moment, Error> {
        loop {
            let permit = self.permit.as_mut().filter(|_| !self.caller.has_left()).ok_or(Error::CALLER_LEFT)?;
            let mut news = pin!(route.live.wake_waiting.notified());
            news.as_mut().enable();
            let mut now = clock::now();
            let mut step = route.next_step(permit, now);
            if step == Step::Send {
                // Before the breaker times the call, or it would take this wait for the gateway's latency.
                now = take_token(route, latest, now).await?;
                step = route.proceed(permit, self.caller.signals.clone(), now);
                if step != Step::Send {
                    give_back(&route.rate_limits, now);
                }
            }
            match step {
                Step::Send => return Ok(now),
                Step::Refuse(blocked) => return Err(blocked.into()),
                // A caller that leaves moves this to a task of its own, and so has it look again.
                Step::WaitUntil(moment) => drop(clock::before(moment, self.caller.unless_left(news)).await),
            }
        }
    }
}

impl super::Caller {
    async fn unless_left(&self, future: impl Future<Output = ()>) {
        let mut future = pin!(future);
        let ended = |context: &mut std::task::Context<'_>| match self.has_left() {
            true => std::task::Poll::Ready(()),
            false => future.as_mut().poll(context),
        };
        std::future::poll_fn(ended).await;
    }
}
