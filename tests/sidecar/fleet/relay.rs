//! The network between one replica and Valkey.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    Open,
    /// Bytes wait, and arrive late.
    Stalled,
    /// Only Valkey's replies wait.
    OneWay,
    /// Connections are closed.
    Broken,
}

pub struct Relay {
    address: SocketAddr,
    shared: Arc<Shared>,
}

struct Shared {
    state: Mutex<State>,
    has_changed: Condvar,
}

struct State {
    /// `None` once the relay is dropped.
    target: Option<SocketAddr>,
    flow: Flow,
    delay: Duration,
    sent: Option<Vec<u8>>,
    one_way_from: Option<&'static str>,
    replacements: Vec<(&'static str, &'static str)>,
}

impl Relay {
    pub fn to(target: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Mutex::new(State {
            target: Some(target),
            flow: Flow::Open,
            delay: Duration::ZERO,
            sent: None,
            one_way_from: None,
            replacements: Vec::new(),
        });
        let shared = Arc::new(Shared { state, has_changed: Condvar::new() });
        let relay = Self { address: listener.local_addr().unwrap(), shared: shared.clone() };
        thread::spawn(move || {
            for replica in listener.incoming().flatten() {
                let Some(target) = shared.state.lock().target else { return };
                let Ok(valkey) = TcpStream::connect(target) else { continue };
                let back = (valkey.try_clone().unwrap(), replica.try_clone().unwrap(), false);
                for (from, to, is_outward) in [back, (replica, valkey, true)] {
                    let shared = shared.clone();
                    thread::spawn(move || copy(from, to, is_outward, &shared));
                }
            }
        });
        relay
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address)
    }

    pub fn set(&self, flow: Flow) {
        self.shared.state.lock().flow = flow;
        self.shared.has_changed.notify_all();
    }

    /// Makes each piece of what the replica sends take this much longer.
    pub fn delay(&self, delay: Duration) {
        self.shared.state.lock().delay = delay;
    }

    /// Once the replica has sent this text, it gets no more replies.
    pub fn open_until(&self, text: &'static str) {
        self.shared.state.lock().one_way_from = Some(text);
        self.set(Flow::Open);
    }

    /// Replaces a text in both directions. The two must have one length, so that the framing stays right.
    pub fn replace(&self, from: &'static str, to: &'static str) {
        self.shared.state.lock().replacements.push((from, to));
    }

    /// For new connections.
    pub fn point_at(&self, target: SocketAddr) {
        self.shared.state.lock().target = Some(target);
    }

    /// Starts anew to keep what the replica sends.
    pub fn record(&self) {
        self.shared.state.lock().sent = Some(Vec::new());
    }

    pub fn recorded(&self) -> String {
        String::from_utf8_lossy(self.shared.state.lock().sent.as_ref().unwrap()).into_owned()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.state.lock().target = None;
        self.set(Flow::Broken);
        // Wakes the thread that is blocked in accept.
        TcpStream::connect(self.address).ok();
    }
}

/// Reads on while its bytes wait, so that all that was sent is recorded.
fn copy(mut from: TcpStream, to: TcpStream, is_outward: bool, shared: &Shared) {
    let (chunks, waiting) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| deliver(waiting, to, is_outward, shared));
        let mut buffer = vec![0; 65536];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            if let Some(sent) = shared.state.lock().sent.as_mut().filter(|_| is_outward) {
                sent.extend(&buffer[..length]);
            }
            if chunks.send(buffer[..length].to_vec()).is_err() {
                break;
            }
        }
        drop(chunks);
    });
}

fn deliver(chunks: mpsc::Receiver<Vec<u8>>, mut to: TcpStream, is_outward: bool, shared: &Shared) {
    to.set_nodelay(true).ok();
    for mut chunk in chunks {
        let mut state = shared.state.lock();
        for (from, to) in &state.replacements {
            while let Some(start) = chunk.windows(from.len()).position(|window| window == from.as_bytes()) {
                chunk[start..start + to.len()].copy_from_slice(to.as_bytes());
            }
        }
        if state.one_way_from.take_if(|text| String::from_utf8_lossy(&chunk).contains(*text)).is_some() {
            state.flow = Flow::OneWay;
        }
        shared
            .has_changed
            .wait_while(&mut state, |state| state.flow == Flow::Stalled || state.flow == Flow::OneWay && !is_outward);
        let (is_broken, delay) = (state.flow == Flow::Broken, state.delay);
        drop(state);
        thread::sleep(if is_outward { delay } else { Duration::ZERO });
        if is_broken || to.write_all(&chunk).is_err() {
            break;
        }
    }
    to.shutdown(Shutdown::Both).ok();
}
