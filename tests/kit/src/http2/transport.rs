//! A socket, with or without TLS, that one thread reads while others write.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;

use parking_lot::Mutex;
use rustls::ServerConnection;

pub struct Transport {
    pub(super) socket: TcpStream,
    tls: Option<Mutex<ServerConnection>>,
}

impl Transport {
    /// Wraps a socket. If there is a TLS `session`, it must have finished its handshake.
    pub fn new(socket: TcpStream, session: Option<ServerConnection>) -> Self {
        socket.set_nodelay(true).ok();
        Self { socket, tls: session.map(Mutex::new) }
    }

    pub(super) fn send(&self, bytes: &[u8]) -> io::Result<()> {
        match &self.tls {
            None => (&self.socket).write_all(bytes),
            Some(session) => {
                let (session, socket) = (&mut *session.lock(), &mut &self.socket);
                // `rustls::Stream` might read, and take the reader's bytes.
                for piece in bytes.chunks(16_384) {
                    session.writer().write_all(piece)?;
                    while session.wants_write() {
                        session.write_tls(socket)?;
                    }
                }
                Ok(())
            }
        }
    }
}

impl Read for &Transport {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(session) = &self.tls else { return (&self.socket).read(buffer) };
        loop {
            match session.lock().reader().read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                read => return read,
            }
            // This waits without holding the lock, because the writers need the lock.
            self.socket.peek(&mut [0])?;
            let mut session = session.lock();
            session.read_tls(&mut &self.socket)?;
            session.process_new_packets().map_err(io::Error::other)?;
        }
    }
}
