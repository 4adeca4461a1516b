//! A call's attempts: whether the request may have reached the gateway, which attempt's result the caller gets, and
//! whether there may be another attempt. This is what keeps a write from being sent twice, and `not_sent` true.

#[cfg(test)]
mod tests;

use std::time::Duration;

use super::code::Code;
use super::health::CallOutcome;
use super::outcome::{AttemptResult, Attempts, Effect, Receipt, WriteOutcome};
use super::response::UpstreamResponse;
use super::retry::{self, Conditions};

/// Whether the gateway may be sent a request more than once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RequestKind {
    Read,
    /// The write has an idempotency key, and its route has opted in to resends.
    ResendableWrite,
    #[default]
    Write,
}

/// Which attempt's result the caller gets, unless there is another attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relay {
    Latest,
    Earlier,
}

/// The state of one call's attempts.
///
/// For each attempt, call [`Self::begin_attempt`], then [`Self::about_to_send`] just before the first byte, and then
/// [`Self::end_attempt`] with a response or an error. [`Self::next_attempt`] says whether to go round again.
#[derive(Debug, Default)]
pub struct Delivery {
    kind: RequestKind,
    count: u32,
    /// An attempt has begun to send and has not ended. If the call is dropped now, the request may have been sent.
    is_sending: bool,
    /// The gateway began to respond with this status. It is kept in the doubt if the rest of the response never comes.
    status: Option<u16>,
    attempts: Attempts,
    /// The relayed result belongs to a write that had been sent before. This is what that earlier send counted as.
    before_resend: Option<CallOutcome>,
    latest: Option<Result<UpstreamResponse, Code>>,
}

impl Delivery {
    pub fn new(kind: RequestKind) -> Self {
        Self { kind, ..Self::default() }
    }

    pub fn begin_attempt(&mut self) {
        self.count += 1;
    }

    pub fn about_to_send(&mut self) {
        self.is_sending = true;
        self.status = None;
    }

    pub fn response_began(&mut self, status: u16) {
        self.status = Some(status);
    }

    /// Takes back [`Self::about_to_send`], given proof that the gateway did not process the request.
    pub fn not_processed(&mut self) {
        self.is_sending = false;
    }

    /// Records how the attempt ended, and returns whether its result replaces the one before it.
    pub fn end_attempt(&mut self, result: Result<UpstreamResponse, Code>) -> Relay {
        self.latest = Some(result);
        if !std::mem::take(&mut self.is_sending) {
            // Nothing was learned, and a `not_sent` must never hide an attempt that was sent.
            return if self.count > 1 { Relay::Earlier } else { Relay::Latest };
        }
        let is_resend = self.is_write() && self.maybe_sent();
        let mut latest = match result {
            Ok(response) => AttemptResult::Responded(response),
            Err(error) => AttemptResult::Failed { error, status: self.status },
        };
        // These statuses mean "still running" and "not looked at", so the earlier result tells the caller more.
        let keeps_earlier = is_resend && result.is_ok_and(|response| matches!(response.status, 409 | 429));
        if !keeps_earlier {
            self.before_resend = is_resend.then(|| self.call_outcome());
            std::mem::swap(&mut self.attempts.relayed, &mut latest);
        }
        self.attempts.others = self.attempts.others.max(latest.effect());
        if keeps_earlier { Relay::Earlier } else { Relay::Latest }
    }

    /// Replaces the relayed response, for gRPC, whose status comes only after the body has streamed.
    pub fn status_followed(&mut self, response: UpstreamResponse) {
        self.attempts.relayed = AttemptResult::Responded(response);
    }

    /// Records that the caller gets this error in place of whatever the gateway had begun to say.
    pub fn broke_off(&mut self, error: Code) {
        if self.maybe_sent() {
            let status = match self.attempts.relayed {
                AttemptResult::Responded(response) => Some(response.status),
                AttemptResult::Failed { status, .. } => status,
                AttemptResult::NotSent | AttemptResult::Unfinished => self.status,
            };
            self.is_sending = false;
            self.attempts.relayed = AttemptResult::Failed { error, status };
        }
    }

    /// Returns how long to wait before the next attempt, or `None` if there is to be none.
    pub fn next_attempt(&self, settings: &retry::Settings, conditions: &Conditions) -> Option<Duration> {
        if self.maybe_sent() && !self.may_be_repeated(settings) || self.count >= settings.max_attempts {
            return None;
        }
        let asked = match self.latest? {
            Err(Code::ConnectFailed | Code::ConnectionLost) => Duration::ZERO,
            Ok(response) if settings.statuses.contains(response.status) && !response.forbids_retry => {
                response.retry_after.unwrap_or_default()
            }
            Ok(_) | Err(_) => return None,
        };
        let wait = retry::backoff(settings, conditions, self.count, asked)?;
        (conditions.time_left.saturating_sub(wait) > self.time_needed(conditions.timeout)).then_some(wait)
    }

    /// Returns whether the gateway may get the request again after this attempt. If not, no copy of it is kept.
    pub fn may_be_repeated(&self, settings: &retry::Settings) -> bool {
        self.kind != RequestKind::Write && self.count < settings.max_attempts
    }

    /// Returns how much of `timeout` must be left when an attempt starts. A resend that times out only adds doubt.
    pub fn time_needed(&self, timeout: Duration) -> Duration {
        if self.maybe_sent() && self.is_write() { timeout / 2 } else { Duration::ZERO }
    }

    pub fn is_write(&self) -> bool {
        self.kind != RequestKind::Read
    }

    pub fn attempt_count(&self) -> u32 {
        self.count
    }

    pub fn maybe_sent(&self) -> bool {
        self.is_sending || !matches!(self.attempts.relayed, AttemptResult::NotSent)
    }

    /// Returns the gateway's response, if the caller is to be given one.
    pub fn response(&self) -> Option<UpstreamResponse> {
        if let AttemptResult::Responded(response) = self.attempts.relayed { Some(response) } else { None }
    }

    /// Returns what the breaker counts for the relayed response.
    pub fn call_outcome(&self) -> CallOutcome {
        let Some(response) = self.response() else { return CallOutcome::Failure };
        let Some(before_resend) = self.before_resend else { return response.call_outcome() };
        // Here a replay is the result of this call's own first attempt, so it does count.
        match response.original_call_outcome() {
            own @ CallOutcome::Failure => own,
            own @ CallOutcome::Success if response.status < 400 => own,
            own if response.is_replay => own,
            _ => before_resend,
        }
    }

    /// Returns what became of the request, if the call ends now.
    pub fn outcome(&self, receipt: Receipt) -> WriteOutcome {
        let mut attempts = self.attempts;
        if self.is_sending {
            attempts = Attempts { relayed: AttemptResult::Unfinished, others: Effect::Unknown };
        }
        WriteOutcome::of(attempts, receipt)
    }
}
