//! Answers breakerd's questions about charges in doubt, and applies the resolutions that it delivers.

use std::time::Duration;

use anyhow::{Context, Result};
use rdkafka::Message;
use rdkafka::message::OwnedMessage;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::gateway::Gateway;
use crate::kafka::Kafka;
use crate::order::{Order, Verdict};
use crate::waiting::Waiting;

/// The route that takes the charges. Its `reference` must be the order's id.
const ROUTE: &str = "charge";

#[derive(Deserialize)]
pub struct Doubt {
    route: String,
    reference: Option<String>,
    resolution: Option<Resolution>,
}

#[derive(Deserialize)]
struct Resolution {
    outcome: Outcome,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    Made,
    Declined,
    NotMade,
    #[serde(other)]
    Unknown,
}

#[derive(Serialize)]
pub struct Answer {
    outcome: Outcome,
    note: String,
}

impl Answer {
    fn new(outcome: Outcome, note: impl ToString) -> Self {
        Self { outcome, note: note.to_string() }
    }
}

pub struct Reconciler<'a> {
    kafka: &'a Kafka,
    gateway: &'a Gateway,
    waiting: Waiting<'a>,
}

impl<'a> Reconciler<'a> {
    pub fn new(kafka: &'a Kafka, gateway: &'a Gateway) -> Result<Self> {
        Ok(Self { kafka, gateway, waiting: Waiting::new(kafka)? })
    }

    pub fn reconcile(&mut self, doubt: &Doubt) -> Result<Answer> {
        // A refund may have its order's reference too, so only the route says what is in doubt.
        let Some(order_id) = doubt.reference.as_deref().filter(|_| doubt.route == ROUTE) else {
            return Ok(Answer::new(Outcome::Unknown, "it names no order's charge"));
        };
        let message = self.waiting.get(order_id)?;
        match &doubt.resolution {
            None => self.look_up(order_id, message),
            Some(Resolution { outcome }) => {
                self.apply(order_id, message, *outcome)?;
                Ok(Answer::new(*outcome, "taken"))
            }
        }
    }

    fn look_up(&self, order_id: &str, message: Option<OwnedMessage>) -> Result<Answer> {
        let charge = match self.gateway.search(order_id) {
            Ok(Some(charge)) => charge,
            // The search may lag, so the order keeps waiting until breakerd delivers this as a resolution.
            Ok(None) if message.is_some() => return Ok(Answer::new(Outcome::NotMade, "the search found nothing")),
            // The reference may have been shortened, or Kafka may have yet to deliver the order again after a crash.
            Ok(None) => return Ok(Answer::new(Outcome::Unknown, "no order with this id is waiting")),
            Err(error) => return Ok(Answer::new(Outcome::Unknown, error)),
        };
        if let Some(message) = message {
            let order = message.payload().and_then(Order::parse).context("the waiting order is malformed")?;
            self.end_wait(order_id, &message, &charge.verdict_on(&order))?;
        } else {
            // The order's message may still be on its way, and breakerd won't ask again.
            let order = charge.order(order_id);
            self.kafka.record_without_message(&order, &charge.verdict_on(&order))?;
        }
        Ok(Answer::new(if charge.succeeded() { Outcome::Made } else { Outcome::Declined }, charge.id))
    }

    fn apply(&self, order_id: &str, message: Option<OwnedMessage>, outcome: Outcome) -> Result<()> {
        let Some(message) = message else {
            warn!(order_id, ?outcome, "the order isn't waiting: if this is a correction, apply it by hand");
            return Ok(());
        };
        let verdict = match outcome {
            Outcome::Made => Verdict::Approved { charge: None },
            Outcome::Declined => Verdict::Declined { reason: "card_declined".into() },
            // A replay would only send it back here.
            Outcome::NotMade if self.gateway.may_have_forgotten_key(&message) => {
                Verdict::Rejected { reason: "key_expired".into() }
            }
            // A late delivery can't cause a second charge, because the replay has the same key.
            Outcome::NotMade => Verdict::Later { reason: "not_made".into(), wait: Duration::ZERO },
            Outcome::Unknown => return Ok(()),
        };
        self.end_wait(order_id, &message, &verdict)
    }

    /// The verdict goes first, so that a crash in between repeats it and doesn't lose it.
    fn end_wait(&self, order_id: &str, message: &OwnedMessage, verdict: &Verdict) -> Result<()> {
        self.kafka.record(message, verdict)?;
        self.waiting.end(order_id)
    }
}
