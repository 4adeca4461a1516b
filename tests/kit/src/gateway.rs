//! An HTTP/1.1 gateway that follows a test's script, and keeps every request that reached it.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rustls::{ServerConfig, StreamOwned};

use super::server::{Acceptor, Port, handshake};
use super::{Gate, Message, Reply, wait_until};

/// A scripted gateway. It responds with 200 to every request until a test tells it otherwise.
pub struct Gateway {
    _acceptor: Acceptor,
    pub port: Port,
    has_tls: bool,
    state: Arc<Mutex<State>>,
}

type Script = Box<dyn FnMut(&Message) -> Reply + Send>;

struct State {
    on_accept: Box<dyn FnMut() -> Reply + Send>,
    on_idle: Option<(Duration, Reply)>,
    on_head: Script,
    on_request: Script,
    queued: VecDeque<Reply>,
    requests: Vec<Message>,
    server_names: Vec<Option<String>>,
    has_one_thread: bool,
    most_connections: usize,
    accepted: usize,
    ended: usize,
}

impl Gateway {
    pub fn http() -> Self {
        Self::listen(Port::reserve(), None)
    }

    pub fn https(tls: ServerConfig) -> Self {
        Self::listen(Port::reserve(), Some(tls))
    }

    pub fn listen(port: Port, tls: Option<ServerConfig>) -> Self {
        let state = Arc::new(Mutex::new(State {
            on_accept: Box::new(Reply::default),
            on_idle: None,
            on_head: Box::new(|_| Reply::default()),
            on_request: Box::new(|_| Reply::status(200)),
            queued: VecDeque::new(),
            requests: Vec::new(),
            server_names: Vec::new(),
            has_one_thread: false,
            most_connections: usize::MAX,
            accepted: 0,
            ended: 0,
        }));
        let tls = tls.map(Arc::new);
        let has_tls = tls.is_some();
        let shared = state.clone();
        let acceptor = Acceptor::start(port.listen(), move |socket| accept(socket, tls.clone(), shared.clone()));
        Self { _acceptor: acceptor, port, has_tls, state }
    }

    pub fn url(&self) -> String {
        if self.has_tls { format!("https://localhost:{}", self.port.address.port()) } else { self.port.url() }
    }

    /// Scripts what happens on a new connection, before TLS and before anything is read.
    pub fn on_accept(&self, script: impl FnMut() -> Reply + Send + 'static) {
        self.state.lock().on_accept = Box::new(script);
    }

    /// Makes each new connection wait, before its TLS handshake, until the gate opens.
    pub fn hold_new_connections(&self, gate: &Gate) {
        let wait = Reply::default().wait(gate);
        self.on_accept(move || wait.clone());
    }

    /// Makes each connection wait until the one before it has closed, as a server with one thread does.
    pub fn serve_one_connection_at_a_time(&self) {
        self.state.lock().has_one_thread = true;
    }

    /// Closes each new connection at once while this many are open.
    pub fn refuse_connections_beyond(&self, most: usize) {
        self.state.lock().most_connections = most;
    }

    /// Scripts what happens when a connection has waited this long for a request.
    pub fn on_idle(&self, after: Duration, reply: Reply) {
        self.state.lock().on_idle = Some((after, reply));
    }

    /// Scripts what happens between a request's head and its body.
    pub fn on_head(&self, script: impl FnMut(&Message) -> Reply + Send + 'static) {
        self.state.lock().on_head = Box::new(script);
    }

    /// Scripts the reply to each whole request.
    pub fn on_request(&self, script: impl FnMut(&Message) -> Reply + Send + 'static) {
        self.state.lock().on_request = Box::new(script);
    }

    pub fn always(&self, reply: Reply) {
        self.on_request(move |_| reply.clone());
    }

    /// Queues a reply for one request. Queued replies are used before the script is.
    pub fn once(&self, reply: Reply) {
        self.state.lock().queued.push_back(reply);
    }

    /// Queues a reply for each of the next requests.
    pub fn in_turn(&self, replies: impl IntoIterator<Item = Reply>) {
        self.state.lock().queued.extend(replies);
    }

    /// Returns every request whose head arrived, whether or not its body did.
    pub fn requests(&self) -> Vec<Message> {
        self.state.lock().requests.clone()
    }

    pub fn targets(&self) -> Vec<String> {
        self.state.lock().requests.iter().map(|request| request.target().to_owned()).collect()
    }

    #[track_caller]
    pub fn last_request(&self) -> Message {
        self.state.lock().requests.last().expect("no request reached the gateway").clone()
    }

    /// Returns once this many whole requests have arrived and been given their replies.
    #[track_caller]
    pub fn wait_for_requests(&self, count: usize) {
        let whole = || self.state.lock().requests.iter().filter(|request| request.whole).count();
        wait_until("requests at the gateway", || whole() >= count);
    }

    /// Returns the server name (SNI) that the client sent in each finished TLS handshake.
    pub fn server_names(&self) -> Vec<Option<String>> {
        self.state.lock().server_names.clone()
    }

    /// Returns how many connections the gateway has accepted, including those that have closed.
    pub fn connections(&self) -> usize {
        self.state.lock().accepted
    }

    pub fn open_connections(&self) -> usize {
        let state = self.state.lock();
        state.accepted - state.ended
    }
}

fn accept(socket: TcpStream, tls: Option<Arc<ServerConfig>>, state: Arc<Mutex<State>>) {
    let is_full = |state: &State| state.accepted - state.ended >= state.most_connections;
    if is_full(&state.lock()) {
        // A connection that the client has just closed may not have been noticed yet.
        thread::sleep(Duration::from_millis(100));
        if is_full(&state.lock()) {
            return;
        }
    }
    let greeting = (state.lock().on_accept)();
    state.lock().accepted += 1;
    let has_one_thread = state.lock().has_one_thread;
    let serving = thread::spawn(move || {
        serve(&socket, &greeting, tls, &state);
        drop(socket);
        state.lock().ended += 1;
    });
    if has_one_thread {
        serving.join().unwrap();
    }
}

fn serve(socket: &TcpStream, greeting: &Reply, tls: Option<Arc<ServerConfig>>, state: &Mutex<State>) -> Option<()> {
    socket.set_nodelay(true).ok()?;
    greeting.play(&mut { socket }, socket)?;
    let Some(session) = handshake(socket, tls).ok()? else { return converse(socket, socket, state) };
    state.lock().server_names.push(session.server_name().map(str::to_owned));
    converse(StreamOwned::new(session, socket), socket, state)
}

fn converse(stream: impl Read + Write, socket: &TcpStream, state: &Mutex<State>) -> Option<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let on_idle = state.lock().on_idle.clone();
        if let Some((after, reply)) = on_idle {
            socket.set_read_timeout(Some(after)).ok()?;
            if stream.fill_buf().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                reply.play(stream.get_mut(), socket)?;
            }
            socket.set_read_timeout(None).ok()?;
        }
        let mut request = Message::read_head(&mut stream)?;
        let (entry, early) = {
            let mut state = state.lock();
            state.requests.push(request.clone());
            (state.requests.len() - 1, (state.on_head)(&request))
        };
        early.play(stream.get_mut(), socket)?;
        request.read_body(&mut stream, usize::MAX);
        let reply = {
            let mut state = state.lock();
            let reply = request.whole.then(|| state.queued.pop_front().unwrap_or_else(|| (state.on_request)(&request)));
            state.requests[entry] = request;
            reply?
        };
        reply.play(stream.get_mut(), socket)?;
    }
}
