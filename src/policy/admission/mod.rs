//! Decides whether a call may go, by asking the route's breaker and its limiter together. The sidecar and the
//! simulation both use this module, so they decide alike.

#[cfg(test)]
mod tests;

use std::ops::Deref;

use super::Moment;
use super::breaker::{Blocked, Breaker, CallIdentity, CallResult, CircuitPermit, Step};
use super::health::CallOutcome;
use super::limiter::{ConcurrencyPermit, Full, Limiter, SharedPermits, Waiter};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The route's circuit, or the tenant's, blocks the call.
    Blocked(Blocked),
    /// The route already has as many calls in flight as it may.
    Full(Full),
}

/// The two permits that a call needs in order to be sent: the limiter's and the breaker's.
#[derive(Debug)]
pub struct Permit {
    pub concurrency: ConcurrencyPermit,
    pub circuit: CircuitPermit,
}

/// A route's limiter and breaker, borrowed for one step of a call.
///
/// For each call, use [`arrive`](Self::arrive) before its body is read and [`admit`](Self::admit) afterwards. If the
/// permit [must wait](CircuitPermit::must_wait), repeat [`proceed`](Self::proceed) until the call is sent or refused.
/// Pass every permit to [`finish`](Self::finish), even that of a call which was never sent.
pub struct Admission<'a, W> {
    pub limiter: &'a mut Limiter<W>,
    pub breaker: &'a mut Breaker,
}

impl<W: Deref<Target: Waiter>> Admission<'_, W> {
    /// Records a call's arrival, and refuses it now if [`Self::admit`] would, which saves reading its body.
    pub fn arrive(self, call: &CallIdentity, shared: SharedPermits, now: Moment) -> Result<(), Refusal> {
        self.breaker.arrive(call, now).map_err(Refusal::Blocked)?;
        self.limiter.check(shared, now).map_err(Refusal::Full)
    }

    /// Returns the call's permits. A call that must wait on a silence holds its concurrency permit meanwhile, so the
    /// limits bound the waiting calls too.
    pub fn admit(self, call: CallIdentity, waiter: W, shared: SharedPermits, now: Moment) -> Result<Permit, Refusal> {
        self.breaker.check(&call, now).map_err(Refusal::Blocked)?;
        let mut concurrency = self.limiter.admit(waiter, shared, now).map_err(Refusal::Full)?;
        let circuit = self.breaker.issue(call, now);
        if circuit.must_wait() {
            self.limiter.stop_waiting(&mut concurrency);
        }
        Ok(Permit { concurrency, circuit })
    }

    /// Returns what a call that is waiting on a silence does next. Finish a refused call as `Ignored`.
    pub fn proceed(self, permit: &mut Permit, waiter: W, now: Moment) -> Step {
        let step = self.breaker.proceed(&mut permit.circuit, now);
        if step == Step::Send {
            self.limiter.restart_timing(&mut permit.concurrency, waiter, now);
        }
        step
    }

    /// Takes back a call's permits with its result, and returns what the call counts as. The failure of a call left
    /// over from a hang that has ended is kept from the breaker.
    pub fn finish(self, permit: Permit, result: CallResult, now: Moment) -> CallOutcome {
        let Permit { concurrency, circuit } = permit;
        let has_failed = result.outcome == CallOutcome::Failure;
        let is_left_over = has_failed && self.limiter.is_left_over(&concurrency, now);
        self.limiter.release(concurrency, result.answered && !has_failed, now);
        if is_left_over {
            self.breaker.finish(circuit, CallOutcome::Ignored, now);
            return CallOutcome::Failure;
        }
        self.breaker.finish(circuit, result, now)
    }
}
