//! A payment gateway that draws a fault for each request, can go down, and enters all that it does in the ledger.

use std::net::{TcpListener, TcpStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{fmt, io, thread};

use fastrand::Rng;
use rustls::{ServerConfig, StreamOwned};

use super::processor::{Processor, Response};
use super::{Ledger, Protocol, http1, http2, routes};
use crate::http2::{Transport, offering};
use crate::server::{Acceptor, Port, handshake};
use crate::{Authority, Message, wait_until};

/// The protocols that a gateway speaks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GatewayKind {
    Http,
    /// The gateway offers only HTTP/1.1 over TLS.
    Https,
    /// The gateway speaks HTTP/2 with prior knowledge, and breakerd translates for HTTP/1.1 callers.
    H2c,
    /// The gateway offers both versions over TLS, so breakerd speaks each caller's own version to it.
    H2,
}

impl GatewayKind {
    pub const ALL: [Self; 4] = [Self::Http, Self::Https, Self::H2c, Self::H2];

    /// Returns the protocols that this gateway's callers speak to breakerd.
    pub fn protocols(self) -> &'static [Protocol] {
        match self {
            Self::Http | Self::Https => &[Protocol::Http1, Protocol::Http2],
            // gRPC is listed twice because only half of the gateways speak it.
            Self::H2c | Self::H2 => &[Protocol::Http1, Protocol::Http2, Protocol::Grpc, Protocol::Grpc],
        }
    }
}

impl fmt::Display for GatewayKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Which faults a gateway's HTTP/1.1 connections suffer. Its HTTP/2 connections always suffer every kind.
#[derive(Clone, Copy, PartialEq)]
pub enum Faults {
    Every,
    /// The gateway only closes a connection now and then in place of a response. This leaves the CPU to a fleet.
    LostResponses,
}

pub struct PaymentGateway {
    acceptor: Option<Acceptor>,
    port: Port,
    site: Arc<Site>,
}

/// What the threads of one gateway's connections share.
pub(super) struct Site {
    pub kind: GatewayKind,
    pub faults: Faults,
    pub ledger: Arc<Ledger>,
    pub is_down: AtomicBool,
    tls: Option<Arc<ServerConfig>>,
    processor: Processor,
}

/// A request whose head a gateway has accepted and entered in the ledger.
#[derive(Clone, Copy)]
pub(super) struct Admitted {
    pub call: usize,
    /// This is the index of the request among its call's arrivals.
    pub arrival: usize,
}

impl PaymentGateway {
    /// Starts a gateway. If its kind has TLS, `authority` signs its certificate.
    pub fn start(ledger: Arc<Ledger>, kind: GatewayKind, faults: Faults, authority: &Authority) -> Self {
        let tls = match kind {
            GatewayKind::Http | GatewayKind::H2c => None,
            GatewayKind::Https => Some(Arc::new(offering(&["http/1.1"], authority.server("127.0.0.1")))),
            GatewayKind::H2 => Some(Arc::new(offering(&["h2", "http/1.1"], authority.server("127.0.0.1")))),
        };
        let site = Site { kind, faults, ledger, is_down: false.into(), tls, processor: Processor::default() };
        let mut gateway = Self { acceptor: None, port: Port::reserve(), site: Arc::new(site) };
        gateway.come_up();
        gateway
    }

    pub fn kind(&self) -> GatewayKind {
        self.site.kind
    }

    /// Returns breakerd's upstreams and routes for this gateway. Each upstream also gets `upstream_settings`.
    /// A gateway with TLS expects its authority's certificate in `ca.pem`.
    pub fn config(&self, upstream_settings: &str) -> String {
        let address = self.port.address;
        let connection = match self.kind() {
            GatewayKind::Http => format!("url = 'http://{address}'"),
            GatewayKind::H2c => format!("url = 'http://{address}'\nprotocol = 'http2'"),
            GatewayKind::Https | GatewayKind::H2 => format!("url = 'https://{address}'\nca_file = 'ca.pem'"),
        };
        routes::config(self.kind(), &format!("{connection}\n{upstream_settings}"))
    }

