//! What a gRPC status counts as, and where it shows.

use serde_json::json;

use super::*;

#[test]
fn each_status_counts_as_its_kind_in_trailers_or_alone() {
    let (gateway, sidecar, caller) = start(NEVER_OPENS);
    let mut expected = [0; 4];
    for code in 0..=16 {
        unary(&caller, &gateway, PAY, &[], code);
        let call = begin(&caller, PAY, &[]);
        answer_trailers_only(&gateway.next_whole(), code);
        assert_eq!(status(&call.whole()), Some(code));
        expected[match code {
            2 | 4 | 13 | 14 | 15 => 1,
            8 => 2,
            _ => 0,
        }] += 2;
        wait_for_counts(&sidecar, "gateway", expected);
        sidecar.wait_for_metric(&format!("breakerd_grpc_answers_total{{route=\"gateway\",grpc_status=\"{code}\"}}"), 2);
    }
    let key_in_use = doubts(&sidecar, 18).iter().filter(|doubt| doubt["cause"] != "failure").count();
    assert_eq!(key_in_use, 4, "ALREADY_EXISTS and ABORTED");
    assert_eq!(gateway.heads().len(), 34, "no write is tried again");
}

#[test]
fn failure_grpc_statuses_takes_the_place_of_the_default() {
    let (gateway, sidecar, caller) = start("[defaults.breaker]\nfailure_grpc_statuses = [7, 'RESOURCE_EXHAUSTED']");
    for (code, expected) in [(14, [1, 0, 0, 0]), (7, [1, 1, 0, 0]), (8, [1, 2, 0, 0])] {
        unary(&caller, &gateway, PAY, &[], code);
        wait_for_counts(&sidecar, "gateway", expected);
    }
}

#[test]
fn failures_open_the_circuit_of_their_own_method_only() {
    let routes = "[routes.pay]\npath = '/pay.Ledger/Pay'\n[routes.ledger]\npath = '/pay.Ledger'";
    let (gateway, sidecar, caller) = start(&[OPENS_AT_ONCE, routes].concat());
    unary(&caller, &gateway, PAY, &[], 14);
    assert_eq!(sidecar.wait_for_changes("pay", 1)[0]["to"], "open");
    assert_grpc_error(&begin(&caller, PAY, &[]), "circuit_open");
    unary(&caller, &gateway, "/pay.Ledger/PayOut", &[], 0);
    wait_for_counts(&sidecar, "ledger", [1, 0, 0, 0]);
}

#[test]
fn a_stream_counts_by_its_last_status_however_much_came_first() {
    let (gateway, sidecar, caller) = start("");
    let (call, served) = flowing(&caller, &gateway, PAY);
    end(&served, 13);
    assert_eq!(status(&call.whole()), Some(13));
    wait_for_counts(&sidecar, "gateway", [0, 1, 0, 0]);
    assert_eq!(doubts(&sidecar, 1)[0]["cause"], "failure");
}

#[test]
fn an_answer_with_no_status_or_a_strange_one_is_a_failure() {
    let (gateway, sidecar, caller) = start(NEVER_OPENS);
    let endings: [fn(&Stream); 4] = [
        |served| assert!(served.finish("")),
        |served| served.trailers(&["other: trailer"]),
        |served| served.trailers(&["grpc-status: 99"]),
        |served| served.trailers(&["grpc-status: fine"]),
    ];
    for end in endings {
        let (call, served) = flowing(&caller, &gateway, PAY);
        end(&served);
        assert_ne!(trailer(&call.rest(), "grpc-status"), Some("0"));
    }
    wait_for_counts(&sidecar, "gateway", [0, 4, 0, 0]);
    doubts(&sidecar, 4);
    assert!(!sidecar.admin("/metrics").text().contains("grpc_status=\"99\""));
}

#[test]
fn a_plain_5xx_from_a_balancer_is_a_failure() {
    let (gateway, sidecar, caller) = start("");
    let call = begin(&caller, PAY, &[]);
    gateway.next_whole().answer(503, &["content-type: text/html"], "<h1>no healthy upstream</h1>");
    call.whole();
    wait_for_counts(&sidecar, "gateway", [0, 1, 0, 0]);
    doubts(&sidecar, 1);
}

#[test]
fn a_probe_counts_once_its_first_message_is_delivered() {
    let (gateway, sidecar, caller) =
        start("[defaults.breaker]\nconsecutive_failures = 1\ncooldown = '50ms'\nsuccesses_to_close = 1");
    unary(&caller, &gateway, PAY, &[], 14);
    wait_until("the cooldown to end", || sidecar.route("gateway")["state"] == "half_open");
    let (probe, served) = (begin(&caller, PAY, &[]), gateway.next_whole());
    respond(&served);
    probe.head();
    assert_eq!(sidecar.route("gateway")["state"], "half_open");
    pass(&served, &probe, "first");
    wait_until("the circuit to close", || sidecar.route("gateway")["state"] == "closed");
    unary(&caller, &gateway, PAY, &[], 0);
}

#[test]
fn the_access_log_has_the_status_and_never_the_message() {
    let (gateway, sidecar, caller) = start("");
    let (call, served) = (begin(&caller, PAY, &[]), gateway.next_whole());
    respond(&served);
    served.trailers(&["grpc-status: 13", "grpc-message: card%204242"]);
    call.whole();
    wait_for_counts(&sidecar, "gateway", [0, 1, 0, 0]);
    assert_eq!(sidecar.control("gateway/force-open", &[]).status(), 200);
    assert_grpc_error(&begin(&caller, PAY, &[]), "circuit_open");
    sidecar.post("/");
    let log = access_log(&sidecar, 3);
    let seen: Vec<_> = log.iter().map(|line| json!([line["grpc_status"], line["outcome"], line["error"]])).collect();
    let blocked = |status| json!([status, "blocked", "circuit_open"]);
    assert_eq!(seen, [json!([13, "failure", null]), blocked(Some(14)), blocked(None)]);
    let end = sidecar.stop();
    assert!(![end.stdout, end.stderr].iter().any(|text| text.contains("card") || text.contains("Ledger")));
}
