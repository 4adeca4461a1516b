//! Chooses the thread on which a message's fields are read, so that a large body holds up no other call.

use std::sync::Arc;
use std::thread;

use bytes::Bytes;
use hyper::{HeaderMap, Uri};
use tokio::sync::{Semaphore, oneshot};

use super::Message;
use super::body::MAX_BYTES;

/// A worker parses this much itself. The slowest such body takes 0.3 ms, and a usual one less than starting a thread.
const SMALL_BODY: usize = 16 << 10;
/// No parser recurses, and a thread's whole stack counts against `RLIMIT_DATA`.
const STACK_BYTES: usize = 256 << 10;

thread_local! {
    /// A worker has one large body parsed at a time, which bounds the threads and the memory that parsing takes.
    static PARSER: Arc<Semaphore> = Arc::new(Semaphore::new(1));
}

/// Returns what `find` finds in a message. `uri` is as for [`Message::new`], and `wanted` is passed on to `find`.
///
/// If `find` needs a body that is large, as sent or once decompressed, it runs again on a thread that lasts only for
/// that body. It must therefore have no side effects.
pub async fn read<W: Clone + Send + 'static, T: Send + 'static>(
    headers: &HeaderMap,
    uri: Option<&Uri>,
    body: &Bytes,
    wanted: &W,
    find: impl Fn(&W, &Message<'_>) -> T + Copy + Send + 'static,
) -> T {
    {
        let message = Message::with_limit(headers, uri, body, SMALL_BODY);
        let found = find(wanted, &message);
        if !message.is_body_too_large() || body.len() > MAX_BYTES {
            return found;
        }
    }
    let on_own_thread = {
        let (headers, uri, body, wanted) = (headers.clone(), uri.cloned(), body.clone(), wanted.clone());
        Box::pin(run_on_thread(move || find(&wanted, &Message::new(&headers, uri.as_ref(), &body))))
    };
    on_own_thread.await.unwrap_or_else(|| find(wanted, &Message::new(headers, uri, body)))
}

/// Returns the result of `work`, or `None` if the system has no thread for it.
async fn run_on_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let permit = PARSER.with(Arc::clone).acquire_owned().await.ok()?;
    let (sender, result) = oneshot::channel();
    // The thread holds the permit, because it runs on if the call is dropped.
    let run = move || {
        let _permit = permit;
        let _ = sender.send(work());
    };
    thread::Builder::new().name("fields".to_owned()).stack_size(STACK_BYTES).spawn(run).ok()?;
    result.await.ok()
}
