//! What the journal keeps of a request: names and hashes, but never a body, a path, a key or a credential.

use std::borrow::Cow;
use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use hyper::header::{AUTHORIZATION, HeaderName};
use hyper::{HeaderMap, Method};
use serde::{Deserialize, Deserializer, Serialize};

use super::clock::Now;
use super::scope::{ClaimParts, segments};
use crate::http::sensitive;
use crate::key::{Claim, Id, KeyHash, TraceId};
use crate::policy::keep::Keep;
use crate::policy::repeat::WriteIdentity;

static CREDENTIALS: [HeaderName; 2] = [AUTHORIZATION, HeaderName::from_static("x-api-key")];

thread_local! {
    /// A service sends most writes to one path with the same credentials, so each worker keeps its latest fingerprint
    /// with the parts that it was made from.
    static LATEST: RefCell<Option<(Vec<u8>, Fingerprint)>> = const { RefCell::new(None) };
}

/// What a call tells the journal about its request.
pub struct RequestFacts<'a> {
    pub route: &'a Arc<str>,
    pub upstream: KeyHash,
    pub replica: &'a Arc<str>,
    pub method: &'a Method,
    pub method_name: &'static str,
    /// This is the path as the caller sent it.
    pub path: &'a str,
    /// A GET that is a write has no body, so its query says what it does. Any other write has `None`.
    pub query: Option<&'a str>,
    /// This is the value of the field that the route's `when` tests. It tells apart operations that share a path.
    pub action: Option<&'a str>,
    /// The journal reads only `Authorization` and `X-API-Key`.
    pub headers: &'a HeaderMap,
    /// The first key stands for the payment.
    pub keys: Vec<KeyHash>,
    /// This is the first key in clear. Only a write under `repeats = "refuse"` has it.
    pub claimed_key: Option<&'a [u8]>,
    pub reference: Option<Arc<str>>,
    /// This is the tenant as the list of doubts shows it, so it may be dropped or shortened.
    pub tenant: Option<Arc<str>>,
    /// This is the tenant as the caller sent it. It is hashed, and never stored.
    pub whole_tenant: Option<&'a str>,
    pub trace_id: Option<TraceId>,
    /// This is when the request arrived, as `clock::uptime` gave it. A step of the wall clock can't change it.
    pub arrived: Duration,
    pub keep: Keep,
    pub checks: Option<Box<Checks>>,
}

/// What is needed to decide whether a write may be sent, and is not stored with it.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Checks {
    /// `Breakerd-Key-Created` said that the key was this many milliseconds old when the request arrived.
    pub key_age: Option<i64>,
    /// These are the scopes in which a claim is checked. The first is the write's own.
    pub scopes: Vec<Arc<str>>,
    /// The write would have these claims in the other scopes.
    pub other_claims: Vec<Claim>,
    /// This is when the request arrived, as `clock::uptime` gave it. A step of the wall clock can't change it.
    #[serde(skip)]
    pub arrived: Duration,
}

/// A write, as it is recorded before its first byte is sent. The fields' names and their order are stored formats.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Write {
    pub id: Id,
    pub route: Arc<str>,
    /// This is the hash of the upstream's URL.
    pub upstream: KeyHash,
    pub replica: Arc<str>,
    pub method: Cow<'static, str>,
    /// The first key stands for the payment.
    pub keys: Vec<KeyHash>,
    pub claim: Option<Claim>,
    #[serde(default, deserialize_with = "without_card_data")]
    pub reference: Option<Arc<str>>,
    #[serde(default, deserialize_with = "without_card_data")]
    pub tenant: Option<Arc<str>>,
    pub trace_id: Option<TraceId>,
    /// A write has none if it has no key, or if the previous release stored it.
    pub fingerprint: Option<Fingerprint>,
    #[serde(default)]
    pub keep: Keep,
    /// The shared clock was this many milliseconds ahead of this journal's steady clock when it learned of the write.
    #[serde(default)]
    pub lead: i64,
    #[serde(skip)]
    pub checks: Option<Box<Checks>>,
}

/// Hashes that tell apart the requests that share a key, such as a capture and its void.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fingerprint {
    /// This is a SHA-256 of the method, the path, the whole tenant, the credentials, and any query or action.
    pub operation: KeyHash,
    /// This is a CRC-32 of the method and the path. It is cheap, and a collision could only refuse a write.
    pub endpoint: u32,
    /// This is a CRC-32 of the whole tenant. A tenant that was dropped keeps only 8 bits, which can't identify a card.
    pub tenant: Option<u32>,
    /// This is a CRC-32 of the action, on a route that has `when`.
    pub action: Option<u32>,
}

impl Write {
    pub(super) fn new(id: Id, lead: i64, facts: RequestFacts<'_>) -> Self {
        Self {
            id,
            claim: facts.claimed_key.map(|key| facts.claim(key)),
            fingerprint: (!facts.keys.is_empty()).then(|| facts.fingerprint()),
            route: facts.route.clone(),
            upstream: facts.upstream,
            replica: facts.replica.clone(),
            method: facts.method_name.into(),
            keys: facts.keys,
            reference: facts.reference,
            tenant: facts.tenant,
            trace_id: facts.trace_id,
            keep: facts.keep,
            lead,
            checks: facts.checks,
        }
    }

    /// Returns the write's own claim, and then those that it would have in its route's other scopes.
    pub(super) fn claims(&self) -> impl Iterator<Item = Claim> {
        self.claim.into_iter().chain(self.checks.iter().flat_map(|checks| checks.other_claims.iter().copied()))
    }

