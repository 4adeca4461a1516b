//! A service that makes calls of every kind, repeats some of them, and sometimes leaves.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;

use crate::support::http2::{Connection, Reason, Stream};
use crate::support::payments::{Delivery, Ending, Ledger, Order, Protocol, Queue, body, check_response};
use crate::support::{Client, Message, grpc};

pub struct Caller<'a> {
    ledger: &'a Ledger,
    sidecar: SocketAddr,
    dice: Rng,
    queue: Queue,
    connection: Option<Client>,
    /// Other callers use this HTTP/2 connection too, so that each stream has siblings.
    shared: &'a Connection,
}

/// The moment at which a caller gives up on a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Leaves {
    MidRequest,
    WhileWaiting,
    MidResponse,
    Never,
}

impl<'a> Caller<'a> {
    pub fn new(ledger: &'a Ledger, sidecar: SocketAddr, shared: &'a Connection, dice: Rng) -> Self {
        Self { ledger, sidecar, dice, queue: Queue::default(), connection: None, shared }
    }

    /// Makes one call. It repeats an order if one is due, and otherwise places a new one.
    pub fn call(&mut self) {
        let delivery = self.queue.take_due().unwrap_or_else(|| Order::draw(self.ledger, &mut self.dice).into());
        let ending = self.send(&delivery.order);
        self.queue.follow_up(delivery, &ending, &mut self.dice);
    }

    /// Sends each repeat that is still in the queue when it is due, and queues no more.
    pub fn finish_queue(&mut self) {
        while !self.queue.is_empty() {
            match self.queue.take_due() {
                Some(Delivery { order, .. }) => drop(self.send(&order)),
                None => sleep(Duration::from_millis(10)),
            }
        }
    }

    fn send(&mut self, order: &Order) -> Ending {
        let leaves = match self.dice.u32(..100) {
            0 => Leaves::MidRequest,
            1 | 2 => Leaves::WhileWaiting,
            3 => Leaves::MidResponse,
            _ => Leaves::Never,
        };
        let call = self.ledger.begin_call(*order, 0);
        let ending = match order.protocol {
            Protocol::Http1 => self.over_http1(order, call, leaves),
            Protocol::Http2 | Protocol::Grpc => self.over_http2(order, call, leaves),
        };
        self.ledger.end_call(call, ending.clone(), leaves != Leaves::Never);
        if leaves != Leaves::Never {
            self.ledger.count(format!("{:?} caller left: {leaves:?}", order.protocol));
        }
        if ending.is_refusal() {
            // Refusals are so quick that they would otherwise be most of the run.
            sleep(Duration::from_millis(10));
        }
        ending
    }

    fn over_http1(&mut self, order: &Order, call: usize, leaves: Leaves) -> Ending {
        let mut client = self.connection.take().unwrap_or_else(|| Client::connect(self.sidecar));
        let request = order.http1_request(call, &[]);
        if leaves == Leaves::MidRequest {
            client.send(&request[..self.dice.usize(1..request.len())]);
            return Ending::RequestUnfinished;
        }
        client.send(request);
        if leaves == Leaves::WhileWaiting {
            self.linger();
        } else if client.is_closed() {
            return self.broke_before_the_head(call);
        }
        if leaves != Leaves::Never {
            if self.dice.bool() {
                return Ending::Unread;
            }
            // To breakerd this is a hang-up too. Reading on shows the audit whether a whole response was written.
            client.stop_writing();
        }
        let Some(response) = client.try_answer() else { return Ending::Cut };
        let is_reusable = leaves == Leaves::Never && response.whole && response.header("connection") != Some("close");
        self.connection = is_reusable.then_some(client);
        self.check(call, response, leaves)
    }

    fn over_http2(&mut self, order: &Order, call: usize, leaves: Leaves) -> Ending {
        let own = (leaves != Leaves::Never && self.dice.u32(..4) == 0).then(|| Connection::to(self.sidecar));
        let stream = self.send_request(own.as_ref().unwrap_or(self.shared), order, call, leaves);
        let ending = match leaves {
            Leaves::MidRequest => None,
            Leaves::WhileWaiting => {
                self.linger();
                None
            }
            _ if stream.try_head().is_none() && stream.was_refused() => None,
            _ if stream.try_head().is_none() => Some(self.broke_before_the_head(call)),
            Leaves::MidResponse => None,
            Leaves::Never => Some(self.check(call, stream.rest(), leaves)),
        };
        if let Some(own) = &own {
            own.abort();
        } else if leaves != Leaves::Never {
            // Some libraries take NO_ERROR for the end of a body.
            stream.reset(self.dice.choice([Reason::CANCEL, Reason::NO_ERROR]).unwrap());
            // Once the ping is answered, all that breakerd wrote before it saw the reset has come.
            self.shared.ping();
        }
        match ending {
            _ if stream.was_refused() => Ending::StreamRefused,
            Some(ending) => ending,
            // Only a gRPC request may flow to the gateway before it is whole.
            None if leaves == Leaves::MidRequest && order.protocol != Protocol::Grpc => Ending::RequestUnfinished,
            None if own.is_some() => Ending::Unread,
            None if stream.has_ended() => self.check(call, stream.rest(), leaves),
            None => Ending::Cut,
        }
    }

    fn send_request(&mut self, connection: &Connection, order: &Order, call: usize, leaves: Leaves) -> Stream {
        let content = body(call, order.length);
        let length = format!("content-length: {}", content.len());
        let is_grpc = order.protocol == Protocol::Grpc;
        let lines = order.headers(call);
        let mut headers: Vec<_> = lines.iter().map(String::as_str).collect();
        if is_grpc {
            headers.extend([grpc::CONTENT_TYPE, "te: trailers"]);
            headers.extend(self.dice.choice([None, Some("grpc-timeout: 1m"), Some("grpc-timeout: 10S")]).flatten());
        } else if content.is_empty() && leaves != Leaves::MidRequest {
            return connection.begin(&order.start(), &headers, "");
        } else if !order.is_chunked && !content.is_empty() {
            headers.push(&length);
        }
        let content = if is_grpc { &grpc::framed(content) } else { content };
        let stream = connection.open(&order.start(), &headers);
        if leaves == Leaves::MidRequest {
            stream.send(&content[..self.dice.usize(..content.len().max(1))]);
        } else {
            let (first, last) = content.split_at(if self.dice.bool() { 0 } else { self.dice.usize(..content.len()) });
            if first.is_empty() || stream.send(first) {
                stream.finish(last);
            }
        }
        stream
    }

    fn check(&self, call: usize, response: Message, leaves: Leaves) -> Ending {
        let is_cut_error = !response.whole && response.header("breakerd-error").is_some();
        self.ledger.require(!is_cut_error || leaves != Leaves::Never, "an error was cut off", (call, &response));
        check_response(self.ledger, call, response)
    }

    fn linger(&mut self) {
        sleep(Duration::from_micros(self.dice.u64(..1500)));
    }

    /// Handles a call that ended with no head, which happens when a streamed response breaks as soon as it begins.
    fn broke_before_the_head(&self, call: usize) -> Ending {
        self.ledger.require(!self.ledger.call(call).arrivals.is_empty(), "an unsent call got no response", call);
        self.ledger.count("call broke before the head");
        Ending::Cut
    }
}
