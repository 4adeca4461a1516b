//! Writes Prometheus text from the live counters at each scrape.
//!
//! Label values come only from the configuration and from fixed sets, so traffic can't add to the number of series.

use std::collections::BTreeMap;
use std::fmt::Display;

use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use metrics::{Key, Label};
use metrics_exporter_prometheus::LabelSet;
use metrics_exporter_prometheus::formatting::{write_help_line, write_metric_line, write_type_line};
use strum::VariantArray;

use super::context::{Admin, AdminRef};
use super::present;
use crate::journal::Journal;
use crate::policy::breaker::{Mode, State};
use crate::policy::code::Code;
use crate::policy::health::CallOutcome;
use crate::policy::reconcile::CheckResult;
use crate::route::{CircuitSnapshot, Route, Routing};
use crate::telemetry::{self, BUCKETS, Count, Counters, FIELDS, STATUSES, UNREAD_CAUSES};
use crate::upstream;

pub async fn scrape(admin: AdminRef) -> impl IntoResponse {
    let routing = admin.proxy.routing.load();
    let routes: Vec<_> = routing.routes.iter().map(|route| Scraped::of(route)).collect();
    let mut page = MetricsPage::default();
    circuits(&mut page, &routes);
    calls(&mut page, &routes, &admin.proxy.unrouted);
    durations(&mut page, &routes);
    certificates(&mut page, &routing);
    doubts(&mut page, &admin.proxy.journal, &routes);
    journal(&mut page, &admin.proxy.journal, &routing);
    sidecar(&mut page, &admin);
    process(&mut page);
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page.text)
}

/// A route, with what several metrics need from it in one scrape.
struct Scraped<'a> {
    route: &'a Route,
    labels: LabelSet,
    circuit: CircuitSnapshot,
    counters: &'a Counters,
}

impl<'a> Scraped<'a> {
    fn of(route: &'a Route) -> Self {
        let labels = labels([("route", &route.config.name)]);
        Self { route, labels, circuit: route.live.snapshot(), counters: &route.live.counters }
    }
}

