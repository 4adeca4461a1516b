//! Metadata as a call's key, reference and tenant.

use serde_json::json;

use super::*;

const FIELDS: &str = "[routes.gateway]\nidempotency_key = { header = 'Payment-Id' }\n\
                      reference = { header = 'order' }\ntenant = { header = 'shop' }\n";

#[test]
fn a_doubt_has_the_calls_names_until_a_repeat_of_its_key_succeeds() {
    let (gateway, sidecar, caller) = start(&format!("key_lifetime = '24h'\n{NEVER_OPENS}{FIELDS}"));
    let metadata = ["payment-id: abc", "order: o-1", "shop: s-1"];
    unary(&caller, &gateway, PAY, &metadata, 13);
    for entry in [doubts(&sidecar, 1).remove(0), access_log(&sidecar, 1).remove(0)] {
        let names = json!([entry["key_hash"], entry["reference"], entry["tenant"]]);
        assert_eq!(names, json!(["ba7816bf8f01cfea", "o-1", "s-1"]));
    }
    // These come in an HTTP 200 too, and say nothing of the first call.
    for (index, code) in [16, 5, 3].into_iter().enumerate() {
        unary(&caller, &gateway, PAY, &metadata, code);
        access_log(&sidecar, index + 2);
    }
    unary(&caller, &gateway, PAY, &["payment-id: other"], 14);
    doubts(&sidecar, 2);
    unary(&caller, &gateway, PAY, &metadata, 0);
    assert_eq!(doubts(&sidecar, 1)[0]["reference"], json!(null));
}

#[test]
fn the_refusal_of_a_key_that_was_sent_is_not_unavailable() {
    let (gateway, sidecar, caller) = start("");
    unary(&caller, &gateway, PAY, &["idempotency-key: k"], 0);
    assert_eq!(sidecar.control("gateway/force-open", &[]).status(), 200);
    assert_grpc_error(&begin(&caller, PAY, &["idempotency-key: k"]), "sent_before");
    assert_grpc_error(&begin(&caller, PAY, &["idempotency-key: new"]), "circuit_open");
}

#[test]
fn a_repeat_is_refused_unless_the_first_call_was_turned_away() {
    let (gateway, sidecar, caller) = start(&format!("{FIELDS}repeats = 'refuse'"));
    assert_grpc_error(&begin(&caller, PAY, &[]), "bad_request");
    for (index, code) in [16, 7, 0].into_iter().enumerate() {
        let call = begin(&caller, PAY, &["payment-id: a"]);
        answer_trailers_only(&gateway.next_whole(), code);
        assert_eq!(status(&call.whole()), Some(code));
        access_log(&sidecar, index + 2);
    }
    assert_grpc_error(&begin(&caller, PAY, &["payment-id: a"]), "duplicate");

    // Neither a quota's refusal nor a status after a message shows that nothing was done.
    let call = begin(&caller, PAY, &["payment-id: exhausted"]);
    answer_trailers_only(&gateway.next_whole(), 8);
    call.whole();
    unary(&caller, &gateway, PAY, &["payment-id: answered"], 16);
    for key in ["payment-id: exhausted", "payment-id: answered"] {
        assert_grpc_error(&begin(&caller, PAY, &[key]), "duplicate");
    }

    let _under_way = (open(&caller, PAY, &["payment-id: b"]), gateway.next());
    assert_grpc_error(&begin(&caller, PAY, &["payment-id: b"]), "duplicate");
    assert_eq!(gateway.heads().len(), 6);
}

#[test]
fn one_tenants_failures_open_only_its_own_circuit() {
    let (gateway, sidecar, caller) =
        start(&format!("{FIELDS}breaker = {{ consecutive_failures = 3, cooldown = '10m' }}"));
    unary(&caller, &gateway, PAY, &["shop: good"], 0);
    (0..3).for_each(|_| unary(&caller, &gateway, PAY, &["shop: bad"], 13));
    sidecar.wait_for_metric("breakerd_tenants_open{route=\"gateway\"}", 1);
    assert_grpc_error(&begin(&caller, PAY, &["shop: bad"]), "circuit_open");
    unary(&caller, &gateway, PAY, &["shop: good"], 0);
}

#[test]
fn a_field_in_the_body_does_not_hold_a_stream_back() {
    let (gateway, _sidecar, caller) = start("[defaults]\nreference = { json = '/order' }");
    finish(flowing(&caller, &gateway, PAY));
}
