//! An egress proxy that answers every CONNECT with a tunnel to one gateway, whatever it was asked for.

use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;

use super::server::{Acceptor, Port};
use super::{Gateway, Message};

pub struct Tunnel {
    pub address: SocketAddr,
    requests: Arc<Mutex<Vec<Message>>>,
    _acceptor: Acceptor,
    _port: Port,
}

impl Tunnel {
    pub fn to(gateway: &Gateway) -> Self {
        Self::to_address(gateway.port.address, false)
    }

    /// Starts a proxy that leads to `gateway`. With `waits_for_gateway`, the proxy sends its own response and the
    /// gateway's first byte in one write.
    pub fn to_address(gateway: SocketAddr, waits_for_gateway: bool) -> Self {
        let port = Port::reserve();
        let requests = Arc::<Mutex<Vec<Message>>>::default();
        let shared = requests.clone();
        let acceptor = Acceptor::start(port.listen(), move |mut near| {
            let Some(connect) = Message::read_head(&mut BufReader::new(&near)) else { return };
            shared.lock().push(connect);
            let far = TcpStream::connect(gateway).unwrap();
            let mut response = b"HTTP/1.1 200 Connection established\r\n\r\n".to_vec();
            if waits_for_gateway {
                response.push(0);
                (&far).read_exact(response.last_chunk_mut::<1>().unwrap()).unwrap();
            }
            near.write_all(&response).unwrap();
            pump(&near, &far);
            pump(&far, &near);
        });
        Self { address: port.address, requests, _acceptor: acceptor, _port: port }
    }

    /// Returns every CONNECT request that the proxy has read.
    pub fn requests(&self) -> Vec<Message> {
        self.requests.lock().clone()
    }
}

/// Copies bytes in one direction, on a thread of its own, until `from` ends.
fn pump(from: &TcpStream, to: &TcpStream) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    thread::spawn(move || {
        io::copy(&mut from, &mut to).ok();
        to.shutdown(Shutdown::Write).ok();
    });
}
