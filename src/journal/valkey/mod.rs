//! The journal's second copy, in a Valkey that all replicas share. Nothing here stops a payment when Valkey fails.

mod connect;
mod link;
mod mirror;
mod outbox;
mod pool;
mod restore;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use link::Link;
use outbox::{Operation, Outbox};
use parking_lot::Mutex;
pub use pool::Values;
use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::{Notify, oneshot, watch};

use crate::clock;
use crate::config::FleetConfig;
use crate::journal::store::{Doubt, Ending, Lookup, OriginalRequest, Override, Store, Write, WriteState};
use crate::key::{Id, KeyHash};
use crate::policy::Moment;
use crate::policy::breaker::State;

/// For an operator, who would rather wait than be told that the fleet is away.
const PATIENCE: Duration = Duration::from_secs(1);
const JOIN_WITHIN: Duration = Duration::from_secs(3);

pub struct Fleet {
    pub config: FleetConfig,
    pub replica: Arc<str>,
    pub health: watch::Sender<Health>,
    store: Arc<Store>,
    outbox: Mutex<Outbox>,
    orders: Mutex<mirror::Orders>,
    has_work: Notify,
    /// Whether calls wait for Valkey.
    is_usable: AtomicBool,
    stop: Notify,
}

#[derive(Clone, Default)]
pub struct Health {
    pub is_connected: bool,
    /// A key that Valkey lacks is new.
    pub can_vouch: bool,
    pub error: Option<String>,
}

/// A replica, as `/internal/fleet` lists it.
#[derive(Serialize, Deserialize)]
pub struct Replica {
    pub name: String,
    pub in_touch: bool,
    /// The fleet has a gap until this replica gives back the keys that Valkey may have lost.
    pub awaited: bool,
    pub last_heard_ms: u64,
    #[serde(flatten)]
    pub status: Status,
}

/// What a replica says of itself.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub version: String,
    pub routes: BTreeMap<Arc<str>, RouteStatus>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct RouteStatus {
    pub state: State,
    pub forced: bool,
}

/// An operation whose result is still to come.
pub struct Confirmation {
    fleet: Arc<Fleet>,
    reply: Option<oneshot::Receiver<String>>,
    due: Moment,
}

impl Confirmation {
    /// `None` if Valkey is away. Once one call has waited in vain, none waits until it is back.
    async fn result(self) -> Option<String> {
        let result = clock::before(self.due, self.reply?).await;
        if result.is_none() {
            self.fleet.is_usable.store(false, Relaxed);
        }
        result?.ok()
    }

    /// Says whether Valkey has it.
    pub async fn wait(self) -> bool {
        self.result().await.is_some()
    }

    pub async fn known(self) -> Lookup {
        match self.result().await.as_deref() {
            Some("new") => Lookup::New,
            Some("sent_before") => Lookup::SentBefore,
            Some(holder) => first(holder).map_or(Lookup::Unchecked, Lookup::Duplicate),
            None => Lookup::Unchecked,
        }
    }
}

/// From a claim's value: an id, a state and a status.
fn first(holder: &str) -> Option<OriginalRequest> {
    let mut words = holder.split(' ');
    let time = words.next()?.parse::<Id>().ok()?.millis();
    let state =
        WriteState::deserialize(words.next()?.into_deserializer()).map_err(|_: serde::de::value::Error| ()).ok()?;
    Some(OriginalRequest { time, state, status: words.next()?.parse().ok().filter(|&status| status > 0) })
}

impl Fleet {
    pub fn new(config: FleetConfig, replica: Arc<str>, store: Arc<Store>) -> Arc<Self> {
        let (health, outbox, orders, has_work, is_usable, stop) = Default::default();
        let fleet = Arc::new(Self { config, replica, health, store, outbox, orders, has_work, is_usable, stop });
        fleet.follow_limits();
        fleet
    }

    /// On a thread of its own, so that neither a busy worker nor a reload makes this replica look out of touch.
    pub fn start(self: &Arc<Self>) -> io::Result<()> {
        let (fleet, runtime) = (self.clone(), tokio::runtime::Builder::new_current_thread().enable_all().build()?);
        let run = move || {
            runtime.block_on(async {
                tokio::select! {
                    () = Link::new(fleet.clone()).run() => {}
                    () = fleet.stop.notified() => {}
                }
            });
            runtime.shutdown_background();
        };
        std::thread::Builder::new().name("fleet".into()).spawn(run).map(drop)
    }

