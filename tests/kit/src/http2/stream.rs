//! One end of a stream. The peer gets credit only as a test reads, so a stream that is left unread holds the peer back.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Condvar;

use super::connection::State;
use super::frame::{self, Reason};
use super::{Connection, FIRST_WINDOW};
use crate::{Message, PATIENCE};

/// A handle to one stream. Dropping the handle sends nothing to the peer.
pub struct Stream {
    pub connection: Connection,
    pub id: u32,
}

#[derive(Default)]
pub(super) struct StreamState {
    /// This is the peer's message. Its body holds the bytes that have come and that the test has not read yet.
    pub message: Message,
    pub interim: Vec<u16>,
    pub ended_with_head: bool,
    pub reset: Option<Reason>,
    /// This is what the peer has added to the stream's window, less the bytes that were sent to the peer.
    pub credit: i64,
    /// The test has read this many bytes for which the peer has not been given credit yet.
    owed: usize,
    pub changed: Arc<Condvar>,
}

impl Stream {
    pub(super) fn new(connection: Connection, id: u32) -> Self {
        Self { connection, id }
    }

    /// Sends only the head of a response.
    pub fn respond(&self, status: u16, headers: &[&str]) {
        self.send_headers(&[&[&*format!(":status: {status}")], headers].concat(), false);
    }

    /// Sends a whole response with these headers and no others. A response with no body is one frame.
    pub fn answer(&self, status: u16, headers: &[&str], body: impl AsRef<[u8]>) {
        let is_empty = body.as_ref().is_empty();
        self.send_headers(&[&[&*format!(":status: {status}")], headers].concat(), is_empty);
        if !is_empty {
            self.finish(body);
        }
    }

    pub fn trailers(&self, lines: &[&str]) {
        self.send_headers(lines, true);
    }

    fn send_headers(&self, lines: &[&str], ends: bool) {
        self.connection.write(&frame::headers(self.id, lines, ends));
    }

    /// Sends data, waiting for credit when it must. Returns whether all the data went before the stream was over.
    #[track_caller]
    pub fn send(&self, data: impl AsRef<[u8]>) -> bool {
        self.send_data(data.as_ref(), false)
    }

    /// Sends data as [`Self::send`] does, and ends this side of the stream.
    #[track_caller]
    pub fn finish(&self, data: impl AsRef<[u8]>) -> bool {
        self.send_data(data.as_ref(), true)
    }

    #[track_caller]
    fn send_data(&self, mut data: &[u8], ends: bool) -> bool {
        loop {
            let granted = self.wait("credit", |state| {
                let length = state.window(self.id).min(data.len()).min(frame::LARGEST);
                (!self.is_over(state) && (length > 0 || data.is_empty())).then(|| {
                    state.credit -= length as i64;
                    self.of(state).credit -= length as i64;
                    length
                })
            });
            let Some(piece) = granted.and_then(|length| data.split_off(..length)) else { return false };
            self.connection.write(&frame::encode(frame::DATA, u8::from(ends && data.is_empty()), self.id, piece));
            if data.is_empty() {
                return true;
            }
        }
    }

    /// Sends one DATA frame, even if the stream is over.
    pub fn send_regardless(&self, data: &str) {
        self.connection.0.state.lock().credit -= data.len() as i64;
        self.connection.write(&frame::encode(frame::DATA, 0, self.id, data.as_bytes()));
    }

    /// Returns how many bytes can be sent without waiting for credit.
    pub fn window(&self) -> usize {
        self.connection.0.state.lock().window(self.id)
    }

    pub fn reset(&self, reason: Reason) {
        self.connection.write(&frame::encode(frame::RST_STREAM, 0, self.id, &u32::from(reason).to_be_bytes()));
    }

    /// Waits for the peer's head, which is `whole` if its frame ended the stream. Returns `None` if the stream is over
    /// before a head comes.
    #[track_caller]
    pub fn try_head(&self) -> Option<Message> {
        self.wait("a head", |state| {
            let StreamState { message: Message { line, headers, .. }, ended_with_head, .. } = self.of(state);
            let head = || Message { line: line.clone(), headers: headers.clone(), ..Message::default() };
            (!line.is_empty()).then(|| Message { whole: *ended_with_head, ..head() })
        })
    }

