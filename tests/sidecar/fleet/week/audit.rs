//! Judges the week by its ledger and the replicas' lists of doubts.

use std::collections::{BTreeMap, HashSet};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::deployment::Pod;
use super::ledger::{Ending, Ledger, Order};
use crate::support::is_refusal;

/// A write whose replica was killed is listed after three seconds, and the other replicas must then read it.
const LISTED_WITHIN: Duration = Duration::from_secs(8);

pub fn check_no_second_send(ledger: &Ledger) {
    report_orders(ledger, "reached the gateway twice", |_, order| order.bookings() > 1);
}

/// Checks that each of these pods lists every order that is in doubt by now.
pub fn check_doubts_are_listed(ledger: &Ledger, pods: &[Pod]) {
    let in_doubt: HashSet<_> = numbers_where(ledger, |_, order| order.is_in_doubt()).into_iter().collect();
    let deadline = Instant::now() + LISTED_WITHIN;
    for pod in pods {
        let mut listed = listed_orders(pod);
        while !in_doubt.is_subset(&listed) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(100));
            listed = listed_orders(pod);
        }
        let fault = format!("are in doubt, and pod {} doesn't list them at {:.2?}", pod.endpoint.pod, ledger.elapsed());
        report_orders(ledger, &fault, |number, _| in_doubt.contains(&number) && !listed.contains(&number));
    }
}

/// Checks that the list isn't complete merely by being long. A kill or a failover can list a write that was answered
/// or never sent, but it can't list one in a hundred. No call may be in flight.
pub fn check_little_else_is_listed(ledger: &Ledger, pod: &Pod) {
    let listed = listed_orders(pod);
    let is_needless = |number, order: &Order| listed.contains(&number) && !order.is_in_doubt();
    let needless = numbers_where(ledger, is_needless).len();
    if needless * 100 > ledger.orders().len() {
        report_orders(ledger, "are listed, and are not in doubt", is_needless);
    }
}

/// Checks that the orders which were refused as `key_unchecked`, and no others, are listed as refusals.
pub fn check_refusals_are_listed(ledger: &Ledger, pod: &Pod) {
    let rows = pod.sidecar.find_doubts("state=all");
    let (listed, refusals) = (orders_in(rows.iter()), orders_in(rows.iter().filter(|row| is_refusal(row))));
    let was_refused =
        |order: &Order| order.calls.iter().any(|call| call.ending == Ending::Error("key_unchecked".into()));
    let was_cut = |order: &Order| order.calls.iter().any(|call| call.ending == Ending::Cut);
    report_orders(ledger, "were refused as key_unchecked, and can't be found", |number, order| {
        was_refused(order) && !listed.contains(&number)
    });
    report_orders(ledger, "are listed as refused, and were not", |number, order| {
        refusals.contains(&number) && !was_refused(order) && !was_cut(order)
    });
}

fn listed_orders(pod: &Pod) -> HashSet<usize> {
    orders_in(pod.sidecar.list_doubts().iter().filter(|row| !is_refusal(row)))
}

fn orders_in<'a>(rows: impl Iterator<Item = &'a Value>) -> HashSet<usize> {
    rows.map(|row| row["reference"].as_str().unwrap().parse().unwrap()).collect()
}

fn numbers_where(ledger: &Ledger, applies: impl Fn(usize, &Order) -> bool) -> Vec<usize> {
    let orders = ledger.orders();
    (0..orders.len()).filter(|&number| applies(number, &orders[number])).collect()
}

/// Reports how many orders have this fault, if any do, with the history of the first and the last.
fn report_orders(ledger: &Ledger, fault: &str, has_fault: impl Fn(usize, &Order) -> bool) {
    let numbers = numbers_where(ledger, has_fault);
    let (Some(&first), Some(&last)) = (numbers.first(), numbers.last()) else { return };
    let orders = ledger.orders();
    ledger.report(format!(
        "{} orders {fault}\n  the first is {first}, {}\n  the last is {last}, {}",
        numbers.len(),
        orders[first],
        orders[last],
    ));
}

/// How much the week exercised. Refusing everything would keep the first promise, and so would repeating nothing.
#[derive(Debug)]
pub struct Counts {
    approved: usize,
    in_doubt: usize,
    /// This many calls got `duplicate` from another pod than the one that had sent their order.
    duplicates_across_pods: usize,
    /// This has the number of calls that got each of breakerd's errors.
    errors: BTreeMap<String, usize>,
}

impl Counts {
    pub fn of(ledger: &Ledger) -> Self {
        let mut counts = Self { approved: 0, in_doubt: 0, duplicates_across_pods: 0, errors: BTreeMap::new() };
        for order in ledger.orders().iter() {
            counts.in_doubt += usize::from(order.is_in_doubt());
            let sender = order.calls.iter().find(|call| call.bookings > 0).map(|call| call.pod);
            for call in &order.calls {
                counts.approved += usize::from(call.ending == Ending::Relayed(200));
                if let Ending::Error(code) = &call.ending {
                    *counts.errors.entry(code.clone()).or_default() += 1;
                    let is_across_pods = sender.is_some_and(|sender| sender != call.pod);
                    counts.duplicates_across_pods += usize::from(code == "duplicate" && is_across_pods);
                }
            }
        }
        counts
    }

    /// The least counts are about a third of the usual ones, so that a busy machine still reaches them.
    pub fn assert_enough(&self, rounds: usize) {
        let is_enough = self.approved >= 1000 * rounds
            && self.in_doubt >= 60 * rounds
            && self.duplicates_across_pods >= 1000 * rounds;
        assert!(is_enough, "the week proves too little: {self:?}");
    }
}
