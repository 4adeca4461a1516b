//! A caller's connection. hyper has it only while there are requests; in between it rests, and holds no buffers.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use hyper::server::conn::http1::Builder;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::service::Calls;
use super::socket::Socket;
use crate::call::{Caller, Error};
use crate::clock;
use crate::net::Tcp;
use crate::policy::code::Code;

/// The largest head of a request, and the most that is read at once.
const BUFFER: usize = 64 << 10;
const LARGEST_HEAD: usize = 32 << 10;
/// How often a busy connection is looked at. One timer serves all its calls.
const TICK: Duration = Duration::from_millis(250);
/// Longer than clients' pools keep a connection, so that it is they who close it and no request meets a close.
const IDLE: Duration = Duration::from_secs(600);
const HEAD_WITHIN: Duration = Duration::from_secs(10);
/// How long a connection past the limit is given to say what it wants, so that it can be refused in words.
const UNSEATED_PATIENCE: Duration = Duration::from_secs(2);
const CROWDED_PATIENCE: Duration = Duration::from_millis(100);
/// A caller that reads nothing for a minute is cut off.
const MOST_BLOCKED_TICKS: u32 = 240;
const LINGER: Duration = Duration::from_secs(30);
const LINGER_SILENCE: Duration = Duration::from_secs(2);

struct Connection {
    stream: Tcp,
    caller: Arc<Caller>,
    /// Closing now could make a part of an answer look whole, so it must be a reset.
    mid_answer: bool,
}

enum Pause {
    /// With the start of the next request, if some of it has come, and whether any request was served.
    Quiet(Bytes, bool),
    Closed,
    /// hyper has refused a request that doesn't parse.
    Refused,
    Broken,
}

pub async fn serve(stream: TcpStream, caller: Arc<Caller>) {
    let mut connection = Connection { stream: Tcp(stream), caller, mid_answer: false };
    let (mut unread, mut head_due) = (Bytes::new(), None);
    let linger = loop {
        if !connection.rest(head_due).await {
            break head_due.is_some_and(|due| due <= Instant::now()) && connection.refuse_slow_head();
        }
        connection.mid_answer = true;
        let pause = Box::pin(connection.work(unread)).await;
        connection.mid_answer = matches!(pause, Pause::Broken);
        match pause {
            Pause::Quiet(start, served) => {
                let due =
                    head_due.filter(|_| !served).unwrap_or_else(|| Instant::now() + connection.patience(HEAD_WITHIN));
                (head_due, unread) = ((!start.is_empty()).then_some(due), start);
            }
            Pause::Closed => break connection.caller.has_input_unread(),
            Pause::Refused => {
                connection.caller.proxy.unparsable.add(1);
                break true;
            }
            Pause::Broken => break false,
        }
    };
    if linger {
        let _ = Box::pin(timeout(connection.patience(LINGER), connection.discard_input())).await;
    }
}

impl Connection {
    /// Waits for input, and says whether there is some.
    async fn rest(&self, head_due: Option<Instant>) -> bool {
        if head_due.is_some_and(|due| due <= Instant::now()) {
            return false;
        }
        // A request that is already on its way is still served.
        let drained = async {
            self.caller.proxy.until_draining().await;
            tokio::time::sleep(TICK).await;
        };
        let (mut first, due) = ([0], head_due.unwrap_or_else(|| Instant::now() + self.patience(IDLE)));
        tokio::select! {
            biased;
            input = timeout_at(due, self.stream.0.peek(&mut first)) => matches!(input, Ok(Ok(1..))),
            () = drained, if head_due.is_none() => false,
        }
    }

    fn patience(&self, if_seated: Duration) -> Duration {
        let turned_away = &self.caller.proxy.turned_away;
        match self.caller.is_seated() {
            true => if_seated,
            false if turned_away.used() <= turned_away.limit() / 2 => UNSEATED_PATIENCE,
            false => CROWDED_PATIENCE,
        }
    }

    /// Says whether it is worth waiting for the caller to read the refusal.
    fn refuse_slow_head(&self) -> bool {
        self.caller.proxy.unrouted.errors[Code::UploadTimeout as usize].add(1);
        self.stream.0.try_write(&Error::UPLOAD_TIMED_OUT.last_words()).is_ok()
    }

    async fn work(&mut self, unread: Bytes) -> Pause {
        let blocked_ticks = AtomicU32::new(0);
        let socket = Socket { stream: &mut self.stream, unread, blocked_ticks: &blocked_ticks, caller: &self.caller };
        let keeps_case = || self.caller.proxy.preserve_header_case.load(Relaxed);
        let kept_case = keeps_case();
        let mut http = Builder::new()
            .preserve_header_case(kept_case)
            .auto_date_header(false)
            .half_close(true)
            .max_buf_size(BUFFER)
            .max_header_size(LARGEST_HEAD)
            .serve_connection(TokioIo::new(socket), Calls(&self.caller));
        let mut tick = pin!(sleep_until(next_tick()));
        let mut served = false;
        let ended = poll_fn(|context| {
            if let Poll::Ready(result) = Pin::new(&mut http).poll(context) {
                return Poll::Ready(Some(match result {
                    Ok(()) => Pause::Closed,
                    Err(error) if error.is_parse() => Pause::Refused,
                    Err(_) => Pause::Broken,
                }));
            }
            if self.caller.has_left() {
                return Poll::Ready(Some(Pause::Broken));
            }
            while tick.as_mut().poll(context).is_ready() {
                match blocked_ticks.load(Relaxed) {
                    0 if self.caller.is_quiet() => return Poll::Ready(None),
                    0 => served = true,
                    MOST_BLOCKED_TICKS.. => return Poll::Ready(Some(Pause::Broken)),
                    ticks => blocked_ticks.store(ticks + 1, Relaxed),
                }
                if keeps_case() != kept_case {
                    self.caller.retire();
                }
                tick.as_mut().reset(next_tick());
            }
            Poll::Pending
        });
        ended.await.unwrap_or_else(|| {
            let parts = http.into_parts();
            // Copied, to let go of hyper's buffer. Some clients end a body with a line break of their own.
            let start = [&parts.read_buf[..], &parts.io.inner().unread[..]].concat();
            Pause::Quiet(Bytes::copy_from_slice(start.trim_ascii_start()), served)
        })
    }

    /// Closing with input unread sends a reset, which can destroy a refusal before the caller has read it.
    async fn discard_input(&mut self) {
        let _ = self.stream.shutdown().await;
        let mut buffer = vec![0; 16 << 10];
        while let Ok(Ok(1..)) = timeout(LINGER_SILENCE, self.stream.read(&mut buffer)).await {}
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.mid_answer {
            let _ = self.stream.0.set_zero_linger();
        }
    }
}

/// On one grid for all connections, so that they share a wake-up.
fn next_tick() -> Instant {
    let ticks = clock::now().as_millis() / TICK.as_millis() + 1;
    clock::instant(Duration::from_millis((ticks * TICK.as_millis()) as u64))
}