fn circuits(page: &mut MetricsPage, routes: &[Scraped<'_>]) {
    page.gauge("breakerd_circuit_state", "1 for the state that the route's circuit is in, 0 for the others.");
    for Scraped { labels, circuit, .. } in routes {
        for state in State::ALL {
            page.sample_with(labels, ("state", state.name()), u8::from(circuit.state == state));
        }
    }
    page.gauge("breakerd_circuit_forced", "1 while an operator holds the circuit open or closed.")
        .per_route(routes, |route| u8::from(route.circuit.is_held));
    page.gauge("breakerd_circuit_shadow", "1 in shadow mode, where only a hold blocks calls.")
        .per_route(routes, |Scraped { route, .. }| u8::from(route.config.breaker.mode == Mode::Shadow));
    page.gauge("breakerd_tenants_open", "Tenants whose own circuits are not closed.")
        .per_route(routes, |route| route.circuit.open_tenants.len());
    page.counter("breakerd_circuit_transitions_total", "Changes of state, by the state entered.").per_route_by(
        routes,
        "to",
        &State::ALL.map(State::name),
        |counters| &counters.transitions,
    );
}

fn calls(page: &mut MetricsPage, routes: &[Scraped<'_>], unrouted: &Counters) {
    page.counter("breakerd_calls_total", "Calls, by what they counted as.");
    page.per_route_by(routes, "outcome", &CallOutcome::ALL.map(CallOutcome::name), |counters| &counters.calls);
    page.counter("breakerd_answers_total", "The gateway's answers to attempts, by status.");
    page.per_route_by(routes, "status", &STATUSES, |counters| &counters.answers);
    page.counter("breakerd_grpc_answers_total", "The gateway's answers to gRPC attempts, on routes that have had one.");
    for route in routes.iter().filter(|route| route.counters.grpc_answers.iter().any(|count| count.get() > 0)) {
        for (code, count) in route.counters.grpc_answers.iter().enumerate() {
            page.sample_with(&route.labels, ("grpc_status", code), count.get());
        }
    }
    page.counter("breakerd_errors_total", "Errors that breakerd made itself. The route is empty where none matched.");
    page.per_route_by(routes, "code", &Code::ALL.map(Code::name), |counters| &counters.errors);
    for code in Code::ALL {
        page.sample(&labels([("route", ""), ("code", code.name())]), unrouted.errors[code as usize].get());
    }
    let help = "Calls that shadow mode let through and enforcing would have blocked.";
    page.counter("breakerd_shadow_blocked_total", help).per_route(routes, |route| route.counters.would_block.get());
    let help = "Calls that shadow mode sent at once and enforcing would have made wait.";
    page.counter("breakerd_shadow_waited_total", help).per_route(routes, |route| route.counters.would_wait.get());
    page.counter("breakerd_waited_total", "Calls that waited unsent while the gateway was silent.")
        .per_route(routes, |route| route.counters.waited.get());
    page.gauge("breakerd_calls_waiting", "Those of the calls in flight that wait unsent.")
        .per_route(routes, |Scraped { route, .. }| route.live.waiting());
    page.counter("breakerd_retries_total", "Attempts after a call's first.")
        .per_route(routes, |route| route.counters.retries.get());
    page.counter("breakerd_unheard_writes_total", "Writes that were sent and ended unknown, or whose caller had left.")
        .per_route(routes, |route| route.counters.unheard_writes.get());
    page.counter("breakerd_unread_fields_total", "Fields that a route names and that could not be read or kept.");
    for Scraped { route, counters, .. } in routes {
        for (field, counts) in FIELDS.into_iter().zip(&counters.unread_fields) {
            for (cause, count) in UNREAD_CAUSES.into_iter().zip(counts).filter(|(_, count)| count.get() > 0) {
                page.sample(&labels([("route", &route.config.name), ("field", field), ("cause", cause)]), count.get());
            }
        }
    }
    page.gauge("breakerd_calls_in_flight", "Calls that were admitted and have not ended.")
        .per_route(routes, |Scraped { route, .. }| route.live.in_flight());
}

fn durations(page: &mut MetricsPage, routes: &[Scraped<'_>]) {
    const NAME: &str = "breakerd_call_duration_seconds";
    page.family(NAME, "histogram", "How long calls took, leaving out those refused without an attempt.");
    let bounds: Vec<String> =
        BUCKETS.iter().map(|&millis| (millis as f64 / 1e3).to_string()).chain(["+Inf".into()]).collect();
    for Scraped { labels, counters, .. } in routes {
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

fn certificates(page: &mut MetricsPage, routing: &Routing) {
    let help = "As Unix time: the earliest end in the client's chain, or the latest in ca_file.";
    page.gauge("breakerd_certificate_expiry_timestamp_seconds", help);
    for upstream in &routing.upstreams {
        for (kind, end) in upstream.config.tls.iter().flat_map(|tls| tls.expiries()) {
            page.sample_with(&labels([("upstream", &upstream.config.name)]), ("kind", kind), end.as_second());
        }
    }
}

fn doubts(page: &mut MetricsPage, journal: &Journal, routes: &[Scraped<'_>]) {
    // This includes the routes that only other replicas have, or that a reload has removed, since their doubts remain.
    let mut doubts: BTreeMap<_, _> = routes.iter().map(|scraped| (scraped.route.config.name.clone(), None)).collect();
    doubts.extend(journal.doubts_by_route().into_iter().map(|(route, rows)| (route, Some(rows))));
    page.gauge("breakerd_writes_in_doubt", "Writes to be reconciled. Each replica counts those of its whole fleet.");
    for (route, rows) in &doubts {
        page.sample(&labels([("route", route)]), rows.map_or(0, |rows| rows.count));
    }
    page.gauge(
        "breakerd_oldest_doubt_age_seconds",
        "How long ago the oldest write in doubt began, or 0 if there is none.",
    );
    let now = journal.time();
    for (route, rows) in &doubts {
        page.sample(
            &labels([("route", route)]),
            rows.map_or(0, |rows| now.saturating_sub(rows.oldest.millis()) / 1000),
        );
    }
    let reconciled: Vec<_> = routes.iter().filter(|scraped| scraped.route.config.reconcile.is_some()).collect();
    page.counter("breakerd_reconcile_questions_total", "POSTs from this replica to the reconcile handler, by result.");
    for Scraped { labels, counters, .. } in &reconciled {
        for (result, count) in CheckResult::VARIANTS.iter().zip(&counters.checks) {
            page.sample_with(labels, ("result", <&str>::from(result)), count.get());
        }
    }
    let help = "POSTs that have failed since the handler last answered, while doubts are waiting for it.";
    page.gauge("breakerd_reconcile_failures_in_a_row", help);
    for Scraped { route, labels, .. } in &reconciled {
        page.sample(labels, present::handler_failures(route, journal));
    }
    page.gauge("breakerd_reconcile_not_made_after_seconds", "How long a doubt waits before not_made is believed.");
    for Scraped { route, labels, .. } in &reconciled {
        page.sample(labels, route.config.reconcile.as_ref().map_or(0, |handler| handler.not_made_after.as_secs()));
    }
}

fn journal(page: &mut MetricsPage, journal: &Journal, routing: &Routing) {
    let (dropped, expired) = journal.forgotten_doubts();
    page.counter("breakerd_doubts_expired_total", "Writes in doubt that were forgotten after 30 days.").only(expired);
    page.counter("breakerd_doubts_dropped_total", "Writes in doubt that were forgotten because there were too many.")
        .only(dropped);
    let help = "Answered writes of routes that refuse repeats that were forgotten early, because memory was full.";
    page.counter("breakerd_claims_dropped_total", help).only(journal.dropped_claims());
    page.gauge("breakerd_journal_used_ratio", "How full each of the journal's memories is, from 0 to 1.");
    for (kind, ratio) in journal.used_ratios() {
        page.sample(&labels([("kind", kind)]), ratio);
    }
    page.gauge("breakerd_route_stopped", "1 while the journal or the fleet keeps the route from sending writes.");
    for route in &routing.routes {
        page.sample(&labels([("route", &route.config.name)]), u8::from(journal.stop_of(&route.config).is_some()));
    }
    let state = journal.state();
    page.gauge("breakerd_journal_on_disk", "1 if the journal outlasts a restart.").only(u8::from(state.on_disk));
    page.gauge("breakerd_journal_fallback", "1 if it is only in memory because its default folder can't be used.")
        .only(u8::from(state.fallback.is_some()));
    page.gauge("breakerd_journal_disk_failing", "1 while its disk is full or stalled.")
        .only(u8::from(state.disk_failing));
    page.gauge("breakerd_journal_gap", "1 while breakerd can't be sure that a key is new.").only(u8::from(state.gap));
    if let Some(is_connected) = state.fleet_connected {
        page.gauge("breakerd_fleet_connected", "1 while the fleet's Valkey is in use.").only(u8::from(is_connected));
    }
    if let Some(skew) = state.clock_skew_ms {
        let help = "How far this host's clock is ahead of Valkey's.";
        page.gauge("breakerd_fleet_clock_skew_seconds", help).only(skew as f64 / 1e3);
    }
}

fn sidecar(page: &mut MetricsPage, admin: &Admin) {
    let Admin { proxy, reloads, .. } = admin;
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
    page.sample(&labels([("result", "success")]), reloads.succeeded.get());
    page.sample(&labels([("result", "failure")]), reloads.failed.get());
    page.gauge("breakerd_reload_failed", "1 if the latest reload failed, so the file is not what is in force.")
        .only(u8::from(reloads.failed_at.lock().is_some()));
    page.counter("breakerd_log_lines_dropped_total", "Log lines that could not be written.")
        .only(telemetry::dropped_lines());
    if let Some(tracer) = &proxy.tracer {
        page.counter("breakerd_spans_exported_total", "Spans that the collector took.").only(tracer.exported_spans());
        let help = "Spans that had no room in the queue, or that the collector didn't take.";
        page.counter("breakerd_spans_dropped_total", help).only(tracer.dropped_spans());
    }
    page.gauge("breakerd_build_info", "Always 1.").sample(&labels([("version", env!("CARGO_PKG_VERSION"))]), 1);
}

fn process(page: &mut MetricsPage) {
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
        if let Some(value) = value {
            page.gauge(name, help).only(value);
        }
    }
}

fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> LabelSet {
    let labels = pairs.map(|(name, value)| Label::new(name, value.to_owned()));
    LabelSet::from_key_and_global(&Key::from_parts("", labels.to_vec()), &Default::default())
}

/// The text of a scrape. `counter` or `gauge` starts a metric, and the other methods add samples to that metric.
#[derive(Default)]
struct MetricsPage {
    text: String,
    /// This is the name of the metric that is being written.
    name: &'static str,
}

impl MetricsPage {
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

    fn sample(&mut self, labels: &LabelSet, value: impl Display) {
        write_metric_line::<&str, _>(&mut self.text, self.name, None, labels, None, value, None);
    }

    /// Adds a sample with one extra label, whose value must need no escaping.
    fn sample_with(&mut self, labels: &LabelSet, extra: (&'static str, impl Display), value: impl Display) {
        write_metric_line(&mut self.text, self.name, None, labels, Some(extra), value, None);
    }

    /// Adds the metric's only sample, which has no labels.
    fn only(&mut self, value: impl Display) {
        self.sample(&labels([]), value);
    }

    fn per_route<V: Display>(&mut self, routes: &[Scraped<'_>], value: fn(&Scraped<'_>) -> V) {
        for route in routes {
            self.sample(&route.labels, value(route));
        }
    }

    /// Adds a sample for each route and each of its `counts`. `label` takes the value at the same index in `values`.
    fn per_route_by(&mut self, routes: &[Scraped<'_>], label: &'static str, values: &[&str], counts: CountsOf) {
        for route in routes {
            for (value, count) in values.iter().zip(counts(route.counters)) {
                self.sample_with(&route.labels, (label, value), count.get());
            }
        }
    }
}

type CountsOf = fn(&Counters) -> &[Count];
