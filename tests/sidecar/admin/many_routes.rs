//! The admin port serves and controls the most routes that a file can have, within a hard limit on memory.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::*;

const ROUTES: usize = 10_000;

#[test]
fn ten_thousand_routes_are_scraped_held_and_reloaded_in_128_mib() {
    let gateway = Gateway::http();
    let routes: String = (1..ROUTES).map(|number| format!("[routes.r{number}]\npath = '/{number}'\n")).collect();
    let folder = Folder::with_config(format!("state_dir = 'journal'\n{}", upstream(&gateway.url(), &routes)));
    let sidecar = Sidecar::spawn(&mut folder.command_after("ulimit -d 131072", &ANY_PORTS), folder);
    let control = |rest: &str| {
        Client::connect(sidecar.admin_address).call(request(&format!("POST /internal/controls/{rest}"), &[], ""))
    };
    let count_in = |overview: &Value, state: &str| {
        overview["routes"].as_object().unwrap().values().filter(|route| route["state"] == state).count()
    };
    assert_eq!(sidecar.post("/9999").status(), 200);

    // These would take 200 MB if they were made before they were read.
    let mut scrapes = [(); 6].map(|()| {
        let mut client = Client::connect(sidecar.admin_address);
        client.send(get("/metrics"));
        (client.head(), client)
    });
    // The records of these holds are more than the journal queues for its disk.
    let held = control(&format!("force-open?all=true&reason={}", "x".repeat(200)));
    assert_eq!(held.status(), 200, "{}", held.text());
    let held = held.json();
    assert_eq!((count_in(&held, "open"), held["state"].as_str()), (ROUTES, Some("open")));
    assert_error(&sidecar.post("/9999"), "circuit_open", Some("r9999"));
    assert_eq!(sidecar.admin("/internal/circuit-breaker/r1").json()["forced"], true);
    let outages = sidecar.admin("/internal/outages").json();
    assert!(outages["total"].as_u64() > Some(1000));
    assert_eq!(outages["total"], outages["outages"].as_array().unwrap().len());

    sidecar.process.signal(Signal::HUP);
    sidecar.wait_for_log("configuration reloaded");
    let (page, client) = &mut scrapes[0];
    client.read_body(page, usize::MAX);
    assert!(page.whole);
    let series = page.text().lines().filter(|line| line.starts_with("breakerd_calls_in_flight{"));
    assert_eq!((series.clone().count(), series.collect::<BTreeSet<_>>().len()), (ROUTES, ROUTES));
    assert_mentions(
        page.text(),
        &["breakerd_calls_total{route=\"r9999\",outcome=\"success\"} 1\n", "process_threads "],
    );

    assert_eq!(count_in(&control("reset?all=true").json(), "closed"), ROUTES);
    assert_eq!(sidecar.post("/9999").status(), 200);
}
