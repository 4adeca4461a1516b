//! The routes that lead to a payment gateway. Each pairs one way of treating keys with one way of setting up breakerd.

use std::time::Duration;

use super::GatewayKind;

/// The routes that resend writes opt in with this header.
pub const RESEND_HEADER: &str = "Idempotency-Key";
/// A gateway that forgets keys does so after this long, which is short enough for a test to wait out.
pub const SHORT_LIFETIME: Duration = Duration::from_millis(800);
const DAY: Duration = Duration::from_hours(24);

/// What a gateway does when a request repeats an idempotency key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeyMemory {
    /// The gateway repeats its first result, and books nothing more.
    Honours,
    /// The gateway honours the key for [`SHORT_LIFETIME`], and then takes a repeat for a new payment.
    Forgets,
    /// The gateway takes every request for a new payment.
    Ignores,
}

/// One API of the gateway, and the settings of breakerd's route to it.
#[derive(Debug)]
pub struct Route {
    pub name: &'static str,
    /// This many new orders in a thousand take the route.
    pub(super) share: u32,
    pub(super) keys: KeyMemory,
    /// The gateway adds `Idempotent-Replayed: true` when it repeats a result.
    pub(super) marks_replays: bool,
    /// This is the upstream's `key_lifetime` setting. Where it is set, it is true of the gateway.
    pub(super) key_lifetime: Option<Duration>,
    pub(super) resends: bool,
    pub refuses_repeats: bool,
    pub(super) has_tenants: bool,
    /// The route sets `failure_statuses = [503]`, which must not take other failures off the list of doubts.
    pub(super) fails_only_on_503: bool,
}

const PLAIN: Route = Route {
    name: "",
    share: 0,
    keys: KeyMemory::Honours,
    marks_replays: false,
    key_lifetime: None,
    resends: false,
    refuses_repeats: false,
    has_tenants: false,
    fails_only_on_503: false,
};

pub static ROUTES: [Route; 9] = [
    Route { name: "marks", share: 160, marks_replays: true, ..PLAIN },
    Route { name: "marks-resend", share: 160, marks_replays: true, resends: true, ..PLAIN },
    Route { name: "silent", share: 60, ..PLAIN },
    Route { name: "silent-resend", share: 110, resends: true, ..PLAIN },
    Route { name: "daily", share: 150, key_lifetime: Some(DAY), has_tenants: true, fails_only_on_503: true, ..PLAIN },
    Route { name: "expires", share: 150, keys: KeyMemory::Forgets, key_lifetime: Some(SHORT_LIFETIME), ..PLAIN },
    Route { name: "forgets", share: 80, keys: KeyMemory::Forgets, marks_replays: true, ..PLAIN },
    Route { name: "ignores", share: 80, keys: KeyMemory::Ignores, ..PLAIN },
    Route { name: "refuse", share: 50, keys: KeyMemory::Ignores, refuses_repeats: true, ..PLAIN },
];

impl Route {
    /// Returns the route's name in breakerd's configuration, which has a copy of each route for each gateway.
    pub fn name_at(&self, gateway: GatewayKind) -> String {
        format!("{gateway}-{}", self.name)
    }

    /// Returns how long breakerd may assume that the gateway honours a key. A route that resends assumes an hour.
    pub(super) fn assumed_lifetime(&self) -> Option<Duration> {
        self.key_lifetime.or(self.resends.then_some(Duration::from_hours(1)))
    }
}

/// Returns the tables of every route to one gateway, and of their upstreams. Each upstream gets `upstream_settings`.
pub fn config(gateway: GatewayKind, upstream_settings: &str) -> String {
    // `key_lifetime` is a setting of an upstream, so the gateway has one upstream for each value.
    let upstream = |lifetime: Option<Duration>| format!("{gateway}-{}", lifetime.unwrap_or_default().as_millis());
    let mut text = String::new();
    for lifetime in [None, Some(SHORT_LIFETIME), Some(DAY)] {
        text += &format!("[upstreams.{}]\n{upstream_settings}\n", upstream(lifetime));
        if let Some(lifetime) = lifetime {
            text += &format!("key_lifetime = '{}ms'\n", lifetime.as_millis());
        }
    }
    for route in &ROUTES {
        text += &format!(
            "[routes.{}]\nupstream = '{}'\npath = '/{gateway}/{}'\nreference = {{ header = 'Order' }}\n",
            route.name_at(gateway),
            upstream(route.key_lifetime),
            route.name,
        );
        if route.resends {
            text += "methods = ['GET', 'POST', 'PUT', 'PATCH', 'DELETE']\n";
            text += &format!("retry.resend_writes_with_header = '{RESEND_HEADER}'\n");
        }
        if route.refuses_repeats {
            text += "repeats = 'refuse'\n";
        }
        if route.has_tenants {
            text += "tenant = { header = 'Merchant' }\n";
        }
        if route.fails_only_on_503 {
            text += "breaker.failure_statuses = [503]\n";
        }
    }
    text
}
