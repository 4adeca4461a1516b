//! Simulates the incidents of `bench/run drill`, for one replica and for fleets.

use std::time::Duration;

use crate::incident::{Incident, Trouble, Usual};
use breakerd::policy::simulation::{Network, Setup};

use super::{Mean, header, row};

const SEEDS: u64 = 20;

fn incidents(usual: Usual) -> [(&'static str, Incident); 6] {
    [
        ("hang 15 s", Trouble::Hanging, 15.0),
        ("down 15 s", Trouble::Failing(1.0), 15.0),
        ("blip 0.3 s", Trouble::Failing(1.0), 0.3),
        ("30% fail for 15 s", Trouble::Failing(0.3), 15.0),
        ("pause 1.5 s", Trouble::Paused, 1.5),
        ("a second slower", Trouble::Slower(usual.latency + 1.0), 15.0),
    ]
    .map(|(name, trouble, lasts)| (name, Incident::drill(usual, trouble, lasts)))
}

fn table<'a>(rows: impl IntoIterator<Item = (&'a str, Usual, Setup)>) {
    header(&[&[""], &incidents(Usual::default()).map(|(name, _)| name)[..]].concat());
    for (name, usual, setup) in rows {
        let cost = |incident: Incident| Mean::of(SEEDS, |seed| incident.play(&Setup { seed, ..setup.clone() }).total());
        row(name, incidents(usual).map(|(_, incident)| cost(incident).pair()));
    }
}

pub fn alone() {
    let usual = Usual::default();
    let rows = [
        ("100 a second, 50 ms", usual),
        ("10 a second", Usual { rate: 10.0, ..usual }),
        ("300 a second", Usual { rate: 300.0, ..usual }),
        ("500 ms, σ = 0.5", Usual { latency: 0.5, spread: 0.5, ..usual }),
        ("500 ms, σ = 0.8", Usual { latency: 0.5, spread: 0.8, ..usual }),
    ];
    table(rows.map(|(name, usual)| (name, usual, Setup::default())));
}

pub fn fleets() {
    let (good, bad) = (Network::default(), Network { delay: Duration::from_millis(100), loss: 0.2, gone_from: None });
    let rows = [
        ("20 separate replicas", 20, None),
        ("a fleet of 3", 3, Some(good)),
        ("a fleet of 8", 8, Some(good)),
        ("a fleet of 20", 20, Some(good)),
        ("the same, 100 ms late and a fifth lost", 20, Some(bad)),
        ("a fleet of 50", 50, Some(good)),
    ];
    table(
        rows.map(|(name, replicas, network)| (name, Usual::default(), Setup { replicas, network, ..Setup::default() })),
    );
}

/// Prints the load that 200 replicas put on Valkey while the gateway is healthy.
pub fn store() {
    const SECONDS: f64 = 300.0;
    header(&["1,000 calls a second", "exchanges a second", "values published a second"]);
    for (name, errors) in [("no errors", 0.0), ("0.1% errors", 0.001), ("1% errors", 0.01)] {
        let usual = Usual { rate: 1000.0, errors, ..Usual::default() };
        let incident = Incident { usual, trouble: Trouble::None, before: SECONDS, lasts: 0.0, after: 0.0 };
        let simulated = incident.play(&Setup { replicas: 200, network: Some(Network::default()), ..Setup::default() });
        row(name, [simulated.rounds, simulated.published].map(|count| format!("{:.1}", count as f64 / SECONDS)));
    }
}
