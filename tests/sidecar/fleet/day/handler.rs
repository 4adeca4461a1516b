//! Runs `handler.py`, and serves it the table of orders.

use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use super::service::Service;
use crate::support::{Gateway, Port, Process, Reply, wait_until};

/// The table confirms an update this long after making it, so that a kill can come between the two.
const CONFIRMATION_DELAY: Duration = Duration::from_millis(50);

pub struct Handler {
    port: Port,
    gateway: SocketAddr,
    table: Gateway,
    process: Option<Process>,
}

impl Handler {
    pub fn new(gateway: SocketAddr, service: Arc<Service>) -> Self {
        let table = Gateway::http();
        table.on_request(move |request| {
            let (order, update) = request.target()[1..].split_once('/').unwrap();
            service.take_update(order, update);
            Reply::default().pause(CONFIRMATION_DELAY).send("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        });
        let mut handler = Self { port: Port::reserve(), gateway, table, process: None };
        handler.start();
        handler
    }

    pub fn url(&self) -> String {
        format!("{}/reconcile", self.port.url())
    }

    pub fn start(&mut self) {
        let addresses = [self.port.lend(), self.gateway.to_string(), self.table.port.address.to_string()];
        let mut command = Command::new("python3");
        self.process = Some(Process::spawn(command.args(["-c", include_str!("handler.py")]).args(addresses)));
        wait_until("the handler to listen", || TcpStream::connect(self.port.address).is_ok());
    }

    /// Sends SIGKILL. The port then refuses connections until [`Self::start`].
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Returns how many times the handler has begun to update an order.
    pub fn updates(&self) -> usize {
        self.table.connections()
    }
}
