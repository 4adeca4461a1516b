//! `breakerd demo`, which runs the real sidecar with the simulator and a reconcile handler, and plays an outage.

mod handler;
mod http;
mod story;

use std::net::Ipv4Addr;
use std::time::Duration;

use story::Story;
use tracing::level_filters::LevelFilter;

use super::client::url_of;
use super::output::Failure;
use super::run::AddressArgs;
use crate::app::{Sidecar, StopSignals};
use crate::config::{Origin, Source, StateDir};
use crate::simulate::{self, Simulator};
use crate::telemetry::log;

const SHIPPED_CONFIG: &str = include_str!("../../../proxy.toml");
const ROUTE: &str = "charge";
/// This is short enough to watch. It is safe only because the demo's gateway neither lags nor commits late.
const NOT_MADE_AFTER: &str = "2s";
const TIME_LIMIT: Duration = Duration::from_secs(60);

pub async fn run(addresses: AddressArgs) -> Result<(), Failure> {
    let mut stop = StopSignals::listen()?;
    let simulator = Simulator::bind((Ipv4Addr::LOCALHOST, 0).into())?;
    let gateway = url_of(simulator.address);
    tokio::spawn(simulator.serve());
    let handler = handler::start(&gateway).await?;
    let sidecar = Sidecar::start(source(&addresses, &gateway, &handler)?).await?;

    let story = Story::new(url_of(sidecar.listen), url_of(sidecar.admin_listen), gateway);
    tokio::select! {
        // The sidecar has received the same signal, and acts on it below.
        _ = stop.next() => {}
        played = tokio::time::timeout(TIME_LIMIT, story.play()) => {
            played.map_err(|_| Failure::new(format!("the demo didn't finish within {} s", TIME_LIMIT.as_secs())))??;
        }
    }
    // Logging starts only now, or a terminal would show each change of state twice.
    let _log = log::start(LevelFilter::INFO)?;
    sidecar.run_until_stopped().await.map_err(Failure::new)
}

/// Returns the shipped configuration, pointed at the simulator and the handler, with no state folder and no fleet.
fn source(addresses: &AddressArgs, gateway: &str, handler: &str) -> Result<Source, Failure> {
    let shipped = url_of(simulate::DEFAULT_LISTEN);
    let mut file: toml::Table = SHIPPED_CONFIG.replace(&shipped, gateway).parse().map_err(Failure::new)?;
    let route = file.get_mut("routes").and_then(|routes| routes.get_mut(ROUTE)?.as_table_mut());
    let route =
        route.ok_or_else(|| Failure::new(format!("the demo was built with a proxy.toml that has no route {ROUTE}")))?;
    route.extend(toml::toml! {
        reference = { form = "order_id" }
        reconcile = { url = handler, not_made_after = NOT_MADE_AFTER }
    });
    let source = addresses.source(Origin::Text(file.to_string()));
    let source = Source { state_dir: Some(StateDir::Off), alone: true, ..source };
    // Someone may have pointed proxy.toml at a real gateway before building.
    if source.load()?.upstreams.iter().any(|upstream| upstream.url.to_string() != gateway) {
        return Err(Failure::new(format!(
            "the demo pays only the simulator, but was built with a proxy.toml whose upstream isn't {shipped}"
        )));
    }
    Ok(source)
}
