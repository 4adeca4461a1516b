//! A write's way through the journal: entered before its first byte, and ended with what is known of it.

use serde::Deserialize;

use super::{Call, Error};
use crate::journal::store::{Cause, Ending, Event, Grounds, Known};
use crate::journal::valkey::Asked;
use crate::policy::code::{Code, Verdict};
use crate::policy::health::{CallOutcome, UpstreamResponse as Facts};
use crate::route::Route;
use crate::telemetry::trace::Wait;

/// What an answer says about the payment.
#[derive(Clone, Copy)]
pub struct Meaning {
    status: u16,
    doubt: Option<Cause>,
    /// An approval or a decline, as against a refusal of this one request.
    is_final: bool,
}

impl Call {
    /// Says whether that took a wait.
    pub(super) async fn enter(&mut self) -> Result<bool, Error> {
        let Some(write) = self.write.as_ref().filter(|_| self.delivery.is_write()) else { return Ok(false) };
        self.trace.wait(Wait::Journal);
        let (entry, write_ahead) = self.caller.proxy.journal.enter(write, self.caller.worker).await.map_err(refusal)?;
        let has_to_wait = write_ahead.is_pending();
        self.entry.insert(entry).until_recorded(write_ahead).await.map_err(refusal)?;
        Ok(has_to_wait)
    }

    /// Before the first byte, so that there is no moment at which the request is sent and not known to be.
    pub(super) fn about_to_send(&mut self) {
        if let Some(read) = self.write.as_ref().filter(|_| !self.delivery.is_write() && !self.delivery.maybe_sent()) {
            self.caller.proxy.journal.store.record(Event::keys(read.id.millis(), read.keys.iter().map(|key| key.0)));
        }
        self.delivery.about_to_send();
    }

    /// True of this request, `not_sent` would still mislead about the payment that its key stands for.
    pub(super) async fn with_what_is_known(&self, error: Error) -> Error {
        let is_not_sent = error.code().status() == 503 && error.code().verdict() == Verdict::NotSent;
        let known = match self.write.as_ref().filter(|_| is_not_sent) {
            Some(read) if !self.delivery.is_write() => self.caller.proxy.journal.store.state().look_up(read),
            Some(_) if self.is_key_unread => Known::Unchecked,
            Some(write) if !write.keys.is_empty() => self.caller.proxy.journal.look_up(write).await,
            _ => Known::New,
        };
        match known {
            Known::New => error,
            Known::Duplicate(_) => Error { outcome: error.outcome, ..refusal(known) },
            Known::SentBefore | Known::Unchecked => Error { description: refusal(known).description, ..error },
        }
    }

    pub(super) fn note_meaning(&mut self, facts: &Facts, body: &[u8], has_body: bool, route: &Route) {
        if self.entry.is_none() {
            return;
        }
        let has_key = self.record.key.is_some();
        let outcome = facts.original_outcome(&route.config.breaker.failure_statuses);
        let doubt = match facts.status {
            _ if outcome == CallOutcome::Failure => Some(Cause::Failure),
            409 if has_key => Some(Cause::KeyInUse),
            422 if has_key && is_adyens_key_in_use(body) => Some(Cause::KeyInUse),
            _ => self.delivery.of_answer().1.map(|_| Cause::ResendRefused),
        };
        // Any other redirect, such as a balancer's to its maintenance page, says nothing of the payment.
        let is_final = doubt.is_none()
            && outcome == CallOutcome::Success
            && (matches!(facts.status, 200..300 | 303 | 402) || facts.is_replay && facts.status < 500);
        // These free a key. But gRPC also says "exhausted" of work that was done, and can say anything after a message.
        let status = match facts.status {
            401 | 403 | 429 if facts.grpc_status.is_some() && (has_body || facts.status == 429) => 200,
            status => status,
        };
        self.meaning = Some(Meaning { status, doubt, is_final });
    }

    fn ending(&self) -> Ending {
        let answered = self.meaning.map(|Meaning { status, is_final, .. }| Ending::Answered { status, is_final });
        let cause = match (self.record.error, self.meaning.and_then(|meaning| meaning.doubt), answered) {
            _ if !self.delivery.maybe_sent() => return Ending::NotSent,
            (Some(Code::Timeout), ..) => Cause::Timeout,
            (Some(Code::BadResponse), ..) => Cause::BadResponse,
            (Some(_), ..) => Cause::ConnectionLost,
            (None, Some(cause), _) => cause,
            (None, None, Some(answered)) if answered.frees_claim() => return answered,
            (None, None, _) if self.caller.has_left() => Cause::CallerLeft,
            (None, None, Some(answered)) if self.record.verdict.is_none() => return answered,
            (None, None, _) => Cause::SidecarDied,
        };
        let status = self.meaning.map(|meaning| meaning.status);
        Ending::InDoubt(Grounds { cause, status, upstream_request_id: self.record.request_id().map(Into::into) })
    }

    /// An answer counts only once its caller has it, so that ending is left with the connection.
    pub(super) fn end_entry(&mut self) -> Option<Asked> {
        let mut entry = self.entry.take()?;
        match self.ending() {
            ending @ Ending::Answered { status, is_final } if !ending.frees_claim() => {
                self.caller.signals.leave_receipt(entry.receipt(
                    status,
                    is_final,
                    self.record.request_id().map(Into::into),
                ));
                None
            }
            ending => {
                self.record.is_in_doubt = matches!(ending, Ending::InDoubt(_));
                entry.end(ending)
            }
        }
    }

    /// Before the caller hears of a doubt or a freed key, and turns to another replica, that replica can know of it.
    pub(super) async fn end_entry_everywhere(&mut self) {
        if let Some(asked) = self.end_entry() {
            self.trace.wait(Wait::Journal);
            Box::pin(asked.confirmed()).await;
        }
    }
}

fn refusal(known: Known) -> Error {
    match known {
        Known::Duplicate(first) => Error { first: Some(first), ..Error::DUPLICATE },
        Known::SentBefore => Error::SENT_BEFORE,
        Known::New | Known::Unchecked => Error::KEY_UNCHECKED,
    }
}

fn is_adyens_key_in_use(body: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Refusal<'a> {
        #[serde(rename = "errorCode")]
        code: &'a str,
    }
    serde_json::from_slice::<Refusal<'_>>(body).is_ok_and(|refusal| refusal.code == "704")
}
