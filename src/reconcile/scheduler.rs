//! Decides which doubt is POSTed next, and keeps the POSTs within their limits.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use super::check::Checker;
use super::handler::Handler;
use super::recovery::Recovery;
use crate::call::Proxy;
use crate::clock;
use crate::config::ReconcileConfig;
use crate::journal::{Company, Due, Turn};
use crate::key::Id;
use crate::policy::Moment;
use crate::policy::breaker::State;
use crate::policy::rate::Rate;
use crate::policy::reconcile::Spacing;
use crate::route::Route;
use crate::threads::ExitOnPanic;

/// At most this many POSTs are in flight. One handler gets half, so that a hung one can't starve the others.
pub const MOST_POSTS: usize = 32;
/// A turn outlasts the handler's timeout by this much, for the trips to Valkey before and after the POST.
const TURN_MARGIN: Duration = Duration::from_secs(5);
/// Whatever is held up by an open circuit, by Valkey or by another replica is looked at again after this long.
const LOOK_AGAIN: Duration = Duration::from_millis(500);
/// A replica that can't reach its handler is this late for each turn, so that one which can gets it first.
const HANDICAP: Duration = Duration::from_secs(2);
/// No sleep is longer, in case the wall clock has stepped.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);

struct Scheduler {
    proxy: Arc<Proxy>,
    handlers: Vec<HandlerState>,
    recoveries: HashMap<Arc<str>, Recovery>,
    /// Each rate limit has no turn before this moment.
    next_turns: HashMap<Rate, Moment>,
    /// Each task ends with its doubt's id, and whether it reached the handler.
    tasks: JoinSet<(Id, bool)>,
    in_flight: HashMap<Id, Arc<Handler>>,
    /// These doubts are left alone until this moment, because another replica has them.
    postponed: HashMap<Id, Moment>,
}

struct HandlerState {
    handler: Arc<Handler>,
    /// The latest POST found nobody there, and ended at this moment.
    unreachable_at: Option<Moment>,
}

/// A POST that could be next.
struct Candidate {
    /// It must wait this long for its time and its rate limit.
    wait: Duration,
    due: Due,
    route: Arc<Route>,
    handler: Arc<Handler>,
}

/// Reconciles doubts until it is dropped. While no route has a handler, only a reload wakes it.
pub async fn run(proxy: Arc<Proxy>) {
    let _guard = ExitOnPanic("reconcile".to_owned());
    let (handlers, recoveries, next_turns, tasks, in_flight, postponed) = Default::default();
    let mut scheduler =
        Scheduler { proxy: proxy.clone(), handlers, recoveries, next_turns, tasks, in_flight, postponed };
    let mut circuits = proxy.shared.events.subscribe();
    loop {
        scheduler.follow_configuration();
        let is_on = proxy.routing.load().routes.iter().any(|route| route.config.reconcile.is_some());
        loop {
            let sleep = if is_on { scheduler.step().await } else { None };
            tokio::select! {
                biased;
                () = proxy.reloaded.notified() => break,
                Some(ended) = scheduler.tasks.join_next() => scheduler.note_end(ended.expect("a check doesn't panic")),
                () = tokio::task::yield_now(), if sleep == Some(Duration::ZERO) => {}
                () = tokio::time::sleep(sleep.unwrap_or_default().min(LONGEST_SLEEP)), if sleep.is_some() => {}
                () = proxy.journal.until_doubts_change(), if is_on => {}
                _ = circuits.changed(), if is_on => {}
            }
        }
    }
}

impl Scheduler {
    /// Forgets what belongs to routes and handlers that a reload has removed.
    fn follow_configuration(&mut self) {
        let routing = self.proxy.routing.load();
        let configs = || routing.routes.iter().filter_map(|route| route.config.reconcile.as_ref());
        self.handlers.retain(|state| configs().any(|config| *config == state.handler.config));
        self.next_turns.retain(|rate, _| configs().any(|config| config.rate_limit == *rate));
        self.recoveries.retain(|name, _| routing.named(name).is_some());
    }

    /// Starts the next POST if its time has come. Returns how long there is nothing to do, unless something changes.
    async fn step(&mut self) -> Option<Duration> {
        let (now, company) = (clock::now(), self.proxy.journal.company());
        self.postponed.retain(|_, until| *until > now);
        let (mut candidates, mut is_held_up) = (Vec::new(), !self.postponed.is_empty());
        let routing = self.proxy.routing.load_full();
        for (name, upstream) in self.proxy.journal.routes_to_reconcile() {
            if let Some(route) = routing.named(&name).filter(|route| route.upstream_hash == upstream) {
                is_held_up |= self.add_candidates(route, company, &mut candidates);
            }
        }
        match candidates.into_iter().min_by_key(|candidate| (candidate.wait, candidate.due)) {
            Some(next) if next.wait.is_zero() => {
                self.start(next, company).await;
                Some(Duration::ZERO)
            }
            next => next.map(|next| next.wait).into_iter().chain(is_held_up.then_some(LOOK_AGAIN)).min(),
        }
    }

