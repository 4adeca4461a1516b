//! Prometheus text, written from the live counters at each scrape. Labels come from the configuration and fixed sets.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::extract::State as Shared;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use metrics::{Key, Label};
use metrics_exporter_prometheus::LabelSet;
use metrics_exporter_prometheus::formatting::{write_help_line, write_metric_line, write_type_line};

use super::Admin;
use crate::journal::Journal;
use crate::policy::breaker::{Mode, State};
use crate::policy::code::Code;
use crate::policy::health::CallOutcome;
use crate::route::View;
use crate::telemetry::{self, BUCKETS, Counters, FIELDS, STATUSES, UNREAD_CAUSES};
use crate::upstream::{self, Upstream};

pub async fn scrape(Shared(admin): Shared<Arc<Admin>>) -> impl IntoResponse {
    let routing = admin.proxy.routing.load();
    let routes: Vec<_> = (routing.routes.iter())
        .map(|route| RouteNow {
            name: &route.config.name,
            labels: label("route", &route.config.name),
            mode: route.config.breaker.mode,
            view: route.live.view(),
            in_flight: route.live.in_flight(),
            waiting: route.live.waiting(),
            counters: &route.live.counters,
        })
        .collect();
    let mut page = Page::default();
    circuits(&mut page, &routes);
    calls(&mut page, &routes, &admin.proxy.unrouted);
    durations(&mut page, &routes);
    certificates(&mut page, &routing.upstreams);
    journal(&mut page, &admin.proxy.journal, &routing);
    sidecar(&mut page, &admin);
    process(&mut page);
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page.text)
}

struct RouteNow<'a> {
    name: &'a str,
    labels: LabelSet,
    mode: Mode,
    view: View,
    in_flight: usize,
    waiting: usize,
    counters: &'a Counters,
}

