//! What an HTTP/1.1 connection keeps between sessions, and what it does without hyper: park, refuse and close.

use std::time::Duration;

use bytes::Bytes;
use hyper::StatusCode;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::call::{self, ErrorKind};
use crate::clock;
use crate::downstream::limits::IDLE;
use crate::downstream::permit::ConnectionPermit;
use crate::downstream::socket::CallerSocket;
use crate::memory::Reservation;
use crate::net::Tcp;
use crate::policy::Moment;

/// A session checks its connection this often, and ends after a whole tick with no request.
pub const TICK: Duration = Duration::from_millis(250);
/// A connection past `max_connections` may pause for this long once it has begun to send, since others need its room.
const OVERFLOW_TIMEOUT: Duration = Duration::from_secs(1);
const LINGER: Duration = Duration::from_secs(30);
const LINGER_SILENCE: Duration = Duration::from_secs(2);

pub struct Http1Caller {
    pub socket: CallerSocket,
    pub permit: ConnectionPermit,
    /// An orderly close now could make part of a response look whole, so closing must reset the connection.
    pub is_mid_response: bool,
    /// The kernel has been told to reset the connection when it closes, even if the process is killed.
    pub resets_on_close: bool,
    /// This is the memory for hyper's buffers. A parked connection keeps it only if part of a head has arrived.
    pub buffers: Option<Reservation>,
    pub large_head: Option<Reservation>,
}

impl Http1Caller {
    pub fn new(stream: TcpStream, permit: ConnectionPermit) -> Self {
        let socket = CallerSocket { tcp: Tcp(stream), unread: Bytes::new() };
        Self { socket, permit, is_mid_response: false, resets_on_close: false, buffers: None, large_head: None }
    }

    /// Waits for input while holding no buffers. Returns false if the connection should be closed instead.
    pub async fn park(&mut self, head_due: Option<Moment>) -> bool {
        let mut idle = if head_due.is_none() { self.permit.begin_idle() } else { None };
        let now = clock::now();
        let due = head_due.unwrap_or(now + if idle.is_some() { IDLE } else { OVERFLOW_TIMEOUT });
        if due <= now {
            return false;
        }
        // The extra tick lets a request that is already on its way still be served.
        let drained = async {
            self.permit.proxy.until_draining().await;
            sleep(TICK).await;
        };
        let chosen = async {
            match &mut idle {
                Some(entry) => entry.until_chosen().await,
                None => std::future::pending().await,
            }
        };
        let mut first = [0];
        let has_input = tokio::select! {
            biased;
            input = clock::before(due, self.socket.tcp.0.peek(&mut first)) => matches!(input, Some(Ok(1..))),
            () = drained, if head_due.is_none() => false,
            // The kernel may have a request that the runtime has not heard of yet.
            () = chosen => self.socket.tcp.unread_bytes() > 0,
        };
        if let Some(entry) = idle {
            self.permit.end_idle(entry);
        }
        has_input
    }

    pub fn free_buffers(&mut self) {
        self.socket.unread = Bytes::new();
        self.buffers = None;
        self.large_head = None;
    }

    /// Returns `usual`, or a much shorter time for a connection past `max_connections`.
    pub fn timeout(&self, usual: Duration) -> Duration {
        if self.permit.is_overflow() { OVERFLOW_TIMEOUT } else { usual }
    }

    /// Writes the last response, to a request that never became a call. Returns whether it was written.
    pub async fn refuse(&self, kind: ErrorKind, status: Option<StatusCode>) -> bool {
        let error = call::refuse_unparsed(&self.permit.proxy, kind, &self.socket.unread).await;
        let response = status.map_or_else(|| error.response("null"), |status| error.response_as(status, "null"));
        let body = &response.body().data;
        let start =
            format!("HTTP/1.1 {}\r\nconnection: close\r\ncontent-length: {}\r\n", response.status(), body.len());
        let mut bytes = start.into_bytes();
        for (name, value) in response.headers() {
            bytes.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
        }
        self.socket.tcp.0.try_write(&[&bytes, &b"\r\n"[..], body].concat()).is_ok()
    }

    /// Reads and discards input for a while before the close. Closing with input unread would send a reset, which can
    /// destroy a refusal before the caller has read it.
    pub async fn linger(&mut self) {
        let longest = self.timeout(LINGER);
        let discard = async {
            let _ = self.socket.tcp.shutdown().await;
            // The buffer is not kept across a wait, since thousands of connections may linger at once.
            while let Ok(Ok(())) = timeout(LINGER_SILENCE, self.socket.tcp.0.readable()).await {
                let read = self.socket.tcp.0.try_read(&mut [0; 16 << 10]);
                match read {
                    Ok(1..) => tokio::task::consume_budget().await,
                    Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {}
                    Ok(0) | Err(_) => return,
                }
            }
        };
        let _ = timeout(longest, discard).await;
    }
}

impl Drop for Http1Caller {
    fn drop(&mut self) {
        if self.is_mid_response {
            let _ = self.socket.tcp.0.set_zero_linger();
        } else if self.resets_on_close {
            #[expect(deprecated, reason = "only a linger that is switched on can block")]
            let _ = self.socket.tcp.0.set_linger(None);
        }
    }
}