    /// Adds the route's POSTs that could be next. Returns whether its circuit or Valkey holds up some others.
    fn add_candidates(&mut self, route: &Arc<Route>, company: Company, candidates: &mut Vec<Candidate>) -> bool {
        let Some(config) = &route.config.reconcile else { return false };
        let HandlerState { handler, unreachable_at } = handler_for(&mut self.handlers, config);
        let to_same_url = self.in_flight.values().filter(|other| other.config.url == config.url).count();
        if self.in_flight.len() >= MOST_POSTS || to_same_url >= MOST_POSTS / 2 {
            return false;
        }
        let (journal, circuit) = (&self.proxy.journal, route.live.snapshot());
        let may_ask = circuit.state != State::Open && circuit.next_probe_in.is_none();
        // Without Valkey, a replica asks only about the doubts that no other can know of, and delivers nothing.
        let cut_off_since = if let Company::CutOff { since, .. } = company { Some(since) } else { None };
        let is_busy = |id: Id| {
            self.in_flight.contains_key(&id) || self.postponed.contains_key(&id) || Some(id.millis()) < cut_off_since
        };
        let key = (route.config.name.clone(), route.upstream_hash);
        let mut posts = if cut_off_since.is_none() { journal.next_deliveries(&key, is_busy) } else { Vec::new() };
        if may_ask {
            posts.extend(journal.next_questions(&key, is_busy));
            posts.extend(self.recoveries.entry(key.0).or_default().next(journal, route, &circuit, is_busy));
        }

        let (now, time) = (clock::now(), journal.time());
        let unreachable_at = unreachable_at.filter(|_| company == Company::Fleet);
        let rested = unreachable_at.map(|moment| moment + HANDICAP / 2);
        let turn = self.next_turns.get(&config.rate_limit).copied().max(rested).unwrap_or_default();
        let late_by = if unreachable_at.is_some() { HANDICAP.as_millis() as u64 } else { 0 };
        for due in posts {
            let wait = Duration::from_millis((due.time + late_by).saturating_sub(time)).max(turn.saturating_sub(now));
            candidates.push(Candidate { wait, due, route: route.clone(), handler: handler.clone() });
        }
        !may_ask || cut_off_since.is_some()
    }

    /// Starts a POST if this replica gets the turn, and otherwise notes how long to leave it.
    async fn start(&mut self, Candidate { due: Due { id, .. }, route, handler, .. }: Candidate, company: Company) {
        let (journal, ReconcileConfig { rate_limit, timeout, .. }) = (self.proxy.journal.clone(), &*handler.config);
        let next_turn = self.next_turns.entry(*rate_limit).or_default();
        let senders = if let Company::CutOff { replicas, .. } = company { replicas } else { 1 };
        if company == Company::Fleet {
            let turn = journal.take_turn(id, *rate_limit, *timeout + TURN_MARGIN).await;
            match turn {
                Some(Turn::Granted | Turn::Changed) => {}
                Some(Turn::Taken) => _ = self.postponed.insert(id, clock::now() + LOOK_AGAIN),
                Some(Turn::Wait(wait)) => *next_turn = clock::now() + wait,
                None => *next_turn = clock::now() + LOOK_AGAIN,
            }
            if turn != Some(Turn::Granted) {
                return;
            }
        }
        *next_turn = Spacing::of(*rate_limit, senders).after_turn(*next_turn, clock::now());
        self.in_flight.insert(id, handler.clone());
        self.tasks.spawn(async move {
            let checker = Checker { journal, route, handler };
            let was_reached = checker.check(id).await;
            checker.journal.end_turn(id);
            (id, was_reached)
        });
    }

    fn note_end(&mut self, (id, was_reached): (Id, bool)) {
        let Some(handler) = self.in_flight.remove(&id) else { return };
        if let Some(state) = self.handlers.iter_mut().find(|state| Arc::ptr_eq(&state.handler, &handler)) {
            state.unreachable_at = (!was_reached).then(clock::now);
        }
    }
}

fn handler_for<'a>(handlers: &'a mut Vec<HandlerState>, config: &Arc<ReconcileConfig>) -> &'a HandlerState {
    let index = handlers.iter().position(|state| state.handler.config == *config).unwrap_or_else(|| {
        handlers.push(HandlerState { handler: Arc::new(Handler::new(config.clone())), unreachable_at: None });
        handlers.len() - 1
    });
    &handlers[index]
}
