//! Counts the TLS buffers of an HTTP/1.1 connection against `max_memory`.
//!
//! rustls can decrypt a record only once it has all of it, so the first record of a large response more than doubles
//! what a call takes, before any of the response can be seen. No call reserves that much at admission, because half as
//! many would fit. The reservation is made here instead, below TLS. If there is no room, the response stays in the
//! kernel until there is, while the call's timeout runs.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

use crate::memory::Reservation;
use crate::net::Tcp;
use crate::policy::memory::{LARGE_TLS_RECORDS, ORDINARY, Priority};

/// rustls reads this much before it has to enlarge its buffer.
const FIRST_BUFFER: usize = 4 << 10;
const TRY_EVERY: Duration = Duration::from_millis(50);

/// The memory for one connection's large TLS records. The socket reserves it, and the pool releases it.
#[derive(Clone)]
pub struct TlsBuffers(Arc<Mutex<State>>);

enum State {
    /// This many bytes of the response have been read, and nothing is reserved.
    Ordinary(usize),
    /// There was no room for more. The socket tries again when the timer fires.
    Waiting(Pin<Box<Sleep>>),
    Large {
        _reservation: Reservation,
    },
}

impl TlsBuffers {
    pub fn waits_for_memory(&self) -> bool {
        matches!(*self.0.lock(), State::Waiting(_))
    }

    /// Releases the memory once a response has ended. rustls shrinks its buffer by itself.
    pub fn release(&self) {
        *self.0.lock() = State::Ordinary(0);
    }
}

impl State {
    /// Waits until there is room to read more of the response that is coming over `tcp`.
    fn poll_room(&mut self, tcp: &Tcp, context: &mut Context<'_>) -> Poll<()> {
        loop {
            match self {
                Self::Ordinary(..FIRST_BUFFER) | Self::Large { .. } => return Poll::Ready(()),
                Self::Ordinary(_) => {}
                Self::Waiting(timer) => ready!(timer.as_mut().poll(context)),
            }
            let reserved = Reservation::try_new(LARGE_TLS_RECORDS, Priority::ReadingResponse);
            *self = match (reserved, &*self) {
                (Some(_reservation), _) => Self::Large { _reservation },
                // An ordinary response never waits, since its call has room for it.
                (None, Self::Ordinary(read)) if read + tcp.unread_bytes() <= ORDINARY => return Poll::Ready(()),
                (None, _) => Self::Waiting(Box::pin(sleep(TRY_EVERY))),
            };
        }
    }
}

/// The socket below TLS. It reads more than an ordinary response only after it has reserved [`TlsBuffers`].
pub struct EncryptedSocket {
    tcp: Tcp,
    /// This is `None` during the handshake, and under HTTP/2, whose connections reserve their buffers when they open.
    buffers: Option<TlsBuffers>,
}

impl EncryptedSocket {
    pub fn new(tcp: Tcp) -> Self {
        Self { tcp, buffers: None }
    }

    /// Starts to count the buffers, once the handshake has chosen HTTP/1.1.
    pub fn count_buffers(&mut self) -> TlsBuffers {
        self.buffers.insert(TlsBuffers(Arc::new(Mutex::new(State::Ordinary(0))))).clone()
    }
}

impl AsyncRead for EncryptedSocket {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { tcp, buffers } = self.get_mut();
        let Some(buffers) = buffers else { return Pin::new(tcp).poll_read(context, buffer) };
        let mut state = buffers.0.lock();
        ready!(state.poll_room(tcp, context));
        let filled = buffer.filled().len();
        ready!(Pin::new(tcp).poll_read(context, buffer))?;
        if let State::Ordinary(read) = &mut *state {
            *read += buffer.filled().len() - filled;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for EncryptedSocket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write(context, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write_vectored(context, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(context)
    }
}
