//! Keys that are in a body or a path are remembered, and only a repeat of the same payment resolves a doubt.

use serde_json::{Value, json};

use super::{GATEWAYS, doubts, init, start};
use crate::support::*;

#[test]
fn a_pix_doubt_is_resolved_only_by_the_same_payment() {
    let (gateway, sidecar) = start("pix", NEVER_OPENS);
    let call = |start| sidecar.call(request(start, &[], "{}")).status();
    gateway.in_turn([Reply::status(500), Reply::status(500), Reply::status(500)]);
    assert_eq!(["PUT /v2/cob/T1", "PUT /v2/cob/T2", "PUT /v2/pix/E1/devolucao/1"].map(call), [500; 3]);
    assert_eq!(sidecar.control("pix_charge/force-open", &[]).status(), 200);
    assert_error(&sidecar.call(request("PUT /v2/cob/T1", &[], "{}")), "sent_before", Some("pix_charge"));
    assert_eq!(sidecar.control("pix_charge/reset", &[]).status(), 200);

    assert_eq!(["PATCH /v2/cob/T2", "PUT /v2/pix/E2/devolucao/1", "PUT /v2/cob/T1"].map(call), [200; 3]);
    let references = || doubts(&sidecar).into_iter().map(|mut doubt| doubt["reference"].take()).collect::<Vec<_>>();
    wait_until("T1 alone to be resolved", || references() == ["T2", "E1"]);
}

/// The JSON bodies are those that Braintree's SDK for Node sends.
#[test]
fn a_lost_write_is_known_by_its_key_when_it_is_repeated() {
    let sale = r#"{"transaction":{"amount":"1.00","order_id":"A-1","api_request_key":"KEY","type":"sale"}}"#;
    let refund = r#"{"transaction":{"amount":"1.00","api_request_key":"KEY"}}"#;
    let xml = |name| format!("<transaction><{name}>KEY</{name}></transaction>");
    let calls = [
        ("braintree_payment", "POST /merchants/m/transactions", sale),
        ("braintree_payment", "POST /merchants/m/transactions", &xml("apiRequestKey")),
        ("braintree_modify", "POST /merchants/m/transactions/t1/refund", refund),
        ("braintree_modify", "POST /merchants/m/transactions/t1/refund", &xml("api-request-key")),
        ("braintree_modify", "PUT /merchants/m/transactions/t1/void", &xml("api_request_key")),
        ("paypal_payout", "POST /v1/payments/payouts", r#"{"sender_batch_header": {"sender_batch_id": "KEY"}}"#),
        ("pix_due_charge", "PUT /v2/cobv/KEY", "{}"),
        ("pix_recurring_charge", "PUT /v2/cobr/KEY", "{}"),
        ("pix_refund", "PUT /v2/pix/E1/devolucao/KEY", "{}"),
        ("pix_split_refund", "PUT /v2/gn/split/pix/E1/devolucao/KEY", "{}"),
        ("pix_send", "PUT /v2/gn/pix/KEY/qrcode", "{}"),
    ];
    for (route, line, body) in calls {
        let (gateway, sidecar) = start(route.split('_').next().unwrap(), "");
        let call = |key| sidecar.call(request(&line.replace("KEY", key), &[], body.replace("KEY", key)));
        gateway.once(Reply::default().reset());
        assert_error(&call("first"), "connection_lost", Some(route));
        assert_eq!(sidecar.control(&format!("{route}/force-open"), &[]).status(), 200);
        assert_eq!(call("first").header("breakerd-delivery"), Some("unknown"), "{line} {body}");
        assert_eq!(call("second").header("breakerd-delivery"), Some("not_sent"), "{line} {body}");
    }
}

#[test]
fn each_gateway_has_the_key_lifetime_that_it_documents() {
    let lifetime = |name| toml::from_str::<Value>(&init(&[name])).unwrap()["upstreams"][name]["key_lifetime"].take();
    assert_eq!(json!(GATEWAYS.map(lifetime)), json!(["24h", "7d", "30d", null, "6h", "30d", null]));
}
