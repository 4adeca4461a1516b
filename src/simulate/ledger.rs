//! Records every charge, decline and refund, so that a client's own records can be checked against what happened.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::json;

use super::operation::Payment;
use super::refusal::Refusal;

const CAPACITY: usize = 50_000;

#[derive(Default)]
pub struct Ledger {
    lines: VecDeque<Line>,
    pub evicted: u64,
    pub totals: Totals,
}

struct Line {
    entry: Arc<Entry>,
    refunded: u64,
}

/// These totals cover everything since the start, evicted entries included. The sums are in cents, by currency.
#[derive(Default, Serialize)]
pub struct Totals {
    charges: u64,
    declines: u64,
    refunds: u64,
    charged: BTreeMap<Box<str>, u64>,
    refunded: BTreeMap<Box<str>, u64>,
}

#[derive(Debug, Serialize)]
pub struct Entry {
    kind: Kind,
    id: Box<str>,
    amount: u64,
    currency: Box<str>,
    status: Status,
    order_id: Option<Box<str>>,
    idempotency_key: Option<Arc<str>>,
    /// For a refund, this is the id of the charge that it refunds.
    #[serde(skip_serializing_if = "Option::is_none")]
    charge: Option<Box<str>>,
    created: i64,
    #[serde(skip)]
    description: Option<Box<str>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Charge,
    Refund,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Succeeded,
    /// The card was declined.
    Failed,
}

impl Ledger {
    pub fn charge(&mut self, payment: Payment, key: Option<Arc<str>>) -> Arc<Entry> {
        let Payment { amount, currency, declined, description, order_id } = payment;
        if declined {
            self.totals.declines += 1;
        } else {
            self.totals.charges += 1;
            *self.totals.charged.entry(currency.clone()).or_default() += amount;
        }
        self.book(Entry {
            kind: Kind::Charge,
            id: self.next_id("ch"),
            amount,
            currency,
            status: if declined { Status::Failed } else { Status::Succeeded },
            order_id,
            idempotency_key: key,
            charge: None,
            created: jiff::Timestamp::now().as_second(),
            description,
        })
    }

    pub fn refund(&mut self, charge: &str, amount: Option<u64>, key: Option<Arc<str>>) -> Result<Arc<Entry>, Refusal> {
        let line = self.find_charge(charge)?;
        let left = line.entry.amount - line.refunded;
        let amount = amount.unwrap_or(left);
        if line.entry.status == Status::Failed {
            return Err(Refusal::param("charge", "charge_not_refundable", "was declined: there is nothing to refund"));
        } else if left == 0 {
            return Err(Refusal::param("charge", "charge_already_refunded", "has already been refunded in full"));
        } else if amount > left {
            let rule = format!("is more than the {left} cents that are left of the charge");
            return Err(Refusal::param("amount", "amount_too_large", &rule));
        }
        line.refunded += amount;
        let charge = Arc::clone(&line.entry);
        self.totals.refunds += 1;
        *self.totals.refunded.entry(charge.currency.clone()).or_default() += amount;
        Ok(self.book(Entry {
            kind: Kind::Refund,
            id: self.next_id("re"),
            amount,
            currency: charge.currency.clone(),
            status: Status::Succeeded,
            order_id: charge.order_id.clone(),
            idempotency_key: key,
            charge: Some(charge.id.clone()),
            created: jiff::Timestamp::now().as_second(),
            description: None,
        }))
    }

    pub fn look_up(&mut self, charge: &str) -> Result<Response, Refusal> {
        self.find_charge(charge).map(|line| line.entry.object(line.refunded))
    }

    /// Returns the entries that are still kept, oldest first.
    pub fn entries(&self) -> Vec<Arc<Entry>> {
        self.lines.iter().map(|line| Arc::clone(&line.entry)).collect()
    }

    fn book(&mut self, entry: Entry) -> Arc<Entry> {
        if self.lines.len() == CAPACITY {
            self.lines.pop_front();
            self.evicted += 1;
        }
        let entry = Arc::new(entry);
        self.lines.push_back(Line { entry: Arc::clone(&entry), refunded: 0 });
        entry
    }

    /// Returns a new id. It ends in the entry's position, so look-ups need no index. A random part tells runs apart.
    fn next_id(&self, prefix: &str) -> Box<str> {
        format!("{prefix}_{:08x}_{}", fastrand::u32(..), self.evicted + self.lines.len() as u64).into()
    }

    fn find_charge(&mut self, id: &str) -> Result<&mut Line, Refusal> {
        let position = id.rsplit('_').next().and_then(|position| position.parse::<u64>().ok());
        let index = position.and_then(|position| usize::try_from(position.checked_sub(self.evicted)?).ok());
        let line = index.and_then(|index| self.lines.get_mut(index));
        line.filter(|line| *line.entry.id == *id && line.entry.kind == Kind::Charge)
            .ok_or_else(|| Refusal::missing("No such charge."))
    }
}

impl Entry {
    /// Returns the response to the call that booked this entry. It is the same each time, so it can be replayed.
    pub fn response(&self) -> Response {
        if self.status == Status::Succeeded {
            return self.object(0);
        }
        let error = json!({
            "type": "card_error", "code": "card_declined", "decline_code": "generic_decline",
            "message": "Your card was declined.", "charge": self.id,
        });
        (StatusCode::PAYMENT_REQUIRED, Json(json!({ "error": error }))).into_response()
    }

    /// Returns the entry as Stripe's charge or refund object. `refunded` is how many cents of a charge were refunded.
    fn object(&self, refunded: u64) -> Response {
        let mut object = json!({
            "id": self.id, "object": self.kind, "amount": self.amount, "currency": self.currency,
            "status": self.status, "created": self.created,
            "metadata": self.order_id.as_ref().map_or(json!({}), |order_id| json!({ "order_id": order_id })),
        });
        match self.kind {
            Kind::Refund => object["charge"] = json!(self.charge),
            Kind::Charge => {
                object["description"] = json!(self.description);
                object["paid"] = json!(self.status == Status::Succeeded);
                object["amount_refunded"] = json!(refunded);
                object["refunded"] = json!(refunded == self.amount);
            }
        }
        Json(object).into_response()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn charge(ledger: &mut Ledger) -> Arc<Entry> {
        let payment = Payment { amount: 5, currency: "usd".into(), declined: false, description: None, order_id: None };
        ledger.charge(payment, None)
    }

    #[test]
    fn a_full_ledger_drops_its_oldest_entries_and_keeps_its_totals() {
        let mut ledger = Ledger::default();
        let entries: Vec<_> = (0..CAPACITY + 2).map(|_| charge(&mut ledger)).collect();
        assert_eq!((ledger.entries().len(), ledger.evicted), (CAPACITY, 2));
        assert_eq!(ledger.totals.charged["usd"], 5 * (CAPACITY as u64 + 2));
        let found = [1, 2, CAPACITY + 1].map(|position| ledger.look_up(&entries[position].id).is_ok());
        assert_eq!(found, [false, true, true]);
    }
}
