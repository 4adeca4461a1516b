//! Holding circuits open or closed, releasing them, and accepting a gap.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};

use super::guard::{self, Ends};
use super::state::{self, RouteState, no_such_route};
use super::{Admin, refusal};
use crate::config::{closest, normalized_name};
use crate::journal::Override;
use crate::journal::Reach;
use crate::policy::breaker::Control;
use crate::route::Route;
use crate::units;

const LONGEST_REASON: usize = 200;

#[derive(Default)]
struct Terms {
    duration: Option<Duration>,
    reason: Option<Arc<str>>,
    is_local: bool,
}

pub async fn on_route(
    State(admin): State<Arc<Admin>>,
    Extension(ends): Extension<Ends>,
    Path((name, action)): Path<(String, String)>,
    Query(query): Query<Vec<(String, String)>>,
    headers: HeaderMap,
) -> Result<Json<RouteState>, Response> {
    let (control, routing) = (named(&action)?, admin.proxy.routing.load_full());
    let route = routing.named(&normalized_name(&name));
    permit(&admin, ends, &headers, control.name(), route.map(|route| &*route.config.name))?;
    let route = route.ok_or_else(|| no_such_route(&name, &routing))?;
    apply(&admin, ends, control, &[route], &query).await?;
    Ok(Json(RouteState::of(route, &admin)))
}

/// On `?all=true` or `?upstream=NAME`.
pub async fn on_many(
    State(admin): State<Arc<Admin>>,
    Extension(ends): Extension<Ends>,
    Path(action): Path<String>,
    Query(query): Query<Vec<(String, String)>>,
    headers: HeaderMap,
) -> Result<Response, Response> {
    let (control, routing) = (named(&action)?, admin.proxy.routing.load_full());
    permit(&admin, ends, &headers, control.name(), None)?;
    let (choice, query): (Vec<_>, Vec<_>) =
        query.into_iter().partition(|(name, _)| name == "all" || name == "upstream");
    let upstream = match &choice[..] {
        [(name, value)] if name == "upstream" => Some(normalized_name(value)),
        [(_, value)] if value == "true" => None,
        _ => return Err(refusal(StatusCode::BAD_REQUEST, "choose the routes with either ?all=true or ?upstream=NAME")),
    };
    let is_chosen = |route: &&Arc<Route>| upstream.as_ref().is_none_or(|name| **name == *route.upstream.config.name);
    let routes: Vec<_> = routing.routes.iter().filter(is_chosen).collect();
    if let Some(name) = upstream.filter(|_| routes.is_empty()) {
        let near = closest(&name, routing.upstreams.iter().map(|upstream| &*upstream.config.name));
        let hint = near.map(|near| format!(": did you mean {near:?}?")).unwrap_or_default();
        return Err(refusal(StatusCode::NOT_FOUND, &format!("no such upstream{hint}")));
    }
    apply(&admin, ends, control, &routes, &query).await?;
    Ok(state::overview(routes, &admin))
}

pub async fn accept_gap(
    State(admin): State<Arc<Admin>>,
    Extension(ends): Extension<Ends>,
    headers: HeaderMap,
) -> Result<Json<super::JournalState>, Response> {
    permit(&admin, ends, &headers, "accept-gap", None)?;
    tracing::warn!(action = "accept-gap", peer = %ends.peer, "a control was used");
    match admin.proxy.journal.accept_gap().await {
        Reach::FleetIsAway => {
            Err(refusal(StatusCode::SERVICE_UNAVAILABLE, "the fleet could not be reached, so its gap stands"))
        }
        Reach::Replica | Reach::Fleet => Ok(Json(admin.proxy.journal.state())),
    }
}

pub fn permit(
    admin: &Admin,
    ends: Ends,
    headers: &HeaderMap,
    action: &str,
    route: Option<&str>,
) -> Result<(), Response> {
    guard::check(admin.token.load().as_deref(), ends, headers).map_err(|denial| {
        tracing::warn!(route, action, peer = %ends.peer, "a control was refused");
        denial.into_response()
    })
}

pub fn only_here() -> Response {
    let message = "done on this replica only: the fleet could not be reached, and will be told when it can";
    refusal(StatusCode::SERVICE_UNAVAILABLE, message)
}

fn named(action: &str) -> Result<Control, Response> {
    let control = Control::ALL.into_iter().find(|control| control.name() == action);
    control
        .ok_or_else(|| refusal(StatusCode::NOT_FOUND, "no such control: there are force-open, force-close and reset"))
}

async fn apply(
    admin: &Admin,
    ends: Ends,
    control: Control,
    routes: &[&Arc<Route>],
    query: &[(String, String)],
) -> Result<(), Response> {
    let Terms { duration, reason, is_local } =
        terms(control, query).map_err(|problem| refusal(StatusCode::BAD_REQUEST, &problem))?;
    let (journal, action, period) = (&admin.proxy.journal, control.name(), duration.map(units::duration));
    journal.refresh().await;
    let order = |route: &&Arc<Route>| {
        let (name, id) = (route.config.name.clone(), journal.next_id());
        tracing::warn!(route = &*name, action, peer = %ends.peer, r#for = period, reason = reason.as_deref(), "a control was used");
        Override {
            id,
            route: name,
            upstream: route.upstream_hash,
            open: (control != Control::Reset).then_some(control == Control::ForceOpen),
            until: duration.map(|duration| id.millis() + duration.as_millis() as u64),
            reason: reason.clone(),
            is_local,
        }
    };
    let reach = journal.add_overrides(routes.iter().map(order).collect());
    admin.proxy.routing.load().obey(journal);
    if reach.await == Reach::FleetIsAway { Err(only_here()) } else { Ok(()) }
}

/// A misspelt parameter is refused, or it would hold the circuit for good.
fn terms(control: Control, query: &[(String, String)]) -> Result<Terms, String> {
    let mut terms = Terms::default();
    for (index, (name, value)) in query.iter().enumerate() {
        match &**name {
            _ if query[..index].iter().any(|(earlier, _)| earlier == name) => {
                return Err("give each parameter once, as in ?for=10m".to_owned());
            }
            "scope" if value == "local" || value == "fleet" => terms.is_local = value == "local",
            "scope" => return Err("scope is local or fleet".to_owned()),
            _ if control == Control::Reset => return Err("reset takes no parameter but scope".to_owned()),
            "for" => terms.duration = Some(units::parse_period(value).map_err(|problem| format!("for: {problem}"))?),
            "reason" if value.chars().count() > LONGEST_REASON || value.contains(char::is_control) => {
                return Err(format!("reason: it is one line of at most {LONGEST_REASON} characters"));
            }
            "reason" => terms.reason = Some(value.trim()).filter(|reason| !reason.is_empty()).map(Into::into),
            _ => return Err("the parameters are for, reason and scope, as in ?for=10m".to_owned()),
        }
    }
    Ok(terms)
}
