//! The three payment APIs that the simulator speaks, and how each one shows the ledger's entries.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::entry::{Entry, Kind, Status};

/// Mercado Pago's ids are numbers. These have eleven digits, which is too few to be taken for a card number.
const FIRST_NUMERIC_ID: u64 = 10_000_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Dialect {
    /// Stripe's `/v1/charges` and `/v1/refunds`.
    #[default]
    Charges,
    /// Stripe's `/v1/payment_intents`.
    Intents,
    /// Mercado Pago's `/v1/payments`.
    MercadoPago,
}

impl Dialect {
    pub fn key_header(self) -> &'static str {
        if self == Self::MercadoPago { "X-Idempotency-Key" } else { "Idempotency-Key" }
    }

    /// Returns a new id. It holds the entry's position, so fetching it needs no index. A random part tells runs apart.
    pub fn new_id(self, kind: Kind, position: u64) -> Box<str> {
        let prefix = match (self, kind) {
            (Self::MercadoPago, _) => return (FIRST_NUMERIC_ID + position).to_string().into(),
            (_, Kind::Refund) => "re",
            (Self::Charges, Kind::Charge) => "ch",
            (Self::Intents, Kind::Charge) => "pi",
        };
        format!("{prefix}_{:08x}_{position}", fastrand::u32(..)).into()
    }

    pub fn position_in(self, id: &str) -> Option<u64> {
        let number: u64 = id.rsplit('_').next()?.parse().ok()?;
        if self == Self::MercadoPago { number.checked_sub(FIRST_NUMERIC_ID) } else { Some(number) }
    }

    /// Returns whether this API shows the entry. As at Stripe, an intent has a charge, but a charge has no intent.
    pub fn shows(self, entry: &Entry) -> bool {
        entry.dialect == self || (self, entry.dialect) == (Self::Charges, Self::Intents)
    }

    /// Returns the entry's id in this API. An intent's charge has the intent's id with another prefix.
    pub fn id_of(self, entry: &Entry) -> String {
        if self == Self::Charges { entry.id.replacen("pi_", "ch_", 1) } else { entry.id.to_string() }
    }

    /// Returns the entry as one of this API's objects. `refunded` is how many cents of a charge were refunded.
    pub fn object(self, entry: &Entry, refunded: u64) -> Value {
        match self {
            Self::Charges => charge_or_refund(entry, refunded),
            Self::Intents => intent(entry),
            Self::MercadoPago => mercado_pago_payment(entry),
        }
    }
}

/// Returns the response to the call that booked an entry. It is the same each time, so it can be replayed.
pub fn booking_response(entry: &Entry) -> Response {
    let object = entry.dialect.object(entry, 0);
    if entry.dialect == Dialect::MercadoPago {
        return (StatusCode::CREATED, Json(object)).into_response();
    } else if entry.status == Status::Succeeded {
        return Json(object).into_response();
    }
    let mut error = card_error(entry);
    if entry.dialect == Dialect::Intents {
        error["payment_intent"] = object;
    }
    (StatusCode::PAYMENT_REQUIRED, Json(json!({ "error": error }))).into_response()
}

fn charge_or_refund(entry: &Entry, refunded: u64) -> Value {
    let mut object = json!({
        "id": Dialect::Charges.id_of(entry), "object": entry.kind, "amount": entry.amount, "currency": entry.currency,
        "status": entry.status, "created": entry.created, "metadata": metadata(entry),
    });
    match entry.kind {
        Kind::Refund => object["charge"] = json!(entry.charge),
        Kind::Charge => {
            object["description"] = json!(entry.description);
            object["paid"] = json!(entry.status == Status::Succeeded);
            object["failure_code"] = json!((entry.status == Status::Failed).then_some("card_declined"));
            object["payment_intent"] = json!((entry.dialect == Dialect::Intents).then_some(&entry.id));
            object["amount_refunded"] = json!(refunded);
            object["refunded"] = json!(refunded == entry.amount);
        }
    }
    object
}

/// Stripe has no status for a declined intent. It goes back to needing a payment method, and keeps the error.
fn intent(entry: &Entry) -> Value {
    let is_paid = entry.status == Status::Succeeded;
    json!({
        "id": entry.id, "object": "payment_intent", "amount": entry.amount, "currency": entry.currency,
        "status": if is_paid { "succeeded" } else { "requires_payment_method" },
        "amount_received": if is_paid { entry.amount } else { 0 },
        "last_payment_error": (!is_paid).then(|| card_error(entry)),
        "latest_charge": Dialect::Charges.id_of(entry),
        "created": entry.created, "description": entry.description, "metadata": metadata(entry),
    })
}

fn mercado_pago_payment(entry: &Entry) -> Value {
    let (status, detail) = match entry.status {
        Status::Succeeded => ("approved", "accredited"),
        Status::Failed => ("rejected", "cc_rejected_other_reason"),
    };
    json!({
        "id": entry.id.parse::<u64>().ok(), "status": status, "status_detail": detail,
        "transaction_amount": entry.amount as f64 / 100.0, "currency_id": entry.currency.to_uppercase(),
        "external_reference": entry.order_id, "description": entry.description,
        "date_created": jiff::Timestamp::from_second(entry.created).ok(),
    })
}

fn card_error(entry: &Entry) -> Value {
    json!({
        "type": "card_error", "code": "card_declined", "decline_code": "generic_decline",
        "message": "Your card was declined.", "charge": Dialect::Charges.id_of(entry),
    })
}

fn metadata(entry: &Entry) -> Value {
    entry.order_id.as_ref().map_or(json!({}), |order_id| json!({ "order_id": order_id }))
}
