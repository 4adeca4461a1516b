//! The routes' outages, and their figures for the last hour.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::Response;
use serde::{Deserialize, Serialize};

use super::state::no_such_route;
use super::{Admin, refusal};
use crate::config::normalized_name;
use crate::policy::breaker::Mode;
use crate::route::Route;
use crate::telemetry::history::{Bucket, Counter, HOUR, OutageCost, OutageRecord, SAMPLE_EVERY};
use crate::{clock, units};

/// What has been shown should outlast a kill, but a slow disk mustn't hold up the answer.
const SAVE_WITHIN: Duration = Duration::from_millis(200);
const MOST_ROUTES: usize = 100;
/// A longer span gets wider buckets, so that a route has about 120 at most.
const DETAILED_SPAN: u64 = 600;
const WIDE_BUCKET: u64 = 30;

#[derive(Serialize)]
pub struct OutageList {
    /// Newest first.
    outages: Vec<ListedOutage>,
    /// With those past `limit`.
    total: usize,
}

#[derive(Serialize, Deserialize)]
pub struct ListedOutage {
    pub route: Arc<str>,
    pub began: String,
    pub ended: Option<String>,
    pub reason: Box<str>,
    pub end_reason: Option<Box<str>>,
    pub mode: Mode,
    #[serde(flatten)]
    pub cost: OutageCost,
}

impl From<&OutageRecord> for ListedOutage {
    fn from(outage: &OutageRecord) -> Self {
        let OutageRecord { route, began, ended, reason, end_reason, mode, cost } = outage.clone();
        Self { route, began: time(began), ended: ended.map(time), reason, end_reason, mode, cost }
    }
}

#[derive(Serialize)]
pub struct FigureList {
    /// Oldest first, and only where there were calls.
    routes: BTreeMap<Arc<str>, Vec<Figure>>,
}

#[derive(Serialize)]
struct Figure {
    time: String,
    seconds: u64,
    success: u32,
    failure: u32,
    ignored: u32,
    blocked: u32,
    latency_ms: Option<f64>,
}

pub async fn outages(
    State(admin): State<Arc<Admin>>,
    Query(query): Query<Vec<(String, String)>>,
) -> Result<Json<OutageList>, Response> {
    let (mut route, mut limit) = (None::<Arc<str>>, usize::MAX);
    for (name, value) in &query {
        match &**name {
            "route" => route = Some(normalized_name(value).into()),
            "limit" => limit = value.parse().map_err(|_| bad_request("limit: it is a whole number"))?,
            _ => return Err(bad_request("the parameters are route and limit, as in ?route=charge")),
        }
    }
    let (routing, history) = (admin.proxy.routing.load_full(), &admin.proxy.common.history);
    routing.routes.iter().for_each(|route| route.live.update_outage());
    let is_chosen = |outage: &&OutageRecord| route.as_ref().is_none_or(|name| *name == outage.route);
    let list = newest(history.outages.lock().iter().filter(is_chosen).collect(), limit);
    // A misspelt name must not pass for a route with no outages.
    if let Some(name) = route.filter(|name| list.total == 0 && routing.named(name).is_none()) {
        return Err(no_such_route(&name, &routing));
    }
    let _ = tokio::time::timeout(SAVE_WITHIN, history.until_saved()).await;
    Ok(Json(list))
}

fn newest(mut outages: Vec<&OutageRecord>, limit: usize) -> OutageList {
    outages.sort_by_key(|outage| Reverse(outage.began));
    OutageList { total: outages.len(), outages: outages.into_iter().take(limit).map(ListedOutage::from).collect() }
}

pub async fn figures(
    State(admin): State<Arc<Admin>>,
    Query(query): Query<Vec<(String, String)>>,
) -> Result<Json<FigureList>, Response> {
    let (routing, mut routes, mut span) = (admin.proxy.routing.load(), Vec::new(), HOUR);
    for (name, value) in &query {
        match &**name {
            "route" => {
                routes.push(routing.named(&normalized_name(value)).ok_or_else(|| no_such_route(value, &routing))?)
            }
            "since" => {
                span = units::parse_period(value).map_err(|cause| bad_request(&format!("since: {cause}")))?.as_secs();
            }
            _ => return Err(bad_request("the parameters are route and since, as in ?route=charge&since=10m")),
        }
    }
    if routes.is_empty() {
        routes.extend(&routing.routes);
    }
    if routes.len() > MOST_ROUTES {
        return Err(bad_request(&format!("name up to {MOST_ROUTES} routes, as in ?route=charge&route=refund")));
    }
    let routes = routes.into_iter().map(|route| (route.config.name.clone(), figures_of(route, span.min(HOUR))));
    Ok(Json(FigureList { routes: routes.collect() }))
}

fn figures_of(route: &Route, span: u64) -> Vec<Figure> {
    let mut buckets = route.live.buckets(span);
    Bucket::merge(&mut buckets, |_| if span > DETAILED_SPAN { WIDE_BUCKET } else { SAMPLE_EVERY });
    let figure = |bucket: &Bucket| Figure {
        time: time(bucket.start() * 1000),
        seconds: bucket.end() - bucket.start(),
        success: bucket.counts[Counter::Success],
        failure: bucket.counts[Counter::Failure],
        ignored: bucket.counts[Counter::Ignored],
        blocked: bucket.counts[Counter::Blocked],
        latency_ms: bucket.counts.mean_latency_ms(),
    };
    buckets.iter().map(figure).collect()
}

fn time(unix_millis: u64) -> String {
    clock::rfc3339(clock::from_unix_millis(unix_millis))
}

fn bad_request(problem: &str) -> Response {
    refusal(StatusCode::BAD_REQUEST, problem)
}
