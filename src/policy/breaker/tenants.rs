//! A small circuit for each tenant that is failing, so that one broken account is blocked without blocking the route. A
//! healthy tenant takes no memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::cooldown::FORGET_AFTER;
use super::repeats::YIELD_FOR;
use super::{CallIdentity, OngoingOutage, Tenant};
use crate::policy::Moment;

/// The most failing tenants that a route remembers.
pub const MOST_TENANTS: usize = 1024;
/// The most characters of a tenant's name that are kept for display.
const LONGEST_NAME: usize = 128;
/// A tenant counts as active for this long after its latest call.
const ACTIVE_FOR: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Tenants {
    /// The circuits of the tenants that are failing, by tenant id.
    pub(super) failing: BTreeMap<u64, TenantCircuit>,
    /// The last four different tenants to call, newest first. They show whether anybody else is doing well.
    callers: [Option<RecentTenant>; 4],
}

/// A tenant that called recently, and whether its latest result was a failure.
#[derive(Clone, Copy, Debug)]
struct RecentTenant {
    id: u64,
    at: Moment,
    has_failed: bool,
}

#[derive(Debug)]
pub(super) struct TenantCircuit {
    name: Arc<str>,
    /// How many of the tenant's calls have failed since its circuit was created.
    failures: u32,
    latest_call: Moment,
    /// When the open circuit last saw a call whose key had not failed recently.
    latest_fresh_call: Moment,
    open: Option<OpenState>,
}

/// The progress of a tenant's open circuit. It has no half-open state: a probe may go whenever `next_probe` has passed.
#[derive(Clone, Copy, Debug)]
struct OpenState {
    outage: OngoingOutage,
    next_probe: Moment,
    /// How many probes in a row have succeeded.
    successes: u32,
}

/// A tenant whose own circuit is open.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OpenTenant {
    pub name: Arc<str>,
    pub since: Moment,
    pub next_probe_in: Duration,
}

impl Tenants {
    /// Records that a tenant has called, and forgets its circuit if it had been idle for five minutes. `is_repeat`
    /// tells whether the call's key failed recently.
    pub fn arrive(&mut self, id: u64, is_repeat: impl FnOnce() -> bool, now: Moment) {
        if let Some(circuit) = self.failing.get_mut(&id) {
            let is_stale = now >= circuit.latest_call + FORGET_AFTER;
            circuit.latest_call = now;
            if is_stale {
                self.failing.remove(&id);
            } else if circuit.open.is_some() && !is_repeat() {
                circuit.latest_fresh_call = now;
            }
        }
        let index = self.callers.iter().position(|caller| caller.is_some_and(|caller| caller.id == id));
        let known = index.and_then(|index| self.callers[index]);
        let has_failed = known.map_or_else(|| self.failing.contains_key(&id), |caller| caller.has_failed);
        let last = index.unwrap_or(self.callers.len() - 1);
        self.callers.copy_within(..last, 1);
        self.callers[0] = Some(RecentTenant { id, at: now, has_failed });
    }

    /// Returns how much longer the tenant's own circuit blocks this call. A call whose key failed recently also leaves
    /// the probe to the tenant's other calls.
    pub fn blocked(&self, id: u64, is_repeat: impl FnOnce() -> bool, now: Moment) -> Option<Duration> {
        let circuit = self.failing.get(&id)?;
        let next_probe = circuit.open?.next_probe;
        let until = if is_repeat() { next_probe.max(circuit.latest_fresh_call + YIELD_FOR) } else { next_probe };
        (now < until).then(|| until - now)
    }

    /// Records that a call was let through. If the tenant's circuit is open, its next probe must wait for a cooldown.
    pub fn count_probe(&mut self, id: u64, cooldown: impl FnOnce(&OngoingOutage) -> Duration, now: Moment) {
        if let Some(open) = self.failing.get_mut(&id).and_then(|circuit| circuit.open.as_mut()) {
            open.next_probe = now + cooldown(&open.outage);
        }
    }

    /// Records a success, which closes the tenant's circuit unless more probes are needed. A call that was sent before
    /// the circuit opened is no probe.
    pub fn count_success(&mut self, id: u64, sent: Moment, successes_to_close: u32, now: Moment) {
        self.mark_caller(id, false);
        let Some(circuit) = self.failing.get_mut(&id) else { return };
        match &mut circuit.open {
            Some(open) if sent <= open.outage.began => {}
            Some(open) if open.successes + 1 < successes_to_close => {
                open.outage.count_success();
                open.successes += 1;
                open.next_probe = now;
            }
            _ => drop(self.failing.remove(&id)),
        }
    }

