//! Writes a query for the gateway's search, which has Stripe's shape, and reads its results.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::order::{Order, Verdict};

#[derive(Deserialize)]
struct Page {
    data: Vec<Charge>,
    has_more: bool,
}

#[derive(Deserialize)]
pub struct Charge {
    pub id: String,
    amount: u64,
    currency: String,
    status: Status,
    metadata: HashMap<String, String>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Status {
    Succeeded,
    Failed,
    #[serde(other)]
    Pending,
}

impl Charge {
    pub fn succeeded(&self) -> bool {
        self.status == Status::Succeeded
    }

    /// Returns as much of the order as the charge shows.
    pub fn order(&self, order_id: &str) -> Order {
        Order { order_id: order_id.into(), amount_cents: self.amount, currency: self.currency.clone(), source: None }
    }

    pub fn verdict_on(&self, order: &Order) -> Verdict {
        if self.amount != order.amount_cents || !self.currency.eq_ignore_ascii_case(&order.currency) {
            Verdict::Rejected { reason: "id_used_for_another_amount".into() }
        } else if self.succeeded() {
            Verdict::Approved { charge: Some(self.id.clone()) }
        } else {
            Verdict::Declined { reason: "card_declined".into() }
        }
    }
}

pub fn query(order_id: &str) -> String {
    format!(r#"metadata["order_id"]:"{}""#, order_id.replace('\\', r"\\").replace('"', r#"\""#))
}

/// Returns the order's charge from a page of results. It is an error if the page doesn't decide the order.
///
/// An order has one try, because its id is its key. So a decline can't be an earlier try's.
pub fn only_charge(page: &[u8], order_id: &str) -> Result<Option<Charge>> {
    let Page { mut data, has_more } = serde_json::from_slice(page)?;
    ensure!(!has_more, "the search has more results than one page holds");
    // A search may ignore case, or match a longer id.
    data.retain(|charge| charge.metadata.get("order_id").is_some_and(|id| id == order_id));
    ensure!(data.len() <= 1, "the search found {} charges", data.len());
    ensure!(data.iter().all(|charge| charge.status != Status::Pending), "the charge is pending");
    Ok(data.pop())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn found(charges: &[(&str, &str)], has_more: bool) -> Result<Option<bool>> {
        let charge = |&(order_id, status)| json!({"id": "ch_1", "amount": 1, "currency": "usd", "status": status, "metadata": {"order_id": order_id}});
        let page = json!({"data": charges.iter().map(charge).collect::<Vec<_>>(), "has_more": has_more});
        Ok(only_charge(page.to_string().as_bytes(), "A")?.map(|charge| charge.succeeded()))
    }

    #[test]
    fn only_one_finished_charge_with_the_very_id_decides_an_order() -> Result<()> {
        assert_eq!(found(&[("a", "succeeded"), ("A", "failed")], false)?, Some(false));
        assert_eq!(found(&[("A 2", "succeeded")], false)?, None);
        assert!(found(&[("A", "succeeded"), ("A", "failed")], false).is_err());
        assert!(found(&[("A", "pending")], false).is_err());
        assert!(found(&[], true).is_err());
        Ok(())
    }
}
