//! An HTTP/1.1 caller with one connection, on which a test writes whatever bytes it likes.

use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};

use super::PATIENCE;
use super::wire::{self, Message};

/// Returns a well-formed request. `start` is the method and the target, as in `"POST /v1/charges"`.
pub fn request(start: &str, headers: &[&str], body: impl AsRef<[u8]>) -> Vec<u8> {
    let body = body.as_ref();
    let length = format!("Content-Length: {}", body.len());
    let framing: &[&str] = if body.is_empty() { &[] } else { &[&length] };
    [&wire::head(&format!("{start} HTTP/1.1"), &[&["Host: localhost"], headers, framing].concat()), body].concat()
}

pub fn get(target: &str) -> Vec<u8> {
    request(&format!("GET {target}"), &[], "")
}

/// Returns a POST request with a small body.
pub fn charge(target: &str, headers: &[&str]) -> Vec<u8> {
    request(&format!("POST {target}"), headers, "amount=100")
}

pub struct Client(BufReader<TcpStream>);

impl Client {
    #[track_caller]
    pub fn connect(address: SocketAddr) -> Self {
        Self::over(TcpStream::connect(address).unwrap())
    }

    /// Connects to a server that may be down, and returns `None` if it is.
    pub fn try_connect(address: SocketAddr) -> Option<Self> {
        TcpStream::connect(address).ok().map(Self::over)
    }

    fn over(socket: TcpStream) -> Self {
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        Self(BufReader::new(socket))
    }

    #[track_caller]
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).expect("the request could not be written");
    }

    /// Sends a request and reads its response. Panics if the response is cut off.
    #[track_caller]
    pub fn call(&mut self, request: impl AsRef<[u8]>) -> Message {
        self.send(request);
        let answer = self.answer();
        assert!(answer.whole, "cut off: {answer:?}");
        answer
    }

    /// Makes a call to a server that may die. Returns `None` if the connection ends before a response's head.
    pub fn try_call(&mut self, request: impl AsRef<[u8]>) -> Option<Message> {
        self.0.get_mut().write_all(request.as_ref()).ok()?;
        self.try_answer()
    }

    /// Reads the next response, which may be cut off.
    #[track_caller]
    pub fn answer(&mut self) -> Message {
        self.try_answer().expect("the connection ended with no answer")
    }

    /// Reads the next response, which may be cut off. Returns `None` if the connection ends before its head.
    pub fn try_answer(&mut self) -> Option<Message> {
        let mut answer = Message::read_head(&mut self.0)?;
        if matches!(answer.status(), 100..200 | 204 | 304) {
            answer.whole = true;
        } else {
            self.read_body(&mut answer, usize::MAX);
        }
        Some(answer)
    }

    /// Reads only the head of the next response. Use it after a HEAD request, or to follow a body as it streams.
    #[track_caller]
    pub fn head(&mut self) -> Message {
        Message::read_head(&mut self.0).expect("the connection ended with no answer")
    }

    /// Reads on until the body ends, is cut off, or has at least `enough` bytes.
    pub fn read_body(&mut self, answer: &mut Message, enough: usize) {
        answer.read_body(&mut self.0, enough);
    }

    /// Waits for the next byte or the end of the connection, and returns whether the end came first.
    pub fn is_closed(&mut self) -> bool {
        wire::unless_cut(self.0.fill_buf()).is_none_or(<[u8]>::is_empty)
    }

    /// Sends a FIN, which is all that the other side sees of a caller that hangs up.
    pub fn stop_writing(&mut self) {
        // The shutdown fails only if the connection is over already.
        self.0.get_ref().shutdown(Shutdown::Write).ok();
    }

    /// Hangs up, and returns once the other side has noticed.
    pub fn leave(mut self) {
        self.stop_writing();
        wire::unless_cut(std::io::copy(&mut self.0, &mut std::io::sink()));
    }
}
