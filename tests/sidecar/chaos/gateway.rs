//! A gateway that draws a fault for each request, can go down, and keeps nothing but the ledger.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustls::{ServerConfig, ServerConnection, StreamOwned};
use socket2::{Domain, SockRef, Socket, Type};

use super::faults::Fault;
use super::ledger::{Ledger, body};
use crate::support::wait_until;

pub struct Gateway {
    pub address: SocketAddr,
    site: Arc<Site>,
    accepting: Option<JoinHandle<()>>,
    /// Keeps the port while nothing listens on it.
    _reserved: Socket,
}

/// Each connection's thread holds it.
struct Site {
    scheme: &'static str,
    tls: Option<Arc<ServerConfig>>,
    ledger: Arc<Ledger>,
    down: AtomicBool,
}

impl Gateway {
    pub fn start(ledger: Arc<Ledger>, tls: Option<ServerConfig>) -> Self {
        let reserved = bind((Ipv4Addr::LOCALHOST, 0).into());
        let address = reserved.local_addr().unwrap().as_socket().unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let site = Arc::new(Site { scheme, tls: tls.map(Arc::new), ledger, down: false.into() });
        let mut gateway = Self { address, site, accepting: None, _reserved: reserved };
        gateway.come_up();
        gateway
    }

    pub fn scheme(&self) -> &'static str {
        self.site.scheme
    }

    pub fn come_up(&mut self) {
        let (socket, site) = (bind(self.address), self.site.clone());
        socket.listen(1024).unwrap();
        site.down.store(false, SeqCst);
        self.accepting = Some(thread::spawn(move || {
            for socket in TcpListener::from(socket).incoming().flatten().take_while(|_| !site.down.load(SeqCst)) {
                let site = site.clone();
                thread::spawn(move || site.serve(&socket));
            }
        }));
    }

    /// New connections are refused, and each old one is reset by its next request.
    pub fn go_down(&mut self) {
        self.site.down.store(true, SeqCst);
        if let Some(accepting) = self.accepting.take() {
            // Wakes the thread that is blocked in accept.
            TcpStream::connect(self.address).ok();
            accepting.join().unwrap();
        }
    }

    /// Returns once nothing more can reach the ledger.
    pub fn finish(mut self) {
        self.go_down();
        wait_until("the gateway's connections to end", || Arc::strong_count(&self.site) == 1);
    }
}

fn bind(address: SocketAddr) -> Socket {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_port(true).unwrap();
    socket.bind(&address.into()).unwrap();
    socket
}

impl Site {
    fn serve(&self, socket: &TcpStream) -> io::Result<()> {
        socket.set_nodelay(true)?;
        match &self.tls {
            None => self.converse(socket, socket),
            Some(tls) => self.converse(StreamOwned::new(ServerConnection::new(tls.clone()).unwrap(), socket), socket),
        }
    }

    /// Returning closes the connection.
    fn converse(&self, stream: impl Read + Write, socket: &TcpStream) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        loop {
            let (call, arrival) = self.read_request_line(&mut stream)?;
            if self.down.load(SeqCst) {
                return reset(socket);
            }
            let mut dice = self.ledger.dice(("gateway", call, arrival));
            let fault = Fault::draw(&mut dice);
            self.ledger.count(format!("{} fault: {fault:?}", self.scheme));
            if fault == Fault::ResetMidRequest {
                return reset(socket);
            }
            let content = read_rest(&mut stream)?;
            self.ledger.require(content == body(call, content.len()), "a request's body changed on the way", call);
            let answer = match fault {
                Fault::ResetAfterReading => return reset(socket),
                Fault::CloseAfterReading => return Ok(()),
                Fault::Hang => Vec::new(),
                Fault::Garbage => b"220 this is not HTTP\r\n\r\n".to_vec(),
                _ => fault.answer(call, &mut dice),
            };
            stream.get_mut().write_all(&answer)?;
            stream.get_mut().flush()?;
            match fault {
                Fault::Hang | Fault::HangMidAnswer | Fault::Garbage => {
                    // Goes on to read, so that a request sent over this spoilt connection is noticed.
                    let (next, _) = self.read_request_line(&mut stream)?;
                    self.ledger.require(false, "a connection was reused before its answer had ended", next);
                    return Ok(());
                }
                _ if fault.cuts_the_answer() => return if dice.bool() { reset(socket) } else { Ok(()) },
                Fault::ResetBeforeReading => return socket.peek(&mut [0]).and_then(|_| reset(socket)),
                Fault::IdleClose => thread::sleep(Duration::from_micros(dice.u64(..2000))),
                Fault::IdleCloseMeetsRequest => drop(socket.peek(&mut [0])?),
                _ => continue,
            }
            // Like a real server it reads on after closing, so what lost the race is in the ledger too.
            socket.shutdown(Shutdown::Write)?;
            self.read_request_line(&mut stream)?;
            self.ledger.count(format!("{} request met an idle close", self.scheme));
            return Ok(());
        }
    }

    /// Enters the request in the ledger. Gives its call, and which of that call's arrivals it is.
    fn read_request_line(&self, stream: &mut impl BufRead) -> io::Result<(usize, u8)> {
        let line = read_line(stream)?;
        let call = line.strip_suffix(" HTTP/1.1").and_then(|line| line.rsplit('/').next()?.parse().ok());
        self.ledger.require(call.is_some(), "a gateway got something other than a request", &line);
        let call = call.ok_or(io::ErrorKind::InvalidData)?;
        let arrival = self.ledger.arrive(call);
        if arrival == 2 {
            let kind = if line.starts_with("GET") { "read" } else { "write" };
            self.ledger.count(format!("{} {kind} arrived again", self.scheme));
        }
        Ok((call, arrival))
    }
}

/// The headers and the body. Gives the body.
fn read_rest(stream: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut length = 0;
    while let Some((name, value)) = read_line(stream)?.split_once(':') {
        if name.eq_ignore_ascii_case("content-length") {
            length = value.trim().parse().unwrap();
        }
    }
    let mut content = vec![0; length];
    stream.read_exact(&mut content).map(|()| content)
}

fn read_line(stream: &mut impl BufRead) -> io::Result<String> {
    let mut line = Vec::new();
    stream.read_until(b'\n', &mut line)?;
    Ok(String::from_utf8_lossy(line.strip_suffix(b"\r\n").ok_or(io::ErrorKind::UnexpectedEof)?).into_owned())
}

/// Makes the close a reset.
fn reset(socket: &TcpStream) -> io::Result<()> {
    SockRef::from(socket).set_linger(Some(Duration::ZERO))
}