    #[track_caller]
    pub fn head(&self) -> Message {
        let Some(head) = self.try_head() else { panic!("no head came, but the reset {:?}", self.wait_for_reset()) };
        head
    }

    /// Waits for the first 1xx status. Returns `None` if the stream is over first.
    #[track_caller]
    pub fn interim(&self) -> Option<u16> {
        self.wait("an interim answer", |state| self.of(state).interim.first().copied())
    }

    /// Takes the next `length` bytes of the body, or fewer if it ends or is cut off.
    #[track_caller]
    pub fn read(&self, length: usize) -> Vec<u8> {
        let mut taken = Vec::new();
        while taken.len() < length {
            let step = self.wait("more of a body", |state| {
                let StreamState { message: Message { body, whole, .. }, owed, .. } = self.of(state);
                let count = body.len().min(length - taken.len());
                taken.extend_from_slice(&body[..count]);
                body.drain(..count);
                *owed += count;
                let credit = if *owed > FIRST_WINDOW / 4 && !*whole { std::mem::take(owed) } else { 0 };
                (count > 0 || *whole).then_some((count, credit))
            });
            match step {
                None | Some((0, _)) => break,
                Some((_, 0)) => {}
                Some((_, credit)) => self.connection.write(&frame::credit(self.id, credit)),
            }
        }
        taken
    }

    /// Reads to the end of the peer's message, which may be cut off. The body leaves out what was read earlier.
    #[track_caller]
    pub fn rest(&self) -> Message {
        let body = self.read(usize::MAX);
        Message { body, ..self.of(&mut self.connection.0.state.lock()).message.clone() }
    }

    /// Reads as [`Self::rest`] does, and panics if the message is cut off.
    #[track_caller]
    pub fn whole(&self) -> Message {
        let message = self.rest();
        assert!(message.whole, "cut off by {:?}: {message:?}", self.wait_for_reset());
        message
    }

    /// Waits for the peer's RST_STREAM, and returns its reason. Returns `None` if the connection ends, or if a GOAWAY
    /// leaves this stream out.
    #[track_caller]
    pub fn wait_for_reset(&self) -> Option<Reason> {
        self.wait("a reset", |state| self.of(state).reset)
    }

    /// Returns whether the peer has ended its side of the stream. It doesn't wait.
    pub fn has_ended(&self) -> bool {
        self.of(&mut self.connection.0.state.lock()).message.whole
    }

    pub fn was_reset(&self) -> bool {
        self.of(&mut self.connection.0.state.lock()).reset.is_some()
    }

    /// Returns whether the peer has said, by REFUSED_STREAM or GOAWAY, that it did not process this stream.
    pub fn was_refused(&self) -> bool {
        let state = &mut self.connection.0.state.lock();
        self.of(state).reset == Some(Reason::REFUSED_STREAM) || self.is_left_out(state)
    }

    fn is_left_out(&self, state: &State) -> bool {
        !self.connection.0.is_gateway && state.goaway.is_some_and(|(last, _)| last < self.id)
    }

    fn is_over(&self, state: &State) -> bool {
        state.is_closed || state.streams[&self.id].reset.is_some() || self.is_left_out(state)
    }

    fn of<'a>(&self, state: &'a mut State) -> &'a mut StreamState {
        state.streams.get_mut(&self.id).unwrap()
    }

    /// Waits until `look` returns a value. Returns `None` if the stream is over first.
    #[track_caller]
    fn wait<T>(&self, what: &str, mut look: impl FnMut(&mut State) -> Option<T>) -> Option<T> {
        let (mut state, deadline) = (self.connection.0.state.lock(), Instant::now() + PATIENCE);
        let changed = self.of(&mut state).changed.clone();
        loop {
            match look(&mut state) {
                None if !self.is_over(&state) => {}
                found => return found,
            }
            let timed_out = changed.wait_until(&mut state, deadline).timed_out();
            assert!(!timed_out, "gave up waiting for {what}, after {:?}", self.of(&mut state).message);
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.connection.0.state.lock().streams.remove(&self.id);
    }
}
