//! Each path that moves money has its route and its reference, and is resent only with a key that its gateway honours.

use serde_json::Value;

use super::{doubts, start};
use crate::support::*;

const KEY_HEADERS: [&str; 3] = ["Idempotency-Key", "X-Idempotency-Key", "PayPal-Request-Id"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Read,
    /// A write that is sent again if it has this header, and no other.
    Resent(&'static str),
    SentOnce,
}
use Kind::{Read, Resent, SentOnce};

/// Checks calls that are each given as a request line, its route, its kind, and the reference that its doubt must have.
fn assert_routes(name: &str, body: &str, calls: &[(&str, &str, Kind, Option<&str>)]) {
    let (gateway, sidecar) = start(name, &format!("{NEVER_OPENS}[defaults.retry]\nbackoff = '0s'\nbudget = 1"));
    let routes = sidecar.admin("/internal/circuit-breaker").json()["routes"].take();
    for route in routes.as_object().unwrap().keys() {
        assert!(calls.iter().any(|call| call.1 == route), "{route} is not tested");
    }
    for &(start, route, kind, reference) in calls {
        gateway.once(Reply::new(500, &[&format!("Request-Id: {}", gateway.requests().len())], ""));
        let id = gateway.requests().len().to_string();
        assert_eq!(sidecar.call(request(start, &[], body)).status(), 500);
        if kind != Read {
            let is_this = |doubt: &Value| doubt["upstream_request_id"] == *id;
            let doubt = wait_for(start, || doubts(&sidecar).into_iter().find(is_this));
            assert_eq!((doubt["route"].as_str(), doubt["reference"].as_str()), (Some(route), reference), "{start}");
        } else {
            wait_until(start, || sidecar.counts(route)[1] == 1);
            assert!(doubts(&sidecar).iter().all(|doubt| doubt["route"] != route), "{start}");
        }
        // These come last, because repeats of a write whose key is in its path would share one doubt with it.
        for header in KEY_HEADERS {
            let (before, key) = (gateway.requests().len(), format!("{header}: {start} {header}"));
            gateway.once(Reply::default().reset());
            sidecar.call(request(start, &[&key], body));
            let attempts = if kind == Read || kind == Resent(header) { 2 } else { 1 };
            assert_eq!(gateway.requests().len() - before, attempts, "{start} with {header}");
        }
    }
}

#[test]
fn stripes_routes() {
    let (resent, order) = (Resent("Idempotency-Key"), Some("A-1"));
    let calls = [
        ("POST /v1/payment_intents", "stripe_payment", resent, order),
        ("POST /v1/payment_intents/pi_1/confirm", "stripe_confirm", resent, Some("pi_1")),
        ("POST /v1/payment_intents/pi_1/capture", "stripe_modify", resent, Some("pi_1")),
        ("POST /v1/charges", "stripe_charge", resent, order),
        ("POST /v1/refunds", "stripe_refund", resent, order),
        ("POST /v1/invoices/in_1/pay", "stripe_object", resent, order),
        ("POST /v1/transfers", "stripe", SentOnce, order),
    ];
    assert_routes("stripe", "amount=100&metadata%5Border_id%5D=A-1", &calls);
}

#[test]
fn adyens_routes() {
    let resent = Resent("Idempotency-Key");
    let calls = [
        ("POST /v72/payments", "adyen_payment", resent, Some("A-1")),
        ("POST /v71/payments/details", "adyen_details", resent, None),
        ("POST /v72/payments/P1/refunds", "adyen_modify", resent, Some("P1")),
        ("POST /v72/paymentMethods", "adyen_methods", Read, None),
        ("POST /v72/paymentMethods/balance", "adyen", SentOnce, Some("A-1")),
    ];
    assert_routes("adyen", r#"{"reference": "A-1"}"#, &calls);
}

#[test]
fn braintrees_routes() {
    let calls = [
        ("POST /merchants/m/transactions", "braintree_payment", SentOnce, Some("A-1")),
        ("POST /merchants/m/transactions/t1/refund", "braintree_modify", SentOnce, Some("t1")),
        ("PUT /merchants/m/transactions/t1/void", "braintree_modify", SentOnce, Some("t1")),
        ("POST /merchants/m/transactions/advanced_search_ids", "braintree_search", Read, None),
        ("POST /merchants/m/transactions/advanced_search", "braintree_search_results", Read, None),
        ("POST /merchants/m/client_token", "braintree_client_token", Read, None),
        ("POST /merchants/m/subscriptions", "braintree", SentOnce, None),
    ];
    assert_routes("braintree", "<transaction><order_id>A-1</order_id></transaction>", &calls);
}

#[test]
fn mercado_pagos_routes() {
    let resent = Resent("X-Idempotency-Key");
    let calls = [
        ("POST /v1/payments", "mercadopago_payment", resent, Some("A-1")),
        ("POST /v1/orders", "mercadopago_order", resent, Some("A-1")),
        ("POST /v1/payments/7/refunds", "mercadopago_refund", resent, Some("7")),
        ("POST /v1/orders/O1/process", "mercadopago_order_modify", resent, Some("O1")),
        ("POST /v1/orders/O1/capture", "mercadopago_order_modify", resent, Some("O1")),
        ("POST /v1/orders/O1/refund", "mercadopago_order_modify", resent, Some("O1")),
        ("PUT /v1/payments/7", "mercadopago_modify", SentOnce, Some("7")),
        ("POST /v1/advanced_payments/8/refunds", "mercadopago_modify", SentOnce, Some("8")),
        ("POST /preapproval", "mercadopago", SentOnce, Some("A-1")),
    ];
    assert_routes("mercadopago", r#"{"external_reference": "A-1"}"#, &calls);
}

#[test]
fn paypals_routes() {
    let resent = Resent("PayPal-Request-Id");
    let calls = [
        ("POST /v2/checkout/orders", "paypal_order", resent, Some("A-1")),
        ("POST /v2/checkout/orders/O1/capture", "paypal_payment", resent, Some("O1")),
        ("POST /v2/checkout/orders/O1/authorize", "paypal_authorize", resent, Some("O1")),
        ("POST /v2/payments/authorizations/A1/capture", "paypal_modify", resent, Some("A1")),
        ("POST /v2/payments/captures/C1/refund", "paypal_refund", resent, Some("C1")),
        ("POST /v1/payments/payouts", "paypal_payout", resent, Some("B-1")),
        ("POST /v1/billing/subscriptions/I1/capture", "paypal_subscription", SentOnce, Some("I1")),
        ("POST /v1/oauth2/token", "paypal_token", Read, None),
        ("POST /v2/checkout/orders/O1/confirm-payment-source", "paypal", SentOnce, None),
    ];
    let body = r#"{"purchase_units": [{"invoice_id": "A-1"}], "sender_batch_header": {"sender_batch_id": "B-1"}}"#;
    assert_routes("paypal", body, &calls);
}

#[test]
fn pix_routes_work_at_a_bank_that_asks_for_a_certificate() {
    let calls = [
        ("POST /oauth/token", "pix_token", Read, None),
        ("PUT /v2/cob/T1", "pix_charge", SentOnce, Some("T1")),
        ("PUT /v2/pix/E1/devolucao/1", "pix_refund", SentOnce, Some("E1")),
        ("PUT /v3/gn/pix/S1", "pix_send", SentOnce, Some("S1")),
        ("PUT /v2/cobv/T2", "pix_due_charge", SentOnce, Some("T2")),
        ("PUT /v2/cobr/T3", "pix_recurring_charge", SentOnce, Some("T3")),
        ("POST /v2/cobr/T3/retentativa/2027-01-02", "pix_recurring_charge", SentOnce, Some("T3")),
        ("PUT /v2/gn/split/pix/E2/devolucao/1", "pix_split_refund", SentOnce, Some("E2")),
        ("PUT /v2/gn/pix/S2/qrcode", "pix_send", SentOnce, Some("S2")),
        ("PUT /v2/gn/pix/S3/mesma-titularidade", "pix_send", SentOnce, Some("S3")),
        ("POST /v2/cob", "pix", SentOnce, None),
    ];
    assert_routes("pix", r#"{"valor": "1.00"}"#, &calls);
}

#[test]
fn a_reference_is_read_from_whichever_field_the_request_has() {
    let sale = "POST /merchants/m/transactions";
    let calls = [
        ("stripe", "POST /v1/refunds", "payment_intent=A-1"),
        ("stripe", "POST /v1/refunds", "charge=A-1"),
        ("stripe", "POST /v1/charges/A-1/capture", ""),
        ("stripe", "POST /v1/transfers/A-1/reversals", ""),
        ("stripe", "POST /v1/transfers", "transfer_group=A-1"),
        ("stripe", "POST /v1/credit_notes", "invoice=A-1"),
        ("stripe", "POST /v1/terminal/readers/tmr_1/refund_payment", "payment_intent=A-1"),
        ("adyen", "POST /v72/cancels", r#"{"reference": "C-1", "paymentReference": "A-1"}"#),
        ("adyen", "POST /v72/orders/cancel", r#"{"order": {"pspReference": "A-1"}}"#),
        ("braintree", sale, r#"{"transaction":{"amount":"1.00","order_id":"A-1","type":"sale"}}"#),
        ("braintree", sale, "<transaction><order-id>A-1</order-id></transaction>"),
        ("braintree", sale, "<transaction><orderId>A-1</orderId></transaction>"),
        ("braintree", "POST /merchants/m/subscriptions", "<subscription><id>A-1</id></subscription>"),
        ("paypal", "POST /v2/checkout/orders", r#"{"purchase_units": [{"custom_id": "A-1"}]}"#),
        ("paypal", "POST /v1/billing/subscriptions", r#"{"custom_id": "A-1"}"#),
    ];
    for (name, line, body) in calls {
        let (gateway, sidecar) = start(name, "");
        gateway.once(Reply::status(500));
        sidecar.call(request(line, &[], body));
        assert_eq!(wait_for(line, || doubts(&sidecar).pop())["reference"], "A-1", "{line} {body}");
    }
}

#[test]
fn either_of_stripes_headers_names_the_tenant() {
    for header in ["Stripe-Account: acct_1", "Stripe-Context: acct_1"] {
        let (gateway, sidecar) = start("stripe", "");
        gateway.once(Reply::status(500));
        sidecar.call(charge("/v1/payment_intents", &[header]));
        assert_eq!(wait_for(header, || doubts(&sidecar).pop())["tenant"], "acct_1");
    }
}
