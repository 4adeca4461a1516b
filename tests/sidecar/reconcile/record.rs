//! The record of resolved doubts, and corrections.

use super::*;

#[test]
fn a_wrong_resolution_can_be_seen_and_corrected_and_the_key_follows_it_across_restarts() {
    let mut rig = Rig::without_handler();
    let [freed, taken] = ["freed", "taken"].map(|order| rig.doubt("/refuse", order));
    assert_eq!(rig.resolve(&freed, "as=made&note=ch_1").json()["as"], "made");
    assert_eq!(rig.resolve(&taken, "as=not_made&force=true").status(), 200);
    let line = rig.sidecar.wait_for_log("a control was used");
    assert_eq!(
        ["id", "as", "by", "reference", "note"].map(|field| &line[field]),
        [&freed, "made", "local", "freed", "ch_1"]
    );

    let stands = rig.row(&freed)["resolution"].take();
    assert_eq!(rig.resolve(&freed, "as=made&note=other").json()["resolution"], stands);
    let refused = rig.resolve(&freed, "as=declined");
    assert_eq!((refused.status(), &refused.json()["resolution"]), (409, &stands));
    assert_mentions(
        rig.resolve(&freed, "as=not_made").text(),
        &["resolved as made by local", "may yet make the payment"],
    );
    assert_eq!(rig.pay("/refuse", "freed"), "duplicate");
    assert_eq!(rig.resolve(&taken, "as=made&force=true").status(), 200);
    let corrected = rig.sidecar.run(&["resolve", &freed, "--as", "not-made", "--force", "--note", "wrong\u{1b}order"]);
    assert_eq!(corrected.code, Some(0), "{corrected:?}");

    // The first restart reads the log, and the second reads a snapshot.
    for signal in [Signal::KILL, Signal::INT] {
        rig = rig.restart(signal);
        crate::journal::wait_for_snapshot(&rig.sidecar.folder);
        assert_eq!(rig.pay("/refuse", "taken"), "duplicate");
        rig.gateway.once(Reply::status(429));
        assert_eq!(rig.pay("/refuse", "freed"), "429");
    }
    assert_eq!([rig.pay("/refuse", "freed"), rig.pay("/refuse", "freed")], ["200", "duplicate"]);
    let resolution = rig.row(&freed)["resolution"].take();
    assert_eq!(["outcome", "by", "note"].map(|field| &resolution[field]), ["not_made", "local", "wrong\u{1b}order"]);
    assert_eq!(
        resolution["replaced"],
        json!([{ "outcome": "made", "by": "local", "note": "ch_1", "time": stands["time"] }])
    );
    assert_mentions(&rig.sidecar.run(&["doubts", &freed]).stdout, &["ch_1", "not_made  local  wrong\u{fffd}order"]);
}

#[test]
fn the_attempts_of_a_row_become_one_record_and_a_repeat_is_recorded_as_such() {
    let rig = Rig::without_handler();
    let [id, ..] = [(); 3].map(|()| rig.doubt("/relay", "a"));
    rig.gateway.once(Reply::new(200, &["Idempotent-Replayed: true"], ""));
    assert_eq!(rig.pay("/relay", "a"), "200");
    let record = row_with(&rig.sidecar, &id, "/resolution");
    assert_eq!([&record["attempts"], &record["resolution"]["by"]], [&json!(3), &json!("repeat")]);
    assert_eq!(rig.sidecar.find_doubts("state=all"), [record]);
}

#[test]
fn a_doubt_of_another_upstream_is_not_asked_about_and_needs_force() {
    let (rig, moved) = (Rig::without_handler(), Gateway::http());
    let old = rig.doubt("/relay", "old");
    assert!(rig.sidecar.reload(&config(&moved, &rig.handler, Some(""))));
    let rig = Rig { gateway: moved, ..rig };
    row_with(&rig.sidecar, &rig.doubt("/relay", "new"), "/last_check");
    assert!(posts(&rig.handler).iter().all(|post| post["reference"] == "new"));
    assert_mentions(rig.resolve(&old, "as=made").text(), &["upstream that this replica doesn't have"]);
    assert_eq!(rig.resolve(&old, "as=made&force=true").status(), 200);
}

#[test]
fn many_are_resolved_at_once_and_each_refusal_is_its_own() {
    let rig = Rig::without_handler();
    let mut ids: Vec<_> = (0..50).map(|order| rig.doubt("/relay", &order.to_string())).collect();
    assert_eq!(rig.resolve(&ids[7], "as=declined").status(), 200);
    ids.extend([ids[0].clone(), "7".to_owned()]);
    let doubts: Vec<_> =
        ids.iter().map(|id| json!({ "id": id, "attempts": if *id == ids[9] { 2 } else { 1 } })).collect();
    let send = |body: Value| {
        Client::connect(rig.sidecar.admin_address).call(request("POST /internal/doubts/resolve", &[], body.to_string()))
    };
    let results = send(json!({ "as": "made", "doubts": doubts })).json()["results"].take();
    let refused = results.as_array().unwrap().iter().enumerate().filter(|(_, result)| result["status"] != 200);
    let refused: Vec<_> =
        refused.map(|(index, result)| json!([index, result["status"], result["needs_force"]])).collect();
    assert_eq!(json!(refused), json!([[7, 409, true], [9, 409, false], [51, 404, null]]));
    assert_eq!(rig.sidecar.list_doubts().len(), 1);
    for doubts in [json!([]), json!(vec![&doubts[9]; 1001]), json!([ids[9]])] {
        assert_eq!(send(json!({ "as": "made", "doubts": doubts })).status(), 400);
    }
}

#[test]
fn a_write_that_a_repeat_resolved_in_flight_has_a_record_although_its_caller_was_told_unknown() {
    let (rig, gate) = (Rig::without_handler(), Gate::default());
    rig.gateway.in_turn([Reply::default().wait(&gate).reset(), Reply::new(200, &["Idempotent-Replayed: true"], "")]);
    let mut first = rig.sidecar.begin(payment("/relay", "a"));
    rig.gateway.wait_for_requests(1);
    // The second response on a connection shows that the first call is over.
    let mut repeat = rig.sidecar.connect();
    assert_eq!([payment("/relay", "a"), get("/")].map(|request| repeat.call(request).status()), [200; 2]);
    gate.open();
    assert_eq!(first.answer().header("breakerd-delivery"), Some("unknown"));
    let [record] = &rig.sidecar.find_doubts("reference=a&state=all")[..] else { panic!("there is not one record") };
    assert_eq!([&record["resolution"]["outcome"], &record["resolution"]["by"]], ["made", "repeat"]);
}

#[test]
fn a_correction_from_made_to_declined_keeps_the_key_for_keep_keys_more() {
    let rig = Rig::without_handler();
    assert!(rig.sidecar.reload(&format!("keep_keys = '2s'\n{}", config(&rig.gateway, &rig.handler, None))));
    let id = rig.doubt("/refuse", "a");
    assert_eq!((rig.resolve(&id, "as=made").status(), &*rig.pay("/refuse", "later")), (200, "200"));
    wait_until("a later key to expire", || rig.pay("/refuse", "later") == "200");
    assert_eq!((rig.resolve(&id, "as=declined&force=true").status(), &*rig.pay("/refuse", "a")), (200, "duplicate"));
}
