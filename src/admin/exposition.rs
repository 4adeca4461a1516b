//! Writes Prometheus's text format. The routes' samples are read only as they are sent, since 10,000 routes have 35 MB.

use std::fmt::{Display, Write};
use std::sync::Arc;

use axum::response::Response;
use metrics_exporter_prometheus::formatting::{sanitize_label_value, write_help_line, write_type_line};

use super::pieces::{self, Part};
use crate::call::Proxy;
use crate::route::Route;
use crate::telemetry::{Count, Counters};

/// The page of one scrape. `counter` or `gauge` starts a metric, and the other methods add samples to that metric.
pub struct MetricsPage {
    proxy: Arc<Proxy>,
    parts: Vec<Part>,
    /// This text follows `parts`.
    text: String,
    /// This is the name of the metric that is being written.
    name: &'static str,
}

impl MetricsPage {
    pub fn new(proxy: Arc<Proxy>) -> Self {
        Self { proxy, parts: Vec::new(), text: String::new(), name: "" }
    }

    pub fn counter(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.family(name, "counter", help)
    }

    pub fn gauge(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.family(name, "gauge", help)
    }

    pub fn family(&mut self, name: &'static str, kind: &str, help: &str) -> &mut Self {
        write_help_line(&mut self.text, name, None, None, help);
        write_type_line(&mut self.text, name, None, None, kind);
        self.name = name;
        self
    }

    pub fn sample(&mut self, labels: &[(&str, &str)], value: impl Display) {
        let labels: Vec<_> = labels.iter().map(|&(name, value)| (name, sanitize_label_value(value))).collect();
        write_line(&mut self.text, [self.name, ""], labels.iter().map(|(name, value)| (*name, &**value)), value);
    }

    /// Adds the metric's only sample, which has no labels.
    pub fn only(&mut self, value: impl Display) {
        self.sample(&[], value);
    }

    /// Adds the samples that `add` gives for each route.
    pub fn each_route(&mut self, add: impl Fn(&mut RouteSamples<'_>, &Route) + Send + 'static) {
        let name = self.name;
        self.parts.push(pieces::text(std::mem::take(&mut self.text)));
        self.parts.push(pieces::each_route(&self.proxy, move |text, route| {
            add(&mut RouteSamples { text, name, route: sanitize_label_value(&route.config.name) }, route);
        }));
    }

    pub fn per_route<V: Display>(&mut self, value: impl Fn(&Route) -> V + Send + 'static) {
        self.each_route(move |samples, route| samples.add(value(route)));
    }

    /// Adds a sample for each route and each of its `counts`. `label` takes the value at the same index in `values`.
    pub fn per_route_by<const N: usize>(&mut self, label: &'static str, values: [&'static str; N], counts: CountsOf) {
        self.each_route(move |samples, route| {
            samples.add_by(label, values.into_iter().zip(counts(&route.live.counters).iter().map(Count::get)));
        });
    }

    pub fn into_response(mut self) -> Response {
        self.parts.push(pieces::text(self.text));
        pieces::response("text/plain; version=0.0.4; charset=utf-8", self.parts)
    }
}

type CountsOf = fn(&Counters) -> &[Count];

/// One route's samples of one metric. Each gets the label `route`. The other labels' values must need no escaping.
pub struct RouteSamples<'a> {
    text: &'a mut String,
    name: &'static str,
    route: String,
}

impl RouteSamples<'_> {
    pub fn add(&mut self, value: impl Display) {
        self.add_with(&[], value);
    }

    pub fn add_with(&mut self, labels: &[(&str, &str)], value: impl Display) {
        self.write("", labels, value);
    }

    /// Adds a sample for each value of one label.
    pub fn add_by(&mut self, label: &str, samples: impl IntoIterator<Item = (impl AsRef<str>, impl Display)>) {
        for (label_value, value) in samples {
            self.add_with(&[(label, label_value.as_ref())], value);
        }
    }

    /// Adds a sample whose name has a suffix, as those of a histogram do.
    pub fn write(&mut self, suffix: &str, labels: &[(&str, &str)], value: impl Display) {
        let labels = std::iter::once(("route", &*self.route)).chain(labels.iter().copied());
        write_line(self.text, [self.name, suffix], labels, value);
    }
}

/// The exporter's own function for this needs a set of labels, which takes several allocations for each route and metric.
fn write_line<'a>(
    text: &mut String,
    name: [&str; 2],
    labels: impl Iterator<Item = (&'a str, &'a str)>,
    value: impl Display,
) {
    text.extend(name);
    let mut before_label = "{";
    for (name, value) in labels {
        text.extend([before_label, name, "=\"", value, "\""]);
        before_label = ",";
    }
    text.push_str(if before_label == "," { "} " } else { " " });
    let _ = writeln!(text, "{value}");
}
