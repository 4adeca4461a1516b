//! What passes between a breaker and a call.

use std::sync::Arc;
use std::time::Duration;

use crate::policy::Moment;
use crate::policy::health::CallOutcome;

/// What a breaker is told about a call.
#[derive(Clone, Debug, Default)]
pub struct CallIdentity {
    /// A hash of its idempotency key, the same on every replica.
    pub key: Option<u64>,
    pub tenant: Option<Tenant>,
    /// It waits on a silence for half of this at most. With none it never waits.
    pub timeout: Option<Duration>,
}

#[derive(Clone, Debug)]
pub struct Tenant {
    /// A hash of the whole value, the same on every replica.
    pub id: u64,
    pub name: Arc<str>,
}

impl CallIdentity {
    /// Calls with no tenant are as of one more, which has no circuit.
    pub(super) fn tenant_id(&self) -> u64 {
        self.tenant.as_ref().map_or(0, |tenant| tenant.id)
    }
}

/// What the breaker asks of its surroundings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Effects {
    /// A silence has begun, and the idle connections may be dead too.
    pub drop_idle_pool: bool,
    /// The calls that wait on a silence should ask again.
    pub wake_waiting: bool,
    /// The fleet should hear from this replica soon.
    pub exchange: bool,
}

/// Permission for one call. It can't be copied, so a call counts once.
#[derive(Debug)]
pub struct CircuitPermit {
    /// `None` for a call that only shadow mode lets through, or that waits.
    pub(super) number: Option<u64>,
    pub(super) issued: Moment,
    /// The head of its answer has come, and the body is streaming.
    pub(super) answered: bool,
    pub(super) counted: bool,
    /// Its wait says nothing of the gateway.
    pub(super) is_untimed: bool,
    pub(super) call: CallIdentity,
    /// While it waits on a silence.
    pub(super) gives_up: Option<Moment>,
    pub(super) would_wait: bool,
}

impl CircuitPermit {
    pub(super) fn new(number: Option<u64>, call: CallIdentity, issued: Moment) -> Self {
        Self {
            number,
            issued,
            answered: false,
            counted: false,
            is_untimed: false,
            call,
            gives_up: None,
            would_wait: false,
        }
    }

    /// The call may not be sent yet.
    pub fn must_wait(&self) -> bool {
        self.gives_up.is_some()
    }

    pub fn would_block(&self) -> bool {
        self.number.is_none() && !self.would_wait && !self.must_wait()
    }

    /// Only shadow mode let it through at once.
    pub fn would_wait(&self) -> bool {
        self.would_wait
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocked {
    /// How long until a call may be let through.
    pub retry_in: Duration,
}

/// How a call ended.
#[derive(Clone, Copy, Debug)]
pub struct CallResult {
    pub outcome: CallOutcome,
    /// The upstream answered, whatever the answer counts as.
    pub answered: bool,
    /// No key or tenant can be the cause of that.
    pub could_not_connect: bool,
    /// How long a failing answer asked to be left alone.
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
