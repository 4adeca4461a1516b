//! What the kit's servers share: a reserved port, a thread that accepts connections, and the TLS handshake.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};

use rustls::{ServerConfig, ServerConnection};
use socket2::{Domain, Socket, Type};

/// A loopback port that no other test can be given. It refuses connections until something listens on it.
pub struct Port {
    pub address: SocketAddr,
    socket: Socket,
    /// The same port is reserved for IPv6, because a client may try `localhost` over IPv6 first.
    _same_in_ipv6: Option<Socket>,
}

impl Port {
    pub fn reserve() -> Self {
        let bind = |address: SocketAddr| {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            socket.bind(&address.into()).map(|()| socket)
        };
        loop {
            let socket = bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
            let address = socket.local_addr().unwrap().as_socket().unwrap();
            let ipv6 = bind((Ipv6Addr::LOCALHOST, address.port()).into());
            if !ipv6.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse) {
                return Self { address, socket, _same_in_ipv6: ipv6.ok() };
            }
        }
    }

    /// Allows another socket, such as a sidecar's, to listen on this port, and returns the address.
    pub fn lend(&self) -> String {
        self.socket.set_reuse_address(true).unwrap();
        self.address.to_string()
    }

    pub fn listen(&self) -> TcpListener {
        self.socket.listen(1024).unwrap();
        self.socket.try_clone().unwrap().into()
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }
}

/// A thread that accepts connections until this value is dropped.
pub(crate) struct Acceptor {
    address: SocketAddr,
    is_stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Acceptor {
    /// Starts the thread. `on_connection` runs on that thread, so the next connection waits until it returns.
    pub fn start(listener: TcpListener, mut on_connection: impl FnMut(TcpStream) + Send + 'static) -> Self {
        let address = listener.local_addr().unwrap();
        let is_stopped = Arc::new(AtomicBool::new(false));
        let must_stop = is_stopped.clone();
        let thread = thread::spawn(move || {
            for socket in listener.incoming().flatten().take_while(|_| !must_stop.load(SeqCst)) {
                on_connection(socket);
            }
        });
        Self { address, is_stopped, thread: Some(thread) }
    }

    /// Stops accepting, and returns once the listener is closed.
    pub fn stop(mut self) {
        let thread = self.thread.take().unwrap();
        drop(self);
        thread.join().unwrap();
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.is_stopped.store(true, SeqCst);
        // A connection wakes the thread, which is blocked in accept.
        TcpStream::connect(self.address).ok();
    }
}

/// Completes the server's side of a TLS handshake and returns the session. Returns `Ok(None)` if `tls` is `None`.
pub(crate) fn handshake(
    mut socket: &TcpStream,
    tls: Option<Arc<ServerConfig>>,
) -> io::Result<Option<ServerConnection>> {
    let Some(tls) = tls else { return Ok(None) };
    let mut session = ServerConnection::new(tls).unwrap();
    while session.is_handshaking() {
        session.complete_io(&mut socket)?;
    }
    Ok(Some(session))
}
