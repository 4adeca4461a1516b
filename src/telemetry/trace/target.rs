//! What spans may say about each route. Whatever a variable gave may be a secret, and is left out.

use std::collections::HashMap;
use std::sync::Arc;

use crate::config::{Config, RouteConfig, Segment, Url};

pub struct Target {
    pub route: Arc<str>,
    pub template: Option<String>,
    /// The template is one whole gRPC method.
    pub is_one_method: bool,
    pub upstream: Arc<str>,
    pub url: Option<Url>,
}

#[derive(Default)]
pub struct Targets(HashMap<Arc<str>, Arc<Target>>);

impl Targets {
    pub fn of(config: &Config) -> Self {
        Self(config.routes.iter().map(|route| (route.name.clone(), Arc::new(Target::of(route, config)))).collect())
    }

    pub fn get(&self, route: &str) -> Option<Arc<Target>> {
        self.0.get(route).cloned()
    }
}

impl Target {
    fn of(route: &RouteConfig, config: &Config) -> Self {
        let upstream = &config.upstreams[route.upstream];
        let has_template = !route.implied && !config.is_from_variable(&["routes", &route.name, "path"]);
        Self {
            route: route.name.clone(),
            template: has_template.then(|| route.path.to_string()),
            is_one_method: matches!(route.path.segments[..], [Segment::Literal(_), Segment::Literal(_)]),
            upstream: upstream.name.clone(),
            url: (!config.is_from_variable(&["upstreams", &upstream.name, "url"])).then(|| upstream.url.clone()),
        }
    }
}