    /// Returns how many milliseconds ago the caller made the key, if it has said so.
    pub(super) fn key_age(&self) -> Option<i64> {
        let checks = self.checks.as_ref()?;
        Some(checks.key_age? + crate::clock::uptime().saturating_sub(checks.arrived).as_millis() as i64)
    }

    /// Returns whether every clock agrees that `time`, which belongs to this write, is more than `millis` ago.
    pub(super) fn is_surely_older(&self, time: u64, millis: u64, now: Now) -> bool {
        now.least_age(time, self.lead) > millis as i64
    }

    pub(super) fn identity(&self) -> WriteIdentity<'_> {
        WriteIdentity {
            key: self.keys.first().map(|key| key.0),
            route: &self.route,
            upstream: self.upstream.0,
            operation: self.fingerprint.map(|fingerprint| fingerprint.operation.0),
            method: &self.method,
            shown_tenant: self.tenant.as_deref(),
            reference: self.reference.as_deref(),
            is_claimed: self.claim.is_some(),
        }
    }

    /// Returns whether sending this write could make the payment of `earlier` a second time.
    ///
    /// A wrong "no" charges twice, so this overlooks all that can change between two attempts at one payment: the
    /// credentials, whether the route names a tenant, and either the route's name or its upstream's URL.
    pub(super) fn may_duplicate(&self, earlier: &Self) -> bool {
        let claims = self.claim.zip(earlier.claim);
        let has_key_of = |one: &Self, other: &Self| other.keys.first().is_some_and(|key| one.keys.contains(key));
        let is_same_route = self.route == earlier.route;
        let is_same_request = match self.fingerprint.zip(earlier.fingerprint) {
            Some((own, other)) => {
                // A route with no `when` serves the actions that the other routes don't.
                let is_same_action = own.action == other.action || is_same_route && agree(own.action, other.action);
                own.endpoint == other.endpoint && agree(own.tenant, other.tenant) && is_same_action
            }
            // The previous release stored no path. If all else in two claims is the same, their paths must differ.
            None if claims.is_some()
                && (self.upstream, self.tenant_start()) == (earlier.upstream, earlier.tenant_start()) =>
            {
                false
            }
            None => agree(self.tenant_start(), earlier.tenant_start()),
        };
        self.claims().any(|own| Some(own) == earlier.claim)
            || is_same_request
                && (is_same_route || self.upstream == earlier.upstream)
                && (has_key_of(self, earlier) || has_key_of(earlier, self))
    }

    /// Returns the part of the shown tenant that both releases keep, since only this one marks a value as shortened.
    fn tenant_start(&self) -> Option<String> {
        self.tenant.as_ref().map(|tenant| tenant.chars().take(127).collect())
    }
}

/// Reads a reference or a tenant, and drops it if it holds card data. The previous release stored such values.
fn without_card_data<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Arc<str>>, D::Error> {
    Ok(Option::<Arc<str>>::deserialize(deserializer)?.filter(|text| sensitive::find(text).is_none()))
}

/// Returns whether two values are the same, or one of them is not known.
fn agree<T: PartialEq>(one: Option<T>, other: Option<T>) -> bool {
    one.zip(other).is_none_or(|(one, other)| one == other)
}

impl RequestFacts<'_> {
    fn claim(&self, key: &[u8]) -> Claim {
        let Self { upstream, method, path, action, .. } = *self;
        ClaimParts { upstream, key, tenant: self.whole_tenant, method, path, action }.claim()
    }

    fn fingerprint(&self) -> Fingerprint {
        let mut parts = Vec::with_capacity(256);
        add_part(&mut parts, b'M', self.method.as_str().as_bytes());
        add_part(&mut parts, b'P', self.path.as_bytes());
        let caller_start = parts.len();
        let tenant = self.whole_tenant.unwrap_or_default().as_bytes();
        add_part(&mut parts, b'T', tenant);
        for (name, label) in CREDENTIALS.iter().zip(*b"AK") {
            for value in self.headers.get_all(name) {
                add_part(&mut parts, label, value.as_bytes());
            }
        }
        for (label, part) in [(b'Q', self.query), (b'W', self.action)] {
            if let Some(part) = part {
                add_part(&mut parts, label, part.as_bytes());
            }
        }
        LATEST.with_borrow_mut(|latest| match latest {
            Some((known, fingerprint)) if verify_slices_are_equal(known, &parts).is_ok() => *fingerprint,
            _ => {
                let fingerprint = self.hash(tenant, &parts[caller_start..]);
                latest.insert((parts, fingerprint)).1
            }
        })
    }

    /// Makes a fingerprint. `caller` has the parts that follow the path, from the tenant on.
    fn hash(&self, tenant: &[u8], caller: &[u8]) -> Fingerprint {
        let mut text = Vec::with_capacity(256);
        add_part(&mut text, b'M', self.method.as_str().as_bytes());
        for segment in segments(self.path) {
            add_part(&mut text, b'P', &segment);
        }
        let endpoint = crc32fast::hash(&text);
        text.extend_from_slice(caller);
        let kept_bits = if self.tenant.is_some() { u32::MAX } else { 0xff };
        let tenant = (!tenant.is_empty()).then(|| crc32fast::hash(tenant) & kept_bits);
        let action = self.action.map(|action| crc32fast::hash(action.as_bytes()));
        Fingerprint { operation: KeyHash::of(&text), endpoint, tenant, action }
    }
}

/// Adds a part after its label and its length, so that no two lists of parts make the same text.
fn add_part(text: &mut Vec<u8>, label: u8, part: &[u8]) {
    let [a, b, c, d] = (part.len() as u32).to_be_bytes();
    text.extend_from_slice(&[label, a, b, c, d]);
    text.extend_from_slice(part);
}
