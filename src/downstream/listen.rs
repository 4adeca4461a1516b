//! Accepts connections, and shares them out among the workers.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::task::coop;

use super::h1;
use super::permit::ConnectionPermit;
use crate::call::Proxy;
use crate::net::{BACKLOG, PAUSE_AFTER_ERROR};
use crate::policy::Moment;
use crate::{clock, memory};

/// Callers wait in the backlog for this long, for each overflow connection that there is room for, before silent ones
/// are closed for them. That is a second with the usual 256. Where there are few, they fill too easily for such a wait.
const WAIT_PER_OVERFLOW: Duration = Duration::from_millis(4);
/// A caller that has just connected gets at least this long to send its request.
const SHORTEST_WAIT: Duration = Duration::from_millis(100);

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
    let mut queued_since = None;
    loop {
        let next = tokio::select! {
            biased;
            () = proxy.until_draining() => break,
            next = next_connection(&listener, &proxy, &mut queued_since) => next,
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
///
/// `queued_since` is when that began, and is cleared once the backlog is empty. Connections can send while they are in
/// the backlog, so a whole crowd of silent ones gets one wait, and not one for each few that are accepted.
async fn next_connection(
    listener: &TcpListener,
    proxy: &Proxy,
    queued_since: &mut Option<Moment>,
) -> io::Result<std::net::TcpStream> {
    while !has_room(proxy) {
        let now = clock::now();
        let overflow = proxy.overflow.limit();
        if now >= *queued_since.get_or_insert(now) + SHORTEST_WAIT.max(WAIT_PER_OVERFLOW * overflow as u32) {
            // The newest are the likeliest to be about to send.
            proxy.idle.close_silent_overflow(overflow / 4);
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    // The task yields to others here and not within the accept, where that would look like an empty backlog.
    coop::consume_budget().await;
    let accept = poll_fn(|context| {
        let accepted = listener.poll_accept(context);
        queued_since.take_if(|_| accepted.is_pending());
        accepted
    });
    // The stream joins a runtime anew even on this worker. tokio reads an accepted stream before it has heard whether
    // the caller has closed it, and a write whose caller has left must not be sent.
    coop::unconstrained(accept).await?.0.into_std()
}

fn has_room(proxy: &Proxy) -> bool {
    proxy.overflow.free() > proxy.silent_overflow.used() || proxy.connections.free() > 0 && !memory::is_full()
}
