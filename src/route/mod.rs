//! The routes in force, each with its upstream, its limits and its circuit, and what they carry over a reload.

mod circuit;
mod cost;
mod holds;
mod live;
mod permit;
mod table;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

pub use circuit::View;
use live::Live;
use parking_lot::Mutex;
pub use table::Table;
use tokio::sync::Notify;

use crate::clock;
use crate::config::{Config, RouteConfig, UpstreamConfig};
use crate::journal::{Journal, RouteStatus, Status};
use crate::key::KeyHash;
use crate::policy::rate::{Rate, RateLimit};
use crate::quota::Quota;
use crate::telemetry::Events;
use crate::telemetry::history::History;
use crate::upstream::Upstream;

pub struct Route {
    pub config: RouteConfig,
    pub upstream: Arc<Upstream>,
    pub live: Arc<Live>,
    /// The name as a JSON string, ready for error bodies.
    pub json_name: String,
    /// Of its URL. With the name, it says which routes of other replicas are the same.
    pub upstream_hash: KeyHash,
    /// Under which the fleet's replicas speak of its circuit.
    pub topic: KeyHash,
    pub replica: Arc<str>,
    /// Its own, and then its upstream's.
    pub rate_limits: Vec<Arc<Mutex<RateLimit>>>,
    epoch: u64,
    has_others: bool,
}

/// What all routes share.
#[derive(Default)]
pub struct Common {
    /// In flight, whether or not their callers are still connected.
    pub calls: Quota,
    pub spare_calls: AtomicUsize,
    pub events: Events,
    pub history: Arc<History>,
    /// For the fleet, which should hear of it soon.
    pub has_news: Notify,
}

#[derive(Default)]
pub struct Routing {
    /// In order of name.
    pub routes: Vec<Arc<Route>>,
    pub upstreams: Vec<Arc<Upstream>>,
    /// One for each of [`Config::addresses`].
    pub tables: Vec<Table<Route>>,
    /// By topic.
    pub rate_limits: BTreeMap<KeyHash, Arc<Mutex<RateLimit>>>,
    pub replica: Arc<str>,
}

impl std::borrow::Borrow<RouteConfig> for Route {
    fn borrow(&self) -> &RouteConfig {
        &self.config
    }
}

impl Routing {
    /// The routing that follows this one. Calls in flight keep the route that they found.
    pub fn next(&self, config: &Config, replica: Arc<str>, common: &Arc<Common>) -> Self {
        let upstreams: Vec<_> =
            config.upstreams.iter().map(|upstream| self.upstream(upstream, config.workers)).collect();
        let mut rate_limits = BTreeMap::new();
        let route = |route: &RouteConfig| {
            let upstream = &upstreams[route.upstream];
            let own = route.rate_limit.map(|rate| (topic("route's rate", &route.name, upstream), rate));
            let shared = upstream
                .config
                .rate_limit
                .map(|rate| (topic("upstream's rate", &upstream.config.name, upstream), rate));
            let limit =
                |(topic, rate)| Arc::clone(rate_limits.entry(topic).or_insert_with(|| self.rate_limit(topic, rate)));
            let limits = own.into_iter().chain(shared).map(limit).collect();
            self.route(route, upstream, limits, config.routes.len() > 1, &replica, common)
        };
        let mut routes: Vec<_> = config.routes.iter().map(route).collect();
        routes.sort_by(|one, other| one.config.name.cmp(&other.config.name));
        let table = |address| routes.iter().filter(|route| route.upstream.config.address == address).collect();
        let is_retired = |old: &&Arc<Upstream>| !upstreams.iter().any(|new| Arc::ptr_eq(old, new));
        self.upstreams.iter().filter(is_retired).for_each(|old| old.pool.clear());
        let next =
            Self { tables: (0..config.addresses.len()).map(table).collect(), routes, upstreams, rate_limits, replica };
        for gone in self.routes.iter().filter(|old| next.named(&old.config.name).is_none() && old.live.view().is_held) {
            let route = &*gone.config.name;
            tracing::warn!(
                route,
                "a held route was renamed or removed, and its hold has ended with it: hold its successor"
            );
        }
        next
    }

    /// Puts the journal's overrides in force.
    pub fn obey(&self, journal: &Journal) {
        for given in journal.overrides() {
            if let Some(route) = self.named(&given.route) {
                route.live.obey(&given);
            }
        }
    }

    /// Makes the breakers and the rate limits forget what the other replicas have reported.
    pub fn leave_fleet(&self) {
        for limit in self.rate_limits.values() {
            limit.lock().leave_fleet();
        }
        for route in &self.routes {
            route.live.leave_fleet();
        }
    }

    pub fn status(&self) -> Status {
        let of = |route: &Arc<Route>| {
            let view = route.live.view();
            (route.config.name.clone(), RouteStatus { state: view.state, forced: view.is_held })
        };
        Status { version: env!("CARGO_PKG_VERSION").to_owned(), routes: self.routes.iter().map(of).collect() }
    }

    pub fn named(&self, name: &str) -> Option<&Arc<Route>> {
        self.routes.binary_search_by(|route| (*route.config.name).cmp(name)).ok().map(|index| &self.routes[index])
    }

    fn upstream(&self, config: &UpstreamConfig, workers: usize) -> Arc<Upstream> {
        let unchanged = self.upstreams.iter().find(|old| old.config == *config).cloned();
        unchanged.unwrap_or_else(|| Arc::new(Upstream::new(config.clone(), workers)))
    }

    fn rate_limit(&self, topic: KeyHash, rate: Rate) -> Arc<Mutex<RateLimit>> {
        let kept = self.rate_limits.get(&topic).inspect(|limit| limit.lock().reconfigure(rate, clock::now()));
        kept.cloned().unwrap_or_else(|| Arc::new(Mutex::new(RateLimit::new(rate))))
    }

    fn route(
        &self,
        config: &RouteConfig,
        upstream: &Arc<Upstream>,
        rate_limits: Vec<Arc<Mutex<RateLimit>>>,
        has_others: bool,
        replica: &Arc<str>,
        common: &Arc<Common>,
    ) -> Arc<Route> {
        let (live, epoch) = match self.named(&config.name) {
            Some(old) => (old.live.clone(), old.epoch + u64::from(old.upstream.config.url != upstream.config.url)),
            None => (Arc::new(Live::new(config, upstream, common.clone())), 0),
        };
        live.reconfigure(config, upstream, epoch);
        Arc::new(Route {
            config: config.clone(),
            upstream: upstream.clone(),
            live,
            json_name: serde_json::Value::from(&*config.name).to_string(),
            upstream_hash: KeyHash::of(upstream.config.url.to_string().as_bytes()),
            topic: topic("circuit", &config.name, upstream),
            replica: replica.clone(),
            rate_limits,
            epoch,
            has_others,
        })
    }
}

/// The same on every replica that has that name for that URL.
fn topic(kind: &str, name: &str, upstream: &Upstream) -> KeyHash {
    KeyHash::of(format!("{kind}/{name}/{}", upstream.config.url).as_bytes())
}
