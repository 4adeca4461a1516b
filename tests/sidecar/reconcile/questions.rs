//! What the handler is asked, when, and what its answers do.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::*;

#[test]
fn made_and_declined_resolve_a_doubt_and_keep_its_key() {
    let rig = Rig::with_handler("token = 'for-the-handler'");
    rig.handler.on_request(|question| answer(question.json()["reference"].as_str().unwrap()));
    let ids = ["made", "declined"].map(|order| rig.doubt("/refuse", order));
    let mut listed = rig.row(&ids[0]);
    for (id, outcome) in ids.iter().zip(["made", "declined"]) {
        let resolution = &row_with(&rig.sidecar, id, "/resolution")["resolution"];
        assert_eq!(["outcome", "by", "note"].map(|field| &resolution[field]), [outcome, "reconcile", "ch_1"]);
        assert_eq!(rig.pay("/refuse", outcome), "duplicate");
        let series = format!("breakerd_reconcile_questions_total{{route=\"refuse\",result=\"{outcome}\"}}");
        assert_eq!(rig.sidecar.metric(&series), 1.0);
    }
    let request = &rig.handler.requests()[0];
    assert_eq!((request.target(), request.header("authorization")), ("/orders/", Some("Bearer for-the-handler")));
    let question = request.json();
    assert!(question["age_seconds"].as_u64().is_some_and(|age| age >= 2));
    (listed["age_seconds"], listed["may_be_not_made"]) = (question["age_seconds"].clone(), false.into());
    assert_eq!(question, listed);
    // The handler has acted on these answers itself, so they are not sent back to it.
    assert_eq!((posts(&rig.handler).len(), rig.sidecar.list_doubts().len()), (2, 0));
    assert!(!rig.sidecar.process.stderr().contains("for-the-handler"));
}

#[test]
fn a_doubt_that_stays_shows_its_last_check_and_its_pauses_double_across_a_restart() {
    let rig = Rig::with_handler("");
    let id = rig.doubt("/relay", "a");
    let pause = |check: &Value| {
        let [time, next] = ["time", "next"].map(|field| check[field].as_str().unwrap().parse::<Timestamp>().unwrap());
        (check["result"].clone(), next.duration_since(time).as_secs())
    };
    assert_eq!(pause(&row_with(&rig.sidecar, &id, "/last_check")["last_check"]), (json!("unknown"), 5));
    assert!(rig.sidecar.metric("breakerd_oldest_doubt_age_seconds{route=\"relay\"}") >= 2.0);
    assert_eq!(rig.sidecar.metric("breakerd_oldest_doubt_age_seconds{route=\"refuse\"}"), 0.0);
    let rig = rig.restart(Signal::INT);
    wait_until("a second question", || rig.row(&id)["last_check"]["count"] == 2);
    assert_eq!(pause(&rig.row(&id)["last_check"]), (json!("unknown"), 10));
    assert_eq!(posts(&rig.handler)[1]["last_check"]["note"], "ch_1");
}

#[test]
fn questions_wait_while_the_circuit_is_open_and_are_asked_again_when_it_closes() {
    let rig = Rig::with_handler("");
    let [asked, waiting] = [("/relay", "asked"), ("/refuse", "waiting")].map(|(path, order)| rig.doubt(path, order));
    assert_eq!(rig.sidecar.control("refuse/force-open", &[]).status(), 200);
    wait_until("a second question", || rig.row(&asked)["last_check"]["count"] == 2);
    assert_eq!(posts(&rig.handler).len(), 2);

    rig.handler.always(answer("made"));
    let next = rig.row(&asked)["last_check"]["next"].take();
    for control in ["force-open", "reset"] {
        assert_eq!(rig.post(&format!("controls/{control}?all=true")).status(), 200);
    }
    row_with(&rig.sidecar, &waiting, "/resolution");
    let resolved = row_with(&rig.sidecar, &asked, "/resolution");
    assert!(resolved["resolution"]["time"].as_str() < next.as_str(), "{resolved}");
}

#[test]
fn routes_share_the_rate_limit_and_a_reload_can_add_or_remove_the_handler() {
    let rig = Rig::without_handler();
    rig.handler.always(answer("made"));
    for order in 0..12 {
        rig.doubt(["/relay", "/refuse"][order % 2], &order.to_string());
    }
    // A resolution from before there was a handler is never delivered.
    assert_eq!(rig.resolve(&rig.doubt("/relay", "by hand"), "as=not_made&force=true").status(), 200);
    std::thread::sleep(Duration::from_secs(3));
    let began = Instant::now();
    assert!(rig.sidecar.reload(&config(&rig.gateway, &rig.handler, Some("rate_limit = '4/s'"))));
    wait_until("every doubt to be resolved", || rig.sidecar.list_doubts().is_empty());
    assert!(began.elapsed() > Duration::from_millis(11 * 250));
    assert_eq!(posts(&rig.handler).len(), 12);

    assert!(rig.sidecar.reload(&config(&rig.gateway, &rig.handler, Some("[routes.relay.reconcile]\nurl = 'off'"))));
    let [left, asked] = [("/relay", "left"), ("/refuse", "asked")].map(|(path, order)| rig.doubt(path, order));
    row_with(&rig.sidecar, &asked, "/resolution");
    assert_eq!((&rig.row(&left)["state"], posts(&rig.handler).len()), (&json!("open"), 13));
}

#[test]
fn an_answer_resolves_only_the_attempts_that_were_asked_about() {
    let (rig, gate) = (Rig::with_handler(""), Gate::default());
    rig.handler.once(answer("declined").after(&gate));
    let id = rig.doubt("/relay", "a");
    rig.handler.wait_for_requests(1);
    assert_eq!(rig.doubt("/relay", "a"), id);
    gate.open();
    assert_eq!(row_with(&rig.sidecar, &id, "/resolution")["attempts"], 1);
    let open = rig.sidecar.list_doubts();
    assert_eq!((open.len(), &open[0]["reference"], &open[0]["attempts"]), (1, &json!("a"), &json!(1)));
}

#[test]
fn a_handler_behind_tls_is_verified() {
    let authority = Authority::generate();
    let (gateway, handler) = (Gateway::http(), Gateway::https(authority.server("localhost")));
    handler.always(answer("made"));
    let rest = "ca_file = 'ca.pem'\n[routes.refuse.reconcile]\nca_file = 'other.pem'";
    let folder = Folder::with_config(config(&gateway, &handler, Some(rest)));
    let sidecar =
        Sidecar::start_in(folder.with("ca.pem", authority.pem()).with("other.pem", Authority::generate().pem()));
    let rig = Rig { gateway, handler, sidecar };
    let [trusted, untrusted] = [("/relay", "a"), ("/refuse", "b")].map(|(path, order)| rig.doubt(path, order));
    row_with(&rig.sidecar, &trusted, "/resolution");
    let check = &row_with(&rig.sidecar, &untrusted, "/last_check")["last_check"];
    assert_mentions(check["note"].as_str().unwrap(), &["could not be reached", "certificate"]);
}
