//! An order, and what can become of it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Deserialize, Serialize)]
pub struct Order {
    pub order_id: String,
    pub amount_cents: u64,
    #[serde(default = "dollars")]
    pub currency: String,
    /// The gateway's token for the card.
    pub source: Option<String>,
}

fn dollars() -> String {
    "usd".into()
}

impl Order {
    pub const MAX_BYTES: usize = 64 * 1024;

    pub fn parse(payload: &[u8]) -> Option<Self> {
        let order: Self = serde_json::from_slice(payload).ok()?;
        let id = &order.order_id;
        // An id that a header can't carry unchanged would leave the charge with no key, or with another order's.
        let is_a_key = (1..=255).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic());
        (is_a_key && order.amount_cents > 0 && payload.len() <= Self::MAX_BYTES).then_some(order)
    }

    pub fn made_up(batch: u128, number: u64) -> Self {
        Self {
            order_id: format!("order-{batch}-{number}"),
            amount_cents: 500 + number % 50 * 199,
            currency: dollars(),
            source: Some(if number.is_multiple_of(10) { "tok_chargeDeclined" } else { "tok_visa" }.into()),
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Approved {
        /// A charge that only a person has confirmed has no id.
        charge: Option<String>,
    },
    Declined {
        reason: String,
    },
    /// This try charged nothing, and a later one may work.
    Later {
        reason: String,
        wait: Duration,
    },
    /// This try charged nothing, and no other will until someone fixes the order, the credentials or the configuration.
    Rejected {
        reason: String,
    },
    /// It may have been charged. Only the gateway knows.
    Unknown {
        reason: String,
    },
}
