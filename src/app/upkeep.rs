//! Keeps the routes and the journal in step: holds go one way, and the circuits' states the other.
//! Its one tick a second also drives the history and the log of tenants.

use std::sync::Arc;
use std::time::Duration;

use super::recording;
use super::tenant_log::TenantLog;
use crate::call::Proxy;

/// However often circuits change, the fleet hears of it no more often than this.
const SHORTEST_ROUND: Duration = Duration::from_millis(50);

pub async fn run(proxy: Arc<Proxy>) {
    let (store, mut events) = (&proxy.journal.store, proxy.common.events.subscribe());
    let mut seconds = tokio::time::interval(Duration::from_secs(1));
    seconds.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut tenants = TenantLog::default();
    recording::end_interrupted(&proxy);
    loop {
        tokio::select! {
            () = store.has_new_orders.notified() => proxy.routing.load().obey(store),
            _ = seconds.tick() => {
                store.expire();
                proxy.share_out_memory();
                recording::tick(&proxy);
                tenants.look(&proxy.routing.load());
            }
            _ = events.changed() => {
                publish(&proxy);
                tokio::time::sleep(SHORTEST_ROUND).await;
            }
        }
    }
}

pub fn publish(proxy: &Proxy) {
    if let Some(fleet) = proxy.journal.fleet.load_full() {
        fleet.publish(&proxy.routing.load().status());
    }
}
