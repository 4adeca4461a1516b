//! A call's attempts, one after another, for as long as `Delivery` allows another.

use super::answer::Answer;
use super::attempt::Outgoing;
use super::error::Error;
use super::{Call, wait};
use crate::clock;
use crate::policy::Moment;
use crate::policy::delivery::Relay;
use crate::policy::retry::Conditions;
use crate::route::Route;
use crate::telemetry::trace::Wait;

impl Call {
    pub(super) async fn attempts(
        &mut self,
        route: &Route,
        outgoing: &mut Outgoing,
        now: Moment,
    ) -> Result<Answer, Error> {
        let has_waited = self.enter().await.inspect_err(|_| wait::give_back(&route.rate_limits, now))?;
        let now = if has_waited { clock::now() } else { now };
        self.delivery.begin_attempt();
        self.trace_attempt(outgoing);
        let (ending, result) = self.attempt(route, outgoing, now, has_waited || self.record.waited.is_some()).await;
        self.trace_result(&result, route);
        self.delivery.attempt_ended(ending, &route.config.breaker.failure_statuses);
        match result {
            Ok(answer) if !route.config.retry.statuses.contains(answer.facts.status) => Ok(answer),
            // Boxed, so that the calls that need one attempt don't carry a second.
            first => Box::pin(self.further_attempts(route, outgoing, first)).await,
        }
    }

    async fn further_attempts(
        &mut self,
        route: &Route,
        outgoing: &mut Outgoing,
        mut relayed: Result<Answer, Error>,
    ) -> Result<Answer, Error> {
        while let Some(now) = self.wait_to_retry(route, outgoing).await {
            self.delivery.begin_attempt();
            self.trace_attempt(outgoing);
            let earlier_id = self.record.upstream_request_id.clone();
            let (ending, result) = self.attempt(route, outgoing, now, false).await;
            self.trace_result(&result, route);
            match self.delivery.attempt_ended(ending, &route.config.breaker.failure_statuses) {
                Relay::Latest => relayed = result,
                Relay::Earlier => self.record.upstream_request_id = earlier_id,
            }
        }
        relayed
    }

    /// Gives the time at which the next attempt starts, if there is to be one.
    async fn wait_to_retry(&mut self, route: &Route, outgoing: &Outgoing) -> Option<Moment> {
        let (permit, now) = (self.permit.as_ref().filter(|_| outgoing.request.is_some())?, clock::now());
        let wait = route.ask_to_retry(permit, now, |circuit_closed, budget_has_room| {
            let conditions = Conditions {
                timeout: route.config.timeout,
                time_left: outgoing.deadline.saturating_sub(now),
                caller_waits: !self.caller.has_left(),
                circuit_closed,
                budget_has_room,
                jitter: fastrand::f64(),
            };
            self.delivery.next_attempt(&route.config.retry, &conditions)
        })?;
        tracing::debug!(route = &*route.config.name, after = ?self.delivery, wait_ms = wait.as_millis() as u64, "retrying");
        self.trace.wait(Wait::Backoff);
        tokio::time::sleep(wait).await;
        self.trace.wait(Wait::RateLimit);
        let now = clock::now();
        let now = wait::take_token(route, wait::halfway(outgoing.deadline, now), now).await.ok()?;
        (!self.caller.has_left() && route.may_retry(permit, now)).then_some(now)
    }
}
