//! Plays calls through one route of several sidecars on a virtual clock, with waiting, limits and the fleet.

mod exchanges;
pub(super) mod store;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

pub use store::Link;
use store::Store;

use super::Moment;
use super::admission::{Admission, Permit};
use super::breaker::{Breaker, CallIdentity, CallResult, Report, Settings, State, Step};
use super::gossip::{self, Heard};
use super::health::CallOutcome;
use super::limiter::{DEFAULT_MAX_IN_FLIGHT, Limiter, Shared, Waiter};
use super::replay::{Cost, Fate};

const DELAYED: Duration = Duration::from_millis(250);
/// Connections and memory are to spare.
const SHARED: Shared = Shared { free: usize::MAX, free_or_spare: usize::MAX, has_other_routes: false };

#[derive(Clone, Debug)]
pub struct Setup {
    pub settings: Settings,
    pub max_in_flight: u32,
    pub timeout: Duration,
    pub replicas: usize,
    /// With none, each replica judges alone.
    pub link: Option<Link>,
    /// The last replica starts only with its first call.
    pub last_starts_late: bool,
    pub seed: u64,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            settings: Settings::default(),
            max_in_flight: DEFAULT_MAX_IN_FLIGHT,
            timeout: Duration::from_secs(30),
            replicas: 1,
            link: None,
            last_starts_late: false,
            seed: 1,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Arrival {
    /// If it is sent at once.
    pub fate: Fate,
    /// Below [`Setup::replicas`].
    pub replica: usize,
    pub call: CallIdentity,
}

impl Arrival {
    pub fn new(fate: Fate, replica: usize) -> Self {
        Self { fate, replica, call: CallIdentity::default() }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Outcomes {
    pub replicas: Vec<Cost>,
    pub exchanges: u64,
    pub published: u64,
}

impl Outcomes {
    pub fn total(&self) -> Cost {
        let mut sum = Cost::default();
        self.replicas.iter().for_each(|&cost| sum += cost);
        sum
    }
}

/// `arrivals` come in order of time. `late` gives the fate of one that is sent at a later moment.
pub fn simulate(
    setup: &Setup,
    arrivals: impl IntoIterator<Item = Arrival>,
    late: impl FnMut(&Arrival, Moment) -> Fate,
) -> Outcomes {
    let replicas = (0..setup.replicas).map(|index| Replica::new(setup, index)).collect();
    let store = setup.link.map(|link| Store::new(link, setup.replicas, setup.seed));
    let mut world = World { setup, replicas, store, events: BTreeMap::new(), numbered: 0, late };
    world.spread_exchanges();
    let mut latest = Moment::ZERO;
    for arrival in arrivals {
        latest = arrival.fate.at;
        world.run_until(latest);
        world.arrive(arrival);
    }
    (0..world.live()).for_each(|index| world.resume_exchanges(index, latest));
    while let Some(next) = world.replicas.iter().filter_map(|replica| replica.wake_at).min() {
        world.run_until(next);
    }
    let (exchanges, published) = world.store.map_or((0, 0), |store| (store.exchanges, store.published));
    Outcomes { replicas: world.replicas.iter().map(|replica| replica.cost).collect(), exchanges, published }
}

struct World<'a, F> {
    setup: &'a Setup,
    replicas: Vec<Replica>,
    store: Option<Store<Report>>,
    events: BTreeMap<(Moment, u64), (usize, Event)>,
    numbered: u64,
    late: F,
}

enum Event {
    End(Permit, CallResult),
    Wake,
    Exchange,
    Hear(Vec<Heard<Report>>),
}

struct Replica {
    breaker: Breaker,
    limiter: Limiter<Awaited>,
    waiting: VecDeque<(Permit, Arrival)>,
    has_started: bool,
    wake_at: Option<Moment>,
    exchanged_at: Moment,
    /// [`Moment::MAX`] while its exchanges are skipped.
    exchange_at: Moment,
    cost: Cost,
}

/// With connections and memory to spare, no call is asked for anything.
struct Awaited;

impl Waiter for Awaited {
    fn is_abandoned(&self) -> bool {
        false
    }

    fn cut_off(&self) {}

    fn release_body(&self) {}
}

impl Replica {
    fn new(setup: &Setup, index: usize) -> Self {
        Self {
            breaker: Breaker::new(setup.settings.clone(), setup.seed.wrapping_add((index as u64) << 32)),
            limiter: Limiter::new(setup.max_in_flight),
            waiting: VecDeque::new(),
            has_started: !setup.last_starts_late || index + 1 < setup.replicas,
            wake_at: None,
            exchanged_at: Moment::ZERO,
            exchange_at: Moment::MAX,
            cost: Cost::default(),
        }
    }

    fn admission(&mut self) -> Admission<'_, Awaited> {
        Admission { limiter: &mut self.limiter, breaker: &mut self.breaker }
    }

