//! Records every charge, decline and refund, so that a client's own records can be checked against what happened.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::Value;

use super::dialect::Dialect;
use super::entry::{Entry, Kind, Status};
use super::operation::{Payment, Write};
use super::refusal::Refusal;
use super::search::Search;

const CAPACITY: usize = 50_000;

#[derive(Default)]
pub struct Ledger {
    lines: VecDeque<Line>,
    /// This index has the lower-case reference and the position of each charge or decline in `lines`.
    by_reference: BTreeSet<(String, u64)>,
    pub evicted: u64,
    pub totals: Totals,
}

struct Line {
    entry: Arc<Entry>,
    refunded: u64,
    booked_at: Instant,
    search_lag: Duration,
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

/// A write that is ready to be booked.
pub struct Booking {
    pub write: Write,
    pub key: Option<Arc<str>>,
    /// Searches miss the entry for this long after it is booked.
    pub search_lag: Duration,
    /// This is true once the write's call has ended without booking it.
    pub is_late: bool,
}

impl Ledger {
    pub fn book(&mut self, booking: Booking) -> Result<Arc<Entry>, Refusal> {
        let entry = match booking.write {
            Write::Charge(payment) => self.charge(payment),
            Write::Refund { dialect, id, amount } => self.refund(dialect, &id, amount)?,
        };
        let entry = Arc::new(Entry { idempotency_key: booking.key, late: booking.is_late, ..entry });
        if self.lines.len() == CAPACITY {
            self.evict_oldest();
        }
        self.by_reference.extend(entry.index_key(self.next_position()));
        let search_lag = booking.search_lag;
        self.lines.push_back(Line { entry: Arc::clone(&entry), refunded: 0, booked_at: Instant::now(), search_lag });
        Ok(entry)
    }

    pub fn look_up(&mut self, dialect: Dialect, id: &str) -> Result<Value, Refusal> {
        self.find_charge(dialect, id).map(|line| dialect.object(&line.entry, line.refunded))
    }

    /// Returns the requested page of the payments that a search finds, oldest first, and how many it finds in all.
    pub fn search(&self, search: &Search) -> (Vec<Value>, usize) {
        let reference = search.reference.to_lowercase();
        let indexed = self.by_reference.range((reference.clone(), 0)..=(reference, u64::MAX));
        let lines = indexed.map(|(_, position)| &self.lines[(position - self.evicted) as usize]);
        let found: Vec<_> =
            lines.filter(|line| line.booked_at.elapsed() >= line.search_lag && search.finds(&line.entry)).collect();
        let page = found.iter().skip(search.page.offset).take(search.page.limit);
        let dialect = search.dialect.unwrap_or_default();
        (page.map(|line| dialect.object(&line.entry, line.refunded)).collect(), found.len())
    }

    /// Returns the entries that are still kept, oldest first.
    pub fn entries(&self) -> Vec<Arc<Entry>> {
        self.lines.iter().map(|line| Arc::clone(&line.entry)).collect()
    }

    fn charge(&mut self, payment: Payment) -> Entry {
        let Payment { dialect, amount, currency, declined, description, order_id } = payment;
        if declined {
            self.totals.declines += 1;
        } else {
            self.totals.charges += 1;
            *self.totals.charged.entry(currency.clone()).or_default() += amount;
        }
        Entry {
            kind: Kind::Charge,
            id: dialect.new_id(Kind::Charge, self.next_position()),
            amount,
            currency,
            status: if declined { Status::Failed } else { Status::Succeeded },
            order_id,
            idempotency_key: None,
            charge: None,
            created: jiff::Timestamp::now().as_second(),
            late: false,
            description,
            dialect,
        }
    }

    fn refund(&mut self, dialect: Dialect, id: &str, amount: Option<u64>) -> Result<Entry, Refusal> {
        let line = self.find_charge(dialect, id)?;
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
        Ok(Entry {
            kind: Kind::Refund,
            id: Dialect::Charges.new_id(Kind::Refund, self.next_position()),
            amount,
            currency: charge.currency.clone(),
            status: Status::Succeeded,
            order_id: charge.order_id.clone(),
            idempotency_key: None,
            charge: Some(Dialect::Charges.id_of(&charge).into()),
            created: jiff::Timestamp::now().as_second(),
            late: false,
            description: None,
            dialect: Dialect::Charges,
        })
    }

    fn evict_oldest(&mut self) {
        if let Some(key) = self.lines.pop_front().and_then(|line| line.entry.index_key(self.evicted)) {
            self.by_reference.remove(&key);
        }
        self.evicted += 1;
    }

    fn next_position(&self) -> u64 {
        self.evicted + self.lines.len() as u64
    }

    fn find_charge(&mut self, dialect: Dialect, id: &str) -> Result<&mut Line, Refusal> {
        let position = dialect.position_in(id);
        let index = position.and_then(|position| usize::try_from(position.checked_sub(self.evicted)?).ok());
        let is_wanted =
            |entry: &Entry| entry.kind == Kind::Charge && dialect.shows(entry) && dialect.id_of(entry) == id;
        let line = index.and_then(|index| self.lines.get_mut(index));
        line.filter(|line| is_wanted(&line.entry)).ok_or_else(|| Refusal::missing("No such payment."))
    }
}

impl Entry {
    /// Returns the entry's key in the search index. A refund has none, because Stripe can't search for refunds.
    fn index_key(&self, position: u64) -> Option<(String, u64)> {
        let reference = self.order_id.as_ref().filter(|_| self.kind == Kind::Charge)?;
        Some((reference.to_lowercase(), position))
    }
}

#[cfg(test)]
pub mod tests {
    use super::super::search::Page;
    use super::*;

    pub fn charge(ledger: &mut Ledger, order_id: &str) -> Arc<Entry> {
        let payment =
            Payment { amount: 5, currency: "usd".into(), order_id: Some(order_id.into()), ..Payment::default() };
        let booking = Booking { write: Write::Charge(payment), key: None, search_lag: Duration::ZERO, is_late: false };
        ledger.book(booking).unwrap()
    }

    #[test]
    fn a_full_ledger_drops_its_oldest_entries_and_keeps_its_totals() {
        let mut ledger = Ledger::default();
        let entries: Vec<_> = (0..CAPACITY + 2).map(|number| charge(&mut ledger, &format!("A-{number}"))).collect();
        assert_eq!((ledger.entries().len(), ledger.by_reference.len(), ledger.evicted), (CAPACITY, CAPACITY, 2));
        assert_eq!(ledger.totals.charged["usd"], 5 * (CAPACITY as u64 + 2));
        for (position, is_kept) in [(1, false), (2, true), (CAPACITY + 1, true)] {
            assert_eq!(ledger.look_up(Dialect::Charges, &entries[position].id).is_ok(), is_kept);
            let page = Page { offset: 0, limit: 10 };
            let (found, _) = ledger.search(&Search { dialect: None, reference: format!("A-{position}").into(), page });
            assert_eq!(found.first().map(|charge| charge["id"] == *entries[position].id), is_kept.then_some(true));
        }
    }
}
