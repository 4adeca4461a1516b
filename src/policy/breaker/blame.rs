//! Whose fault a failure is: one request's, one tenant's or the gateway's.

use std::time::Duration;

use super::history::SHORTEST_RUN;
use super::repeats::YIELD_FOR;
use super::{Auto, Blocked, Breaker, CallIdentity, CallResult, Mode, OpenTenant, Outage, Phase};
use crate::policy::Moment;
use crate::policy::health::CallOutcome;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Blame {
    /// The result counts for the route. With it goes the key or tenant that may yet prove to be the cause, or 0.
    Gateway(u64),
    Request,
    Tenant,
}

impl Breaker {
    /// Oldest first.
    pub fn open_tenants(&self, now: Moment) -> Vec<OpenTenant> {
        self.tenants.as_ref().map_or_else(Vec::new, |tenants| tenants.open(now))
    }

    pub(super) fn note_caller(&mut self, call: &CallIdentity, now: Moment) {
        if call.tenant.is_some() || self.tenants.is_some() {
            let is_repeat = || self.failed_keys.contains(call.key, now);
            self.tenants.get_or_insert_default().arrive(call.tenant_id(), is_repeat, now);
        }
        if !matches!(self.phase, Phase::Closed) && !self.is_likely_to_fail(call, now) {
            self.latest_fresh_call = Some(now);
        }
    }

    pub(super) fn blocked_caller(&self, call: &CallIdentity, now: Moment) -> Option<Blocked> {
        let retry_in = self.caller_waits(call, now).filter(|_| self.settings.mode == Mode::Enforce)?;
        Some(Blocked { retry_in })
    }

    /// How long this call is kept out where another would go through.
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

    pub(super) fn count_tenants_probe(&mut self, call: &CallIdentity, now: Moment) {
        if let Some(tenants) = &mut self.tenants {
            let cooldown = |outage: &Outage| outage.cooldown(&self.settings, &self.traffic, self.traffic.rate(), now);
            tenants.count_probe(call.tenant_id(), cooldown, now);
        }
    }

    /// Also counts the result for the call's key and tenant.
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
        let cooldown = |outage: &Outage| {
            let asked = result.retry_after.filter(|_| outage.heeds_retry_after(settings)).unwrap_or_default();
            outage.cooldown(settings, traffic, traffic.rate(), now).max(asked.min(settings.max_cooldown))
        };
        tenants.count_failure(call, sent, is_alone.then(|| (run, Outage::beginning(now, traffic))), cooldown, now);
        blame
    }

    /// Whether the calls that hang are those of a tenant or two, beside others that are well.
    pub(super) fn is_tenants_stall(&self, now: Moment) -> bool {
        let Some(tenants) = &self.tenants else { return false };
        self.stall.few_tenants().is_some_and(|few| !few.contains(&0) && tenants.are_others_well(&few, now))
    }

    fn is_likely_to_fail(&self, call: &CallIdentity, now: Moment) -> bool {
        self.failed_keys.contains(call.key, now)
            || self.tenants.as_ref().is_some_and(|tenants| tenants.failures(call.tenant_id()) >= SHORTEST_RUN)
    }
}
