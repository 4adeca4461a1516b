//! Which payment a request is about: its keys, its reference and its tenant.

use std::sync::Arc;

use hyper::header::HeaderValue;
use hyper::{HeaderMap, Request, Uri};

use super::Call;
use crate::config::{Repeats, RouteConfig};
use crate::http::fields::{Field, Message};
use crate::http::payload::Payload;
use crate::journal::RequestFacts;
use crate::key::KeyHash;
use crate::policy::breaker;
use crate::route::Route;

/// In characters, of what is kept and logged in clear.
const LONGEST_TEXT: usize = 128;

/// A request's keys, from the headers that gateways use.
#[derive(Default)]
pub struct Keys {
    pub hashes: Vec<KeyHash>,
    first: Option<HeaderValue>,
    /// Where others may be: the caller's own target, if the head no longer has that.
    pub target: Option<Uri>,
}

impl Keys {
    pub fn add(&mut self, key: &HeaderValue) {
        if !key.is_empty() {
            self.hashes.push(KeyHash::of(key.as_bytes()));
            self.first.get_or_insert_with(|| key.clone());
        }
    }
}

pub fn fields(route: &RouteConfig) -> impl Iterator<Item = &Field> {
    [&route.idempotency_key, &route.reference, &route.tenant].into_iter().flatten()
}

impl Call {
    /// Gives what the breaker needs to know of it.
    pub(super) fn identify(&mut self, route: &Route, request: &Request<Payload>, keys: Keys) -> breaker::CallIdentity {
        let (config, Keys { mut hashes, first, target }) = (&route.config, keys);
        let target = target.as_ref().unwrap_or(request.uri());
        let [key, reference, tenant] = read(config, request.headers(), target, &request.body().data);
        // It goes first, since an SDK may add a key of its own that is new with each redelivery.
        if let Some(hash) = key.as_ref().map(|key| KeyHash::of(key.as_bytes())) {
            hashes.retain(|&other| other != hash);
            hashes.insert(0, hash);
        }
        self.record.key = hashes.first().copied();
        self.record.reference = reference.as_deref().map(shortened);
        self.record.tenant = tenant.as_deref().map(shortened);
        let whose = tenant.as_ref().zip(self.record.tenant.clone());
        let about = breaker::CallIdentity {
            key: self.record.key.map(|key| key.0),
            tenant: whose.map(|(whole, name)| breaker::Tenant { id: KeyHash::of(whole.as_bytes()).0, name }),
            timeout: None,
        };
        if !self.delivery.is_write() && hashes.is_empty() {
            return about;
        }
        let key = key.as_ref().map(String::as_bytes).or(first.as_ref().map(HeaderValue::as_bytes));
        self.write = Some(self.caller.proxy.journal.describe(RequestFacts {
            route: &config.name,
            upstream: route.upstream_hash,
            replica: &route.replica,
            method: request.method(),
            method_name: self.record.method,
            path: target.path(),
            headers: request.headers(),
            keys: hashes,
            claimed_key: key.filter(|_| config.repeats == Repeats::Refuse && self.delivery.is_write()),
            reference: self.record.reference.clone(),
            tenant: self.record.tenant.clone(),
            whole_tenant: tenant.as_deref(),
            trace_id: self.record.trace_id,
        }));
        about
    }
}

fn read(route: &RouteConfig, headers: &HeaderMap, target: &Uri, body: &[u8]) -> [Option<String>; 3] {
    if fields(route).next().is_none() {
        return Default::default();
    }
    let message = Message::new(headers, Some(target), body);
    [&route.idempotency_key, &route.reference, &route.tenant].map(|field| message.first_of(field).ok())
}

fn shortened(text: &str) -> Arc<str> {
    text[..text.char_indices().nth(LONGEST_TEXT).map_or(text.len(), |(end, _)| end)].into()
}
