//! Opens the journal where the configuration says, follows reloads, and closes it.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use tokio::runtime::Handle;

use super::disk::{Committer, OpenError, start_writer};
use super::record::{Event, Override};
use super::state::Limits;
use super::store::Store;
use super::valkey::{Fleet, Routes, start_fleet};
use crate::clock;
use crate::config::{self, Config, StateDir};
use crate::key::Id;

/// A disk that has stalled must not keep the process from ending.
const CLOSE_WITHIN: Duration = Duration::from_secs(1);

/// The record of every write: this replica's own store, and the fleet's Valkey where there is one.
pub struct Journal {
    pub(super) store: Arc<Store>,
    pub(super) fleet: ArcSwapOption<Fleet>,
    /// This says why the journal is only in memory, if the configuration didn't ask for that.
    pub(super) fallback: Option<String>,
    /// Each worker has one, if there is a folder.
    pub(super) committers: Vec<Arc<Committer>>,
    /// This counts ids from a random start, so that no two replicas make the same one.
    serial: AtomicU64,
}

impl Journal {
    /// Opens the journal for calls that run on these workers.
    pub fn open(config: &Config, workers: &[Handle]) -> io::Result<Self> {
        let (store, fallback) = open_store(config)?;
        if let Some(cause) = &fallback {
            tracing::warn!(cause, "the journal is only in memory, so a restart forgets it: set state_dir");
        }
        start_writer(&store)?;
        let mut committers = Vec::new();
        for (worker, disk) in workers.iter().zip(store.disk.iter().cycle()) {
            let committer = Arc::<Committer>::default();
            worker.spawn(committer.clone().run(disk.clone()));
            committers.push(committer);
        }
        Ok(Self { store, fleet: None.into(), fallback, committers, serial: fastrand::u64(..1 << 37).into() })
    }

    /// Returns the folder that the journal has locked, if it has one.
    pub fn folder(&self) -> Option<PathBuf> {
        self.store.disk.as_ref().map(|disk| disk.folder.path.clone())
    }

    pub fn next_id(&self) -> Id {
        Id::at(clock::unix_time(), self.serial.fetch_add(1, Relaxed))
    }

    /// Puts a configuration in force.
    pub async fn configure(&self, config: &Config, replica: &Arc<str>, routes: Routes) -> io::Result<()> {
        let limits = Limits::new(config.keep_keys, config.max_memory);
        self.store.lock().inner.state.set_limits(limits);
        // A removed route's hold ends, or a route that took its name months later would find itself held.
        let holds = self.overrides().into_iter().filter(|given| given.open.is_some());
        for held in holds.filter(|held| !routes.contains_key(&held.route)) {
            // With the least id, this reset ends no planned hold, and no hold that the fleet still has.
            self.store.lock().record(Event::Overridden(Override { id: Id(0), open: None, is_local: true, ..held }));
        }
        if self.fleet.load().as_ref().map(|fleet| &fleet.config) != config.fleet.as_ref() {
            let new = config.fleet.clone().map(|config| Fleet::new(config, replica.clone(), self.store.clone()));
            if let Some(old) = self.fleet.swap(new.clone()) {
                // A clean exit would tell the other replicas that this one sends no more writes.
                let stays_a_member = new.as_ref().is_some_and(|new| new.config.name == old.config.name);
                if stays_a_member { old.disconnect().await } else { old.leave().await }
            }
            new.map_or(Ok(()), |new| start_fleet(new, self.next_id()))?;
        }
        if let Some(fleet) = &*self.fleet.load() {
            fleet.configure(limits, routes);
        }
        Ok(())
    }

    /// Forgets what has been kept for long enough. Call it about once a second.
    pub fn expire(&self) {
        self.store.expire();
    }

    /// Returns the bytes that the journal holds and has queued, with room for what it may copy next.
    pub fn memory_used(&self) -> usize {
        self.store.memory_used() + self.fleet.load().as_ref().map_or(0, |fleet| fleet.outbox.lock().bytes())
    }

    /// Tells the fleet and the folder that this run ends cleanly.
    pub async fn close(&self) {
        let leave_fleet = async {
            if let Some(fleet) = self.fleet.load_full() {
                fleet.leave().await;
            }
        };
        let close_folder = async {
            self.store.until_written().await;
            if let Some(disk) = self.store.disk.clone() {
                disk.close().await;
            }
        };
        let _ = tokio::join!(leave_fleet, tokio::time::timeout(CLOSE_WITHIN, close_folder));
    }
}

/// Returns the store, with the reason why it is only in memory if its default folder can't be used.
fn open_store(config: &Config) -> io::Result<(Arc<Store>, Option<String>)> {
    let limits = Limits::new(config.keep_keys, config.max_memory);
    let listen = config.addresses[0].address;
    let (path, is_named) = match &config.state_dir {
        StateDir::Off => return Ok((Store::in_memory(limits), None)),
        StateDir::Named(path) => (Some(path.clone()), true),
        StateDir::Default => (config::default_state_dir(listen), false),
    };
    let Some(path) = path else {
        let cause = if listen.port() == 0 { "the port is not fixed" } else { "there is no home folder" };
        return Ok((Store::in_memory(limits), Some(cause.to_owned())));
    };
    match Store::open(&path, limits) {
        Ok(store) => Ok((store, None)),
        Err(error) if is_named || matches!(error, OpenError::NewerFormat(_)) => {
            let shown = config.set_by("state_dir").unwrap_or_else(|| path.display().to_string());
            Err(io::Error::other(format!("state_dir: cannot use {shown}: {error}")))
        }
        Err(error) => {
            let store = Store::in_memory(limits);
            if matches!(error, OpenError::Locked) || path.join("status").exists() {
                store.note_gap("what the folder holds can't be read");
            }
            Ok((store, Some(format!("cannot use {}: {error}", path.display()))))
        }
    }
}
