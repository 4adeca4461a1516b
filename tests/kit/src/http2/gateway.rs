//! A gateway that speaks only HTTP/2, and hands each stream to the test.

use std::collections::VecDeque;
use std::net::TcpStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rustls::ServerConfig;

use super::{Connection, Setting, Stream, Transport};
use crate::server::{Acceptor, Port, handshake};
use crate::{Message, wait_for};

/// An HTTP/2 gateway. Each stream waits for the test to call [`Self::next`], unless the test has set a script.
pub struct Http2Gateway {
    _acceptor: Acceptor,
    pub port: Port,
    has_tls: bool,
    state: Arc<Mutex<State>>,
}

type Script = Arc<dyn Fn(Stream) + Send + Sync>;

#[derive(Default)]
struct State {
    accept_pause: Duration,
    settings: Vec<(Setting, u32)>,
    script: Option<Script>,
    waiting: VecDeque<Stream>,
    heads: Vec<Message>,
    connections: Vec<Connection>,
}

impl State {
    fn hand_over(&mut self, stream: Stream) {
        match self.script.clone() {
            Some(script) => drop(thread::spawn(move || script(stream))),
            None => self.waiting.push_back(stream),
        }
    }
}

/// Returns the same TLS settings, offering these protocols by ALPN.
pub fn offering(protocols: &[&str], mut tls: ServerConfig) -> ServerConfig {
    tls.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
    tls
}

impl Http2Gateway {
    /// Starts a gateway without TLS, for callers with prior knowledge of HTTP/2.
    pub fn http() -> Self {
        Self::listen(None)
    }

    /// Starts a gateway that offers both versions by ALPN, and drops a connection that doesn't choose HTTP/2.
    pub fn https(tls: ServerConfig) -> Self {
        Self::listen(Some(Arc::new(offering(&["h2", "http/1.1"], tls))))
    }

    fn listen(tls: Option<Arc<ServerConfig>>) -> Self {
        let port = Port::reserve();
        let has_tls = tls.is_some();
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        let acceptor = Acceptor::start(port.listen(), move |socket| {
            let (tls, state) = (tls.clone(), shared.clone());
            let pause = state.lock().accept_pause;
            thread::sleep(pause);
            thread::spawn(move || serve(socket, tls, &state));
        });
        Self { _acceptor: acceptor, port, has_tls, state }
    }

    pub fn url(&self) -> String {
        if self.has_tls { format!("https://localhost:{}", self.port.address.port()) } else { self.port.url() }
    }

    /// Makes the gateway take this long over each new connection, one after another.
    pub fn accept_one_in(&self, pause: Duration) {
        self.state.lock().accept_pause = pause;
    }

    /// Adds to the SETTINGS of connections that are yet to come.
    pub fn announce(&self, name: Setting, value: u32) {
        self.state.lock().settings.push((name, value));
    }

    /// Runs a script for each stream that is waiting or yet to come, on a thread of its own.
    pub fn on_stream(&self, script: impl Fn(Stream) + Send + Sync + 'static) {
        let mut state = self.state.lock();
        state.script = Some(Arc::new(script));
        for stream in std::mem::take(&mut state.waiting) {
            state.hand_over(stream);
        }
    }

    /// Makes the gateway respond to each whole request with that request's body.
    pub fn echo(&self) {
        self.on_stream(|stream| {
            let request = stream.rest();
            if request.whole {
                stream.answer(200, &[], request.body);
            }
        });
    }

    /// Leaves new streams to the test again.
    pub fn end_script(&self) {
        self.state.lock().script = None;
    }

    /// Returns the next stream as soon as its head has come.
    #[track_caller]
    pub fn next(&self) -> Stream {
        wait_for("a stream at the gateway", || self.state.lock().waiting.pop_front())
    }

    /// Returns the next stream once its request has been read to the end.
    #[track_caller]
    pub fn next_whole(&self) -> Stream {
        let stream = self.next();
        stream.whole();
        stream
    }

    /// Returns the head of every stream that was opened.
    pub fn heads(&self) -> Vec<Message> {
        self.state.lock().heads.clone()
    }

    pub fn targets(&self) -> Vec<String> {
        self.state.lock().heads.iter().map(|head| head.target().to_owned()).collect()
    }

    /// Returns every connection that finished its handshake, including those that have closed.
    pub fn connections(&self) -> Vec<Connection> {
        self.state.lock().connections.clone()
    }
}

fn serve(socket: TcpStream, tls: Option<Arc<ServerConfig>>, state: &Mutex<State>) -> Option<()> {
    let session = handshake(&socket, tls).ok()?;
    if let Some(session) = &session {
        session.alpn_protocol().filter(|&chosen| chosen == b"h2")?;
    }
    let connection = {
        let mut state = state.lock();
        let connection = Connection::accept(Transport::new(socket, session), &state.settings);
        state.connections.push(connection.clone());
        connection
    };
    while let Some(stream) = connection.next_stream() {
        let mut state = state.lock();
        state.heads.push(stream.head());
        state.hand_over(stream);
    }
    connection.close();
    Some(())
}
