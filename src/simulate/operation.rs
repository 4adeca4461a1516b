//! Turns a request's parameters into a checked operation, which holds no card number.

use super::params::Params;
use super::refusal::Refusal;

const DECLINED_TOKEN: &str = "tok_chargeDeclined";
const DECLINED_NUMBER: &str = "4000000000000002";

pub enum Operation {
    Charge(Payment),
    /// A refund with no amount returns all that is left of the charge.
    Refund {
        charge: Box<str>,
        amount: Option<u64>,
    },
    LookUp {
        charge: String,
    },
    /// A bad request suffers the faults as a good one does, because a gateway that is down checks nothing.
    Refuse(Refusal),
}

pub struct Payment {
    pub amount: u64,
    pub currency: Box<str>,
    pub declined: bool,
    pub description: Option<Box<str>>,
    pub order_id: Option<Box<str>>,
}

impl Operation {
    pub fn charge(params: &Params) -> Result<Self, Refusal> {
        let amount = params.amount()?.ok_or_else(|| required("amount"))?;
        let currency = params.get("currency").unwrap_or("usd");
        if currency.len() != 3 || !currency.bytes().all(|letter| letter.is_ascii_alphabetic()) {
            return Err(Refusal::param("currency", "parameter_invalid", "must be a three-letter code, such as usd"));
        }
        let mut cards = ["source", "card", "source[number]", "card[number]"].iter().filter_map(|name| params.get(name));
        Ok(Self::Charge(Payment {
            amount,
            currency: currency.to_ascii_lowercase().into(),
            declined: cards.any(|card| card == DECLINED_TOKEN || card.replace([' ', '-'], "") == DECLINED_NUMBER),
            description: params.text("description")?,
            order_id: params.text("order_id")?.or(params.text("metadata[order_id]")?),
        }))
    }

    pub fn refund(params: &Params) -> Result<Self, Refusal> {
        let charge = params.text("charge")?.ok_or_else(|| required("charge"))?;
        Ok(Self::Refund { charge, amount: params.amount()? })
    }
}

fn required(name: &'static str) -> Refusal {
    Refusal::param(name, "parameter_missing", "is required")
}
