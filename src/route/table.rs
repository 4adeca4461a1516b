//! Finds a request's route in a tree of path segments, at a cost that hardly depends on the number of routes.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use hyper::{HeaderMap, Method, Uri};
use percent_encoding::percent_decode_str;

use super::Route;
use crate::config::Segment;

#[derive(Default)]
pub struct Table {
    /// Boxed, since a map sets aside room for eleven values even when it holds one.
    literals: BTreeMap<Box<[u8]>, Box<Self>>,
    any: Option<Box<Self>>,
    exact: ByMethod,
    prefix: ByMethod,
}

/// The routes of one path.
#[derive(Default)]
struct ByMethod {
    named: Vec<(Method, Arc<Route>)>,
    all: Option<Arc<Route>>,
}

impl Table {
    pub fn find(&self, method: &Method, target: &Uri, _headers: &HeaderMap) -> Option<&Arc<Route>> {
        self.find_path(method, target.path())
    }

    /// The longest match. Of two of one length the first found is kept, which is what makes a literal beat `{name}`.
    fn find_path(&self, method: &Method, path: &str) -> Option<&Arc<Route>> {
        let here = self.prefix.find(method);
        let path = path.trim_start_matches('/');
        if path.is_empty() {
            return self.exact.find(method).or(here);
        }
        if self.literals.is_empty() && self.any.is_none() {
            return here;
        }
        let (segment, rest) = path.split_once('/').unwrap_or((path, ""));
        let literal = self.literals.get(&*Cow::from(percent_decode_str(segment)));
        let below = literal.into_iter().chain(&self.any).filter_map(|table| table.find_path(method, rest));
        let length = |route: &Route| route.config.path.segments.len();
        below.reduce(|first, second| if length(second) > length(first) { second } else { first }).or(here)
    }

    fn insert(&mut self, route: &Arc<Route>) {
        let table = route.config.path.segments.iter().fold(self, |table, segment| match segment {
            Segment::Literal(text) => table.literals.entry(text.clone()).or_default(),
            Segment::Any => table.any.get_or_insert_default(),
        });
        if route.config.exact { &mut table.exact } else { &mut table.prefix }.insert(route);
    }
}

impl ByMethod {
    fn find(&self, method: &Method) -> Option<&Arc<Route>> {
        self.named.iter().find(|(named, _)| named == method).map(|(_, route)| route).or(self.all.as_ref())
    }

    fn insert(&mut self, route: &Arc<Route>) {
        match &route.config.methods {
            Some(methods) => self.named.extend(methods.iter().map(|method| (method.clone(), route.clone()))),
            None => self.all = Some(route.clone()),
        }
    }
}

impl<'a> FromIterator<&'a Arc<Route>> for Table {
    fn from_iter<I: IntoIterator<Item = &'a Arc<Route>>>(routes: I) -> Self {
        let mut table = Self::default();
        routes.into_iter().for_each(|route| table.insert(route));
        table
    }
}
