//! Finds out whether a gateway can bear connections that carry no request.
//!
//! A simple server, such as a test's mock, gives its only thread to one connection until that closes. A spare or a
//! scout would then keep it from every payment.

/// What a gateway has shown of how it handles connections.
#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    has_tls: bool,
    /// The gateway has left a connection open after its response.
    keeps_connections: bool,
    /// The gateway has served a connection while an older one was open and idle.
    is_concurrent: bool,
}

impl Tolerance {
    pub fn new(has_tls: bool, is_http2: bool) -> Self {
        Self { has_tls, keeps_connections: is_http2, is_concurrent: is_http2 }
    }

    /// Returns whether spares may be opened. A server without TLS that closes each connection is usually a simple one,
    /// and is near enough for a handshake to cost little.
    pub fn allows_spares(self) -> bool {
        self.has_tls || self.keeps_connections
    }

    /// Returns whether a call that waits may be waiting only because other connections are open.
    pub fn may_be_blocked(self) -> bool {
        !self.is_concurrent
    }

    pub fn note_kept_connection(&mut self) {
        self.keeps_connections = true;
    }

    pub fn note_response(&mut self, has_scout: bool) {
        self.is_concurrent |= has_scout;
    }

    /// Notes a finished handshake. The kernel accepts TCP by itself, so only a TLS handshake shows anything.
    pub fn note_handshake(&mut self, has_scout: bool) {
        self.is_concurrent |= has_scout && self.has_tls;
    }
}
