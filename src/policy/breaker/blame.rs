//! Decides whether a failure is the fault of one request, one tenant or the gateway, so that one bad payment or one
//! broken account doesn't open the circuit for everybody.

use std::time::Duration;

use super::repeats::YIELD_FOR;
use super::results::SHORTEST_RUN;
use super::{Auto, Breaker, CallIdentity, CallResult, OngoingOutage, OpenTenant, Phase};
use crate::policy::Moment;
use crate::policy::health::CallOutcome;

/// What a call's result is put down to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Blame {
    /// The result counts for the route. The number is the hash of the key or tenant that may yet prove to be the cause,
    /// or 0 if there is none.
    Gateway(u64),
    /// The same idempotency key failed recently. Only a fixed `consecutive_failures` counts such a repeat.
    Request,
    /// The tenant's previous call failed too, while other tenants are doing well.
    Tenant,
}

impl Breaker {
    /// Returns the tenants whose own circuits are open, starting with the one that opened first.
    pub fn open_tenants(&self, now: Moment) -> Vec<OpenTenant> {
        self.tenants.as_ref().map_or_else(Vec::new, |tenants| tenants.open(now))
    }

    /// Records that the call's tenant is active, and whether the call would make a good probe.
    pub(super) fn note_caller(&mut self, call: &CallIdentity, now: Moment) {
        if call.tenant.is_some() || self.tenants.is_some() {
            let is_repeat = || self.failed_keys.contains(call.key, now);
            self.tenants.get_or_insert_default().arrive(call.tenant_id(), is_repeat, now);
        }
        if !matches!(self.phase, Phase::Closed) && !self.is_likely_to_fail(call, now) {
            self.latest_fresh_call = Some(now);
        }
    }

    /// Returns how long this call is kept out because of its key or tenant, even if the route's circuit admits others.
    pub(super) fn caller_waits(&self, call: &CallIdentity, now: Moment) -> Option<Duration> {
        let yields = match self.phase {
            Phase::Held(_) => return None,
            Phase::HalfOpen { .. } if self.is_likely_to_fail(call, now) => self.latest_fresh_call,
            _ => None,
        };
        yields.map(|latest| (latest + YIELD_FOR).saturating_sub(now)).filter(|wait| !wait.is_zero()).or_else(|| {
            self.tenants.as_ref()?.blocked(call.tenant_id(), || self.failed_keys.contains(call.key, now), now)
        })
    }

    /// Treats the call as its tenant's probe, if that tenant's circuit is open.
    pub(super) fn count_tenants_probe(&mut self, call: &CallIdentity, now: Moment) {
        if let Some(tenants) = &mut self.tenants {
            tenants.count_probe(call.tenant_id(), |outage| outage.cooldown(&self.settings, &self.traffic, now), now);
        }
    }

    /// Records the result for the call's key and tenant, and returns what it is put down to.
    pub(super) fn blame(&mut self, call: &CallIdentity, sent: Moment, result: CallResult, now: Moment) -> Blame {
        let id = call.tenant_id();
        if result.outcome == CallOutcome::Success {
            if matches!(self.phase, Phase::Closed) {
                self.latest_fresh_call = Some(now);
            }
            if let Some(tenants) = &mut self.tenants {
                tenants.count_success(id, sent, self.settings.successes_to_close, now);
            }
        }
        if result.outcome != CallOutcome::Failure || result.could_not_connect || self.hold().is_some() {
            return Blame::Gateway(0);
        }
        let is_repeat = call.key.is_some_and(|key| self.failed_keys.add(key, now));
        let mut blame = if is_repeat { Blame::Request } else { Blame::Gateway(call.key.unwrap_or(0)) };
        if self.tenants.is_none() || is_repeat && self.settings.consecutive_failures == Auto::Fitted {
            return blame;
        }
        let run = self.run_needed(self.traffic.rate());
        let Self { tenants: Some(tenants), settings, traffic, .. } = self else { return blame };
        let is_alone = call.tenant.is_some() && tenants.are_others_well(&[id], now);
        if is_alone {
            blame = if tenants.failures(id) > 0 { Blame::Tenant } else { Blame::Gateway(id) };
        }
        let cooldown = |outage: &OngoingOutage| {
            let asked = result.retry_after.filter(|_| outage.honours_retry_after(settings)).unwrap_or_default();
            outage.cooldown(settings, traffic, now).max(asked.min(settings.max_cooldown))
        };
        let opens = is_alone.then(|| (run, OngoingOutage::beginning(now, traffic)));
        tenants.count_failure(call, sent, opens, cooldown, now);
        blame
    }

    /// Returns whether the hanging calls all belong to one or two tenants, while another tenant is doing well.
    pub(super) fn is_tenants_stall(&self, now: Moment) -> bool {
        let Some(tenants) = &self.tenants else { return false };
        self.stall.few_tenants().is_some_and(|few| !few.contains(&0) && tenants.are_others_well(&few, now))
    }

    fn is_likely_to_fail(&self, call: &CallIdentity, now: Moment) -> bool {
        self.failed_keys.contains(call.key, now)
            || self.tenants.as_ref().is_some_and(|tenants| tenants.failures(call.tenant_id()) >= SHORTEST_RUN)
    }
}
