//! Finds a request's route in a tree of path segments, at a cost that hardly depends on the number of routes.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use hyper::{HeaderMap, Method, Uri};
use percent_encoding::percent_decode_str;

use super::Route;
use crate::config::{Segment, WhenMatch};

/// The routes of one listening address, or the part of them below one path.
#[derive(Default)]
pub struct RouteTable {
    /// The subtrees are boxed because a map sets aside room for eleven values even when it holds one.
    literals: BTreeMap<Box<[u8]>, Box<Self>>,
    /// This is the subtree for a `{name}` segment.
    any: Option<Box<Self>>,
    /// These routes end at this path. They are sorted by [`rank`].
    routes: Vec<Arc<Route>>,
}

struct RequestHead<'a> {
    method: &'a Method,
    target: &'a Uri,
    headers: &'a HeaderMap,
}

/// The best match in a subtree.
struct BestMatch<'a> {
    segments: usize,
    /// This is `None` if the request is ambiguous. It then gets no route, not even a less specific one.
    route: Option<&'a Arc<Route>>,
}

impl RouteTable {
    /// Returns the most specific route for a request, or `None` if no route matches or the request is ambiguous.
    pub fn find(&self, method: &Method, target: &Uri, headers: &HeaderMap) -> Option<&Arc<Route>> {
        self.longest_match(&RequestHead { method, target, headers }, target.path())?.route
    }

    /// Returns the match with the most segments, at this node or below it. In a tie, a literal segment beats `{name}`.
    fn longest_match(&self, request: &RequestHead<'_>, path: &str) -> Option<BestMatch<'_>> {
        let path = path.trim_start_matches('/');
        if path.is_empty() || self.literals.is_empty() && self.any.is_none() {
            return self.match_here(request, path.is_empty());
        }
        let (segment, rest) = path.split_once('/').unwrap_or((path, ""));
        let literal = self.literals.get(&*Cow::from(percent_decode_str(segment)));
        let below = literal.into_iter().chain(&self.any).filter_map(|table| table.longest_match(request, rest));
        let longest = below.reduce(|first, second| if second.segments > first.segments { second } else { first });
        longest.or_else(|| self.match_here(request, false))
    }

    /// Returns the best match among the routes that end at this node. `is_whole_path` says that the path ends here too.
    fn match_here(&self, request: &RequestHead<'_>, is_whole_path: bool) -> Option<BestMatch<'_>> {
        let mut best: Option<&Arc<Route>> = None;
        for route in &self.routes {
            let config = &route.config;
            if best.is_some_and(|best| rank(best) != rank(route)) {
                break;
            }
            let has_method = config.methods.as_ref().is_none_or(|methods| methods.contains(request.method));
            if !has_method || config.exact && !is_whole_path {
                continue;
            }
            let segments = config.path.segments.len();
            let Some(when) = &config.when else { return Some(BestMatch { segments, route: Some(route) }) };
            match when.matches(request.target, request.headers, config.read_only) {
                WhenMatch::No => {}
                WhenMatch::Yes if best.is_none() => best = Some(route),
                WhenMatch::Yes | WhenMatch::Ambiguous => return Some(BestMatch { segments, route: None }),
            }
        }
        best.map(|route| BestMatch { segments: route.config.path.segments.len(), route: Some(route) })
    }

    pub(super) fn insert(&mut self, route: &Arc<Route>) {
        let table = route.config.path.segments.iter().fold(self, |table, segment| match segment {
            Segment::Literal(text) => table.literals.entry(text.clone()).or_default(),
            Segment::Any => table.any.get_or_insert_default(),
        });
        let position = table.routes.partition_point(|other| rank(other) <= rank(route));
        table.routes.insert(position, route.clone());
    }
}

/// Orders the routes of one path, lowest first: `exact` decides, then `methods`, then `when`.
fn rank(Route { config, .. }: &Route) -> [bool; 3] {
    [!config.exact, config.methods.is_none(), config.when.is_none()]
}
