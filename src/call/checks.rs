//! Gathers what the journal needs to decide on a write, beyond what it stores: the key's age, and the claims that the
//! write would have had under its route's earlier configurations.

use std::sync::Arc;

use hyper::header::HeaderValue;
use hyper::{Method, Uri};

use super::request::OutgoingRequest;
use super::state::Call;
use crate::http::fields::{self, Message};
use crate::journal::{Checks, Scope};
use crate::key::Claim;
use crate::route::Route;

/// Returns the scopes, other than its present one, in which this call's route may have made claims.
pub fn other_scopes(call: &Call) -> Vec<Arc<Scope>> {
    match call.route.as_ref().and_then(|route| Some((&route.config.name, route.scope.as_ref()?))) {
        Some((name, own)) if call.delivery.is_write() => call.caller.proxy.journal.other_scopes(name, own),
        _ => Vec::new(),
    }
}

/// Returns a write's checks, or `None` in the usual case, in which it has neither a claim nor a key's age.
pub async fn checks(call: &Call, request: &OutgoingRequest, others: &[Arc<Scope>]) -> Option<Box<Checks>> {
    let own = call.route.as_ref()?.scope.as_ref().filter(|_| call.delivery.is_write());
    if own.is_none() && request.keys.age.is_none() {
        return None;
    }
    let scopes = own.into_iter().chain(others.iter().map(|scope| &**scope)).map(|scope| scope.text.clone()).collect();
    let other_claims = if others.is_empty() { None } else { Box::pin(claims_in(others, call, request)).await };
    let other_claims = other_claims.unwrap_or_default();
    Some(Box::new(Checks { key_age: request.keys.age, scopes, other_claims, arrived: call.record.started.uptime }))
}

async fn claims_in(scopes: &[Arc<Scope>], call: &Call, request: &OutgoingRequest) -> Option<Vec<Claim>> {
    let sent = request.message.as_ref()?;
    let target = request.callers_target.as_ref().unwrap_or(sent.uri());
    let wanted = WantedClaims {
        scopes: scopes.to_vec(),
        route: call.route.clone()?,
        header_key: request.keys.first.clone(),
        method: sent.method().clone(),
        target: target.clone(),
    };
    fields::read(sent.headers(), Some(target), &sent.body().data, &wanted, WantedClaims::find).await
}

/// What a write's claims in other scopes are made from, besides its fields.
#[derive(Clone)]
struct WantedClaims {
    scopes: Vec<Arc<Scope>>,
    route: Arc<Route>,
    header_key: Option<HeaderValue>,
    method: Method,
    target: Uri,
}

impl WantedClaims {
    fn find(&self, message: &Message<'_>) -> Option<Vec<Claim>> {
        let named_key = message.first_of(&self.route.config.idempotency_key).ok();
        let key = named_key.as_ref().map(String::as_bytes).or(self.header_key.as_ref().map(HeaderValue::as_bytes))?;
        Some(self.scopes.iter().map(|scope| scope.claim(key, &self.method, self.target.path(), message)).collect())
    }
}