    /// Returns the names of the events that the ledger counts for each fault of this gateway's connections.
    pub fn fault_events(&self) -> Vec<String> {
        match self.kind() {
            kind @ (GatewayKind::Http | GatewayKind::Https) => {
                http1::faults::SHARES.map(|(fault, _)| format!("{kind} fault: {fault:?}")).into()
            }
            _ => http2::faults::SHARES.map(|(fault, _)| format!("HTTP/2 fault: {fault:?}")).into(),
        }
    }

    pub fn come_up(&mut self) {
        let site = self.site.clone();
        site.is_down.store(false, SeqCst);
        self.acceptor = Some(Acceptor::start(TcpListener::bind(self.port.lend()).unwrap(), move |socket| {
            let site = site.clone();
            thread::spawn(move || {
                // The kit's readers panic on malformed bytes, and a panic on this thread wouldn't fail the test.
                let served = catch_unwind(AssertUnwindSafe(|| site.serve(socket)));
                site.ledger.require(served.is_ok(), "a gateway's connection panicked", site.kind);
            });
        }));
    }

    /// Refuses new connections from now on, and breaks each open one when its next request comes.
    pub fn go_down(&mut self) {
        self.site.is_down.store(true, SeqCst);
        if let Some(acceptor) = self.acceptor.take() {
            acceptor.stop();
        }
    }

    /// Stops the gateway, and returns once it can enter nothing more in the ledger.
    pub fn finish(mut self) {
        self.go_down();
        wait_until("the gateway's connections to end", || Arc::strong_count(&self.site) == 1);
    }
}

impl Site {
    fn serve(&self, socket: TcpStream) -> io::Result<()> {
        socket.set_nodelay(true)?;
        let session = handshake(&socket, self.tls.clone())?;
        let has_chosen_http2 = session.as_ref().is_some_and(|session| session.alpn_protocol() == Some(b"h2"));
        if self.kind == GatewayKind::H2c || has_chosen_http2 {
            self.serve_http2(Transport::new(socket, session));
            return Ok(());
        }
        match session {
            None => self.serve_http1(&socket, &socket),
            Some(session) => self.serve_http1(StreamOwned::new(session, &socket), &socket),
        }
    }

    /// Returns the number of the call that a request belongs to.
    pub fn call_of(head: &Message) -> usize {
        head.header("call").and_then(|number| number.parse().ok()).expect("a request names its call")
    }

    /// Enters a request's arrival in the ledger.
    pub fn admit(&self, head: &Message) -> Admitted {
        let call = Self::call_of(head);
        let arrival = self.ledger.arrive(call);
        if arrival == 1 {
            let class = if head.line.starts_with("GET") { "read" } else { "write" };
            self.ledger.count(format!("{} {class} arrived again", self.kind));
        }
        Admitted { call, arrival }
    }

    /// Processes a request, and enters the result in the ledger. Then waits for as many milliseconds as the request's
    /// `Delay` header asks.
    pub fn process(&self, Admitted { call, arrival }: Admitted, head: &Message, dice: &mut Rng) -> Response {
        let response = self.processor.process(&self.ledger.call(call).order, head, dice);
        self.ledger.respond(call, arrival, response);
        if let Some(delay) = head.header("delay") {
            thread::sleep(Duration::from_millis(delay.parse().unwrap()));
        }
        response
    }
}

impl Admitted {
    /// Returns the header lines of the response. They tell the caller what to expect, so that it can check the rest.
    pub fn response_headers(self, response: &Response, length: usize, will_be_cut: bool) -> Vec<String> {
        let mut lines = vec![
            format!("Call: {}", self.call),
            format!("Arrival: {}", self.arrival),
            format!("Whole-Length: {length}"),
            format!("Will-Be-Cut: {will_be_cut}"),
            FALSE_VERDICT.to_owned(),
        ];
        if response.is_marked_as_replay {
            lines.push("Idempotent-Replayed: true".to_owned());
        }
        lines
    }
}

/// The gateway puts this lie in every response, and breakerd must not relay it.
pub(super) const FALSE_VERDICT: &str = "Breakerd-Delivery: not_sent";
