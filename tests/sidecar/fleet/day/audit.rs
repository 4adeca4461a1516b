//! Compares the service's orders with the gateway's ledger and with each replica's list of doubts.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde_json::{Value, json};

use super::incidents::Day;
use super::replicas::doubts_of;
use super::service::{Call, Ending, Order, State};

/// These errors mean that breakerd did not send the call, although its delivery is `unknown`.
const REFUSALS: [&str; 3] = ["duplicate", "sent_before", "key_unchecked"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Problem {
    ChargedTwice,
    DiffersFromTheLedger,
    StillInDoubt,
    UnknownButNotListed,
    /// A doubt's resolution contradicts the ledger. A gateway that honours keys would hide a wrong `not_made`.
    WronglyResolved,
}

#[derive(Default)]
pub struct Audit {
    /// Each problem comes with all that is known of its order.
    pub findings: Vec<(Problem, String)>,
    /// This has the number of times that each kind of event happened, even if that is zero.
    pub events: BTreeMap<&'static str, usize>,
}

/// What the service, the gateway and breakerd each recorded about one order.
#[derive(Debug)]
struct Records<'a> {
    order: &'a Order,
    entries: Vec<&'a Value>,
    doubts: Vec<Value>,
}

impl Audit {
    pub fn of(day: &Day) -> Self {
        let ledger = day.simulator.ledger();
        let entries = ledger["entries"].as_array().unwrap();
        let orders = day.service.hand_over_orders();
        assert!(entries.iter().all(|entry| orders.contains_key(entry["order_id"].as_str().unwrap())));

        let mut audit = Self::default();
        for (id, order) in &orders {
            let entries = entries.iter().filter(|entry| entry["order_id"] == *id).collect();
            let mut records = Records { order, entries, doubts: Vec::new() };
            let mut problems = Vec::new();
            for replica in day.replicas.running() {
                records.doubts = doubts_of(replica, id);
                problems = records.problems();
                if !problems.is_empty() {
                    break;
                }
            }
            audit.findings.extend(problems.into_iter().map(|problem| (problem, format!("{id}: {records}"))));
            for (event, has_happened) in records.events() {
                *audit.events.entry(event).or_default() += usize::from(has_happened);
            }
        }
        audit.events.insert("orders", orders.len());
        audit.events.insert("kills of a replica with doubts open", day.kills.of_replicas_with_doubts_open);
        audit.events.insert("kills of the handler at work", day.kills.of_the_handler_at_work);
        audit
    }
}

impl Records<'_> {
    fn problems(&self) -> Vec<Problem> {
        let (state, status, outcome) = if self.order.has_bad_card {
            (State::Declined, "failed", "declined")
        } else {
            (State::Paid, "succeeded", "made")
        };
        let charges = self.entries.iter().filter(|entry| entry["status"] == "succeeded").count();
        let agrees = self.order.state == state && matches!(self.entries[..], [entry] if entry["status"] == status);
        let opposite = if outcome == "made" { "declined" } else { "made" };
        let checks = [
            (Problem::ChargedTwice, charges > 1),
            (Problem::DiffersFromTheLedger, !agrees),
            (Problem::StillInDoubt, self.doubts.iter().any(|doubt| doubt["state"] != "resolved")),
            (
                Problem::UnknownButNotListed,
                self.doubts.is_empty() && self.calls().any(|call| self.must_be_listed(call)),
            ),
            (Problem::WronglyResolved, self.is_resolved_by("reconcile", opposite) || self.was_booked_before_not_made()),
        ];
        checks.into_iter().filter_map(|(problem, is_found)| is_found.then_some(problem)).collect()
    }

    fn was_booked_before_not_made(&self) -> bool {
        let mut resolutions = self.doubts.iter().map(|doubt| &doubt["resolution"]);
        resolutions.any(|resolution| {
            let second = || resolution["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second();
            resolution["outcome"] == "not_made"
                && self.entries.iter().any(|entry| entry["created"].as_i64().unwrap() < second())
        })
    }

    /// Returns whether a call was told `unknown`, and was not just a refused repeat of a write that got its answer.
    fn must_be_listed(&self, call: &Call) -> bool {
        let Ending::Unknown(code) = &call.ending else { return false };
        let is_answered_original =
            |first: &Call| first.began < call.ended && matches!(first.ending, Ending::Answered(_));
        !(matches!(&**code, "duplicate" | "sent_before") && self.calls().any(is_answered_original))
    }

    /// Returns the kinds of event that a day must have for its audit to mean anything, and which this order had.
    fn events(&self) -> [(&'static str, bool); 9] {
        let was_told =
            |code: &str| self.calls().any(|call| matches!(&call.ending, Ending::Unknown(told) if told == code));
        let is_answered = |call: &&Call| matches!(call.ending, Ending::Answered(_));
        let first_answer = self.calls().filter(is_answered).map(|call| call.ended).min();
        let requeued_at = self.updated_at("requeue");
        [
            ("timeouts", was_told("timeout")),
            ("calls cut by a kill", self.calls().any(|call| call.ending == Ending::Cut)),
            (
                "redeliveries of an answered order",
                first_answer.is_some_and(|time| self.calls().any(|call| call.began > time)),
            ),
            ("late commits", self.entries.iter().any(|entry| entry["late"] == true)),
            ("empty searches for a real payment", self.was_missed_by_a_search()),
            ("resolved by the handler as made", self.is_resolved_by("reconcile", "made")),
            ("resolved by the handler as declined", self.is_resolved_by("reconcile", "declined")),
            ("resolved by the handler as not made", self.is_resolved_by("reconcile", "not_made")),
            ("paid after a delivery of not_made", requeued_at.is_some_and(|time| first_answer > Some(time))),
        ]
    }

    /// Returns whether a search found nothing, although the call that the gateway booked had been sent by then.
    fn was_missed_by_a_search(&self) -> bool {
        let may_have_been_sent = |call: &&Call| match &call.ending {
            Ending::Unknown(code) => !REFUSALS.contains(&&**code),
            ending => *ending != Ending::NotSent,
        };
        let sent_by = |time| self.calls().filter(may_have_been_sent).all(|call| call.ended < time);
        !self.entries.is_empty() && self.updated_at("missed").is_some_and(sent_by)
    }

    fn is_resolved_by(&self, by: &str, outcome: &str) -> bool {
        self.doubts.iter().any(|doubt| doubt["resolution"]["by"] == by && doubt["resolution"]["outcome"] == outcome)
    }

    /// Returns when the handler first made this update to the order.
    fn updated_at(&self, update: &str) -> Option<Duration> {
        self.order.updates.iter().find(|(_, made)| made == update).map(|(time, _)| *time)
    }

    fn calls(&self) -> impl Iterator<Item = &Call> {
        self.order.calls.iter()
    }
}

impl fmt::Display for Records<'_> {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        let Self { order, entries, doubts } = self;
        write!(output, "{order:?}\n  ledger: {}\n  doubts: {}", json!(entries), json!(doubts))
    }
}
