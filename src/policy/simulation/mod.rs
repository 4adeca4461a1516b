//! Simulates one route on one or more replicas, on a virtual clock. It uses the real breaker and limiter, so calls wait
//! on silences and replicas gossip as they would in production. `tune`, the tests and the benchmarks use it.

mod gossip_rounds;
pub(super) mod valkey;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use smart_default::SmartDefault;
use valkey::FakeValkey;
pub use valkey::Network;

use super::Moment;
use super::admission::{Admission, Permit};
use super::breaker::{Breaker, CallIdentity, CallResult, Report, Settings, State, Step};
use super::gossip::{self, Heard};
use super::health::CallOutcome;
use super::limiter::{Limiter, SharedPermits, Waiter};
use super::memory::{Plan, USUAL_MAX_MEMORY};
use super::replay::{Cost, Fate};

/// A call that waits longer than this before it is sent counts as delayed.
const DELAYED: Duration = Duration::from_millis(250);
/// The simulation never runs out of the permits that routes share.
const SHARED: SharedPermits = SharedPermits { free: usize::MAX, free_or_spare: usize::MAX, has_other_routes: false };

/// The configuration of the simulated replicas.
#[derive(Clone, Debug, SmartDefault)]
pub struct Setup {
    pub settings: Settings,
    /// The default is what a sidecar with one route holds in its default memory.
    #[default(Plan { max_memory: USUAL_MAX_MEMORY, workers: 1, routes: 1 }.ordinary_calls(0) as u32)]
    pub max_in_flight: u32,
    #[default(Duration::from_secs(30))]
    pub timeout: Duration,
    #[default(1)]
    pub replicas: usize,
    /// The replicas' network to Valkey. With `None` there is no fleet, and each replica judges alone.
    pub network: Option<Network>,
    /// Whether the last replica starts only when its first call arrives.
    pub last_starts_late: bool,
    #[default(1)]
    pub seed: u64,
}

/// A call that arrives at one of the simulated replicas.
#[derive(Clone, Debug)]
pub struct Arrival {
    /// How the call ends if it is sent at once.
    pub fate: Fate,
    /// The index of the replica that gets the call. It must be below [`Setup::replicas`].
    pub replica: usize,
    pub call: CallIdentity,
}

impl Arrival {
    pub fn new(fate: Fate, replica: usize) -> Self {
        Self { fate, replica, call: CallIdentity::default() }
    }
}

/// The result of a simulation.
#[derive(Clone, Debug, Default)]
pub struct Simulated {
    /// Each replica's cost.
    pub replicas: Vec<Cost>,
    /// How many gossip rounds reached Valkey, from all replicas together.
    pub rounds: u64,
    /// How many reports those rounds published.
    pub published: u64,
}

impl Simulated {
    pub fn total(&self) -> Cost {
        Cost::combined(&self.replicas, |sum| sum)
    }
}

/// Plays `arrivals`, which must be in order of time. For a call that waited, `late` returns how it ends when it is sent
/// at the given later time.
pub fn simulate(
    setup: &Setup,
    arrivals: impl IntoIterator<Item = Arrival>,
    late: impl FnMut(&Arrival, Moment) -> Fate,
) -> Simulated {
    let replicas = (0..setup.replicas).map(|index| Sidecar::new(setup, index)).collect();
    let valkey = setup.network.map(|network| FakeValkey::new(network, setup.replicas, setup.seed));
    let mut world = World { setup, replicas, valkey, actions: BTreeMap::new(), scheduled: 0, late };
    world.stagger_gossip();
    let mut latest = Moment::ZERO;
    for arrival in arrivals {
        latest = arrival.fate.at;
        world.run_until(latest);
        world.arrive(arrival);
    }
    for index in 0..world.live() {
        world.resume_gossip(index, latest);
    }
    while let Some(next) = world.replicas.iter().filter_map(|replica| replica.wake_at).min() {
        world.run_until(next);
    }
    let (rounds, published) = world.valkey.map_or((0, 0), |valkey| (valkey.rounds, valkey.published));
    Simulated { replicas: world.replicas.iter().map(|replica| replica.cost).collect(), rounds, published }
}

/// The whole state of a running simulation.
struct World<'a, F> {
    setup: &'a Setup,
    replicas: Vec<Sidecar>,
    valkey: Option<FakeValkey<Report>>,
    /// The future actions, each with its replica's index. They are keyed by time, and then by the order of scheduling.
    actions: BTreeMap<(Moment, u64), (usize, Action)>,
    scheduled: u64,
    late: F,
}

/// Something that is scheduled to happen on a replica.
enum Action {
    /// A call in flight ends.
    End(Permit, CallResult),
    /// The calls that wait on a silence ask again whether they may go.
    Wake,
    /// A gossip round begins.
    Gossip,
    /// The reports from a gossip round arrive.
    Hear(Vec<Heard<Report>>),
}

