//! A write's way through the journal: entered before its first byte, and ended with what is known of it.

use std::sync::Arc;

use serde::Deserialize;

use super::{Call, Error};
use crate::journal::{Confirmation, Entry, Journal, KeyRules, Lookup};
use crate::policy::code::{Code, Verdict};
use crate::policy::health::{CallOutcome, UpstreamResponse as Facts};
use crate::policy::outcome::{Cause, Finality, WriteOutcome};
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

/// An answer on its way to the caller. If it is dropped unconfirmed, its write is in doubt.
pub struct Receipt {
    journal: Arc<Journal>,
    entry: Option<Entry>,
    outcome: WriteOutcome,
    upstream_request_id: Option<Arc<str>>,
}

impl Receipt {
    /// The system has the whole answer, so even a kill won't keep it from the caller.
    pub fn confirm(mut self) {
        if let Some(entry) = self.entry.take() {
            self.journal.end(entry, self.outcome, None);
        }
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        if let (Some(entry), WriteOutcome::Answered { status, .. }) = (self.entry.take(), self.outcome) {
            let outcome = WriteOutcome::InDoubt { cause: Cause::CallerLeft, status: Some(status), is_evident: false };
            self.journal.end(entry, outcome, self.upstream_request_id.take());
        }
    }
}

impl Call {
    /// Says whether that took a wait.
    pub(super) async fn enter(&mut self) -> Result<bool, Error> {
        let Some(write) = self.write.as_ref().filter(|_| self.delivery.is_write()) else { return Ok(false) };
        self.trace.wait(Wait::Journal);
        let journal = &self.caller.proxy.journal;
        let entry = journal.begin(write, KeyRules::default(), self.caller.worker).await.map_err(refusal)?;
        let has_to_wait = entry.must_wait();
        journal.until_recorded(self.entry.insert(entry)).await.map_err(refusal)?;
        Ok(has_to_wait)
    }

    /// Before the first byte, so that there is no moment at which the request is sent and not known to be.
    pub(super) fn about_to_send(&mut self) {
        if let Some(read) = self.write.as_ref().filter(|_| !self.delivery.is_write() && !self.delivery.maybe_sent()) {
            self.caller.proxy.journal.note_read_sent(read);
        }
        self.delivery.about_to_send();
    }

    /// True of this request, `not_sent` would still mislead about the payment that its key stands for.
    pub(super) async fn with_what_is_known(&self, error: Error) -> Error {
        let is_not_sent = error.code().status() == 503 && error.code().verdict() == Verdict::NotSent;
        let known = match self.write.as_ref().filter(|_| is_not_sent) {
            Some(read) if !self.delivery.is_write() => self.caller.proxy.journal.look_up_read(read),
            Some(_) if self.is_key_unread => Lookup::Unchecked,
            Some(write) => self.caller.proxy.journal.look_up(write, KeyRules::default()).await,
            _ => Lookup::New,
        };
        match known {
            Lookup::New => error,
            Lookup::Duplicate(_) => Error { outcome: error.outcome, ..refusal(known) },
            Lookup::SentBefore | Lookup::Unchecked => Error { description: refusal(known).description, ..error },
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

    fn ending(&self) -> WriteOutcome {
        let answered = self.meaning.map(|Meaning { status, is_final, .. }| WriteOutcome::Answered {
            status,
            frees_key: matches!(status, 401 | 403 | 429),
            finality: if is_final { Finality::Final } else { Finality::NotFinal },
        });
        let cause = match (self.record.error, self.meaning.and_then(|meaning| meaning.doubt), answered) {
            _ if !self.delivery.maybe_sent() => return WriteOutcome::NotSent,
            (Some(Code::Timeout), ..) => Cause::Timeout,
            (Some(Code::BadResponse), ..) => Cause::BadResponse,
            (Some(_), ..) => Cause::ConnectionLost,
            (None, Some(cause), _) => cause,
            (None, None, Some(answered)) if answered.frees_key() => return answered,
            (None, None, _) if self.caller.has_left() => Cause::CallerLeft,
            (None, None, Some(answered)) if self.record.verdict.is_none() => return answered,
            (None, None, _) => Cause::SidecarDied,
        };
        let status = self.meaning.map(|meaning| meaning.status);
        WriteOutcome::InDoubt { cause, status, is_evident: false }
    }

    /// An answer counts only once its caller has it, so that ending is left with the connection.
    pub(super) fn end_entry(&mut self) -> Option<Confirmation> {
        let entry = self.entry.take()?;
        let (journal, outcome) = (&self.caller.proxy.journal, self.ending());
        let upstream_request_id = self.record.request_id().map(Into::into);
        if matches!(outcome, WriteOutcome::Answered { frees_key: false, .. }) {
            let receipt = Receipt { journal: journal.clone(), entry: Some(entry), outcome, upstream_request_id };
            self.caller.signals.leave_receipt(receipt);
            return None;
        }
        self.record.is_in_doubt = outcome.is_in_doubt();
        journal.end(entry, outcome, upstream_request_id)
    }

    /// Before the caller hears of a doubt or a freed key, and turns to another replica, that replica can know of it.
    pub(super) async fn end_entry_everywhere(&mut self) {
        if let Some(asked) = self.end_entry() {
            self.trace.wait(Wait::Journal);
            Box::pin(asked.wait()).await;
        }
    }
}

fn refusal(known: Lookup) -> Error {
    match known {
        Lookup::Duplicate(first) => Error { first: Some(first), ..Error::DUPLICATE },
        Lookup::SentBefore => Error::SENT_BEFORE,
        Lookup::New | Lookup::Unchecked => Error::KEY_UNCHECKED,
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
