//! The routes in force, each with its upstream and its circuit, and what they carry over a reload.

mod circuit;
mod permit;
mod table;

use std::sync::Arc;

pub use circuit::{Circuit, Refusal, View};
pub use permit::Permit;
pub use table::Table;

use crate::config::{Config, RouteConfig, UpstreamConfig};
use crate::upstream::Upstream;

pub struct Route {
    pub config: RouteConfig,
    pub upstream: Arc<Upstream>,
    pub circuit: Arc<Circuit>,
    /// The name as a JSON string, ready for error bodies.
    pub json_name: String,
}

#[derive(Default)]
pub struct Routing {
    /// In order of name.
    pub routes: Vec<Arc<Route>>,
    pub upstreams: Vec<Arc<Upstream>>,
    /// One for each of [`Config::addresses`].
    pub tables: Vec<Table>,
}

impl Routing {
    /// The routing that follows this one. Calls in flight keep the route that they found.
    pub fn next(&self, config: &Config) -> Self {
        let upstreams: Vec<_> =
            config.upstreams.iter().map(|upstream| self.upstream(upstream, config.workers)).collect();
        let mut routes: Vec<_> =
            config.routes.iter().map(|route| self.route(route, &upstreams[route.upstream])).collect();
        routes.sort_by(|one, other| one.config.name.cmp(&other.config.name));
        let table = |address| routes.iter().filter(|route| route.upstream.config.address == address).collect();
        let is_retired = |old: &&Arc<Upstream>| !upstreams.iter().any(|new| Arc::ptr_eq(old, new));
        self.upstreams.iter().filter(is_retired).for_each(|old| old.pool.clear());
        Self { tables: (0..config.addresses.len()).map(table).collect(), routes, upstreams }
    }

    pub fn named(&self, name: &str) -> Option<&Arc<Route>> {
        self.routes.binary_search_by(|route| (*route.config.name).cmp(name)).ok().map(|index| &self.routes[index])
    }

    fn upstream(&self, config: &UpstreamConfig, workers: usize) -> Arc<Upstream> {
        let unchanged = self.upstreams.iter().find(|old| old.config == *config).cloned();
        unchanged.unwrap_or_else(|| Arc::new(Upstream::new(config.clone(), workers)))
    }

    fn route(&self, config: &RouteConfig, upstream: &Arc<Upstream>) -> Arc<Route> {
        let circuit = match self.named(&config.name) {
            Some(old) => {
                old.circuit.reconfigure(config, upstream, old.upstream.config.url != upstream.config.url);
                old.circuit.clone()
            }
            None => Arc::new(Circuit::new(config, upstream)),
        };
        let json_name = serde_json::Value::from(&*config.name).to_string();
        Arc::new(Route { config: config.clone(), upstream: upstream.clone(), circuit, json_name })
    }
}
