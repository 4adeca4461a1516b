//! A circuit for each tenant that is failing. A healthy tenant takes no memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::repeats::YIELD_FOR;
use super::transitions::FORGET_AFTER;
use super::{CallIdentity, Outage, Tenant};
use crate::policy::Moment;

pub const MOST_TENANTS: usize = 1024;
const LONGEST_NAME: usize = 128;
/// A tenant is calling for this long after its latest call.
const CALLING: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Tenants {
    failing: BTreeMap<u64, Circuit>,
    /// The latest different tenants to call, newest first.
    callers: [Option<Caller>; 4],
}

#[derive(Clone, Copy, Debug)]
struct Caller {
    id: u64,
    at: Moment,
    has_failed: bool,
}

#[derive(Debug)]
struct Circuit {
    name: Arc<str>,
    failures: u32,
    latest_call: Moment,
    /// With a key that hadn't just failed.
    latest_fresh_call: Moment,
    open: Option<Open>,
}

#[derive(Clone, Copy, Debug)]
struct Open {
    outage: Outage,
    next_probe: Moment,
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
        let place = self.callers.iter().position(|caller| caller.is_some_and(|caller| caller.id == id));
        let has_failed = match place.and_then(|place| self.callers[place]) {
            Some(caller) => caller.has_failed,
            None => self.failing.contains_key(&id),
        };
        let last = place.unwrap_or(self.callers.len() - 1);
        self.callers.copy_within(..last, 1);
        self.callers[0] = Some(Caller { id, at: now, has_failed });
    }

    /// How long the tenant's own circuit blocks it.
    pub fn blocked(&self, id: u64, is_repeat: impl FnOnce() -> bool, now: Moment) -> Option<Duration> {
        let circuit = self.failing.get(&id)?;
        let next_probe = circuit.open?.next_probe;
        let until = if is_repeat() { next_probe.max(circuit.latest_fresh_call + YIELD_FOR) } else { next_probe };
        (now < until).then(|| until - now)
    }

    pub fn count_probe(&mut self, id: u64, cooldown: impl FnOnce(&Outage) -> Duration, now: Moment) {
        if let Some(open) = self.failing.get_mut(&id).and_then(|circuit| circuit.open.as_mut()) {
            open.next_probe = now + cooldown(&open.outage);
        }
    }

    pub fn count_success(&mut self, id: u64, sent: Moment, successes_to_close: u32, now: Moment) {
        self.mark(id, false);
        let Some(circuit) = self.failing.get_mut(&id) else { return };
        match &mut circuit.open {
            Some(open) if sent <= open.outage.began() => {}
            Some(open) if open.successes + 1 < successes_to_close => {
                open.outage.count_success();
                open.successes += 1;
                open.next_probe = now;
            }
            _ => drop(self.failing.remove(&id)),
        }
    }

    /// `opens` is the run that opens the tenant's circuit and the outage that then begins, or none where the route's should open instead.
    pub fn count_failure(
        &mut self,
        call: &CallIdentity,
        sent: Moment,
        opens: Option<(u32, Outage)>,
        cooldown: impl FnOnce(&Outage) -> Duration,
        now: Moment,
    ) {
        self.mark(call.tenant_id(), true);
        let Some(Tenant { id, name }) = &call.tenant else { return };
        if self.failing.len() >= MOST_TENANTS && !self.failing.contains_key(id) {
            self.forget_half();
        }
        let circuit = self.failing.entry(*id).or_insert_with(|| Circuit {
            name: name.chars().take(LONGEST_NAME).collect::<String>().into(),
            failures: 0,
            latest_call: now,
            latest_fresh_call: now,
            open: None,
        });
        circuit.failures = circuit.failures.saturating_add(1);
        let outage = match &mut circuit.open {
            Some(open) if sent > open.outage.began() => {
                open.outage.count_failure();
                open.outage
            }
            None if let Some((run, outage)) = opens
                && circuit.failures >= run =>
            {
                outage
            }
            _ => return,
        };
        circuit.open = Some(Open { outage, next_probe: now + cooldown(&outage), successes: 0 });
    }

    /// In a row.
    pub fn failures(&self, id: u64) -> u32 {
        self.failing.get(&id).map_or(0, |circuit| circuit.failures)
    }

    /// Whether any tenant but these is calling, and hasn't just failed.
    pub fn are_others_well(&self, these: &[u64], now: Moment) -> bool {
        let is_well = |caller: &Caller| !caller.has_failed && now < caller.at + CALLING;
        self.callers.iter().flatten().any(|caller| is_well(caller) && !these.contains(&caller.id))
    }

    pub fn open(&self, now: Moment) -> Vec<OpenTenant> {
        let current = self.failing.values().filter(|circuit| now < circuit.latest_call + FORGET_AFTER);
        let view = |circuit: &Circuit| {
            let Open { outage, next_probe, .. } = circuit.open?;
            let next_probe_in = next_probe.saturating_sub(now);
            Some(OpenTenant { name: circuit.name.clone(), since: outage.began(), next_probe_in })
        };
        let mut open: Vec<_> = current.filter_map(view).collect();
        open.sort_by_key(|tenant| tenant.since);
        open
    }

    #[cfg(test)]
    pub fn remembered(&self) -> usize {
        self.failing.len()
    }

    fn mark(&mut self, id: u64, has_failed: bool) {
        if let Some(caller) = self.callers.iter_mut().flatten().find(|caller| caller.id == id) {
            caller.has_failed = has_failed;
        }
    }

    /// Closed circuits go first, and those that have been idle longest.
    fn forget_half(&mut self) {
        let mut order: Vec<_> =
            self.failing.iter().map(|(&id, circuit)| (circuit.open.is_some(), circuit.latest_call, id)).collect();
        order.sort_unstable();
        for (.., id) in &order[..MOST_TENANTS / 2] {
            self.failing.remove(id);
        }
    }
}
