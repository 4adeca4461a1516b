//! Turns a request's parameters into a checked operation, which holds no card number.

use super::dialect::Dialect;
use super::params::Params;
use super::refusal::Refusal;
use super::search::Search;

const CARD_PARAMS: [&str; 6] = ["source", "card", "source[number]", "card[number]", "payment_method", "token"];
const DECLINED_CARDS: [&str; 4] =
    ["tok_chargeDeclined", "pm_card_chargeDeclined", "pm_card_visa_chargeDeclined", "4000000000000002"];

pub enum Operation {
    Write(Write),
    LookUp {
        dialect: Dialect,
        id: String,
    },
    Search(Search),
    /// A bad request suffers the faults as a good one does, because a gateway that is down checks nothing.
    Refuse(Refusal),
}

pub enum Write {
    Charge(Payment),
    /// A refund with no amount returns all that is left of the charge.
    Refund {
        dialect: Dialect,
        id: Box<str>,
        amount: Option<u64>,
    },
}

#[derive(Default)]
pub struct Payment {
    pub dialect: Dialect,
    pub amount: u64,
    pub currency: Box<str>,
    pub declined: bool,
    pub description: Option<Box<str>>,
    pub order_id: Option<Box<str>>,
}

impl Write {
    pub fn charge(dialect: Dialect, params: &Params) -> Result<Self, Refusal> {
        let (amount, currency, order_id) = if dialect == Dialect::MercadoPago {
            (params.decimal_amount("transaction_amount")?, "brl", params.text("external_reference")?)
        } else {
            let amount = params.amount()?.ok_or_else(|| Refusal::required("amount"))?;
            let order_id = params.text("order_id")?.or(params.text("metadata[order_id]")?);
            (amount, params.get("currency").unwrap_or("usd"), order_id)
        };
        if currency.len() != 3 || !currency.bytes().all(|letter| letter.is_ascii_alphabetic()) {
            return Err(Refusal::param("currency", "parameter_invalid", "must be a three-letter code, such as usd"));
        }
        if dialect == Dialect::Intents && !params.get("confirm").is_some_and(|text| text.eq_ignore_ascii_case("true")) {
            let rule = "must be true, because the simulator creates and confirms an intent in one call";
            return Err(Refusal::param("confirm", "parameter_invalid", rule));
        }
        let mut cards = CARD_PARAMS.iter().filter_map(|name| params.get(name));
        Ok(Self::Charge(Payment {
            dialect,
            amount,
            currency: currency.to_ascii_lowercase().into(),
            declined: cards.any(|card| DECLINED_CARDS.contains(&&*card.replace([' ', '-'], ""))),
            description: params.text("description")?,
            order_id,
        }))
    }

    pub fn refund(params: &Params) -> Result<Self, Refusal> {
        let (dialect, id) = match params.text("payment_intent")? {
            Some(intent) => (Dialect::Intents, intent),
            None => (Dialect::Charges, params.required("charge")?),
        };
        Ok(Self::Refund { dialect, id, amount: params.amount()? })
    }
}
