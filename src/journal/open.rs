//! Opening the journal as the configuration says, and closing it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::commit::Committer;
use super::{Driver, Journal};
use crate::config::{self, Config, FleetConfig, StateDir};
use crate::journal::store::{Limits, OpenError, Store};
use crate::journal::valkey::Fleet;

/// A disk that has stalled must not keep the process from ending.
const CLOSE_WITHIN: Duration = Duration::from_secs(1);

impl Journal {
    pub fn open(config: &Config, listen: SocketAddr) -> io::Result<Self> {
        let limits = limits(config);
        let (path, is_named) = match &config.state_dir {
            StateDir::Off => return Ok(Self::of(Store::in_memory(limits), None)),
            StateDir::Named(path) => (Some(path.clone()), true),
            StateDir::Default => (config::default_state_dir(listen), false),
        };
        let Some(path) = path else {
            let cause = if listen.port() == 0 { "the port is not fixed" } else { "there is no home folder" };
            return Ok(Self::fall_back(Store::in_memory(limits), cause.to_owned()));
        };
        match Store::open(&path, limits) {
            Ok(store) => Ok(Self::of(store, None)),
            Err(error) if is_named || matches!(error, OpenError::NewerFormat(_)) => {
                let shown = config.stand_in("state_dir").unwrap_or_else(|| path.display().to_string());
                Err(io::Error::other(format!("state_dir: cannot use {shown}: {error}")))
            }
            Err(error) => {
                let store = Store::in_memory(limits);
                if matches!(error, OpenError::Locked) || path.join("status").exists() {
                    store.note_gap("what the folder holds can't be read");
                }
                Ok(Self::fall_back(store, format!("cannot use {}: {error}", path.display())))
            }
        }
    }

    fn of(store: Arc<Store>, fallback: Option<String>) -> Self {
        Self { store, fleet: None.into(), fallback, committers: Default::default() }
    }

    fn fall_back(store: Arc<Store>, cause: String) -> Self {
        tracing::warn!(cause, "the journal is only in memory, so a restart forgets it: set state_dir");
        Self::of(store, Some(cause))
    }

    pub fn set_limits(&self, config: &Config) {
        self.store.state().set_limits(limits(config));
        self.fleet.load().as_ref().inspect(|fleet| fleet.follow_limits());
    }

    pub fn serve_workers(&self, workers: Vec<Arc<Driver>>) {
        let Some(disk) = &self.store.disk else { return };
        let start = |worker: &Arc<Driver>| Committer::start(self.store.clone(), worker.clone());
        self.committers.get_or_init(|| workers.iter().map(start).collect());
        // If there is no thread to be had, it is called again.
        disk.on_stuck_worker(move || workers.iter().for_each(|worker| drop(worker.take_over())));
    }

    /// Leaves the fleet that it was in, if that is another.
    pub async fn set_fleet(&self, config: Option<&FleetConfig>, replica: &Arc<str>) -> io::Result<()> {
        if self.fleet.load().as_ref().map(|fleet| &fleet.config) == config {
            return Ok(());
        }
        let new = config.map(|config| Fleet::new(config.clone(), replica.clone(), self.store.clone()));
        if let Some(old) = self.fleet.swap(new.clone()) {
            // A goodbye would say that this replica sends no more, which the others must not count on.
            match config.is_some_and(|config| config.name == old.config.name) {
                true => old.disconnect().await,
                false => old.leave().await,
            }
        }
        new.as_ref().map_or(Ok(()), Fleet::start)
    }

    pub async fn close(&self) {
        let leave = async {
            if let Some(fleet) = self.fleet.load_full() {
                fleet.leave().await;
            }
        };
        let _ = tokio::join!(leave, tokio::time::timeout(CLOSE_WITHIN, self.store.close()));
    }
}

fn limits(config: &Config) -> Limits {
    Limits::new(config.keep_keys, config.max_memory)
}
