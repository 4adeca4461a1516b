//! The routes in force, each with its upstream and its circuit.

mod circuit;
mod table;

use std::sync::Arc;

pub use circuit::{Circuit, Permit, View};
pub use table::Table;

use crate::config::{Config, RouteConfig};
use crate::upstream::Upstream;

pub struct Route {
    pub config: RouteConfig,
    pub upstream: Arc<Upstream>,
    pub circuit: Arc<Circuit>,
    /// The name as a JSON string, ready for error bodies.
    pub json_name: String,
}

pub struct Routing {
    /// In order of name.
    pub routes: Vec<Arc<Route>>,
    pub table: Table,
}

impl Routing {
    pub fn new(config: &Config) -> Self {
        let upstreams: Vec<_> =
            config.upstreams.iter().map(|config| Arc::new(Upstream::new(config.clone(), 1))).collect();
        let route = |config: &RouteConfig| {
            let upstream = upstreams[config.upstream].clone();
            let circuit = Arc::new(Circuit::new(config, &upstream));
            let json_name = serde_json::Value::from(&*config.name).to_string();
            Arc::new(Route { config: config.clone(), upstream, circuit, json_name })
        };
        let mut routes: Vec<_> = config.routes.iter().map(route).collect();
        routes.sort_by(|one, other| one.config.name.cmp(&other.config.name));
        Self { table: routes.iter().collect(), routes }
    }

    pub fn named(&self, name: &str) -> Option<&Arc<Route>> {
        self.routes.binary_search_by(|route| (*route.config.name).cmp(name)).ok().map(|index| &self.routes[index])
    }
}