    fn count_refusal(&mut self, fate: Fate) {
        self.cost.refused += u64::from(fate.outcome == CallOutcome::Success);
        self.cost.guessed_refused += u64::from(fate.outcome == CallOutcome::Success && fate.guessed);
    }
}

impl<F: FnMut(&Arrival, Moment) -> Fate> World<'_, F> {
    fn run_until(&mut self, end: Moment) {
        while let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= end) {
            let ((now, _), (index, event)) = next.remove_entry();
            let replica = &mut self.replicas[index];
            match event {
                Event::End(permit, result) => drop(replica.admission().finish(permit, result, now)),
                Event::Wake if replica.wake_at == Some(now) => self.wake(index, now),
                Event::Exchange if replica.exchange_at == now => self.exchange(index, now),
                Event::Hear(reports) => replica.breaker.hear(&reports, now),
                Event::Wake | Event::Exchange => continue,
            }
            self.follow_signals(index, now);
        }
    }

    fn arrive(&mut self, arrival: Arrival) {
        let (index, now) = (arrival.replica, arrival.fate.at);
        if !self.replicas[index].has_started {
            self.start(index, now);
        }
        self.resume_exchanges(index, now);
        let (replica, call) =
            (&mut self.replicas[index], CallIdentity { timeout: Some(self.setup.timeout), ..arrival.call.clone() });
        let arrived = replica.admission().arrive(&call, SHARED, now);
        match arrived.and_then(|()| replica.admission().admit(call, Awaited, SHARED, now)) {
            Err(_) => replica.count_refusal(arrival.fate),
            Ok(permit) if permit.circuit_permit.must_wait() => self.proceed(permit, arrival, now),
            Ok(permit) => self.send(permit, &arrival, now),
        }
        self.follow_signals(index, now);
    }

    fn proceed(&mut self, mut permit: Permit, arrival: Arrival, now: Moment) {
        let (index, replica) = (arrival.replica, &mut self.replicas[arrival.replica]);
        match replica.admission().proceed(&mut permit, Awaited, now) {
            Step::Send => self.send(permit, &arrival, now),
            Step::Refuse(_) => {
                replica.admission().finish(permit, CallOutcome::Ignored.into(), now);
                replica.count_refusal(arrival.fate);
            }
            Step::WaitUntil(until) => {
                replica.waiting.push_back((permit, arrival));
                let until = replica.breaker.next_deadline().map_or(until, |due| due.min(until));
                self.wake_by(index, until);
            }
        }
    }

    fn send(&mut self, permit: Permit, arrival: &Arrival, now: Moment) {
        let waited = now - arrival.fate.at;
        let mut fate = if waited.is_zero() { arrival.fate } else { (self.late)(arrival, now) };
        let left = self.setup.timeout.saturating_sub(waited);
        if !waited.is_zero() && fate.takes > left {
            (fate.takes, fate.outcome) = (left, CallOutcome::Failure);
        }
        let cost = &mut self.replicas[arrival.replica].cost;
        cost.delayed += u64::from(waited > DELAYED);
        cost.doomed += u64::from(fate.outcome == CallOutcome::Failure);
        cost.guessed_doomed += u64::from(fate.outcome == CallOutcome::Failure && fate.guessed);
        self.schedule(now + fate.takes, arrival.replica, Event::End(permit, fate.outcome.into()));
    }

    fn wake(&mut self, index: usize, now: Moment) {
        self.replicas[index].wake_at = None;
        let mut waiting = std::mem::take(&mut self.replicas[index].waiting);
        // Asking all of them whenever one gives up would take the square of their number.
        let only_gives_up = waiting.front().is_some_and(|(_, first)| first.fate.at + self.setup.timeout / 2 == now);
        while let Some((permit, arrival)) = waiting.pop_front() {
            self.proceed(permit, arrival, now);
            if only_gives_up && let Some(still_waits) = self.replicas[index].waiting.pop_back() {
                waiting.push_front(still_waits);
                self.replicas[index].waiting = waiting;
                return;
            }
        }
    }

    fn follow_signals(&mut self, index: usize, now: Moment) {
        let replica = &mut self.replicas[index];
        let changes = replica.breaker.take_changes();
        replica.cost.openings += changes.iter().filter(|change| change.from == State::Closed).count() as u64;
        let (effects, soonest) = (replica.breaker.take_effects(), replica.exchanged_at + gossip::SOONEST);
        if effects.wake_waiting && !replica.waiting.is_empty() {
            self.wake_by(index, now);
        }
        if effects.exchange {
            self.exchange_by(index, soonest.max(now));
        }
    }

    fn wake_by(&mut self, index: usize, at: Moment) {
        if self.replicas[index].wake_at.is_none_or(|set_for| at < set_for) {
            self.replicas[index].wake_at = Some(at);
            self.schedule(at, index, Event::Wake);
        }
    }

    fn schedule(&mut self, at: Moment, index: usize, event: Event) {
        self.numbered += 1;
        self.events.insert((at, self.numbered), (index, event));
    }
}
