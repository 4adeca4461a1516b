//! A call's steps through its route, from asking for a permit to handing it in.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use jiff::Timestamp;

use super::circuit::LastFailure;
use super::{Common, Route};
use crate::policy::Moment;
use crate::policy::admission::{Permit, Refusal};
use crate::policy::breaker::{Blocked, CallIdentity, CallResult, Step};
use crate::policy::health::CallOutcome;
use crate::policy::limiter::{Shared, SharedWaiter};
use crate::telemetry::CallRecord;

impl Route {
    pub fn arrive(&self, call: &CallIdentity, now: Moment) -> Result<(), Refusal> {
        self.live.with(|inner| inner.admission().arrive(call, self.shared(), now))
    }

    /// Whoever gets a permit must [`Self::finish`] it.
    pub fn admit(&self, call: CallIdentity, waiter: SharedWaiter, now: Moment) -> Result<Permit, Refusal> {
        self.live.with(|inner| {
            let permit = inner.admission().admit(call, waiter, self.shared(), now)?;
            inner.budget.count_call(now);
            self.live.common.calls.take(1);
            Ok(permit)
        })
    }

    pub fn next_step(&self, permit: &Permit, now: Moment) -> Step {
        self.live.with(|inner| inner.circuit.breaker.next_step(&permit.circuit_permit, now))
    }

    pub fn proceed(&self, permit: &mut Permit, waiter: SharedWaiter, now: Moment) -> Step {
        self.live.with(|inner| inner.admission().proceed(permit, waiter, now))
    }

    pub fn confirm(&self, permit: &mut Permit, now: Moment) -> Result<(), Blocked> {
        self.live.with(|inner| inner.circuit.breaker.confirm(&mut permit.circuit_permit, now))
    }

    pub fn may_retry(&self, permit: &Permit, now: Moment) -> bool {
        self.live.with(|inner| inner.circuit.breaker.may_retry(&permit.circuit_permit, now))
    }

    /// Decides and draws on the budget in one step. `decide` is told whether the circuit is closed and whether the
    /// budget has room.
    pub fn ask_to_retry(
        &self,
        permit: &Permit,
        now: Moment,
        decide: impl FnOnce(bool, bool) -> Option<Duration>,
    ) -> Option<Duration> {
        self.live.with(|inner| {
            let circuit_closed = inner.circuit.breaker.may_retry(&permit.circuit_permit, now);
            let budget_has_room = inner.budget.has_room(self.config.retry.budget, now);
            decide(circuit_closed, budget_has_room).inspect(|_| inner.budget.count_retry(now))
        })
    }

    pub fn has_waited_usually(&self, permit: &Permit, now: Moment) -> bool {
        self.live.with(|inner| inner.circuit.breaker.has_waited_usually(&permit.circuit_permit, now))
    }

    pub fn stop_timing(&self, permit: &mut Permit) {
        self.live.with(|inner| {
            inner.limiter.stop_waiting(&mut permit.concurrency_permit);
            inner.circuit.breaker.stop_timing(&mut permit.circuit_permit);
        });
    }

    pub fn request_ended(&self, permit: &mut Permit, waiter: SharedWaiter, now: Moment) {
        self.live.with(|inner| {
            inner.limiter.send_late(&mut permit.concurrency_permit, waiter, now);
            inner.circuit.breaker.request_ended(&mut permit.circuit_permit, now);
        });
    }

    /// For an answer whose body is still to come.
    pub fn answer_began(&self, permit: &mut Permit, result: CallResult, now: Moment) {
        self.live.with(|inner| {
            inner.limiter.stop_waiting(&mut permit.concurrency_permit);
            inner.circuit.breaker.answer_began(&mut permit.circuit_permit, self.evidence(result, inner.epoch), now);
        });
    }

    pub fn answer_flows(&self, permit: &mut Permit, result: CallResult, now: Moment) {
        self.live.with(|inner| {
            inner.limiter.stop_waiting(&mut permit.concurrency_permit);
            inner.circuit.breaker.answer_flows(&mut permit.circuit_permit, self.evidence(result, inner.epoch), now);
        });
    }

    pub fn answer_is_silent(&self, permit: &mut Permit, waiter: SharedWaiter, now: Moment) {
        self.live.with(|inner| inner.limiter.start_waiting(&mut permit.concurrency_permit, waiter, now));
    }

    /// Completes the record with what the breaker made of the call.
    pub fn finish(&self, permit: Permit, record: &mut CallRecord, now: Moment) {
        record.would_block = permit.circuit_permit.would_block();
        record.would_wait = permit.circuit_permit.would_wait();
        self.live.with(|inner| {
            let result = self.evidence(record.result(), inner.epoch);
            let outcome = inner.admission().finish(permit, result, now);
            self.live.common.calls.release(1);
            if inner.epoch == self.epoch {
                record.outcome = outcome;
            }
            if outcome == CallOutcome::Failure {
                let failure = LastFailure { time: Timestamp::now(), status: record.status, error: record.error };
                inner.circuit.last_failure = Some(failure);
            }
            if outcome == CallOutcome::Failure || record.is_in_doubt {
                inner.cost.count(
                    record.started.now,
                    outcome == CallOutcome::Failure,
                    record.is_in_doubt,
                    &self.live.counters,
                );
            }
        });
    }

    /// A call that began before the upstream's URL changed went to the old one, and says nothing of the new.
    fn evidence(&self, result: CallResult, epoch: u64) -> CallResult {
        if epoch == self.epoch { result } else { CallOutcome::Ignored.into() }
    }

    fn shared(&self) -> Shared {
        let Common { calls, spare_calls, .. } = &*self.live.common;
        Shared::of(calls.used(), calls.limit(), spare_calls.load(Relaxed), self.has_others)
    }
}