#[derive(Default)]
struct Sidecar {
    breaker: Breaker,
    limiter: Limiter<&'static Awaited>,
    waiting: VecDeque<(Permit, Arrival)>,
    has_started: bool,
    wake_at: Option<Moment>,
    latest_round: Moment,
    /// When the replica's next gossip round is due. It is [`Moment::MAX`] while its rounds are being skipped.
    next_round: Moment,
    cost: Cost,
}

/// A call whose caller never leaves. The limiter never cuts one off here, since shared permits never run out.
struct Awaited;

impl Waiter for Awaited {
    fn is_abandoned(&self) -> bool {
        false
    }

    fn cut_off(&self) {}

    fn release_body(&self) {}
}

impl Sidecar {
    fn new(setup: &Setup, index: usize) -> Self {
        Self {
            breaker: Breaker::new(setup.settings.clone(), setup.seed.wrapping_add((index as u64) << 32)),
            limiter: Limiter::new(Some(setup.max_in_flight)),
            has_started: !setup.last_starts_late || index + 1 < setup.replicas,
            next_round: Moment::MAX,
            ..Self::default()
        }
    }

    fn admission(&mut self) -> Admission<'_, &'static Awaited> {
        Admission { limiter: &mut self.limiter, breaker: &mut self.breaker }
    }
}

impl<F: FnMut(&Arrival, Moment) -> Fate> World<'_, F> {
    fn run_until(&mut self, end: Moment) {
        while let Some(next) = self.actions.first_entry().filter(|next| next.key().0 <= end) {
            let ((now, _), (index, action)) = next.remove_entry();
            let replica = &mut self.replicas[index];
            match action {
                Action::End(permit, result) => drop(replica.admission().finish(permit, result, now)),
                Action::Wake if replica.wake_at == Some(now) => self.wake(index, now),
                Action::Gossip if replica.next_round == now => self.exchange(index, now),
                Action::Hear(reports) => replica.breaker.receive_gossip(&reports, now),
                Action::Wake | Action::Gossip => continue,
            }
            self.apply_effects(index, now);
        }
    }

    fn arrive(&mut self, arrival: Arrival) {
        let (index, now) = (arrival.replica, arrival.fate.at);
        if !self.replicas[index].has_started {
            self.start(index, now);
        }
        self.resume_gossip(index, now);
        let replica = &mut self.replicas[index];
        let call = CallIdentity { timeout: Some(self.setup.timeout), ..arrival.call.clone() };
        let arrived = replica.admission().arrive(&call, SHARED, now);
        match arrived.and_then(|()| replica.admission().admit(call, &Awaited, SHARED, now)) {
            Err(_) => replica.cost.count(arrival.fate, false),
            Ok(permit) if permit.circuit.must_wait() => self.proceed(permit, arrival, now),
            Ok(permit) => self.send(permit, &arrival, now),
        }
        self.apply_effects(index, now);
    }

    fn proceed(&mut self, mut permit: Permit, arrival: Arrival, now: Moment) {
        let index = arrival.replica;
        let replica = &mut self.replicas[index];
        match replica.admission().proceed(&mut permit, &Awaited, now) {
            Step::Send => self.send(permit, &arrival, now),
            Step::Refuse(_) => {
                replica.admission().finish(permit, CallOutcome::Ignored.into(), now);
                replica.cost.count(arrival.fate, false);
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
        cost.count(fate, true);
        self.schedule(now + fate.takes, arrival.replica, Action::End(permit, fate.outcome.into()));
    }

    fn wake(&mut self, index: usize, now: Moment) {
        self.replicas[index].wake_at = None;
        let mut waiting = std::mem::take(&mut self.replicas[index].waiting);
        // When the wake-up is only for the oldest call to give up, stop at the first call that still waits. Asking them
        // all each time would take quadratic time.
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

    /// Counts the replica's openings, and does what its breaker has asked for.
    fn apply_effects(&mut self, index: usize, now: Moment) {
        let replica = &mut self.replicas[index];
        replica.cost.openings +=
            replica.breaker.take_changes().iter().filter(|change| change.from == State::Closed).count() as u64;
        let effects = replica.breaker.take_effects();
        let soonest = replica.latest_round + gossip::SOONEST;
        if effects.wake_waiting && !replica.waiting.is_empty() {
            self.wake_by(index, now);
        }
        if effects.gossip_soon {
            self.gossip_by(index, soonest.max(now));
        }
    }

    /// Schedules a wake-up of the replica's waiting calls at `at`, unless one is due by then already.
    fn wake_by(&mut self, index: usize, at: Moment) {
        if self.replicas[index].wake_at.is_none_or(|set_for| at < set_for) {
            self.replicas[index].wake_at = Some(at);
            self.schedule(at, index, Action::Wake);
        }
    }

    fn schedule(&mut self, at: Moment, index: usize, action: Action) {
        self.scheduled += 1;
        self.actions.insert((at, self.scheduled), (index, action));
    }
}
