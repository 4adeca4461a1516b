//! The background work: gossip, passing holds to the routes and their states to the fleet, and a tick each second.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use super::recording;
use super::tenant_log::TenantLog;
use crate::call::Proxy;
use crate::clock;
use crate::gossip::Gossip;
use crate::threads::ExitOnPanic;

/// However often circuits change, the fleet is told of their states at most once in this time.
const SHORTEST_ROUND: Duration = Duration::from_millis(50);
/// The tick shares its wake-up with the check for changed files, which is all that an idle sidecar does.
const TICK: Duration = Duration::from_secs(1);

pub async fn run(proxy: Arc<Proxy>, gossip: Gossip) {
    let _guard = ExitOnPanic("upkeep".to_owned());
    tokio::join!(gossip.run(&proxy.journal, &proxy.routing, &proxy.shared.gossip_soon), follow_changes(&proxy));
}

async fn follow_changes(proxy: &Proxy) {
    let mut events = proxy.shared.events.subscribe();
    let mut tick = pin!(tokio::time::sleep(Duration::ZERO));
    let mut tenants = TenantLog::default();
    recording::end_interrupted(proxy);
    loop {
        tokio::select! {
            () = proxy.journal.until_overridden() => proxy.routing.load().apply_overrides(&proxy.journal),
            () = &mut tick => {
                tick.as_mut().reset(clock::next_multiple(TICK));
                proxy.journal.expire();
                proxy.share_out_memory();
                recording::tick(proxy);
                tenants.log_changes(&proxy.routing.load());
            }
            _ = events.changed() => {
                proxy.journal.publish(|| proxy.routing.load().status());
                tokio::time::sleep(SHORTEST_ROUND).await;
            }
        }
    }
}
