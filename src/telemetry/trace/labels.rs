//! What spans may say about each route. A value that came from a `${VARIABLE}` may be a secret, so it is left out.

use std::sync::Arc;

use crate::config::{Config, RouteConfig, Segment, Url};

pub struct RouteLabels {
    pub route: Arc<str>,
    /// The route's `path` pattern, such as `/v1/charges/{id}`.
    pub template: Option<String>,
    /// Whether the template has two literal segments, and so can name exactly one gRPC method.
    pub is_one_method: bool,
    pub upstream: Arc<str>,
    pub url: Option<Url>,
}

impl RouteLabels {
    pub fn of(route: &RouteConfig, config: &Config) -> Self {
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