    /// Ends when this replica has the fleet's holds and doubts, or has found that it must start without them.
    pub async fn until_joined(&self) {
        let mut health = self.health.subscribe();
        let _ =
            tokio::time::timeout(JOIN_WITHIN, health.wait_for(|health| health.is_connected || health.error.is_some()))
                .await;
    }

    /// Tells the others that Valkey has all that this replica ever sent.
    pub async fn leave(self: &Arc<Self>) {
        self.insist(Operation::new("goodbye", &clock::unix_millis())).wait().await;
        self.stop.notify_one();
    }

    /// Stays a member. What is queued goes first, if Valkey is there.
    pub async fn disconnect(self: &Arc<Self>) {
        self.refresh().await;
        self.stop.notify_one();
    }

    pub fn begin(self: &Arc<Self>, write: &Write) -> Confirmation {
        let claimant = write.claim.map(|_| write.id);
        self.ask(Operation { claimant, ..Operation::new("begin", write).with_proof(claimant.is_some()) })
    }

    pub fn end(self: &Arc<Self>, write: Arc<Write>, ending: Ending) -> Confirmation {
        let frees_claim = ending.frees_claim();
        self.ask(match ending {
            Ending::NotSent => Operation::new("not_sent", &write),
            Ending::InDoubt(grounds) => Operation::new("doubt", &Doubt { write, grounds }),
            Ending::Answered { status, is_final } => Operation::new(
                "answered",
                &json!({ "write": write, "status": status, "is_final": is_final, "frees_claim": frees_claim }),
            ),
        })
    }

    pub async fn look_up(self: &Arc<Self>, write: &Write) -> Lookup {
        match self.is_usable() {
            true => self.ask(Operation::new("look_up", write).with_proof(true)).known().await,
            false => Lookup::Unchecked,
        }
    }

    /// Takes in what has changed in the fleet, and says whether it could.
    pub async fn refresh(self: &Arc<Self>) -> bool {
        self.is_usable() && self.ask(Operation::new("heartbeat", &()).with_proof(true)).wait().await
    }

    pub fn resolve(self: &Arc<Self>, id: Id, was_made: bool) -> Confirmation {
        self.insist(Operation::new("resolve", &json!({ "id": id, "was_made": was_made })))
    }

    pub fn order(self: &Arc<Self>, order: &Override) -> Confirmation {
        self.insist(Operation::new("order", order))
    }

    pub async fn accept_gap(self: &Arc<Self>) -> bool {
        self.is_usable() && self.insist(Operation::new("accept_gap", &())).wait().await
    }

    pub async fn replicas(self: &Arc<Self>) -> Option<Vec<Replica>> {
        let asked = self.is_usable().then(|| self.insist(Operation::new("replicas", &())))?;
        serde_json::from_str(&asked.result().await?).ok()
    }

    pub fn publish(&self, status: &Status) {
        let json = serde_json::to_string(status).unwrap_or_default();
        self.outbox.lock().replace_status(json);
        self.has_work.notify_one();
    }

    /// Takes the outbox's limit from the store.
    pub fn follow_limits(&self) {
        let most_bytes = self.store.state().limits.outbox;
        self.outbox.lock().most_bytes = most_bytes;
    }

    /// Only the orders for these routes act here.
    pub fn set_routes(&self, routes: HashMap<Arc<str>, KeyHash>) {
        self.orders.lock().routes = routes;
        self.adopt_orders();
    }

    pub fn memory_used(&self) -> usize {
        self.outbox.lock().bytes()
    }

    pub fn is_usable(&self) -> bool {
        self.is_usable.load(Relaxed)
    }

    fn ask(self: &Arc<Self>, operation: Operation) -> Confirmation {
        self.send(operation, self.is_usable().then_some(self.config.timeout))
    }

    fn insist(self: &Arc<Self>, operation: Operation) -> Confirmation {
        self.send(operation, Some(PATIENCE.max(self.config.timeout)))
    }

    fn send(self: &Arc<Self>, mut operation: Operation, patience: Option<Duration>) -> Confirmation {
        let reply;
        (operation.reply, reply) = patience.map(|_| oneshot::channel()).unzip();
        self.outbox.lock().push(operation);
        // While Valkey is away, the link comes back by itself.
        if patience.is_some() {
            self.has_work.notify_one();
        }
        Confirmation { fleet: self.clone(), reply, due: clock::now() + patience.unwrap_or_default() }
    }
}
