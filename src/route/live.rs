//! What a route keeps across reloads: its limiter, retry budget, counters and circuit, shared between workers.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::AbortHandle;

use super::Common;
use super::circuit::{Circuit, View};
use super::cost::CostMeter;
use crate::clock;
use crate::config::RouteConfig;
use crate::journal::Override;
use crate::policy::Moment;
use crate::policy::admission::Admission;
use crate::policy::breaker::{Change, Mode, OpenTenant, Report, State};
use crate::policy::gossip::Heard;
use crate::policy::limiter::{Limiter, SharedWaiter};
use crate::policy::retry::Budget;
use crate::telemetry::Counters;
use crate::telemetry::history::{Bucket, CallCounts, OutageRecord, Samples};
use crate::upstream::{Pool, Upstream};

pub struct Live {
    name: Arc<str>,
    pub(super) common: Arc<Common>,
    inner: Mutex<Inner>,
    pub counters: Counters,
    samples: Mutex<Samples>,
    /// For the calls that wait on a silence.
    pub wake_waiting: Notify,
    waiting: AtomicUsize,
    /// Hashes of the gRPC methods whose answers stay open.
    pub subscriptions: Mutex<Vec<u32>>,
}

pub struct Waiting<'a>(&'a AtomicUsize);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

pub(super) struct Inner {
    pub limiter: Limiter<SharedWaiter>,
    pub budget: Budget,
    pub circuit: Circuit,
    pub cost: CostMeter,
    /// Counts the changes of the upstream's URL.
    pub epoch: u64,
    pool: Weak<Pool>,
    alarm: Option<(Moment, AbortHandle)>,
}

impl Inner {
    pub fn admission(&mut self) -> Admission<'_, SharedWaiter> {
        Admission { limiter: &mut self.limiter, breaker: &mut self.circuit.breaker }
    }
}

impl Live {
    pub(super) fn new(config: &RouteConfig, upstream: &Upstream, common: Arc<Common>) -> Self {
        let inner = Inner {
            limiter: Limiter::new(config.max_in_flight),
            budget: Budget::default(),
            circuit: Circuit::new(config.breaker.clone()),
            cost: CostMeter::default(),
            epoch: 0,
            pool: Arc::downgrade(&upstream.pool),
            alarm: None,
        };
        Self {
            name: config.name.clone(),
            common,
            inner: Mutex::new(inner),
            counters: Counters::default(),
            samples: Mutex::default(),
            wake_waiting: Notify::new(),
            waiting: AtomicUsize::new(0),
            subscriptions: Mutex::default(),
        }
    }

    pub(super) fn reconfigure(self: &Arc<Self>, config: &RouteConfig, upstream: &Upstream, epoch: u64) {
        self.with(|inner| {
            inner.limiter.set_max_in_flight(config.max_in_flight);
            inner.pool = Arc::downgrade(&upstream.pool);
            inner.cost.has_tenants = !config.tenant.is_empty();
            inner.circuit.plan(&config.holds);
            inner.circuit.breaker.reconfigure(config.breaker.clone(), clock::now());
            if std::mem::replace(&mut inner.epoch, epoch) != epoch {
                inner.circuit.breaker.change_upstream(clock::now());
            }
        });
    }

    pub(super) fn obey(self: &Arc<Self>, order: &Override) {
        self.with(|inner| inner.circuit.obey(order));
    }

    pub fn view(self: &Arc<Self>) -> View {
        let now = clock::now();
        self.with(|inner| inner.circuit.breaker.advance(now));
        self.inner.lock().circuit.view(now)
    }

    pub fn in_flight(&self) -> usize {
        self.inner.lock().limiter.in_flight()
    }

    /// How many calls have waited far longer than the route's quickest, and the longest wait of any.
    pub fn overdue(&self) -> (usize, Option<Duration>) {
        let (inner, now) = (self.inner.lock(), clock::now());
        (inner.limiter.overdue(now), inner.limiter.longest_wait(now))
    }

    pub fn open_tenants(&self) -> Vec<OpenTenant> {
        self.inner.lock().circuit.breaker.open_tenants(clock::now())
    }