fn circuits(page: &mut Page, routes: &[RouteNow<'_>]) {
    page.gauge("breakerd_circuit_state", "1 for the state that the route's circuit is in, 0 for the others.");
    for route in routes {
        for state in State::ALL {
            page.sample(&route.labels, Some(("state", state.name())), u8::from(route.view.state == state));
        }
    }
    page.gauge("breakerd_circuit_forced", "1 while an operator holds the circuit open or closed.");
    routes.iter().for_each(|route| page.sample(&route.labels, None, u8::from(route.view.is_held)));
    page.gauge("breakerd_circuit_shadow", "1 in shadow mode, where only a hold blocks calls.");
    routes.iter().for_each(|route| page.sample(&route.labels, None, u8::from(route.mode == Mode::Shadow)));
    page.gauge("breakerd_tenants_open", "Tenants whose own circuits are not closed.");
    routes.iter().for_each(|route| page.sample(&route.labels, None, route.view.open_tenants.len()));
    page.counter("breakerd_circuit_transitions_total", "Changes of state, by the state entered.");
    for route in routes {
        for state in State::ALL {
            page.sample(&route.labels, Some(("to", state.name())), route.counters.transitions[state as usize].get());
        }
    }
}

fn calls(page: &mut Page, routes: &[RouteNow<'_>], unrouted: &Counters) {
    page.counter("breakerd_calls_total", "Calls, by what they counted as.");
    for route in routes {
        for outcome in CallOutcome::ALL {
            page.sample(&route.labels, Some(("outcome", outcome.name())), route.counters.calls[outcome as usize].get());
        }
    }
    page.counter("breakerd_answers_total", "The gateway's answers to attempts, by status.");
    for route in routes {
        for (status, count) in STATUSES.into_iter().zip(&route.counters.answers) {
            page.sample(&route.labels, Some(("status", status)), count.get());
        }
    }
    page.counter("breakerd_grpc_answers_total", "The gateway's answers to gRPC attempts, on routes that have had one.");
    for route in routes.iter().filter(|route| route.counters.grpc_answers.iter().any(|count| count.get() > 0)) {
        for (code, count) in route.counters.grpc_answers.iter().enumerate() {
            write_metric_line(
                &mut page.text,
                page.name,
                None,
                &route.labels,
                Some(("grpc_status", code)),
                count.get(),
                None,
            );
        }
    }
    page.counter("breakerd_errors_total", "Errors that breakerd made itself. The route is empty where none matched.");
    let no_route = label("route", "");
    for (labels, counters) in routes.iter().map(|route| (&route.labels, route.counters)).chain([(&no_route, unrouted)])
    {
        for code in Code::ALL {
            page.sample(labels, Some(("code", code.name())), counters.errors[code as usize].get());
        }
    }
    page.counter(
        "breakerd_shadow_blocked_total",
        "Calls that shadow mode let through and enforcing would have blocked.",
    );
    routes.iter().for_each(|route| page.sample(&route.labels, None, route.counters.would_block.get()));
    page.counter(
        "breakerd_shadow_waited_total",
        "Calls that shadow mode sent at once and enforcing would have made wait.",
    );
    routes.iter().for_each(|route| page.sample(&route.labels, None, route.counters.would_wait.get()));
    page.counter("breakerd_waited_total", "Calls that waited unsent while the gateway was silent.");
    routes.iter().for_each(|route| page.sample(&route.labels, None, route.counters.waited.get()));
    page.gauge("breakerd_calls_waiting", "Those of the calls in flight that wait unsent.");
    routes.iter().for_each(|route| page.sample(&route.labels, None, route.waiting));
    page.counter("breakerd_retries_total", "Attempts after a call's first.");
    routes.iter().for_each(|route| page.sample(&route.labels, None, route.counters.retries.get()));
    page.counter("breakerd_unheard_writes_total", "Writes that were sent and ended unknown, or whose caller had left.");
    routes.iter().for_each(|route| page.sample(&route.labels, None, route.counters.unheard_writes.get()));
    page.counter("breakerd_unread_fields_total", "Fields that a route names and that could not be read or kept.");
    for route in routes {
        for (field, counts) in FIELDS.into_iter().zip(&route.counters.unread_fields) {
            for (cause, count) in UNREAD_CAUSES.into_iter().zip(counts).filter(|(_, count)| count.get() > 0) {
                let labels = label_set(vec![Label::new("route", route.name.to_owned()), Label::new("field", field)]);
                page.sample(&labels, Some(("cause", cause)), count.get());
            }
        }
    }
    page.gauge("breakerd_calls_in_flight", "Calls that were admitted and have not ended.");
    routes.iter().for_each(|route| page.sample(&route.labels, None, route.in_flight));
}

fn durations(page: &mut Page, routes: &[RouteNow<'_>]) {
    const NAME: &str = "breakerd_call_duration_seconds";
    page.family(NAME, "histogram", "How long calls took, leaving out those refused without an attempt.");
    let bounds: Vec<String> =
        BUCKETS.iter().map(|&millis| (millis as f64 / 1e3).to_string()).chain(["+Inf".into()]).collect();
    for RouteNow { labels, counters, .. } in routes {
        let mut line = |suffix, bound, value: &dyn Display| {
            write_metric_line::<&String, _>(&mut page.text, NAME, Some(suffix), labels, bound, value, None);
        };
        let mut calls = 0;
        for (bound, count) in bounds.iter().zip(&counters.durations) {
            calls += count.get();
            line("bucket", Some(("le", bound)), &calls);
        }
        line("sum", None, &(counters.total_micros.get() as f64 / 1e6));
        line("count", None, &calls);
    }
}

fn certificates(page: &mut Page, upstreams: &[Arc<Upstream>]) {
    page.gauge(
        "breakerd_certificate_expiry_timestamp_seconds",
        "As Unix time: the earliest end in the client's chain, or the latest in ca_file.",
    );
    for Upstream { config, .. } in upstreams.iter().map(Arc::as_ref) {
        for (kind, end) in config.tls.iter().flat_map(|tls| tls.expiries()) {
            page.sample(&label("upstream", &config.name), Some(("kind", kind)), end.as_second());
        }
    }
}

fn journal(page: &mut Page, journal: &Journal, routing: &crate::route::Routing) {
    // With the routes that only other replicas have, or that a reload has removed: their doubts remain.
    let mut doubts = journal.doubts_by_route();
    for route in &routing.routes {
        doubts.entry(route.config.name.clone()).or_default();
    }
    page.gauge("breakerd_writes_in_doubt", "Writes to be reconciled. Each replica counts those of its whole fleet.");
    doubts.iter().for_each(|(route, count)| page.sample(&label("route", route), None, count));
    let (dropped, expired) = journal.forgotten_doubts();
    page.counter("breakerd_doubts_expired_total", "Writes in doubt that were forgotten after 30 days.").only(expired);
    page.counter("breakerd_doubts_dropped_total", "Writes in doubt that were forgotten because there were too many.")
        .only(dropped);
    let state = journal.state();
    let gauges = [
        ("breakerd_journal_on_disk", "1 if the journal outlasts a restart.", state.on_disk),
        (
            "breakerd_journal_fallback",
            "1 if it is only in memory because its default folder can't be used.",
            state.fallback.is_some(),
        ),
        ("breakerd_journal_disk_failing", "1 while its disk is full or stalled.", state.disk_failing),
        ("breakerd_journal_gap", "1 while breakerd can't vouch that a key is new.", state.gap),
    ];
    gauges.into_iter().for_each(|(name, help, value)| page.gauge(name, help).only(u8::from(value)));
    if let Some(is_connected) = state.fleet_connected {
        page.gauge("breakerd_fleet_connected", "1 while the fleet's Valkey is in use.").only(u8::from(is_connected));
    }
}

fn sidecar(page: &mut Page, admin: &Admin) {
    let (proxy, reloads) = (&admin.proxy, &admin.reloads);
    page.gauge("breakerd_connections", "Callers' connections.").only(proxy.connections.used());
    page.gauge("breakerd_max_connections", "The limit in force on callers' connections.")
        .only(proxy.connections.limit());
    page.gauge("breakerd_upstream_connections", "Connections to upstreams, busy or idle.")
        .only(upstream::open_connections());
    page.gauge("breakerd_buffered_bytes", "Memory set aside for request bodies.").only(proxy.buffered.used());
    page.gauge("breakerd_memory_used_bytes", "Memory in use or set aside. Near the limit, new calls are refused.")
        .only(proxy.memory_used());
    page.gauge("breakerd_memory_limit_bytes", "max_memory.").only(proxy.max_memory());
    page.counter("breakerd_unparsable_requests_total", "Requests that were not HTTP, or had too large a head.")
        .only(proxy.unparsable.get());
    page.counter("breakerd_accept_errors_total", "Failures to accept a connection.")
        .only(proxy.accept_errors.count.get());
    page.counter("breakerd_reloads_total", "Reloads of the configuration, by result.");
    for (result, count) in [("success", &reloads.succeeded), ("failure", &reloads.failed)] {
        page.sample(&label("result", result), None, count.get());
    }
    page.gauge("breakerd_reload_failed", "1 if the latest reload failed, so the file is not what is in force.")
        .only(u8::from(reloads.latest_failed.load(Relaxed)));
    page.counter("breakerd_log_lines_dropped_total", "Log lines that could not be written.")
        .only(telemetry::dropped_lines());
    if let Some(tracer) = &proxy.tracer {
        page.counter("breakerd_spans_exported_total", "Spans that the collector took.").only(tracer.exported_spans());
        page.counter(
            "breakerd_spans_dropped_total",
            "Spans that had no room in the queue, or that the collector didn't take.",
        )
        .only(tracer.dropped_spans());
    }
    page.gauge("breakerd_build_info", "Always 1.").sample(&label("version", env!("CARGO_PKG_VERSION")), None, 1);
}

fn process(page: &mut Page) {
    let process = metrics_process::collector::collect();
    if let Some(seconds) = process.cpu_seconds_total {
        page.counter("process_cpu_seconds_total", "CPU time used, in user and system mode.").only(seconds);
    }
    let gauges = [
        ("process_resident_memory_bytes", "Resident memory.", process.resident_memory_bytes),
        ("process_virtual_memory_bytes", "Virtual memory.", process.virtual_memory_bytes),
        ("process_open_fds", "Open file descriptors.", process.open_fds),
        ("process_max_fds", "The limit on file descriptors.", process.max_fds),
        ("process_threads", "Threads.", process.threads),
        ("process_start_time_seconds", "When the process started, as Unix time.", process.start_time_seconds),
    ];
    for (name, help, value) in gauges {
        value.inspect(|value| page.gauge(name, help).only(value));
    }
}

fn label(name: &'static str, value: &str) -> LabelSet {
    label_set(vec![Label::new(name, value.to_owned())])
}

fn label_set(labels: Vec<Label>) -> LabelSet {
    LabelSet::from_key_and_global(&Key::from_parts("", labels), &Default::default())
}

#[derive(Default)]
struct Page {
    text: String,
    /// The family that samples now belong to.
    name: &'static str,
}

impl Page {
    fn counter(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.family(name, "counter", help)
    }

    fn gauge(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.family(name, "gauge", help)
    }

    fn family(&mut self, name: &'static str, kind: &str, help: &str) -> &mut Self {
        write_help_line(&mut self.text, name, None, None, help);
        write_type_line(&mut self.text, name, None, None, kind);
        self.name = name;
        self
    }

    fn sample(&mut self, labels: &LabelSet, fixed: Option<(&'static str, &'static str)>, value: impl Display) {
        write_metric_line(&mut self.text, self.name, None, labels, fixed, value, None);
    }

    fn only(&mut self, value: impl Display) {
        self.sample(&label_set(Vec::new()), None, value);
    }
}
