//! The two faults that make an empty search misleading: an index that lags, and a charge that commits late.

use serde_json::json;

use super::{KEY, PAYMENT, Simulator, assert_refused, id};
use crate::support::wait_until;

fn times_found(simulator: &Simulator, order: &str) -> usize {
    simulator.find(&format!("/v1/charges?order_id={order}"))["data"].as_array().unwrap().len()
}

#[test]
fn a_lagging_search_misses_a_charge_even_after_the_repair() {
    let simulator = Simulator::with_faults(json!({"search_lag": "1h"}));
    let hidden = id(&simulator.charge(&[], "amount=5&order_id=slow"));
    simulator.set_faults(json!({"search_lag": "200ms"}));
    simulator.charge(&[], "amount=5&order_id=quick");
    simulator.set_faults(json!({}));

    wait_until("the index", || times_found(&simulator, "quick") == 1);
    assert_eq!(times_found(&simulator, "slow"), 0);
    assert_eq!(simulator.find(&format!("/v1/charges/{hidden}"))["status"], "succeeded");
    assert_eq!(simulator.charges(), 2);
}

#[test]
fn a_late_commit_holds_its_key_and_is_nowhere_to_be_found_meanwhile() {
    let simulator = Simulator::with_faults(json!({"errors": 1, "late_commit": "1h"}));
    let payment = "amount=5&order_id=A-17";
    assert_refused(&simulator.charge(KEY, payment), 500, "simulated_fault");
    simulator.set_faults(json!({"late_commit": "1h"}));

    assert_refused(&simulator.charge(KEY, payment), 409, "idempotency_key_in_use");
    assert_eq!((times_found(&simulator, "A-17"), simulator.charges()), (0, 0));
    assert_eq!(simulator.charge(&[], payment).status(), 200, "a call that no fault strikes is booked at once");
    let ledger = simulator.ledger();
    assert_eq!(json!([ledger["calls"]["uncommitted"], ledger["entries"][0]["late"]]), json!([1, null]));
}

#[test]
fn a_call_that_failed_in_any_way_is_booked_late_and_its_key_then_finds_it() {
    type Suffer = fn(&Simulator);
    let leave: Suffer = |simulator| drop(simulator.begin_charge());
    let strikes: [(_, Suffer); 4] = [
        (json!({"errors": 1}), |simulator| assert_eq!(simulator.charge(KEY, PAYMENT).status(), 500)),
        (json!({"resets": 1}), Simulator::charge_and_be_reset),
        (json!({"hang": 1}), leave),
        (json!({"latency": "1h"}), leave),
    ];
    for (mut faults, suffer) in strikes {
        faults["late_commit"] = json!("100ms");
        let simulator = Simulator::with_faults(faults.clone());
        suffer(&simulator);
        simulator.set_faults(json!({}));

        wait_until("the late commit", || simulator.charges() == 1);
        assert_eq!(simulator.charge(KEY, PAYMENT).header("idempotent-replayed"), Some("true"), "{faults}");
        let ledger = simulator.ledger();
        assert_eq!(json!([ledger["calls"]["uncommitted"], ledger["entries"][0]["late"]]), json!([0, true]), "{faults}");
    }
}
