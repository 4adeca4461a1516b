//! A caller's HTTP/1.1 connection, which is one task that also runs its calls.
//!
//! hyper has the connection only during a *session*, while requests are coming. Between sessions the connection is
//! *parked* and holds no buffers. Every connection starts here, and one that opens with HTTP/2's preface is handed on.

mod body;
mod connection;
mod discard;
mod drive;
mod service;
mod session;
mod socket;

use connection::Http1Caller;
use drive::SessionEnd;
use tokio::net::TcpStream;

use super::h2;
use super::limits::HEAD_WITHIN;
use super::permit::{ConnectionPermit, reserve_to_read};
use crate::call::ErrorKind;
use crate::clock::{self, PauseWatch};
use crate::policy::memory::CALLER_SIDE;

/// Serves a connection until it ends.
pub async fn serve(stream: TcpStream, permit: ConnectionPermit) {
    let mut connection = Http1Caller::new(stream, permit);
    // This is set while a request's head has begun to arrive, and is not whole.
    let mut head_due = None;
    let has_input_unread = loop {
        let _pauses = head_due.map(|_| PauseWatch::begin());
        if !connection.park(head_due).await {
            let has_stalled = head_due.is_some_and(|due| due <= clock::now());
            break has_stalled && Box::pin(connection.refuse(ErrorKind::UploadTimedOut, None)).await;
        }
        if connection.buffers.is_none() {
            connection.permit.make_room_for_request().await;
            connection.buffers = Some(reserve_to_read(CALLER_SIDE).await);
        }
        connection.is_mid_response = true;
        let end = Box::pin(drive::session(&mut connection)).await;
        connection.is_mid_response = matches!(end, SessionEnd::Broken);
        match end {
            SessionEnd::Quiet { .. } if connection.socket.unread.is_empty() => {
                head_due = None;
                connection.free_buffers();
            }
            SessionEnd::Quiet { has_served } => {
                head_due = head_due.filter(|_| !has_served).or(Some(clock::now() + connection.timeout(HEAD_WITHIN)));
            }
            SessionEnd::Http2 => {
                Box::pin(h2::serve(&mut connection.socket, &mut connection.permit)).await;
                break true;
            }
            SessionEnd::Closed { has_input_unread } => break has_input_unread,
            SessionEnd::Unparsable(status) => {
                connection.permit.proxy.unparsable.add(1);
                break status.is_none() || Box::pin(connection.refuse(ErrorKind::Unparsable, status)).await;
            }
            SessionEnd::Broken => break false,
        }
    };
    connection.free_buffers();
    if has_input_unread {
        Box::pin(connection.linger()).await;
    }
}
