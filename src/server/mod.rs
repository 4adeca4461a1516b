//! The running sidecar: its listeners, its workers and its end.

mod connection;
mod listen;
mod service;
mod socket;
mod workers;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use listen::{PAUSE_AFTER_ERROR, bind};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinHandle;
use workers::Worker;

use crate::admin::{self, Admin};
use crate::call::Proxy;
use crate::config::{ConfigError, Source};
use crate::route::Routing;

pub enum StartError {
    Config(ConfigError),
    System(io::Error),
}

impl From<io::Error> for StartError {
    fn from(error: io::Error) -> Self {
        Self::System(error)
    }
}

pub struct Sidecar {
    pub listen: SocketAddr,
    pub admin_listen: SocketAddr,
    proxy: Arc<Proxy>,
    admin: Arc<Admin>,
    accepting: JoinHandle<()>,
    terminate: Signal,
    interrupt: Signal,
    _workers: Vec<Worker>,
}

impl Sidecar {
    /// Serves from now on. Call it inside a runtime, which gets the admin port.
    pub fn start(source: Source) -> Result<Self, StartError> {
        let config = source.load().map_err(StartError::Config)?;
        let (terminate, interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let proxy = Arc::new(Proxy::new(Routing::new(&config)));
        let workers = vec![Worker::start(0)?];
        let runtimes: Vec<_> = workers.iter().map(|worker| worker.runtime.clone()).collect();

        let admin_listener = bind(config.admin_listen)?;
        let listener = {
            let _on_first_worker = runtimes[0].enter();
            bind(config.listen)?
        };
        let (listen, admin_listen) = (listener.local_addr()?, admin_listener.local_addr()?);
        let admin = Arc::new(Admin::new(proxy.clone()));
        tokio::spawn(admin::serve(admin_listener, admin.clone()));
        let accepting = runtimes[0].spawn(listen::accept(listener, proxy.clone(), runtimes.clone()));
        tracing::info!(%listen, %admin_listen, version = env!("CARGO_PKG_VERSION"), "started");
        Ok(Self { listen, admin_listen, proxy, admin, accepting, terminate, interrupt, _workers: workers })
    }

    pub async fn run_until_stopped(mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
        self.admin.stopping.store(true, Relaxed);
        self.proxy.draining.send_replace(true);
        let longest = self.proxy.routing.load().routes.iter().map(|route| route.config.timeout).max();
        let drained = async {
            let _ = self.accepting.await;
            while self.proxy.connections.load(Relaxed) > 0 {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::select! {
            _ = tokio::time::timeout(longest.unwrap_or_default(), drained) => {}
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
        tracing::info!("stopped");
    }
}
