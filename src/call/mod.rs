//! One call's story, from the caller's request to its response, whatever connection it came on.

mod answer;
mod attempt;
mod entry;
mod error;
mod finish;
mod grpc;
mod identity;
mod inbound;
mod proxy;
mod relay;
mod reply;
mod request;
mod retry;
mod send;
mod signals;
mod traced;
mod upload;
mod wait;

use std::sync::Arc;

use crate::http::headers;
use attempt::Outgoing;
pub use error::Error;
use grpc::Grpc;
use hyper::http::request::Parts;
use hyper::{Request, Response, Version};
pub use inbound::Inbound;
pub use proxy::Proxy;
pub use reply::Reply;
use request::Facts;
pub use signals::{Signal, Signals};
pub use upload::Upload;

use crate::http::payload::Payload;
use crate::journal::{Entry, Write};
use crate::policy::Moment;
use crate::policy::admission::Permit;
use crate::policy::delivery::Delivery;
use crate::route::Route;
use crate::telemetry::CallRecord;
use crate::telemetry::trace::Trace;

/// What a call is given by the connection that it came on.
pub struct Caller {
    pub proxy: Arc<Proxy>,
    pub worker: usize,
    /// An index into the configuration's addresses.
    pub address: usize,
    pub signals: Arc<Signals>,
    /// There was room for the connection only to refuse it.
    pub is_over_limit: bool,
}

impl Caller {
    fn has_left(&self) -> bool {
        self.signals.has(Signal::CallerLeft)
    }
}

/// Ends when it is dropped, in `finish.rs`, so that however a call ends, it counts once.
struct Call {
    caller: Caller,
    route: Option<Arc<Route>>,
    permit: Option<Permit>,
    delivery: Delivery,
    /// Of its streams, by the gateway.
    refusals: u8,
    head_size: usize,
    /// The caller speaks it.
    is_http2: bool,
    grpc: Option<Grpc>,
    /// What the journal is told of it, or asked. Of a read, only keys are kept.
    write: Option<Arc<Write>>,
    /// Its key is in a body that could not be read.
    is_key_unread: bool,
    entry: Option<Entry>,
    meaning: Option<entry::Meaning>,
    record: CallRecord,
    trace: Trace,
}

/// Gives the upload back, with whatever is unread of it.
///
/// No `async fn`, and the steps borrow: each would keep a second copy of what it is given for as long as the call lasts.
pub fn serve(caller: Caller, mut head: Parts, mut upload: Upload) -> impl Future<Output = (Response<Reply>, Upload)> {
    let found = find_route(&caller, &head);
    let route = found.as_deref().ok();
    let Facts { mut keys, trace_id, has_unwanted, size } = Facts::of(&head.headers, route);
    let head_size = size + head.uri.path_and_query().map_or(0, |target| target.as_str().len());
    let mut record = CallRecord::new(&head.method, trace_id, keys.hashes.first().copied());
    let (is_http2, grpc) = (head.version == Version::HTTP_2, Grpc::of(&head, record.started.now));
    let name = route.map(|route| &*route.config.name);
    let trace = Trace::begin(caller.proxy.tracer.as_ref(), &head, name, grpc.is_some(), &mut record);
    let rewritten = route.map_or(Ok(None), |route| request::rewrite(&mut head, route, has_unwanted));
    let mut call = Call {
        caller,
        route: found.as_ref().ok().cloned(),
        permit: None,
        delivery: Delivery::new(request::class(&head, route)),
        refusals: 0,
        head_size,
        is_http2,
        grpc,
        write: None,
        is_key_unread: false,
        entry: None,
        meaning: None,
        record,
        trace,
    };
    let ready = rewritten.and_then(|target| {
        keys.target = target;
        found
    });
    let request = Some(Request::from_parts(head, Payload::default()));
    let mut outgoing = Outgoing { request, flow: None, deadline: Moment::ZERO };
    async move {
        let error = match &ready {
            Ok(route) => match call.relay(route, &mut outgoing, &mut keys, &mut upload).await {
                Ok(mut answer) => {
                    call.note_answer(&mut answer, route).await;
                    return (call.respond(answer, route), upload);
                }
                Err(error) => error,
            },
            Err(error) => *error,
        };
        (call.refuse(error).await, upload)
    }
}

/// Gives a task to what is left of a call whose caller has gone.
pub fn detach(rest: impl Future<Output = ()> + Send + 'static) {
    if let Some(runtime) = tokio::runtime::Handle::try_current().ok().filter(|_| !std::thread::panicking()) {
        runtime.spawn(rest);
    }
}

fn find_route(caller: &Caller, head: &Parts) -> Result<Arc<Route>, Error> {
    request::check_target(&head.method, &head.uri)?;
    let routing = caller.proxy.routing.load();
    routing.tables[caller.address].find(&head.method, &head.uri, &head.headers).cloned().ok_or(Error::NO_ROUTE)
}
