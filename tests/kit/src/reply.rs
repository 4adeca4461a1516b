//! What a scripted gateway does on a connection, step by step.

use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use socket2::SockRef;

use super::wire;

/// A gate holds back the replies that wait for it, until a test opens or drops it.
#[derive(Default)]
pub struct Gate(Arc<OnceLock<()>>);

impl Gate {
    pub fn open(&self) {
        self.0.get_or_init(|| ());
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.open();
    }
}

/// The steps that a gateway takes on a connection. The default reply does nothing, and leaves the connection open.
#[derive(Clone, Default)]
pub struct Reply(Vec<Step>);

#[derive(Clone)]
enum Step {
    Send(Arc<[u8]>),
    Wait(Arc<OnceLock<()>>),
    Pause(Duration),
    Cut,
    Reset,
}

impl Reply {
    /// Returns a reply that sends a whole response, whose only headers are `headers` and `Content-Length`.
    pub fn new(status: u16, headers: &[&str], body: impl AsRef<[u8]>) -> Self {
        let length = format!("Content-Length: {}", body.as_ref().len());
        let head = wire::head(&format!("HTTP/1.1 {status} Scripted"), &[headers, &[&length]].concat());
        Self::raw([&head, body.as_ref()].concat())
    }

    pub fn status(status: u16) -> Self {
        Self::new(status, &[], "from the gateway")
    }

    /// Returns a reply that sends the head of a response, with no framing except what `headers` has.
    pub fn head(status: u16, headers: &[&str]) -> Self {
        Self::raw(wire::head(&format!("HTTP/1.1 {status} Scripted"), headers))
    }

    pub fn raw(bytes: impl AsRef<[u8]>) -> Self {
        Self::default().send(bytes)
    }

    pub fn send(self, bytes: impl AsRef<[u8]>) -> Self {
        self.step(Step::Send(bytes.as_ref().into()))
    }

    /// Adds the steps of another reply.
    pub fn then(self, more: Self) -> Self {
        Self([self.0, more.0].concat())
    }

    /// Makes the whole reply wait until the gate opens.
    pub fn after(self, gate: &Gate) -> Self {
        Self::default().wait(gate).then(self)
    }

    pub fn wait(self, gate: &Gate) -> Self {
        self.step(Step::Wait(gate.0.clone()))
    }

    /// Adds a pause, for a test of a slow gateway. To put events in order, use a [`Gate`] instead.
    pub fn pause(self, duration: Duration) -> Self {
        self.step(Step::Pause(duration))
    }

    /// Closes the connection with a FIN, and under TLS with no close_notify.
    pub fn cut(self) -> Self {
        self.step(Step::Cut)
    }

    /// Closes the connection with a RST.
    pub fn reset(self) -> Self {
        self.step(Step::Reset)
    }

    fn step(mut self, step: Step) -> Self {
        self.0.push(step);
        self
    }

    /// Takes each step in turn. Returns `None` if the connection is over.
    pub(super) fn play(&self, stream: &mut impl Write, socket: &TcpStream) -> Option<()> {
        for step in &self.0 {
            match step {
                Step::Send(bytes) => stream.write_all(bytes).and_then(|()| stream.flush()).ok()?,
                Step::Wait(gate) => *gate.wait(),
                Step::Pause(duration) => std::thread::sleep(*duration),
                Step::Cut => return socket.shutdown(Shutdown::Both).ok().and(None),
                Step::Reset => return SockRef::from(socket).set_linger(Some(Duration::ZERO)).ok().and(None),
            }
        }
        Some(())
    }
}
