//! Payment intents, Mercado Pago's payments, and each API's search by reference.

use serde_json::{Value, json};

use super::{Simulator, assert_refused, id};
use crate::support::assert_mentions;

const INTENT: &str = "amount=1200&currency=usd&confirm=true&metadata[order_id]=A-17";
const QUERY: &str = "query=metadata%5B%27order_id%27%5D%3A%27A-17%27";
const MERCADO_PAGO_KEY: &[&str] = &["X-Idempotency-Key: order-17"];

fn mercado_pago_payment(token: &str) -> String {
    json!({"transaction_amount": 19.99, "external_reference": "A-17", "token": token}).to_string()
}

fn each(objects: &Value, field: &str) -> Value {
    objects.as_array().unwrap().iter().map(|object| object[field].clone()).collect()
}

#[test]
fn an_intent_is_found_as_paid_or_as_declined_and_has_a_charge() {
    let simulator = Simulator::start();
    let create =
        |card: &str| simulator.call("POST /v1/payment_intents", &[], &format!("{INTENT}&payment_method={card}"));
    let declined = create("pm_card_chargeDeclined");
    assert_refused(&declined, 402, "card_declined");
    let paid = create("pm_card_visa");

    let found = simulator.find(&format!("/v1/payment_intents/search?{QUERY}"));
    assert_eq!(found["object"], "search_result");
    assert_eq!(found["data"], json!([declined.json()["error"]["payment_intent"], paid.json()]));
    assert_eq!(each(&found["data"], "status"), json!(["requires_payment_method", "succeeded"]));
    assert_eq!(found["data"][0]["last_payment_error"]["code"], "card_declined");
    assert_eq!(simulator.find(&format!("/v1/payment_intents/{}", id(&paid))), paid.json());

    let refund = simulator.call("POST /v1/refunds", &[], &format!("payment_intent={}&amount=200", id(&paid))).json();
    assert_eq!(refund["charge"], paid.json()["latest_charge"]);
    let charge = simulator.find(&format!("/v1/charges/{}", refund["charge"].as_str().unwrap()));
    assert_eq!(json!([charge["payment_intent"], charge["amount_refunded"]]), json!([id(&paid), 200]));
    assert_mentions(simulator.call("POST /v1/payment_intents", &[], "amount=5").text(), &["confirm must be true"]);
}

#[test]
fn a_mercado_pago_payment_is_found_as_approved_or_as_rejected() {
    let simulator = Simulator::start();
    let rejected = simulator.call("POST /v1/payments", &[], &mercado_pago_payment("tok_chargeDeclined"));
    let pay = || simulator.call("POST /v1/payments", MERCADO_PAGO_KEY, &mercado_pago_payment("tok_visa"));
    let approved = pay();
    assert_eq!([rejected.status(), approved.status()], [201, 201]);
    assert_eq!(pay().text(), approved.text());

    let found = simulator.find("/v1/payments/search?external_reference=A-17");
    assert_eq!(
        found,
        json!({"paging": {"total": 2, "limit": 30, "offset": 0}, "results": [rejected.json(), approved.json()]})
    );
    assert_eq!(each(&found["results"], "status"), json!(["rejected", "approved"]));
    assert_eq!(simulator.find(&format!("/v1/payments/{}", approved.json()["id"]))["transaction_amount"], 19.99);
    assert_eq!(simulator.ledger()["totals"]["charged"], json!({"brl": 1999}));
}

#[test]
fn mercado_pago_has_errors_of_its_own_shape() {
    let simulator = Simulator::with_faults(json!({"errors": 1, "late_commit": "1h"}));
    let refusal = |body: &str| {
        let answer = simulator.call("POST /v1/payments", MERCADO_PAGO_KEY, body);
        assert_eq!(answer.header("content-type"), Some("application/json"));
        json!([answer.status(), answer.json()["status"], answer.json()["error"]])
    };
    assert_eq!(refusal(&mercado_pago_payment("tok_visa")), json!([500, 500, "simulated_fault"]));
    simulator.set_faults(json!({}));
    assert_eq!(refusal(&mercado_pago_payment("tok_visa")), json!([423, 423, "idempotency_key_in_use"]));
    for amount in ["0", "-1", "NaN", "1e9", "ten"] {
        assert_eq!(refusal(&format!("transaction_amount={amount}")), json!([400, 400, "parameter_invalid"]));
    }
}

#[test]
fn each_search_finds_the_payments_of_its_own_api_and_no_refund() {
    let simulator = Simulator::start();
    let charge = id(&simulator.charge(&[], "amount=1&order_id=A-17"));
    simulator.call("POST /v1/refunds", &[], &format!("charge={charge}"));
    simulator.charge(&[], "amount=2&order_id=a-17");
    simulator.charge(&[], "amount=3&order_id=A-170");
    simulator.charge(&[], "amount=4&order_id=A-17&source=tok_chargeDeclined");
    simulator.call("POST /v1/payment_intents", &[], INTENT);
    simulator.call("POST /v1/payments", &[], &mercado_pago_payment("tok_visa"));

    let amounts = |target: &str| each(&simulator.find(target)["data"], "amount");
    assert_eq!(amounts("/v1/charges?order_id=A-17"), json!([1, 4, 1200, 1999]));
    assert_eq!(amounts(&format!("/v1/charges/search?{QUERY}")), json!([1, 2, 4, 1200]));
    assert_eq!(amounts(&format!("/v1/payment_intents/search?{QUERY}")), json!([1200]));
    assert_eq!(amounts("/v1/charges?order_id=A-1"), json!([]));
    assert_eq!(simulator.find("/v1/charges?order_id=A-17")["data"][1]["status"], "failed");
    assert_eq!(simulator.find("/v1/payments/search?external_reference=A-17")["paging"]["total"], 1);
    assert_eq!(simulator.find("/v1/payments/search?external_reference=a-17")["results"], json!([]));

    let first = simulator.find(&format!("/v1/charges/search?{QUERY}&limit=3"));
    let next = format!("/v1/charges/search?{QUERY}&limit=3&page={}", first["next_page"].as_str().unwrap());
    assert_eq!([each(&first["data"], "amount"), amounts(&next)], [json!([1, 2, 4]), json!([1200])]);
    assert_eq!([&first["has_more"], &simulator.find(&next)["has_more"]], [true, false]);
}

#[test]
fn a_search_fails_in_an_outage_and_when_it_is_malformed() {
    let simulator = Simulator::start();
    let get = |target: &str| simulator.call(&format!("GET {target}"), &[], "");
    for (target, cause) in [
        ("/v1/charges", "order_id is required"),
        ("/v1/charges?order_id=A-17&limit=101", "limit must be"),
        ("/v1/charges?order_id=A-17&offset=-1", "offset must be"),
        ("/v1/payment_intents/search?query=status:'succeeded'", "query must be metadata['order_id']"),
        ("/v1/payments/search", "external_reference is required"),
    ] {
        assert_eq!(get(target).status(), 400, "{target}");
        assert_mentions(get(target).text(), &[cause]);
    }
    simulator.set_faults(json!({"errors": 1, "status": 503}));
    let intents = format!("/v1/payment_intents/search?{QUERY}");
    for target in ["/v1/charges?order_id=A-17", &intents, "/v1/payments/search?external_reference=A-17"] {
        assert_eq!(get(target).status(), 503, "{target}");
    }
}