    /// Records a failure, which opens the tenant's circuit if it completes a run or was a probe.
    ///
    /// `opens` holds the number of failures that opens the circuit, and the outage that would then begin. It is `None`
    /// if no other tenant is doing well, since the route's circuit should open instead.
    pub fn count_failure(
        &mut self,
        call: &CallIdentity,
        sent: Moment,
        opens: Option<(u32, OngoingOutage)>,
        cooldown: impl FnOnce(&OngoingOutage) -> Duration,
        now: Moment,
    ) {
        self.mark_caller(call.tenant_id(), true);
        let Some(Tenant { id, name }) = &call.tenant else { return };
        if self.failing.len() >= MOST_TENANTS && !self.failing.contains_key(id) {
            self.forget_half();
        }
        let circuit = self.failing.entry(*id).or_insert_with(|| TenantCircuit {
            name: name.chars().take(LONGEST_NAME).collect::<String>().into(),
            failures: 0,
            latest_call: now,
            latest_fresh_call: now,
            open: None,
        });
        circuit.failures = circuit.failures.saturating_add(1);
        let outage = match &mut circuit.open {
            Some(open) if sent > open.outage.began => {
                open.outage.count_failure();
                open.outage
            }
            None if let Some((_, outage)) = opens.filter(|&(run, _)| circuit.failures >= run) => outage,
            _ => return,
        };
        circuit.open = Some(OpenState { outage, next_probe: now + cooldown(&outage), successes: 0 });
    }

    /// Returns how many of the tenant's calls have failed since it was last healthy.
    pub fn failures(&self, id: u64) -> u32 {
        self.failing.get(&id).map_or(0, |circuit| circuit.failures)
    }

    /// Returns whether an active tenant, other than `these`, did not fail on its latest call.
    pub fn are_others_well(&self, these: &[u64], now: Moment) -> bool {
        let is_well = |caller: &RecentTenant| !caller.has_failed && now < caller.at + ACTIVE_FOR;
        self.callers.iter().flatten().any(|caller| is_well(caller) && !these.contains(&caller.id))
    }

    /// Returns the tenants whose circuits are open and not idle, starting with the one that opened first.
    pub fn open(&self, now: Moment) -> Vec<OpenTenant> {
        let current = self.failing.values().filter(|circuit| now < circuit.latest_call + FORGET_AFTER);
        let view = |circuit: &TenantCircuit| {
            let OpenState { outage, next_probe, .. } = circuit.open?;
            let next_probe_in = next_probe.saturating_sub(now);
            Some(OpenTenant { name: circuit.name.clone(), since: outage.began, next_probe_in })
        };
        let mut open: Vec<_> = current.filter_map(view).collect();
        open.sort_by_key(|tenant| tenant.since);
        open
    }

    fn mark_caller(&mut self, id: u64, has_failed: bool) {
        if let Some(caller) = self.callers.iter_mut().flatten().find(|caller| caller.id == id) {
            caller.has_failed = has_failed;
        }
    }

    /// Makes room by forgetting half of the circuits: closed ones before open ones, and the longest idle first.
    fn forget_half(&mut self) {
        let mut order: Vec<_> =
            self.failing.iter().map(|(&id, circuit)| (circuit.open.is_some(), circuit.latest_call, id)).collect();
        order.sort_unstable();
        for (.., id) in &order[..MOST_TENANTS / 2] {
            self.failing.remove(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::breaker::{Auto, Breaker, CallIdentity, Settings, Tenant};
    use crate::policy::health::CallOutcome::{Failure, Success};

    #[test]
    fn many_tenants_leave_memory_bounded_and_an_open_one_open() {
        crowd_of(50_000);
    }

    #[test]
    #[ignore = "slow in a debug build"]
    fn a_million_tenants_leave_memory_bounded() {
        crowd_of(1_000_000);
    }

    fn crowd_of(tenants: u64) {
        let mut breaker = Breaker::new(Settings::default().with_cooldown(Auto::Exactly(Duration::from_secs(100))), 1);
        let now = Duration::from_secs(1);
        let mut is_sent = |id, outcome| {
            let call = CallIdentity { tenant: Some(Tenant { id, name: "acct".into() }), ..CallIdentity::default() };
            let permit = breaker.arrive(&call, now).and_then(|()| breaker.admit(call, now));
            permit.map(|permit| breaker.finish(permit, outcome, now)).is_ok()
        };
        is_sent(2, Success);
        while is_sent(1, Failure) {}
        assert!((3..3 + tenants).all(|id| is_sent(id, if id % 5 == 0 { Failure } else { Success })));
        assert!(breaker.tenants.as_ref().unwrap().failing.len() <= MOST_TENANTS);
        assert_eq!(breaker.open_tenants(now).len(), 1);
    }
}
