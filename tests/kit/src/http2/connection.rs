//! One end of a connection. A thread reads its frames, and any number of others use its streams.

use std::collections::{HashMap, VecDeque};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use parking_lot::{Condvar, Mutex, RwLock, RwLockWriteGuard};

use super::frame::{self, Reason, Setting};
use super::stream::{Stream, StreamState};
use super::{FIRST_WINDOW, Transport, receive};
use crate::{Message, PATIENCE};

/// The connection's window is so large that only the streams' own windows ever hold the peer back.
const CONNECTION_WINDOW: usize = 1 << 30;

#[derive(Clone)]
pub struct Connection(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub transport: Transport,
    pub is_gateway: bool,
    pub state: Mutex<State>,
    /// This is notified of changes to the whole connection. Each stream has its own condition variable.
    pub changed: Condvar,
    /// [`Connection::freeze`] holds this lock to stop all reading and writing.
    pub running: RwLock<()>,
    /// This lock keeps frames whole, and keeps new streams in the order of their ids.
    writing: Mutex<Writing>,
}

#[derive(Default)]
struct Writing {
    opened: u32,
    corked: Option<Vec<u8>>,
}

#[derive(Default)]
pub(super) struct State {
    pub streams: HashMap<u32, StreamState>,
    pub unaccepted: VecDeque<u32>,
    pub settings: Option<HashMap<u8, u32>>,
    /// This is what the peer has added to the connection's window, less the bytes that were sent to the peer.
    pub credit: i64,
    pub goaway: Option<(u32, Reason)>,
    pub pings_sent: usize,
    pub pongs: usize,
    pub pings: usize,
    pub is_closed: bool,
}

impl State {
    pub fn setting(&self, name: Setting) -> Option<u32> {
        self.settings.as_ref()?.get(&(name as u8)).copied()
    }

    pub fn window(&self, stream: u32) -> usize {
        let first = self.setting(Setting::Window).map_or(FIRST_WINDOW as i64, i64::from);
        (first + self.streams[&stream].credit).min(FIRST_WINDOW as i64 + self.credit).max(0) as usize
    }
}

impl Connection {
    /// Connects as a caller, with prior knowledge of HTTP/2. Returns once the peer's SETTINGS have come.
    #[track_caller]
    pub fn to(address: SocketAddr) -> Self {
        let connection = Self::start(Transport::new(TcpStream::connect(address).unwrap(), None), false, &[]);
        connection.wait("SETTINGS", |state| state.settings.as_ref().map(drop)).expect("closed before its SETTINGS");
        connection
    }

    /// Starts a gateway's end of a connection, and announces these settings.
    pub fn accept(transport: Transport, settings: &[(Setting, u32)]) -> Self {
        Self::start(transport, true, settings)
    }

    fn start(transport: Transport, is_gateway: bool, settings: &[(Setting, u32)]) -> Self {
        let (state, changed, running, writing) = Default::default();
        let connection = Self(Arc::new(Shared { transport, is_gateway, state, changed, running, writing }));
        let preface = if is_gateway { &[] } else { frame::PREFACE };
        connection.write(&[preface, &frame::settings(settings), &frame::credit(0, CONNECTION_WINDOW)].concat());
        let reader = connection.clone();
        thread::spawn(move || receive::run(&reader));
        connection
    }

    /// Sends a request's head alone. `start` is the method and the target, as in `"POST /v1/charges"`.
    pub fn open(&self, start: &str, headers: &[&str]) -> Stream {
        self.send_head(start, headers, false)
    }

    /// Sends a whole request with its length, and leaves the response to be read.
    pub fn begin(&self, start: &str, headers: &[&str], body: impl AsRef<[u8]>) -> Stream {
        let body = body.as_ref();
        if body.is_empty() {
            return self.send_head(start, headers, true);
        }
        let stream = self.open(start, &[headers, &[&format!("content-length: {}", body.len())]].concat());
        stream.finish(body);
        stream
    }

    /// Sends a POST request with a small body, and leaves the response to be read.
    pub fn charge(&self, target: &str, headers: &[&str]) -> Stream {
        self.begin(&format!("POST {target}"), headers, "amount=100")
    }

