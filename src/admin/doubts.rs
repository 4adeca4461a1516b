//! The writes in doubt, and resolving them.

use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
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
use crate::journal::{Doubt, Grounds, Outcome, Reach, Resolution, ResolveError, Row};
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
    /// The other fields describe the first of these attempts. A sidecar of the first release doesn't send the count.
    pub attempts: Option<u64>,
    /// Only a row with several attempts has this field and the next.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_ended: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub got_2xx: Option<bool>,
}

impl From<Row> for Listed {
    fn from(Row { first, attempts, got_2xx, last_ended }: Row) -> Self {
        let time = |millis| clock::rfc3339(clock::from_unix_millis(millis));
        let first_sent = first.first_attempt().millis();
        let Doubt { write, grounds: Grounds { cause, status, upstream_request_id }, .. } = first;
        Self {
            id: write.id,
            time: time(first_sent),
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
            attempts: Some(attempts),
            last_ended: (attempts > 1).then(|| time(last_ended)),
            got_2xx: (attempts > 1).then_some(got_2xx),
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
    let (routing, journal) = (admin.proxy.routing.load(), &admin.proxy.journal);
    // A misspelt name must not pass for a route with no doubts.
    if let Some(name) =
        route.as_deref().filter(|&name| routing.named(name).is_none() && journal.doubts_on_route(name) == 0)
    {
        return Err(no_such_route(name, &routing));
    }
    let mut later = journal.doubts(after, route.as_deref(), limit + 1).into_iter();
    let doubts: Vec<_> = later.by_ref().take(limit).map(Listed::from).collect();
    let next = later.next().and(doubts.last()).map(|last| last.id);
    Ok(Json(Page { doubts, next, is_current }))
}

#[derive(Serialize, Deserialize)]
pub struct Resolved {
    pub id: Id,
    #[serde(rename = "as")]
    pub verdict: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ResolveQuery {
    r#as: String,
    /// The row is resolved only if it still has this many attempts.
    attempts: Option<u64>,
}

pub async fn resolve(
    State(admin): State<Arc<Admin>>,
    Extension(ends): Extension<Ends>,
    Path(id): Path<String>,
    query: Result<Query<ResolveQuery>, QueryRejection>,
    headers: HeaderMap,
) -> Result<Json<Resolved>, Response> {
    permit(&admin, ends, &headers, "resolve", None)?;
    let query = query.ok().filter(|query| ["made", "not_made"].contains(&&*query.r#as));
    let usage = || refusal(StatusCode::BAD_REQUEST, "say what became of the payment, with ?as=made or ?as=not_made");
    let Query(ResolveQuery { r#as: verdict, attempts }) = query.ok_or_else(usage)?;
    let unknown =
        || refusal(StatusCode::NOT_FOUND, "no write with that id is in doubt: it may have been resolved already");
    let (id, journal) = (id.trim().parse().map_err(|_| unknown())?, &admin.proxy.journal);
    journal.refresh().await;
    let outcome = if verdict == "made" { Outcome::Made } else { Outcome::NotMade };
    let by = if admin.token.load().is_some() { "admin" } else { "local" };
    let resolution = Resolution { by: Some(by.into()), ..Resolution::new(outcome, clock::unix_millis()) };
    let reach = journal.resolve(id, resolution, attempts).await.map_err(|error| match error {
        ResolveError::NotInDoubt => unknown(),
        ResolveError::OtherAttempts(count) => refusal(
            StatusCode::CONFLICT,
            &format!("the write now has {count} attempts: ask the gateway about it again"),
        ),
    })?;
    tracing::warn!(%id, action = "resolve", r#as = verdict, peer = %ends.peer, "a control was used");
    if reach == Reach::FleetIsAway { Err(only_here()) } else { Ok(Json(Resolved { id, verdict })) }
}
