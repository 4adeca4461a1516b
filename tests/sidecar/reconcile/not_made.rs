//! When `not_made` is believed, and how the service then hears of it.

use super::*;

/// Waits until a doubt's `not_made` has been turned down, and returns whether its question had allowed that answer.
#[track_caller]
fn was_allowed_but_not_believed(rig: &Rig, id: &str) -> bool {
    let row = row_with(&rig.sidecar, id, "/last_check");
    assert_eq!([&row["state"], &row["last_check"]["result"]], ["open", "not_made_too_early"]);
    posts(&rig.handler).iter().find(|post| post["id"] == id).unwrap()["may_be_not_made"] == true
}

#[test]
fn it_frees_the_key_only_after_the_wait_and_is_delivered_until_the_handler_takes_it() {
    let rig = Rig::with_handler("not_made_after = '5s'");
    rig.handler.in_turn([answer("not_made"), answer("not_made"), Reply::status(503)]);
    let id = rig.doubt("/refuse", "a");
    assert!(!was_allowed_but_not_believed(&rig, &id));
    assert_eq!(rig.pay("/refuse", "a"), "duplicate");

    wait_until("a delivery to fail", || rig.row(&id)["last_check"]["result"] == "failed");
    assert_eq!(posts(&rig.handler)[1]["may_be_not_made"], true);
    assert_eq!(rig.row(&id)["awaits_delivery"], true);
    let rig = rig.restart(Signal::INT);
    wait_until("the delivery", || rig.row(&id)["last_check"]["result"] == "delivered");
    assert_eq!(deliveries(&rig.handler), ["a not_made"; 2]);
    assert_eq!([rig.pay("/refuse", "a"), rig.pay("/refuse", "a")], ["200", "duplicate"]);
    assert_eq!(rig.row(&id)["awaits_delivery"], Value::Null);
}

#[test]
fn it_is_never_believed_once_the_gateway_has_answered_the_key_with_a_2xx() {
    let rig = Rig::with_handler("not_made_after = '1ms'");
    rig.handler.always(answer("not_made"));
    // With no key_lifetime, a fresh 200 resolves nothing.
    let repeated = rig.doubt("/relay", "repeated");
    assert_eq!(rig.pay("/relay", "repeated"), "200");
    rig.gateway.once(Reply::head(200, &["Content-Length: 9"]).cut());
    assert_eq!(rig.pay("/refuse", "cut off"), "connection_lost");
    let cut_off = rig.sidecar.list_doubts()[1]["id"].as_str().unwrap().to_owned();
    assert_eq!(rig.pay("/relay", "paid before"), "200");
    let paid_before = rig.doubt("/relay", "paid before");
    let (gate, sent) = (Gate::default(), rig.gateway.requests().len());
    rig.gateway.once(Reply::status(500).after(&gate));
    let mut slow = rig.sidecar.begin(payment("/relay", "overtaken"));
    rig.gateway.wait_for_requests(sent + 1);
    // The second response on a connection shows that the first call is over.
    let mut repeat = rig.sidecar.connect();
    assert_eq!([payment("/relay", "overtaken"), get("/")].map(|request| repeat.call(request).status()), [200; 2]);
    gate.open();
    assert_eq!(slow.answer().status(), 500);
    let overtaken = rig.sidecar.find_doubts("reference=overtaken")[0]["id"].as_str().unwrap().to_owned();
    // Neither a read nor any other answer counts, and nor do the earlier attempts in a row.
    rig.gateway.in_turn([429, 402, 200].map(Reply::status));
    assert_eq!([rig.pay("/relay", "plain"), rig.pay("/relay", "plain")], ["429", "402"]);
    assert_eq!(rig.sidecar.call(request("GET /relay", &["Idempotency-Key: plain"], "")).status(), 200);
    let [plain, ..] = [(); 4].map(|()| rig.doubt("/relay", "plain"));
    for id in [&repeated, &cut_off, &paid_before, &overtaken] {
        assert!(!was_allowed_but_not_believed(&rig, id));
        assert_mentions(rig.resolve(id, "as=not_made").text(), &["2xx", "force"]);
    }
    assert_eq!(row_with(&rig.sidecar, &plain, "/resolution")["resolution"]["outcome"], "not_made");
}

#[test]
fn it_is_not_believed_if_an_attempt_began_while_the_handler_was_looking() {
    let (rig, looking, running) = (Rig::with_handler("not_made_after = '1ms'"), Gate::default(), Gate::default());
    rig.handler.always(answer("not_made").after(&looking));
    let orders = ["lost", "turned away", "running"];
    let ids = orders.map(|order| rig.doubt("/relay", order));
    rig.handler.wait_for_requests(3);
    rig.gateway.in_turn([Reply::status(500), Reply::status(400), Reply::status(200).after(&running)]);
    assert_eq!([rig.pay("/relay", "lost"), rig.pay("/relay", "turned away")], ["500", "400"]);
    let _caller = rig.sidecar.begin(payment("/relay", "running"));
    rig.gateway.wait_for_requests(6);
    assert_mentions(rig.resolve(&ids[2], "as=not_made").text(), &["still in flight"]);
    looking.open();
    for id in &ids {
        assert!(was_allowed_but_not_believed(&rig, id));
    }
}

#[test]
fn a_person_must_wait_for_the_timeout_or_use_force_and_the_handler_hears_of_each_decision() {
    let rig = Rig::with_handler("");
    let [waited, forced] = ["waited", "forced"].map(|order| rig.doubt("/refuse", order));
    let refused = rig.resolve(&waited, "as=not_made");
    assert_eq!((refused.status(), &refused.json()["needs_force"]), (409, &json!(true)));
    assert_eq!(rig.pay("/refuse", "waited"), "duplicate");
    assert_eq!(rig.resolve(&forced, "as=declined").status(), 200);
    wait_until("the first delivery", || deliveries(&rig.handler) == ["forced declined"]);
    assert_eq!(rig.resolve(&forced, "as=not_made&force=true").status(), 200);
    wait_until("the correction", || deliveries(&rig.handler).len() == 2);
    wait_until("the timeout to pass", || rig.resolve(&waited, "as=not_made").status() == 200);
    wait_until("every delivery", || {
        deliveries(&rig.handler) == ["forced declined", "forced not_made", "waited not_made"]
    });
    assert_eq!(["waited", "forced"].map(|order| rig.pay("/refuse", order)), ["200"; 2]);
}

#[test]
fn it_is_not_delivered_while_a_later_attempt_is_in_doubt() {
    let rig = Rig::with_handler("");
    let first = rig.doubt("/refuse", "a");
    rig.handler.once(Reply::status(503));
    assert_eq!(rig.resolve(&first, "as=not_made&force=true").status(), 200);
    wait_until("a delivery to fail", || rig.row(&first)["last_check"]["result"] == "failed");
    let second = rig.doubt("/refuse", "a");
    wait_until("the delivery to wait", || rig.row(&first)["last_check"]["result"] == "postponed");
    assert_eq!(deliveries(&rig.handler), ["a not_made"]);
    assert_eq!(rig.resolve(&second, "as=made").status(), 200);
    wait_until("both deliveries", || deliveries(&rig.handler) == ["a not_made", "a made", "a not_made"]);
}
