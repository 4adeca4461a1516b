//! A call's steps towards the gateway: its body, its permit, and its attempts.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use hyper::Method;
use hyper::header::CONTENT_LENGTH;

use super::answer::Answer;
use super::attempt::Outgoing;
use super::identity::{self, Keys};
use super::{Call, Error, Upload, headers, request, wait};
use crate::call::Signal;
use crate::config::Repeats;
use crate::http::fields::Field;
use crate::policy::memory::ORDINARY;
use crate::policy::{Moment, breaker};
use crate::route::Route;
use crate::telemetry::trace::Wait;
use crate::upstream::Version;
use crate::{clock, memory};

impl Call {
    pub(super) fn version(&self, route: &Route) -> Version {
        route.upstream.version_for(self.is_http2, self.grpc.is_some(), self.head_size > ORDINARY)
    }

    pub(super) async fn relay(
        &mut self,
        route: &Route,
        outgoing: &mut Outgoing,
        keys: &mut Keys,
        upload: &mut Upload,
    ) -> Result<Answer, Error> {
        let about = self.receive(route, outgoing, keys, upload).await?;
        let now = self.admit(route, about, outgoing).await?;
        let signals = self.caller.signals.clone();
        let result = {
            let mut attempts = pin!(self.attempts(route, outgoing, now));
            let unless_cut_off = poll_fn(|context| {
                signals.watch(context);
                match attempts.as_mut().poll(context) {
                    Poll::Pending if signals.has(Signal::CutOff) => Poll::Ready(None),
                    polled => polled.map(Some),
                }
            });
            unless_cut_off.await
        };
        result.unwrap_or(Err(if self.delivery.maybe_sent() { Error::CUT_OFF } else { Error::TOO_MANY_CALLS }))
    }

    /// Completes the request. A call is refused before its body is read, unless the body says which payment it is.
    async fn receive(
        &mut self,
        route: &Route,
        outgoing: &mut Outgoing,
        keys: &mut Keys,
        upload: &mut Upload,
    ) -> Result<breaker::CallIdentity, Error> {
        let (config, was_chunked) = (&route.config, upload.is_chunked());
        let request = outgoing.request.as_mut().ok_or(Error::BROKEN_UPLOAD)?;
        let may_flow = self.grpc.is_some() && self.version(route).is_http2();
        let reads_first = !may_flow && identity::fields(config).any(Field::is_in_body);
        self.trace.wait(Wait::Upload);
        let failure = match reads_first {
            _ if self.caller.is_over_limit => Some(Error::TOO_MANY_CONNECTIONS),
            true => Box::pin(upload.read(request.body_mut(), config, &self.caller.proxy, false)).await.err(),
            false => None,
        };
        let about = self.identify(route, request, std::mem::take(keys));
        if let Some(error) = failure {
            self.is_key_unread = config.idempotency_key.iter().any(Field::is_in_body);
            return Err(error);
        }
        if config.repeats == Repeats::Refuse && self.delivery.is_write() && self.record.key.is_none() {
            return Err(Error::NO_KEY);
        }
        route.arrive(&about, if reads_first { clock::now() } else { self.record.started.now })?;
        self.take_memory()?;
        outgoing.flow = upload.read(request.body_mut(), config, &self.caller.proxy, may_flow).await?;
        self.caller.signals.raise(Signal::RequestRead);
        if !may_flow {
            if let Some(trailers) = &mut request.body_mut().trailers {
                headers::remove_where(trailers, headers::is_hop_by_hop);
            }
            if let Some(trailers) = request.body().trailers.clone().filter(|_| self.is_http2) {
                headers::declare_trailers(request.headers_mut(), &trailers);
            }
            // Over HTTP/2 an empty body needs no length, and some gateways answer 411 without one.
            let lacks_length = self.is_http2
                && [Method::POST, Method::PUT, Method::PATCH].contains(request.method())
                && !request.headers().contains_key(CONTENT_LENGTH);
            request::frame(request, was_chunked || lacks_length);
        }
        Ok(about)
    }

    /// Its connections have what an ordinary call needs, or ask for it when they are made.
    fn take_memory(&self) -> Result<(), Error> {
        if !self.caller.proxy.make_room(|| !memory::is_short()) {
            return Err(Error::OUT_OF_MEMORY);
        }
        if self.head_size > ORDINARY {
            // Itself, its copy for another attempt, and the buffer that it is written from.
            self.caller.signals.keep_heads_memory(self.caller.proxy.take_memory(3 * self.head_size)?);
        }
        Ok(())
    }

    /// Sets the deadline, and gives the time at which the call has its permit and may go.
    async fn admit(
        &mut self,
        route: &Route,
        mut about: breaker::CallIdentity,
        outgoing: &mut Outgoing,
    ) -> Result<Moment, Error> {
        let mut now = clock::now();
        outgoing.deadline = self.caller.proxy.deadline(route.config.timeout, now).ok_or(Error::STOPPING)?;
        let latest = wait::halfway(outgoing.deadline, now);
        // Before the permit, or the breaker would take this wait for the gateway's latency.
        if !route.rate_limits.is_empty() {
            self.trace.wait(Wait::RateLimit);
            now = Box::pin(wait::take_token(route, latest, now)).await?;
        }
        // The breaker lets it wait for half of this, and a turn or a drain may have taken some.
        about.timeout = Some(latest.saturating_sub(now) * 2);
        let permit = route.admit(about, self.caller.signals.clone(), now);
        let permit = permit.inspect_err(|_| wait::give_back(&route.rate_limits, now))?;
        if self.permit.insert(permit).circuit_permit.must_wait() {
            self.trace.wait(Wait::Silence);
            now = Box::pin(self.wait_on_silence(route, latest)).await?;
        }
        self.caller.proxy.reclaim_spare_places();
        Ok(now)
    }
}
