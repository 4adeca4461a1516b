//! A payment gateway with Stripe's and Mercado Pago's APIs, whose faults can be switched while it runs.

mod api;
mod dialect;
mod entry;
mod faults;
mod gateway;
mod keys;
mod ledger;
mod operation;
mod params;
mod refusal;
mod search;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use futures_util::future::select_all;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use crate::net::{self, Listen};
use faults::Fault;
use gateway::MAX_CONNECTIONS;

pub const DEFAULT_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8490);

const MAX_HEAD: usize = 32 << 10;
/// This is longer than clients' pools keep an idle connection, so that no call fails unless a fault says so.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Simulator {
    pub address: SocketAddr,
    listeners: Vec<TcpListener>,
}

impl Simulator {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        Self::listen(Listen::only(address))
    }

    pub fn listen(listen: Listen) -> io::Result<Self> {
        let listeners = listen.bind()?;
        Ok(Self { address: listeners[0].local_addr()?, listeners })
    }

    pub async fn serve(self) {
        let router = api::router();
        let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = Arc::clone(&permits).acquire_owned().await {
            let (accepted, ..) = select_all(self.listeners.iter().map(|listener| Box::pin(listener.accept()))).await;
            let Ok((stream, _)) = accepted else {
                tokio::time::sleep(net::PAUSE_AFTER_ERROR).await;
                continue;
            };
            let router = router.clone();
            tokio::spawn(async move {
                serve_connection(stream, router).await;
                drop(permit);
            });
        }
    }
}

async fn serve_connection(mut stream: TcpStream, router: Router) {
    let _ = stream.set_nodelay(true);
    let router = TowerToHyperService::new(router);
    // A router can't fail, so it marks a response with the fault. Failing here makes hyper stop without writing.
    let service = service_fn(move |request| {
        let response = router.call(request);
        async move {
            let Ok(response) = response.await;
            if response.extensions().get() == Some(&Fault::Reset) { Err("a simulated reset") } else { Ok(response) }
        }
    });
    let result = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(MAX_HEAD)
        .title_case_headers(true)
        .serve_connection(TokioIo::new(&mut stream), service)
        .await;
    if result.is_err_and(|error| error.is_user()) {
        // With no linger time, closing the socket sends RST rather than FIN.
        let _ = stream.set_zero_linger();
    }
}