    /// Sends a request and reads its response. Panics if the response is cut off.
    #[track_caller]
    pub fn call(&self, start: &str, headers: &[&str], body: impl AsRef<[u8]>) -> Message {
        self.begin(start, headers, body).whole()
    }

    #[track_caller]
    pub fn post(&self, target: &str) -> Message {
        self.charge(target, &[]).whole()
    }

    fn send_head(&self, start: &str, headers: &[&str], ends: bool) -> Stream {
        let (method, path) = start.split_once(' ').unwrap();
        let (method, path) = (format!(":method: {method}"), format!(":path: {path}"));
        let lines = [&[&method, ":scheme: http", ":authority: localhost", &path], headers].concat();
        let mut writing = self.0.writing.lock();
        let id = 2 * writing.opened + 1;
        writing.opened += 1;
        self.0.state.lock().streams.insert(id, StreamState::default());
        self.0.transport.send(&frame::headers(id, &lines, ends)).ok();
        Stream::new(self.clone(), id)
    }

    /// Waits with no deadline for the peer to open a stream. Returns `None` once the connection is over.
    pub fn next_stream(&self) -> Option<Stream> {
        let mut state = self.0.state.lock();
        self.0.changed.wait_while(&mut state, |state| state.unaccepted.is_empty() && !state.is_closed);
        state.unaccepted.pop_front().map(|id| Stream::new(self.clone(), id))
    }

    pub fn setting(&self, name: Setting) -> Option<u32> {
        self.0.state.lock().setting(name)
    }

    pub fn change(&self, name: Setting, value: u32) {
        self.write(&frame::settings(&[(name, value)]));
    }

    pub fn go_away(&self, last_stream: u32, reason: Reason) {
        self.write(&frame::encode(frame::GOAWAY, 0, 0, &[last_stream, reason.into()].map(u32::to_be_bytes).concat()));
    }

    /// Returns the last stream and the reason of the peer's latest GOAWAY.
    pub fn goaway(&self) -> Option<(u32, Reason)> {
        self.0.state.lock().goaway
    }

    /// Returns once the peer has read every frame so far, or has closed the connection.
    #[track_caller]
    pub fn ping(&self) {
        // Other threads may ping too, so this waits for as many acknowledgements as there have been pings.
        let sent = {
            let mut state = self.0.state.lock();
            state.pings_sent += 1;
            state.pings_sent
        };
        self.write(&frame::encode(frame::PING, 0, 0, &[0; 8]));
        self.wait("a PING's answer", |state| (state.pongs >= sent).then_some(()));
    }

    pub fn pings_received(&self) -> usize {
        self.0.state.lock().pings
    }

    /// Stops reading and writing frames until the returned guard is dropped.
    pub fn freeze(&self) -> RwLockWriteGuard<'_, ()> {
        self.0.running.write()
    }

    /// Sends a FIN, and reads on.
    pub fn close(&self) {
        self.0.transport.socket.shutdown(Shutdown::Write).ok();
    }

    /// Ends both directions at once.
    pub fn abort(&self) {
        self.0.transport.socket.shutdown(Shutdown::Both).ok();
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn is_closed(&self) -> bool {
        self.0.state.lock().is_closed
    }

    /// Writes any bytes at all. If the write fails, the reading thread will find the connection closed.
    pub fn write(&self, bytes: &[u8]) {
        drop(self.0.running.read());
        match &mut self.0.writing.lock().corked {
            Some(held) => held.extend_from_slice(bytes),
            None => drop(self.0.transport.send(bytes)),
        }
    }

    /// Collects all that `steps` writes, and sends it in one write.
    pub fn corked(&self, steps: impl FnOnce()) {
        self.0.writing.lock().corked = Some(Vec::new());
        steps();
        let mut writing = self.0.writing.lock();
        self.0.transport.send(&writing.corked.take().unwrap()).ok();
    }

    /// Waits until `look` returns a value. Returns `None` if the connection ends first.
    #[track_caller]
    fn wait<T>(&self, what: &str, look: impl Fn(&State) -> Option<T>) -> Option<T> {
        let (mut state, deadline) = (self.0.state.lock(), Instant::now() + PATIENCE);
        while look(&state).is_none() && !state.is_closed {
            assert!(!self.0.changed.wait_until(&mut state, deadline).timed_out(), "gave up waiting for {what}");
        }
        look(&state)
    }
}
