//! Accepts connections, and shares them out among the workers.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;

use super::h1;
use super::permit::ConnectionPermit;
use crate::call::Proxy;
use crate::memory;
use crate::net::{BACKLOG, PAUSE_AFTER_ERROR};

/// Accepts connections until the drain begins. `address` is the listener's index among the configuration's addresses.
pub async fn accept(listener: TcpListener, address: usize, proxy: Arc<Proxy>, workers: Vec<Handle>) {
    let mut accepted = 0;
    let mut hand_over = |stream: std::net::TcpStream| {
        accepted += 1;
        let worker = accepted % workers.len();
        let permit = ConnectionPermit::take(proxy.clone(), worker, address);
        workers[worker].spawn(async move {
            let ready = stream.set_nodelay(true).and_then(|()| stream.set_nonblocking(true));
            if let Ok(stream) = ready.and_then(|()| TcpStream::from_std(stream)) {
                h1::serve(stream, permit).await;
            }
        });
    };
    loop {
        let next = tokio::select! {
            biased;
            () = proxy.until_draining() => break,
            next = next_connection(&listener, &proxy) => next,
        };
        match next {
            Ok(stream) => hand_over(stream),
            Err(cause) => {
                proxy.accept_errors.note(&cause);
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
    // The kernel has told those in the backlog that they are connected, and closing would reset them.
    if let Ok(listener) = listener.into_std() {
        for stream in listener.incoming().map_while(Result::ok).take(BACKLOG as usize) {
            hand_over(stream);
        }
    }
}

/// Accepts one connection. While there is not even room to refuse a caller, it leaves them all in the backlog.
async fn next_connection(listener: &TcpListener, proxy: &Proxy) -> io::Result<std::net::TcpStream> {
    while proxy.overflow.free() == 0 && (proxy.connections.free() == 0 || memory::is_full()) {
        proxy.close_idle.notify_one();
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    listener.accept().await?.0.into_std()
}
