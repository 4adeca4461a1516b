//! Shares what the routes' breakers and rate limits have seen with the fleet's other replicas. No call waits for this.

use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::clock;
use crate::journal::{Journal, Values};
use crate::policy::gossip::{self, SOONEST};
use crate::route::Routing;

#[derive(Default)]
pub struct Gossip {
    /// These routes have been given every value that was current. The new routes of a reload have not.
    joined: Option<Arc<Routing>>,
    cursor: u64,
    replicas: usize,
}

impl Gossip {
    /// Runs a round at intervals, and sooner when a route signals `has_news`.
    pub async fn run(mut self, journal: &Journal, routing: &ArcSwap<Routing>, gossip_soon: &Notify) {
        loop {
            let began = Instant::now();
            let pause = self.round(journal, routing.load_full()).await;
            tokio::select! {
                () = sleep_until(began + pause.unwrap_or_default()), if pause.is_some() => {}
                () = gossip_soon.notified() => sleep_until(began + SOONEST).await,
            }
        }
    }

    /// Publishes the routes' reports and gives them the others'. Returns the time to the next round, if there is a fleet.
    pub async fn round(&mut self, journal: &Journal, routing: Arc<Routing>) -> Option<std::time::Duration> {
        if journal.fleet_health().is_none() {
            // A reload may have taken the fleet away.
            self.joined.take()?;
            routing.leave_fleet();
            return None;
        }
        let (mut values, replicas, now) = (Values::default(), self.replicas.max(1), clock::now());
        // A breaker forgets expired values as it reports, so it is asked even while Valkey is away.
        for route in &routing.routes {
            values.add(route.topic, route.live.report(replicas, now));
        }
        for (&topic, limit) in &routing.rate_limits {
            values.add(topic, limit.lock().report(now));
        }
        let is_joining = self.joined.as_ref().is_none_or(|joined| !Arc::ptr_eq(joined, &routing));
        let mut is_urgent = false;
        if let Some(news) = journal.gossip(values, if is_joining { 0 } else { self.cursor }).await {
            let now = clock::now();
            for route in &routing.routes {
                is_urgent |= route.live.receive_gossip(&news.on(route.topic), is_joining.then_some(news.replicas), now);
            }
            for (&topic, limit) in &routing.rate_limits {
                limit.lock().receive_gossip(&news.on(topic), news.replicas, now);
            }
            *self = Self { joined: Some(routing), cursor: news.cursor, replicas: news.replicas };
        }
        Some(gossip::interval(is_urgent, self.replicas.max(1)))
    }
}
