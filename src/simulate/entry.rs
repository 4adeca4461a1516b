//! One charge, decline or refund in the ledger.

use std::sync::Arc;

use serde::Serialize;

use super::dialect::Dialect;

#[derive(Debug, Serialize)]
pub struct Entry {
    pub kind: Kind,
    pub id: Box<str>,
    pub amount: u64,
    pub currency: Box<str>,
    pub status: Status,
    pub order_id: Option<Box<str>>,
    pub idempotency_key: Option<Arc<str>>,
    /// For a refund, this is the id of the charge that it refunds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub charge: Option<Box<str>>,
    pub created: i64,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub late: bool,
    #[serde(skip)]
    pub description: Option<Box<str>>,
    /// This is the API through which the entry was booked.
    #[serde(skip)]
    pub dialect: Dialect,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Charge,
    Refund,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Succeeded,
    /// The card was declined.
    Failed,
}
