//! A gateway's side of an HTTP/1.1 connection.

pub mod faults;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use faults::Fault;
use socket2::SockRef;

use super::body;
use super::gateway::{Admitted, Site};
use crate::Message;

impl Site {
    /// Serves requests until the connection ends or a fault ends it. The connection is closed when this returns.
    pub fn serve_http1(&self, stream: impl Read + Write, socket: &TcpStream) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        loop {
            let (mut message, request @ Admitted { call, arrival }) = self.read_head(&mut stream)?;
            if self.is_down.load(SeqCst) {
                return reset(socket);
            }
            let mut dice = self.ledger.dice(("gateway", call, arrival));
            let fault = Fault::draw(self.faults, &mut dice);
            self.ledger.count(format!("{} fault: {fault:?}", self.kind));
            if fault == Fault::ResetMidRequest {
                return reset(socket);
            }
            message.read_body(&mut stream, usize::MAX);
            if !message.whole {
                return Ok(());
            }
            let is_intact = message.body == body(call, message.body.len());
            self.ledger.require(is_intact, "a request's body changed on the way", call);
            let response = self.process(request, &message, &mut dice);
            let bytes = match fault {
                Fault::ResetAfterReading => return reset(socket),
                Fault::CloseAfterReading => return Ok(()),
                Fault::Hang => Vec::new(),
                Fault::Garbage => b"220 this is not HTTP\r\n\r\n".to_vec(),
                _ => fault.encode(request, &response, &mut dice),
            };
            stream.get_mut().write_all(&bytes)?;
            stream.get_mut().flush()?;
            match fault {
                Fault::Hang | Fault::HangMidResponse | Fault::Garbage => {
                    // The gateway goes on reading, so that it notices a request sent over this spoilt connection.
                    let (next, _) = self.read_head(&mut stream)?;
                    self.ledger.require(false, "a connection was reused before its response had ended", next);
                    return Ok(());
                }
                _ if fault.cuts_the_response() => return if dice.bool() { reset(socket) } else { Ok(()) },
                Fault::ResetBeforeReading => return socket.peek(&mut [0]).and_then(|_| reset(socket)),
                Fault::IdleClose => thread::sleep(Duration::from_micros(dice.u64(..2000))),
                Fault::IdleCloseMeetsRequest => drop(socket.peek(&mut [0])?),
                _ => continue,
            }
            // Like a real server, the gateway reads on after closing, so a request that lost the race is in the ledger.
            socket.shutdown(Shutdown::Write)?;
            self.read_head(&mut stream)?;
            self.ledger.count(format!("{} request met an idle close", self.kind));
            return Ok(());
        }
    }

    /// Reads the next request's head, and enters its arrival in the ledger.
    fn read_head(&self, stream: &mut impl BufRead) -> io::Result<(Message, Admitted)> {
        let head = Message::read_head(stream).ok_or(io::ErrorKind::UnexpectedEof)?;
        let request = self.admit(&head);
        Ok((head, request))
    }
}

/// Makes the socket send a RST when it is closed.
fn reset(socket: &TcpStream) -> io::Result<()> {
    SockRef::from(socket).set_linger(Some(Duration::ZERO))
}
