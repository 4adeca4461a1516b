//! How a route's limiter and its breaker decide on a call together. The sidecar and the simulator both go through here.

#[cfg(test)]
mod tests;

use super::Moment;
use super::breaker::{Blocked, Breaker, CallIdentity, CallResult, CircuitPermit, Step};
use super::health::CallOutcome;
use super::limiter::{ConcurrencyPermit, Limiter, Shared, Waiter};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Blocked(Blocked),
    /// The route has no place for another call.
    Full,
}

/// What a call needs in order to be sent: a place within the limits, and a ticket from the circuit.
#[derive(Debug)]
pub struct Permit {
    pub concurrency_permit: ConcurrencyPermit,
    pub circuit_permit: CircuitPermit,
}

pub struct Admission<'a, W> {
    pub limiter: &'a mut Limiter<W>,
    pub breaker: &'a mut Breaker,
}

impl<W: Waiter> Admission<'_, W> {
    /// Refuses a call before its body is read, if it would be refused afterwards.
    pub fn arrive(self, call: &CallIdentity, shared: Shared, now: Moment) -> Result<(), Refusal> {
        self.breaker.arrive(call, now).map_err(Refusal::Blocked)?;
        if self.limiter.has_place(shared, now) { Ok(()) } else { Err(Refusal::Full) }
    }

    /// A call whose ticket must wait keeps its place meanwhile, so the limits bound the waiting calls too.
    pub fn admit(self, call: CallIdentity, waiter: W, shared: Shared, now: Moment) -> Result<Permit, Refusal> {
        self.breaker.check(&call, now).map_err(Refusal::Blocked)?;
        let mut concurrency_permit = self.limiter.admit(waiter, shared, now).ok_or(Refusal::Full)?;
        let circuit_permit = self.breaker.issue(call, now);
        if circuit_permit.must_wait() {
            self.limiter.stop_waiting(&mut concurrency_permit);
        }
        Ok(Permit { concurrency_permit, circuit_permit })
    }

    /// For a permit whose ticket must wait. One that is refused is still settled, as ignored.
    pub fn proceed(self, permit: &mut Permit, waiter: W, now: Moment) -> Step {
        let step = self.breaker.proceed(&mut permit.circuit_permit, now);
        if step == Step::Send {
            self.limiter.send_late(&mut permit.concurrency_permit, waiter, now);
        }
        step
    }

    /// Gives what the call counts as.
    pub fn finish(
        self,
        Permit { concurrency_permit, circuit_permit }: Permit,
        result: CallResult,
        now: Moment,
    ) -> CallOutcome {
        let has_failed = result.outcome == CallOutcome::Failure;
        let is_left_over = has_failed && self.limiter.is_left_over(&concurrency_permit, now);
        self.limiter.release(concurrency_permit, result.answered && !has_failed, now);
        if is_left_over {
            self.breaker.finish(circuit_permit, CallOutcome::Ignored, now);
            return CallOutcome::Failure;
        }
        self.breaker.finish(circuit_permit, result, now)
    }
}