    pub fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    pub fn count_waiting(&self) -> Waiting<'_> {
        self.waiting.fetch_add(1, Relaxed);
        Waiting(&self.waiting)
    }

    pub fn report(self: &Arc<Self>, replicas: usize, now: Moment) -> Option<Report> {
        self.with(|inner| inner.circuit.breaker.report(replicas, now))
    }

    /// `joining` is the number of replicas, if these are all the current reports. Says whether it wants more soon.
    pub fn hear(self: &Arc<Self>, reports: &[Heard<Report>], joining: Option<usize>, now: Moment) -> bool {
        self.with(|Inner { circuit: Circuit { breaker, .. }, .. }| {
            match joining {
                _ if reports.is_empty() => {}
                Some(replicas) => breaker.join(reports, replicas, now),
                None => breaker.hear(reports, now),
            }
            breaker.is_urgent(now)
        })
    }

    pub fn leave_fleet(self: &Arc<Self>) {
        self.with(|inner| inner.circuit.breaker.leave_fleet());
    }

    pub fn release_bodies(&self, now: Moment) {
        self.inner.lock().limiter.release_bodies(now);
    }

    /// Every step of the breaker goes through here, so that no change goes unreported and no deadline unwatched.
    pub(super) fn with<T>(self: &Arc<Self>, step: impl FnOnce(&mut Inner) -> T) -> T {
        let mut inner = self.inner.lock();
        inner.circuit.follow_time_of_day();
        let result = step(&mut inner);
        if let Some(due) = inner.circuit.next_deadline()
            && inner.alarm.as_ref().is_none_or(|(set_for, _)| due + Duration::from_millis(1) < *set_for)
        {
            self.set_alarm(&mut inner, due);
        }
        // Under the lock, or two workers could report their changes out of order.
        for change in inner.circuit.take_changes() {
            self.announce(&change, &mut inner);
        }
        let asked = inner.circuit.breaker.take_effects();
        if asked.drop_idle_pool {
            inner.pool.upgrade().inspect(|pool| pool.clear());
        }
        if asked.wake_waiting {
            self.wake_waiting.notify_waiters();
        }
        if asked.gossip_soon {
            self.common.has_news.notify_one();
        }
        result
    }

    fn set_alarm(self: &Arc<Self>, inner: &mut Inner, due: Moment) {
        let live = Arc::downgrade(self);
        let alarm = tokio::spawn(async move {
            tokio::time::sleep_until(clock::instant(due)).await;
            if let Some(live) = live.upgrade() {
                live.with(|inner| {
                    inner.alarm.take_if(|(set_for, _)| *set_for == due);
                    inner.circuit.breaker.advance(clock::now());
                });
            }
        });
        if let Some((_, later)) = inner.alarm.replace((due, alarm.abort_handle())) {
            later.abort();
        }
    }

    fn announce(&self, change: &Change, inner: &mut Inner) {
        let (route, from, to, reason) = (&*self.name, change.from.name(), change.to.name(), change.reason.to_string());
        self.common.events.publish(&self.name, change);
        if from == to {
            return tracing::info!(route, state = to, reason, "circuit keeps its state");
        }
        self.counters.transitions[change.to as usize].add(1);
        match (change.from, change.to) {
            (State::Closed, _) => self.begin_outage(change, inner),
            (_, State::Closed) => self.end_outage(change, inner),
            _ => {}
        }
        let mode = inner.circuit.breaker.mode().name();
        if change.to == State::Open {
            tracing::warn!(route, from, to, reason, mode, "circuit changed state");
            // A probe must not fail on a connection that died in the outage.
            inner.pool.upgrade().inspect(|pool| pool.clear());
        } else {
            tracing::info!(route, from, to, reason, mode, "circuit changed state");
        }
    }
}

/// Its part in the history. The history's locks are taken inside the route's, and never around it.
impl Live {
    pub fn take_sample(&self) -> CallCounts {
        self.samples.lock().take(&self.counters)
    }

    pub fn present(&self) -> CallCounts {
        self.samples.lock().present(&self.counters)
    }

    /// The calls of the last `seconds`, up to this moment.
    pub fn buckets(&self, seconds: u64) -> Vec<Bucket> {
        let (history, from) = (&self.common.history, (clock::unix_millis() / 1000).saturating_sub(seconds));
        let pending = Some(self.samples.lock().pending(&self.counters)).filter(|counts| !counts.is_empty());
        let pending = pending.map(|counts| Bucket::at(history.latest_sample(), counts));
        let figures = history.figures.lock();
        figures.of(&self.name).iter().copied().filter(|bucket| bucket.end() > from).chain(pending).collect()
    }

    /// Since the start.
    pub fn has_had_outage(&self) -> bool {
        self.counters.transitions[State::Open as usize].get() > 0
    }

    /// Brings the cost of the latest outage up to date in the history.
    pub fn update_outage(&self) {
        if self.has_had_outage() {
            self.record_cost(&mut self.inner.lock());
        }
    }

    fn record_cost(&self, inner: &mut Inner) -> Option<u64> {
        let (history, (began, cost)) = (&self.common.history, inner.cost.read(&self.counters)?);
        if history.outages.lock().set_cost(&self.name, began, cost) {
            history.save_soon();
        }
        Some(began)
    }

    fn begin_outage(&self, change: &Change, inner: &mut Inner) {
        self.record_cost(inner);
        // It may have closed again in the same step.
        let (since, reason) =
            inner.circuit.outage().unwrap_or_else(|| (clock::time_of_day(change.at), change.reason.to_string()));
        let outage = OutageRecord {
            route: self.name.clone(),
            began: since.as_millisecond() as u64,
            ended: None,
            reason: reason.into(),
            end_reason: None,
            mode: inner.circuit.breaker.hold().map_or(inner.circuit.breaker.mode(), |_| Mode::Enforce),
            cost: inner.cost.take_lead_in(change.reason, &self.counters),
        };
        let (began, cost) = self.common.history.outages.lock().begin(outage);
        inner.cost.begin(began, cost, &self.counters);
        self.common.history.save_soon();
    }

    fn end_outage(&self, change: &Change, inner: &mut Inner) {
        let Some(began) = self.record_cost(inner) else { return };
        inner.cost.end(change.at);
        let (history, ended) = (&self.common.history, clock::time_of_day(change.at).as_millisecond() as u64);
        history.outages.lock().end(&self.name, began, ended, &change.reason.to_string());
        history.save_soon();
    }
}
