//! Pools the routes' judgement and their rate limits with the fleet's. No call waits for any of it.

use std::sync::Arc;

use tokio::time::{Instant, sleep_until};

use crate::call::Proxy;
use crate::clock;
use crate::journal::{Fleet, Values};
use crate::policy::gossip::{self, SOONEST};
use crate::route::Routing;

pub struct Gossip {
    proxy: Arc<Proxy>,
    /// The routes that have heard all that was current. After a reload, some may not have.
    joined: Option<Arc<Routing>>,
    cursor: u64,
    replicas: usize,
}

impl Gossip {
    pub fn new(proxy: Arc<Proxy>) -> Self {
        Self { proxy, joined: None, cursor: 0, replicas: 1 }
    }

    pub async fn run(mut self) {
        let proxy = self.proxy.clone();
        loop {
            let began = Instant::now();
            let Some(fleet) = proxy.journal.fleet.load_full() else {
                self.leave();
                proxy.common.has_news.notified().await;
                sleep_until(began + SOONEST).await;
                continue;
            };
            let is_urgent = self.exchange(&fleet).await;
            tokio::select! {
                () = sleep_until(began + gossip::interval(is_urgent, self.replicas)) => {}
                () = proxy.common.has_news.notified() => sleep_until(began + SOONEST).await,
            }
        }
    }

    /// Says whether the next should come soon.
    pub async fn exchange(&mut self, fleet: &Arc<Fleet>) -> bool {
        let (routing, mut values, now) = (self.proxy.routing.load_full(), Values::default(), clock::now());
        let is_joining = self.joined.as_ref().is_none_or(|joined| !Arc::ptr_eq(joined, &routing));
        // Also while Valkey is away, since that is when a breaker forgets what has expired.
        routing.routes.iter().for_each(|route| values.add(route.topic, route.live.report(self.replicas, now)));
        routing.rate_limits.iter().for_each(|(&topic, limit)| values.add(topic, limit.lock().report(now)));

        let Some(news) = fleet.pool(values, if is_joining { 0 } else { self.cursor }).await else { return false };
        let (mut is_urgent, now) = (false, clock::now());
        for route in &routing.routes {
            is_urgent |= route.live.hear(&news.on(route.topic), is_joining.then_some(news.replicas), now);
        }
        routing.rate_limits.iter().for_each(|(&topic, limit)| limit.lock().hear(&news.on(topic), news.replicas, now));
        (self.joined, self.cursor, self.replicas) = (Some(routing), news.cursor, news.replicas);
        is_urgent
    }

    /// For when a reload has taken the fleet away.
    fn leave(&mut self) {
        if self.joined.take().is_some() {
            self.proxy.routing.load().rate_limits.values().for_each(|limit| limit.lock().leave_fleet());
            self.proxy.routing.load().routes.iter().for_each(|route| route.live.leave_fleet());
        }
    }
}
