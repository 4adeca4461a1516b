//! A gateway's side of an HTTP/2 connection. A stream counts as having arrived from its head on, unless it is refused.

pub mod faults;

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use faults::{Fault, Point};
use parking_lot::Mutex;

use super::body;
use super::gateway::{Admitted, Site};
use crate::grpc;
use crate::http2::{ANY_STREAM, Connection, Reason, Setting, Stream, Transport};

/// None of these reasons for a reset says that the stream was not processed.
const RESETS: [Reason; 4] = [Reason::INTERNAL_ERROR, Reason::CANCEL, Reason::NO_ERROR, Reason::ENHANCE_YOUR_CALM];

struct Session<'a> {
    site: &'a Site,
    connection: Connection,
    intake: Mutex<Intake>,
}

/// Which streams a connection takes in. It is locked while a GOAWAY is written, so that the gateway never processes a
/// stream that the GOAWAY leaves out.
#[derive(Default)]
struct Intake {
    /// This is the id of the newest stream that the gateway has taken in.
    newest: u32,
    /// The gateway takes in no more streams.
    is_stopped: bool,
    has_gone_away: bool,
    /// This many streams are being served.
    running: usize,
}

impl Site {
    pub fn serve_http2(&self, transport: Transport) {
        static CONNECTIONS: AtomicUsize = AtomicUsize::new(0);
        let mut dice = self.ledger.dice(("connection", CONNECTIONS.fetch_add(1, SeqCst)));
        let limit = dice.choice([1, 3, 100, 100, 100]).unwrap();
        self.ledger.count(format!("HTTP/2 stream limit: {limit}"));
        let connection = Connection::accept(transport, &[(Setting::MaxStreams, limit)]);
        let session = Session { site: self, connection, intake: Mutex::default() };
        if dice.u32(..20) == 0 {
            self.ledger.count("HTTP/2 connection went away at once");
            session.go_away();
        }
        // Half of the connections close themselves after a GOAWAY, and the others leave that to breakerd.
        let closes_when_drained = dice.bool();
        thread::scope(|scope| {
            // Like a real server, the gateway reads on after closing, so a stream that lost the race is in the ledger.
            while let Some(stream) = session.connection.next_stream() {
                let Some((admitted, fault)) = session.take(&stream, &mut dice) else { continue };
                let (session, mut dice) = (&session, dice.fork());
                scope.spawn(move || {
                    let _ = session.serve(&stream, admitted, fault, &mut dice);
                    let mut intake = session.intake.lock();
                    intake.running -= 1;
                    if closes_when_drained && intake.has_gone_away && intake.running == 0 {
                        session.connection.close();
                    }
                });
            }
        });
        session.connection.close();
    }
}

impl Session<'_> {
    /// Draws a new stream's fault, and enters it in the ledger if it is to be processed.
    fn take(&self, stream: &Stream, dice: &mut Rng) -> Option<(Option<Admitted>, Fault)> {
        let ledger = &self.site.ledger;
        let head = stream.head();
        let call = Site::call_of(&head);
        let mut intake = self.intake.lock();
        if intake.is_stopped {
            ledger.count("HTTP/2 stream crossed a GOAWAY");
            return None;
        }
        let fault = match Fault::draw(dice) {
            _ if self.site.is_down.load(SeqCst) => Fault::Close(Point::AtHead),
            _ if ledger.dice(("unwanted", call)).u32(..200) == 0 => {
                ledger.count("HTTP/2 call was refused every time");
                Fault::Refuse(dice.choice([Point::AtHead, Point::AfterReading])?)
            }
            fault => {
                ledger.count(format!("HTTP/2 fault: {fault:?}"));
                fault
            }
        };
        let mut admitted = None;
        match fault {
            Fault::Refuse(_) => {}
            Fault::LeaveOut(_) => intake.is_stopped = true,
            _ => {
                intake.newest = stream.id;
                admitted = Some(self.site.admit(&head));
            }
        }
        intake.running += 1;
        Some((admitted, fault))
    }

    /// Serves one stream. `admitted` is `None` if the fault refuses the stream.
    fn serve(&self, stream: &Stream, admitted: Option<Admitted>, fault: Fault, dice: &mut Rng) -> ControlFlow<()> {
        let head = stream.head();
        let call = Site::call_of(&head);
        let is_grpc = head.header("content-type") == Some("application/grpc");
        let at = |point, dice: &mut Rng| {
            if fault.point() == point { self.strike(stream, fault, dice) } else { Continue(()) }
        };
        at(Point::AtHead, dice)?;
        if fault != Fault::RespondUnread {
            let request = stream.rest();
            let content = request.body.get(if is_grpc { grpc::framed("").len() } else { 0 }..).unwrap_or_default();
            let is_intact = content == body(call, content.len())
                && (!is_grpc || !request.whole || request.body == grpc::framed(content));
            self.site.ledger.require(is_intact, "a request's body changed on the way", (call, &request));
        }
        let Some(request) = admitted else { return self.strike(stream, fault, dice) };
        let response = self.site.process(request, &head, dice);
        at(Point::AfterReading, dice)?;
        let rest = fault.begin_response(stream, request, &response, dice);
        at(Point::MidResponse, dice)?;
        rest.send(stream);
        match fault {
            Fault::GoAwayInTwoSteps => self.go_away(),
            // This is how a server says that it wants no more of a request (RFC 9113, 8.1).
            Fault::RespondUnread => stream.reset(Reason::NO_ERROR),
            _ => {}
        }
        at(Point::AfterResponse, dice)
    }

    /// Carries out a fault. Returns `Break` if the gateway sends nothing more on this stream.
    fn strike(&self, stream: &Stream, fault: Fault, dice: &mut Rng) -> ControlFlow<()> {
        let connection = &self.connection;
        match fault {
            Fault::Refuse(_) | Fault::RefuseMidResponse => stream.reset(Reason::REFUSED_STREAM),
            Fault::LeaveOut(_) => self.go_away(),
            Fault::GoAwayAndClose => {
                self.go_away();
                connection.close();
            }
            Fault::Crash => {
                connection.go_away(0, Reason::INTERNAL_ERROR);
                connection.close();
            }
            Fault::Reset(_) => stream.reset(dice.choice(RESETS).unwrap()),
            Fault::Close(_) if dice.bool() => connection.abort(),
            Fault::Close(_) => connection.close(),
            Fault::Hang(_) => {}
            Fault::EndEarly => drop(stream.finish("")),
            Fault::Garbage => connection.write(b"220 this is not HTTP\r\n\r\n"),
            _ => {
                self.disturb(fault, dice);
                return Continue(());
            }
        }
        Break(())
    }

    fn disturb(&self, fault: Fault, dice: &mut Rng) {
        match fault {
            Fault::GoAway(_) => self.go_away(),
            Fault::GoAwayInTwoSteps => {
                let intake = self.intake.lock();
                if !intake.has_gone_away {
                    self.connection.go_away(ANY_STREAM, Reason::NO_ERROR);
                }
            }
            Fault::Freeze => {
                let _frozen = self.connection.freeze();
                thread::sleep(Duration::from_millis(dice.u64(..600)));
            }
            Fault::LowerTheLimit => self.connection.change(Setting::MaxStreams, 1),
            _ => {}
        }
    }

    fn go_away(&self) {
        let mut intake = self.intake.lock();
        intake.is_stopped = true;
        intake.has_gone_away = true;
        self.connection.go_away(intake.newest, Reason::NO_ERROR);
    }
}
