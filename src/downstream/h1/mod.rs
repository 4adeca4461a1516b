//! A caller's HTTP/1.1 connection. hyper has it only while there are requests; in between it is parked, and holds no
//! buffers. Every connection starts here, and one that opens with HTTP/2's preface is handed on.

mod discard;
mod service;
mod session;
mod socket;

use std::time::Duration;

use bytes::Bytes;
use hyper::{Response, StatusCode};
use session::End;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::permit::ConnectionPermit;
use super::{HEAD_WITHIN, IDLE, h2};
use crate::call::Error;
use crate::clock;
use crate::http::payload::Payload;
use crate::memory::Reservation;
use crate::net::Tcp;
use crate::policy::Moment;
use crate::policy::memory::CALLER_SIDE;

/// How long a connection past the limit may say nothing, while others are waiting to be let in.
const CROWDED_PATIENCE: Duration = Duration::from_secs(1);
const LINGER: Duration = Duration::from_secs(30);
const LINGER_SILENCE: Duration = Duration::from_secs(2);

struct Connection {
    stream: Tcp,
    permit: ConnectionPermit,
    /// Closing now could make a part of an answer look whole, so it must be a reset.
    is_mid_answer: bool,
    /// The system has been told to do that, even if the process is killed.
    resets_on_close: bool,
    /// Unless it is parked with nothing unread.
    buffers: Option<Reservation>,
    large_head: Option<Reservation>,
}

pub async fn serve(stream: TcpStream, permit: ConnectionPermit) {
    let mut connection = Connection {
        stream: Tcp(stream),
        permit,
        is_mid_answer: false,
        resets_on_close: false,
        buffers: None,
        large_head: None,
    };
    let (mut unread, mut head_due) = (Bytes::new(), None);
    let linger = loop {
        if !connection.park(head_due).await {
            break head_due.is_some_and(|due| due <= clock::now()) && connection.refuse(Error::UPLOAD_TIMED_OUT, None);
        }
        if connection.buffers.is_none() {
            connection.buffers = Some(Reservation::wait_for(CALLER_SIDE).await);
        }
        connection.is_mid_answer = true;
        let end = Box::pin(session::run(&mut connection, unread)).await;
        connection.is_mid_answer = matches!(end, End::Broken);
        match end {
            End::Quiet { next_request, has_served } => {
                let due = head_due.filter(|_| !has_served).unwrap_or(clock::now() + connection.patience(HEAD_WITHIN));
                head_due = (!next_request.is_empty()).then_some(due);
                unread = next_request;
                if unread.is_empty() {
                    connection.free_buffers();
                }
            }
            End::Http2(read) => {
                Box::pin(h2::serve(&mut connection.stream, &mut connection.permit, read)).await;
                break true;
            }
            End::Closed { has_input_unread } => break has_input_unread,
            End::Unparsable(status) => {
                connection.permit.proxy.unparsable.add(1);
                break status.is_none_or(|status| connection.refuse(Error::UNPARSABLE, Some(status)));
            }
            End::Broken => break false,
        }
    };
    connection.free_buffers();
    if linger {
        let _ = Box::pin(timeout(connection.patience(LINGER), connection.discard_input())).await;
    }
}

impl Connection {
    fn free_buffers(&mut self) {
        (self.buffers, self.large_head) = (None, None);
    }

    /// Waits for input, and says whether there is some.
    async fn park(&mut self, head_due: Option<Moment>) -> bool {
        loop {
            let due = head_due.unwrap_or_else(|| clock::now() + self.patience(IDLE));
            if due <= clock::now() {
                return false;
            }
            // A request that is already on its way is still served.
            let drained = async {
                self.permit.proxy.until_draining().await;
                tokio::time::sleep(session::TICK).await;
            };
            let mut first = [0];
            tokio::select! {
                biased;
                input = clock::before(due, self.stream.0.peek(&mut first)) => match input {
                    Some(input) => return matches!(input, Ok(1..)),
                    None if head_due.is_some() || !self.permit.is_overflow() => return false,
                    None => {}
                },
                () = drained, if head_due.is_none() => return false,
                () = self.permit.until_needed(), if head_due.is_none() => return false,
            }
            if !self.permit.promote() && self.permit.is_crowded() {
                return false;
            }
        }
    }

    /// A connection past the limit looks again at whether it may stay.
    fn patience(&self, usual: Duration) -> Duration {
        if self.permit.is_overflow() { CROWDED_PATIENCE } else { usual }
    }

    /// For a request that never became a call. Says whether it is worth waiting for the caller to read the refusal.
    fn refuse(&self, error: Error, status: Option<StatusCode>) -> bool {
        self.permit.proxy.unrouted.errors[error.code() as usize].add(1);
        let response = status.map_or_else(|| error.response("null"), |status| error.response_as(status, "null"));
        self.stream.0.try_write(&encode(&response)).is_ok()
    }

    /// Closing with input unread sends a reset, which can destroy a refusal before the caller has read it.
    async fn discard_input(&mut self) {
        let _ = self.stream.shutdown().await;
        // The buffer is not kept across a wait, since thousands of connections may linger at once.
        while let Ok(Ok(())) = timeout(LINGER_SILENCE, self.stream.0.readable()).await {
            let read = self.stream.0.try_read(&mut [0; 16 << 10]);
            match read {
                Ok(1..) => tokio::task::consume_budget().await,
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => return,
            }
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.is_mid_answer {
            let _ = self.stream.0.set_zero_linger();
        } else if self.resets_on_close {
            #[expect(deprecated, reason = "only a linger that is switched on can block")]
            let _ = self.stream.0.set_linger(None);
        }
    }
}

/// The last response of a connection on which hyper has no request to answer.
fn encode(response: &Response<Payload>) -> Vec<u8> {
    let (status, body) = (response.status(), &response.body().data);
    let mut bytes =
        format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n", body.len()).into_bytes();
    for (name, value) in response.headers() {
        bytes.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    [&bytes, &b"\r\n"[..], body].concat()
}
