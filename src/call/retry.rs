//! A call's attempts, one after another, and which of their results the caller gets.

use super::Call;
use super::answer::Answer;
use super::attempt::{Attempt, Outgoing};
use super::error::Error;
use crate::clock;
use crate::policy::Moment;
use crate::policy::code::Code;
use crate::policy::retry::{Ending, Kind, Resent, Situation};
use crate::route::Route;

impl Call {
    pub(super) async fn attempts(
        &mut self,
        route: &Route,
        outgoing: &mut Outgoing,
        now: Moment,
    ) -> Result<Answer, Error> {
        self.record.attempts = 1;
        let attempt = self.attempt(route, outgoing, now).await;
        let (ending, result) = (ending(&attempt), result(attempt));
        if matches!(ending, Ending::Answer { status, .. } if !route.config.retry.statuses.contains(status)) {
            return result;
        }
        // Boxed, so that the calls that need one attempt don't carry a second.
        Box::pin(self.further_attempts(route, outgoing, ending, result)).await
    }

    async fn further_attempts(
        &mut self,
        route: &Route,
        outgoing: &mut Outgoing,
        mut latest: Ending,
        mut best: Result<Answer, Error>,
    ) -> Result<Answer, Error> {
        while let Some(now) = self.wait_to_retry(route, outgoing, latest).await {
            self.record.attempts += 1;
            let is_resend = self.record.maybe_sent && outgoing.kind != Kind::Read;
            let earlier_id = self.record.upstream_request_id.clone();
            let attempt = self.attempt(route, outgoing, now).await;
            latest = ending(&attempt);
            match attempt {
                // Nothing was learned, and above all a `not_sent` must not hide an attempt that was sent.
                Attempt::NotSent(_) => {}
                Attempt::Answered(mut answer) if is_resend => match Resent::of(answer.head.status.as_u16()) {
                    Resent::GivesWay => self.record.upstream_request_id = earlier_id,
                    resent => {
                        answer.facts.doubtful = resent == Resent::Doubtful;
                        best = Ok(answer);
                    }
                },
                sent => best = result(sent),
            }
        }
        best
    }

    /// Gives the time at which the next attempt starts, if there is to be one.
    async fn wait_to_retry(&mut self, route: &Route, outgoing: &Outgoing, ending: Ending) -> Option<Moment> {
        let (permit, now) = (self.permit.as_ref()?, clock::now());
        let wait = permit.ask_to_retry(&route.config.retry, now, |circuit_closed, budget_has_room| Situation {
            kind: outgoing.kind,
            attempts: self.record.attempts,
            maybe_sent: self.record.maybe_sent,
            ending,
            timeout: route.config.timeout,
            time_left: outgoing.deadline.saturating_sub(now),
            caller_waits: !self.caller.has_left(),
            circuit_closed,
            budget_has_room,
            jitter: fastrand::f64(),
        })?;
        tracing::debug!(route = &*route.config.name, after = ?ending, wait_ms = wait.as_millis() as u64, "retrying");
        tokio::time::sleep(wait).await;
        self.caller.step_aside().await;
        let now = clock::now();
        (!self.caller.has_left() && permit.may_retry(now)).then_some(now)
    }
}

fn ending(attempt: &Attempt) -> Ending {
    match attempt {
        Attempt::NotSent(error) if error.kind.code == Code::ConnectFailed => Ending::NoConnection,
        Attempt::MaybeSent(error) if error.kind.code == Code::ConnectionLost => Ending::ConnectionLost,
        Attempt::NotSent(_) | Attempt::MaybeSent(_) => Ending::Final,
        Attempt::Answered(Answer { head, facts, .. }) => Ending::Answer {
            status: head.status.as_u16(),
            retry_after: facts.retry_after,
            forbids_retry: facts.forbids_retry,
        },
    }
}

fn result(attempt: Attempt) -> Result<Answer, Error> {
    match attempt {
        Attempt::NotSent(error) | Attempt::MaybeSent(error) => Err(error),
        Attempt::Answered(answer) => Ok(answer),
    }
}
