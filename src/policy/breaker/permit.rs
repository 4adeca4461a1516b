//! The values that pass between a breaker and the code that makes calls.

use std::sync::Arc;
use std::time::Duration;

use crate::policy::Moment;
use crate::policy::health::CallOutcome;

/// What a breaker is told about a call when it arrives.
#[derive(Clone, Debug, Default)]
pub struct CallIdentity {
    /// A hash of the call's idempotency key. It is the same on every replica.
    pub key: Option<u64>,
    pub tenant: Option<Tenant>,
    /// The call's timeout. The call waits on a silence for at most half of it, and with `None` it never waits.
    pub timeout: Option<Duration>,
}

/// The account that a call is made for, as named by the route's `tenant` field.
#[derive(Clone, Debug)]
pub struct Tenant {
    /// A hash of the field's whole value. It is the same on every replica.
    pub id: u64,
    pub name: Arc<str>,
}

impl CallIdentity {
    /// Returns the tenant's id. Calls with no tenant share the id 0, which never gets a circuit of its own.
    pub(super) fn tenant_id(&self) -> u64 {
        self.tenant.as_ref().map_or(0, |tenant| tenant.id)
    }
}

/// The actions that a breaker asks its owner to take, since it does no I/O itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Effects {
    /// Close the upstream's idle connections: a silence has begun, and they may be dead too.
    pub drop_idle_pool: bool,
    /// Wake the calls that wait on a silence, so that each asks again whether it may go.
    pub wake_waiting: bool,
    /// Start the next gossip round early, because this replica has news for the fleet.
    pub gossip_soon: bool,
}

/// The breaker's permission for one call. It can't be copied, so each call is counted once.
#[derive(Debug, Default)]
pub struct CircuitPermit {
    /// The call's number in the order of admission. It is `None` while the call waits on a silence, and if only shadow
    /// mode let the call through.
    pub(super) number: Option<u64>,
    pub(super) issued: Moment,
    /// Whether [`super::Breaker::response_began`] has already seen this call.
    pub(super) answered: bool,
    /// Whether the result was counted before the call finished, as that of a streaming probe is.
    pub(super) counted: bool,
    /// Whether the call was held up by its caller or by breakerd, so that its latency says nothing about the gateway.
    pub(super) is_untimed: bool,
    pub(super) call: CallIdentity,
    /// When the call will be refused if it is still waiting on a silence. This is `None` if it isn't waiting.
    pub(super) gives_up: Option<Moment>,
    pub(super) would_wait: bool,
}

impl CircuitPermit {
    pub(super) fn new(number: Option<u64>, call: CallIdentity, issued: Moment) -> Self {
        Self { number, issued, call, ..Self::default() }
    }

    /// Returns whether the call has to wait on a silence before it is sent.
    pub fn must_wait(&self) -> bool {
        self.gives_up.is_some()
    }

    /// Returns whether the call would have been blocked, were the breaker not in shadow mode.
    pub fn would_block(&self) -> bool {
        self.number.is_none() && !self.would_wait && !self.must_wait()
    }

    /// Returns whether the call would have waited on a silence, were the breaker not in shadow mode.
    pub fn would_wait(&self) -> bool {
        self.would_wait
    }
}

/// The breaker's refusal of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocked {
    /// How long it is until a call may be let through.
    pub retry_in: Duration,
}

/// How a call ended.
#[derive(Clone, Copy, Debug)]
pub struct CallResult {
    pub outcome: CallOutcome,
    /// Whether the gateway sent a response, even one that counts as a failure.
    pub answered: bool,
    /// Whether the call failed to connect. Such a failure is never blamed on a key or a tenant.
    pub could_not_connect: bool,
    /// The pause that a failed response asked for, in its `Retry-After` header.
    pub retry_after: Option<Duration>,
}

impl From<CallOutcome> for CallResult {
    fn from(outcome: CallOutcome) -> Self {
        Self { outcome, answered: outcome == CallOutcome::Success, could_not_connect: false, retry_after: None }
    }
}

/// The thresholds in force at one moment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Thresholds {
    pub consecutive_failures: u32,
    pub slow_call: Option<Duration>,
    pub cooldown: Duration,
}
