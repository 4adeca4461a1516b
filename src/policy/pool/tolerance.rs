//! Finds out whether a gateway can bear connections that carry no request.
//!
//! A gateway may allow each client only a few connections. A simple server, such as a test's mock, gives its only thread
//! to one connection until that closes. In both cases a spare or a scout could keep a payment out.

use std::time::Duration;

use crate::policy::Moment;

/// If calls have had no response for this long, our idle connections may be what the gateway is waiting for.
const BLOCKED_AFTER: Duration = Duration::from_secs(1);
/// A gateway that has seemed short of connections is treated as such for this long.
const LIMITED_FOR: Duration = Duration::from_secs(600);

/// What a gateway has shown of how it handles connections.
#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    has_tls: bool,
    /// The gateway has left a connection open after its response.
    keeps_connections: bool,
    /// The gateway has served a connection while both scouts were open, so idle connections don't block it.
    is_concurrent: bool,
    /// Calls have been waiting beside idle connections since this moment, and none has had a response.
    waiting_since: Option<Moment>,
    /// The gateway last seemed to be blocked at this moment.
    blocked_at: Option<Moment>,
    limited_until: Moment,
}

impl Tolerance {
    pub fn new(has_tls: bool, is_http2: bool) -> Self {
        let (waiting_since, blocked_at, limited_until) = Default::default();
        Self { has_tls, keeps_connections: is_http2, is_concurrent: is_http2, waiting_since, blocked_at, limited_until }
    }

    /// Returns whether spares may be opened. A server without TLS that closes each connection is usually a simple one,
    /// and is near enough for a handshake to cost little.
    pub fn allows_spares(self) -> bool {
        self.has_tls || self.keeps_connections
    }

    /// Returns whether the gateway seems short of connections. It then gets no scout, and a spare only in place of the
    /// last connection.
    pub fn is_limited(self, now: Moment) -> bool {
        now < self.limited_until
    }

    /// Notes that the gateway refused a connection while another of ours was idle.
    pub fn note_refusal(&mut self, now: Moment) {
        self.limited_until = now + LIMITED_FOR;
    }

    /// Notes that calls are waiting, and whether other connections are idle. Returns true if those should be closed.
    pub fn is_blocked(&mut self, has_idle: bool, is_connecting: bool, now: Moment) -> bool {
        // A server that has finished a TLS handshake is attending to that connection, so a call on it is merely slow.
        let may_be_unattended = is_connecting || !self.has_tls;
        let may_be_blocked = has_idle && may_be_unattended && !self.is_concurrent && !self.is_limited(now);
        self.waiting_since = may_be_blocked.then(|| self.waiting_since.unwrap_or(now));
        let is_blocked = self.waiting_since.is_some_and(|since| now >= since + BLOCKED_AFTER);
        if is_blocked {
            self.blocked_at = Some(now);
            self.note_refusal(now);
        }
        is_blocked
    }

    /// Notes that the gateway has left a connection open after its response, and returns whether we may keep it too.
    /// One from before a blockage may have other calls' connections waiting behind it.
    pub fn may_keep(&mut self, opened: Moment) -> bool {
        self.keeps_connections = true;
        self.blocked_at.is_none_or(|blocked_at| opened > blocked_at)
    }

    pub fn note_response(&mut self, scouts: usize) {
        self.is_concurrent |= scouts > 1;
        self.end_wait();
    }

    /// Notes that the calls that were waiting have ended, one way or another.
    pub fn end_wait(&mut self) {
        self.waiting_since = None;
    }

    /// Notes a finished handshake. The kernel accepts TCP by itself, so only a TLS handshake shows anything.
    pub fn note_handshake(&mut self, scouts: usize) {
        if self.has_tls {
            self.note_response(scouts);
        }
    }
}
