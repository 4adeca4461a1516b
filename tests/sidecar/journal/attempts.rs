//! The repeats of one write share one row of the list.

use serde_json::json;

use super::*;

fn replayed() -> Reply {
    Reply::new(200, &["Idempotent-Replayed: true"], "")
}

fn failing(gateway: &Gateway) -> Sidecar {
    gateway.always(Reply::status(500));
    let config = upstream(&gateway.url(), NEVER_OPENS);
    Sidecar::start_in(Folder::with_config(format!("state_dir = 'journal'\nmax_memory = '48MiB'\n{config}")))
}

/// Sends 12,400 writes on 8 connections, which is more than the list has room for.
fn flood(sidecar: &Sidecar, write: impl Fn(usize) -> Vec<u8> + Sync) {
    std::thread::scope(|scope| {
        for caller in 0..8 {
            let (mut client, write) = (sidecar.connect(), &write);
            scope.spawn(move || {
                (0..1550).for_each(|call| assert_eq!(client.call(write(caller * 1550 + call)).status(), 500))
            });
        }
    });
}

fn attempts(sidecar: &Sidecar) -> Vec<u64> {
    let page = sidecar.admin("/internal/doubts").json();
    page["doubts"].as_array().unwrap().iter().map(|row| row["attempts"].as_u64().unwrap()).collect()
}

#[test]
fn a_flood_of_one_key_is_one_row_and_pushes_no_doubt_out() {
    let gateway = Gateway::http();
    let sidecar = failing(&gateway);
    assert_eq!(["other", "flooded"].map(|key| pay(&sidecar, "/", key).status()), [500, 500]);
    let before = doubts(&sidecar, 2);
    flood(&sidecar, |_| keyed("/", "flooded"));
    assert_eq!(sidecar.metric("breakerd_doubts_dropped_total"), 0.0);
    wait_until("every attempt to be counted", || attempts(&sidecar) == [1, 12_401]);

    let sidecar = restart(sidecar, Signal::INT);
    let after = doubts(&sidecar, 2);
    assert_eq!((column(&after, "id"), column(&after, "time")), (column(&before, "id"), column(&before, "time")));
    assert!(column(&after, "last_ended")[1] > column(&after, "time")[1] && after[1]["got_2xx"] == false);
    assert_eq!(sidecar.metric("breakerd_writes_in_doubt{route=\"gateway\"}"), 2.0);
    assert_mentions(&sidecar.run(&["doubts"]).stdout, &["ATTEMPTS", " 12401 "]);
    assert_mentions(&sidecar.run(&["doubts", "--csv"]).stdout, &[",attempts,", ",12401,"]);
    gateway.always(replayed());
    assert_eq!(pay(&sidecar, "/", "flooded").status(), 200);
    assert_eq!(doubts(&sidecar, 1)[0], before[0]);
}

#[test]
fn a_flood_with_new_credentials_each_time_takes_few_rows_that_no_response_clears() {
    let gateway = Gateway::http();
    let sidecar = failing(&gateway);
    let signed = |number| charge("/", &["Idempotency-Key: flooded", &format!("Authorization: Signature {number}")]);
    assert_eq!(pay(&sidecar, "/", "other").status(), 500);
    flood(&sidecar, signed);
    assert_eq!(sidecar.metric("breakerd_doubts_dropped_total"), 0.0);
    wait_until("every attempt to be counted", || attempts(&sidecar).iter().sum::<u64>() == 12_401);
    gateway.always(replayed());
    let mut client = sidecar.connect();
    assert_eq!([signed(12_399), get("/")].map(|call| client.call(call).status()), [200, 200]);
    assert_eq!((attempts(&sidecar).len(), attempts(&sidecar).iter().sum()), (10, 12_401_u64));
}

#[test]
fn a_final_response_does_not_clear_an_attempt_that_began_after_it_was_sent() {
    let (gateway, respond) = (Gateway::http(), Gate::default());
    let sidecar = failing(&gateway);
    assert_eq!([(); 2].map(|()| pay(&sidecar, "/", "a").status()), [500, 500]);
    gateway.once(replayed().after(&respond));
    let mut repeat = sidecar.begin(keyed("/", "a"));
    gateway.wait_for_requests(3);
    assert_eq!(pay(&sidecar, "/", "a").status(), 500);
    respond.open();
    assert_eq!(repeat.answer().status(), 200);
    repeat.call(get("/"));
    assert_eq!(attempts(&sidecar).len(), 1);
}

#[test]
fn an_operator_does_not_clear_an_attempt_that_was_not_on_the_list() {
    let (gateway, fail) = (Gateway::http(), Gate::default());
    let sidecar = failing(&gateway);
    assert_eq!([(); 2].map(|()| pay(&sidecar, "/", "a").status()), [500, 500]);
    wait_until("both attempts", || attempts(&sidecar) == [2]);
    let id = column(&doubts(&sidecar, 1), "id")[0].to_owned();
    gateway.once(Reply::status(500).after(&fail));
    let mut running = sidecar.begin(keyed("/", "a"));
    gateway.wait_for_requests(3);

    let resolve = |attempts| sidecar.run(&["resolve", &id, "--as", "not-made", "--force", "--attempts", attempts]);
    assert_mentions(&resolve("1").stderr, &["now has 2 attempts"]);
    assert_eq!((resolve("2").code, attempts(&sidecar)), (Some(0), vec![]));
    fail.open();
    assert_eq!(running.answer().status(), 500);
    assert_eq!(doubts(&sidecar, 1)[0]["attempts"], json!(1));
}

#[test]
fn a_row_remembers_that_any_attempt_got_a_2xx() {
    let gateway = Gateway::http();
    let sidecar = failing(&gateway);
    let cut_off = Reply::head(200, &["Content-Length: 200000"]).send(noise(100_000)).cut();
    for (index, reply) in [Reply::status(500), cut_off, Reply::status(500), Reply::status(500)].into_iter().enumerate()
    {
        gateway.once(reply);
        sidecar.begin(keyed("/", "a")).answer();
        wait_until("the attempt", || attempts(&sidecar) == [index as u64 + 1]);
    }
    assert_eq!(doubts(&sidecar, 1)[0]["got_2xx"], true);
}
