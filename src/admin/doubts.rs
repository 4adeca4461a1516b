//! The writes in doubt, and resolving them.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use axum::{Extension, Json};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::controls::{only_here, permit};
use super::guard::Ends;
use super::state::no_such_route;
use super::{Admin, refusal};
use crate::config::normalized_name;
use crate::journal::Reach;
use crate::journal::{Doubt, Grounds};
use crate::key::{Id, KeyHash, TraceId};
use crate::policy::outcome::Cause;
use crate::{clock, units};

const LARGEST_PAGE: usize = 1000;

#[derive(Serialize, Deserialize)]
pub struct Page {
    pub doubts: Vec<Listed>,
    /// The `after` of the next page.
    pub next: Option<Id>,
    /// False while the fleet can't be asked for its latest.
    pub is_current: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Listed {
    pub id: Id,
    pub time: String,
    pub route: Arc<str>,
    pub replica: Arc<str>,
    pub method: String,
    pub cause: Cause,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_hash: Option<KeyHash>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reference: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace_id: Option<TraceId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upstream_request_id: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
}

impl From<&Doubt> for Listed {
    fn from(Doubt { write, grounds }: &Doubt) -> Self {
        let Grounds { cause, status, upstream_request_id } = grounds.clone();
        Self {
            id: write.id,
            time: clock::rfc3339(clock::from_unix_millis(write.id.millis())),
            route: write.route.clone(),
            replica: write.replica.clone(),
            method: write.method.to_string(),
            cause,
            key_hash: write.keys.first().copied(),
            reference: write.reference.clone(),
            tenant: write.tenant.clone(),
            trace_id: write.trace_id,
            upstream_request_id,
            status,
        }
    }
}

struct Choice {
    /// The last id that is left out.
    after: Id,
    route: Option<String>,
    limit: usize,
}

fn choice(query: &[(String, String)]) -> Result<Choice, String> {
    let mut choice = Choice { after: Id(0), route: None, limit: LARGEST_PAGE };
    for (name, value) in query {
        let problem = |problem: &dyn std::fmt::Display| format!("{name}: {problem}");
        match &**name {
            "since" => {
                let ago = || units::parse_duration(value).map(clock::ago).map_err(|cause| problem(&cause));
                let millis = value.parse::<Timestamp>().or_else(|_| ago())?.as_millisecond().max(0);
                choice.after = choice.after.max(Id::new(millis as u64, 0));
            }
            "after" | "next" => choice.after = choice.after.max(value.parse().map_err(|cause| problem(&cause))?),
            "route" => choice.route = Some(normalized_name(value)),
            "limit" => {
                let limit = value.parse().ok().filter(|limit| (1..=LARGEST_PAGE).contains(limit));
                choice.limit = limit.ok_or_else(|| problem(&format_args!("it is from 1 to {LARGEST_PAGE}")))?;
            }
            _ => return Err("the parameters are since, route, after and limit, as in ?since=24h".to_owned()),
        }
    }
    Ok(choice)
}

pub async fn list(
    State(admin): State<Arc<Admin>>,
    Extension(ends): Extension<Ends>,
    Query(query): Query<Vec<(String, String)>>,
    headers: HeaderMap,
) -> Result<Json<Page>, Response> {
    permit(&admin, ends, &headers, "doubts", None)?;
    let Choice { after, route, limit } =
        choice(&query).map_err(|problem| refusal(StatusCode::BAD_REQUEST, &problem))?;
    let is_current = admin.proxy.journal.refresh().await != Reach::FleetIsAway;
    let (routing, state) = (admin.proxy.routing.load(), admin.proxy.journal.store.state());
    // A misspelt name must not pass for a route with no doubts.
    if let Some(name) =
        route.as_deref().filter(|&name| routing.named(name).is_none() && !state.doubts_by_route().contains_key(name))
    {
        return Err(no_such_route(name, &routing));
    }
    let mut later = state.contents.doubts.after(after, route.as_deref());
    let doubts: Vec<_> = later.by_ref().take(limit).map(|doubt| Listed::from(&doubt)).collect();
    let next = later.next().and(doubts.last()).map(|last| last.id);
    Ok(Json(Page { doubts, next, is_current }))
}

#[derive(Serialize, Deserialize)]
pub struct Resolved {
    pub id: Id,
    #[serde(rename = "as")]
    pub verdict: String,
}

pub async fn resolve(
    State(admin): State<Arc<Admin>>,
    Extension(ends): Extension<Ends>,
    Path(id): Path<String>,
    Query(query): Query<Vec<(String, String)>>,
    headers: HeaderMap,
) -> Result<Json<Resolved>, Response> {
    permit(&admin, ends, &headers, "resolve", None)?;
    let verdict = match &query[..] {
        [(name, verdict)] if name == "as" && ["made", "not_made"].contains(&&**verdict) => verdict.clone(),
        _ => {
            return Err(refusal(
                StatusCode::BAD_REQUEST,
                "say what became of the payment, with ?as=made or ?as=not_made",
            ));
        }
    };
    let unknown =
        || refusal(StatusCode::NOT_FOUND, "no write with that id is in doubt: it may have been resolved already");
    let (id, journal) = (id.trim().parse().map_err(|_| unknown())?, &admin.proxy.journal);
    journal.refresh().await;
    let reach = journal.resolve(id, verdict == "made").await.ok_or_else(unknown)?;
    tracing::warn!(%id, action = "resolve", r#as = verdict, peer = %ends.peer, "a control was used");
    if reach == Reach::FleetIsAway { Err(only_here()) } else { Ok(Json(Resolved { id, verdict })) }
}
