"""Tests the alert rules and the dashboard on a real Prometheus that scrapes two sidecars through an outage."""

import json
import math
import re
import textwrap
from http.client import HTTPConnection

import pytest
from harness.certificates import make_certificate
from harness.process import run
from support import ROOT, Prometheus, code_block, http, page

pytestmark = pytest.mark.monitoring

ALERTS = ROOT / "deploy/prometheus/alerts.yaml"
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
# Grafana would fill in these values, with "All" chosen.
VARIABLES = {
    "job": "breakerd",
    "route": ".*",
    "instance": ".*",
    "__interval": "15s",
    "__rate_interval": "1m",
    "__range": "30m",
}


def filled_in(query):
    return re.sub(r"\$(\w+)", lambda variable: VARIABLES[variable[1]], query)


def queries(title):
    return [filled_in(target["expr"]) for panel in PANELS if panel["title"] == title for target in panel["targets"]]


class AlertingPrometheus(Prometheus):
    """This Prometheus scrapes the sidecars and evaluates the alert rules every second."""

    def __init__(self, sandbox, sidecars):
        targets = [sidecar.admin_url.removeprefix("http://") for sidecar in sidecars]
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(ALERTS)],
            "scrape_configs": [{"job_name": "breakerd", "static_configs": [{"targets": targets}]}],
        }
        super().__init__(sandbox, sandbox.write("prometheus.yaml", json.dumps(config)))
        self.process.wait_for(lambda: self.values("sum(up)") == [len(sidecars)], "the first scrapes")

    def values(self, query):
        values = [float(series["value"][1]) for series in self.get("query", query=query)["result"]]
        return [value for value in values if not math.isnan(value)]

    def alerts(self):
        """Returns the alerts that are pending or firing, each with the number in its summary."""
        return {
            (alert["labels"]["alertname"], alert["labels"].get("route")): float(alert["value"])
            for alert in self.get("alerts")["alerts"]
            if alert["labels"]["alertname"] != "BreakerdMissing"  # This alert is pending until the first scrape.
        }


@pytest.fixture
def ca_file(tmp_path):
    return make_certificate(tmp_path / "ca.pem", days=90).file


@pytest.fixture
def sidecars(start_sidecar, simulator, ca_file, sandbox):
    config = f"""
        upstreams.gateway.url = "{simulator.url}"
        upstreams.bank = {{ url = "https://{sandbox.reserve_port().address}", ca_file = "{ca_file}" }}
        defaults.breaker.cooldown = "10m"
        routes.charge = {{ upstream = "gateway", path = "/v1/charges" }}
        routes.refund = {{ upstream = "gateway", path = "/v1/refunds", breaker.mode = "shadow" }}
        routes.gateway.upstream = "gateway"
        routes.bank = {{ upstream = "bank", path = "/bank", reconcile.url = "http://{sandbox.reserve_port().address}" }}
        routes.capture = {{ upstream = "gateway", path = "/v1/charges/{{id}}/capture", max_in_flight = 1 }}
    """
    return [start_sidecar(config) for _ in range(2)]


@pytest.fixture
def prometheus(sandbox, sidecars):
    return AlertingPrometheus(sandbox, sidecars)


def cause_outage(simulator, sidecars):
    simulator.set_faults(resets=1)
    for sidecar in sidecars:
        http("GET", f"{sidecar.url}/v1/charges/ch_1")  # This call is a read, so it is retried.
        for path in ["charges", "refunds"] * 10:
            http("POST", f"{sidecar.url}/v1/{path}", data={"amount": 100})


def test_promtool_passes_the_metrics(simulator, sidecars):
    cause_outage(simulator, sidecars)
    metrics = sidecars[0].metrics()
    assert 'breakerd_circuit_state{route="charge",state="open"} 1' in metrics
    run("promtool", "check", "metrics", input=metrics)


def test_every_dashboard_query_returns_data_in_an_outage(simulator, sidecars, prometheus):
    cause_outage(simulator, sidecars)

    for panel in PANELS:
        for target in panel["targets"]:
            query = filled_in(target["expr"])
            if query.startswith("max by (instance) (breakerd_fleet_connected"):
                continue  # The fleet's test runs this query.
            prometheus.process.wait_for(lambda query=query: prometheus.values(query), f"data for {query}")

    headlines = {panel["title"]: filled_in(panel["targets"][0]["expr"]) for panel in PANELS if panel["type"] == "stat"}
    expected = {"Sidecars up": [2], "Sidecars down": [0], "Routes not closed": [1], "Routes held": [0]}
    expected["Writes to reconcile"] = [len(sidecars[0].doubts())]
    prometheus.process.wait_for(
        lambda: {title: prometheus.values(headlines[title]) for title in expected} == expected, expected
    )

    [trouble] = queries("Trouble")
    series = [found["metric"] for found in prometheus.get("query", query=trouble)["result"]]
    assert {"route": "charge", "trouble": "failing"} in series
    outages = queries("What outages cost in the chosen time")[0]
    prometheus.process.wait_for(lambda: sorted(prometheus.values(outages)) == [0, 0, 0, 1, 1], "two routes' outages")

    choices = {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled_in(variable["query"])).groups()
        choices[variable["name"]] = len(prometheus.get(f"label/{label}/values", **{"match[]": series}))
    assert choices == {"job": 1, "route": 5, "instance": 2}


def test_real_incidents_raise_one_alert_each(binary, simulator, sidecars, prometheus):
    assert prometheus.alerts() == {}

    def wait_for_alerts(expected):
        prometheus.process.wait_for(lambda: prometheus.alerts() == expected, expected)

    cause_outage(simulator, sidecars)
    run(binary, "force-open", "gateway", "--admin-url", sidecars[0].admin_url)
    for sidecar in sidecars:
        (sidecar.process.folder / "proxy.toml").write_text("not a configuration")
    wait_for_alerts(
        {
            ("BreakerdCircuitNotClosed", "charge"): 2,
            ("BreakerdShadowCircuitNotClosed", "refund"): 2,
            ("BreakerdWritesUnknown", "charge"): 2
            * sidecars[0].metric("breakerd_unheard_writes_total", route="charge"),
            ("BreakerdWritesUnknown", "refund"): 20,
            ("BreakerdWritesInDoubt", "charge"): sidecars[0].metric("breakerd_unheard_writes_total", route="charge"),
            ("BreakerdWritesInDoubt", "refund"): 10,
            ("BreakerdHoldForgotten", "gateway"): 1,
            ("BreakerdReloadFailed", None): 2,
        }
    )

    sidecars[1].process.child.kill()
    prometheus.process.wait_for(lambda: prometheus.alerts().get(("BreakerdDown", None)) == 1, "BreakerdDown")


def test_a_call_past_a_limit_raises_the_overload_alert(simulator, sidecars, prometheus, sandbox):
    simulator.set_faults(hang=1)
    sidecar, path = sidecars[0], "/v1/charges/ch_1/capture"
    hung = sandbox.own(HTTPConnection(sidecar.address))
    sandbox.callback(sidecar.process.child.kill)  # A graceful stop would wait for the hung call.
    hung.request("POST", path)
    sidecar.process.wait_for(lambda: sidecar.metric("breakerd_calls_in_flight") == 1, "the first call")

    assert http("POST", sidecar.url + path).headers["Breakerd-Error"] == "overloaded"
    prometheus.process.wait_for(lambda: prometheus.alerts() == {("BreakerdOverloaded", "capture"): 1}, "the alert")


def test_a_call_past_a_rate_limit_raises_its_alert(simulator, start_sidecar, sandbox):
    sidecar = start_sidecar(f'upstreams.gateway = {{ url = "{simulator.url}", rate_limit = "1/min" }}')
    prometheus = AlertingPrometheus(sandbox, [sidecar])
    errors = [http("GET", f"{sidecar.url}/v1/charges/ch_1").headers.get("Breakerd-Error") for _ in range(2)]
    assert errors == [None, "rate_limited"]
    prometheus.process.wait_for(lambda: prometheus.alerts() == {("BreakerdRateLimited", "gateway"): 1}, "the alert")


def test_a_certificate_near_its_end_warns_then_pages_until_it_is_renewed(ca_file, prometheus):
    for days, expected in [
        (10, {"BreakerdCertificateExpiresSoon"}),
        (1, {"BreakerdCertificateExpiresNow"}),
        (90, set()),
    ]:
        make_certificate(ca_file, days=days)
        prometheus.process.wait_for(lambda names=expected: {name for name, _ in prometheus.alerts()} == names, expected)


def test_a_fleets_doubts_are_counted_once_and_losing_its_valkey_is_one_alert(simulator, valkey, start_sidecar, sandbox):
    replicas = [
        start_sidecar(f'fleet.url = "{valkey.url}"\nupstreams.gateway.url = "{simulator.url}"') for _ in range(2)
    ]
    prometheus = AlertingPrometheus(sandbox, replicas)
    simulator.set_faults(errors=1)
    for replica in replicas:
        http("POST", f"{replica.url}/v1/charges", data={"amount": 100})
    prometheus.process.wait_for(lambda: prometheus.values("breakerd_writes_in_doubt") == [2, 2], "both doubts")
    prometheus.process.wait_for(lambda: prometheus.values(queries("Replicas")[-1]) == [1, 1], "both in touch")

    valkey.process.child.kill()
    expected = {("BreakerdWritesInDoubt", "gateway"): 2, ("BreakerdFleetDisconnected", None): 2}
    prometheus.process.wait_for(lambda: prometheus.alerts() == expected, expected)


def test_a_route_that_refuses_repeats_pages_when_its_valkey_is_away(simulator, valkey, start_sidecar, sandbox):
    sidecar = start_sidecar(f"""
        fleet.url = "{valkey.url}"
        upstreams.gateway.url = "{simulator.url}"
        routes.charge = {{ path = "/v1/charges", repeats = "refuse" }}
        routes.refund = {{ path = "/v1/refunds" }}
    """)
    sidecar.wait_for_fleet()
    prometheus = AlertingPrometheus(sandbox, [sidecar])
    assert prometheus.alerts() == {}

    valkey.process.child.kill()
    expected = {("BreakerdRouteStopped", "charge"): 1, ("BreakerdFleetDisconnected", None): 1}
    prometheus.process.wait_for(lambda: prometheus.alerts() == expected, expected)


def test_the_documented_scrape_rules_mark_jobs_and_drop_pods_that_have_ended(sidecars, sandbox):
    def pod(address, kind, phase):
        labels = {"__meta_kubernetes_pod_controller_kind": kind, "__meta_kubernetes_pod_phase": phase}
        return {"targets": [address], "labels": labels}

    first, second = (sidecar.admin_url.removeprefix("http://") for sidecar in sidecars)
    ended = sandbox.reserve_port().address
    pods = [pod(first, "ReplicaSet", "Running"), pod(second, "Job", "Running"), pod(ended, "Job", "Succeeded")]
    rules = textwrap.indent(code_block("kubernetes.md", "Alerts and the dashboard", "yaml"), "  ")
    config = f"scrape_configs:\n- job_name: breakerd\n  static_configs: {json.dumps(pods)}\n{rules}"
    prometheus = Prometheus(sandbox, sandbox.write("prometheus.yaml", config))

    targets = prometheus.process.wait_for(lambda: prometheus.get("targets")["activeTargets"], "its targets")
    controllers = {target["labels"]["instance"]: target["labels"]["pod_controller"] for target in targets}
    assert controllers == {first: "ReplicaSet", second: "Job"}


def test_every_metric_in_the_rules_exists(sidecars, start_sidecar, simulator, valkey):
    in_fleet = start_sidecar(f'fleet.url = "{valkey.url}"\nupstreams.gateway.url = "{simulator.url}"')
    in_fleet.wait_for_fleet()
    metrics = "".join(sidecar.metrics() for sidecar in (sidecars[0], in_fleet))
    served = set(re.findall(r"^breakerd_\w+", metrics, re.MULTILINE))
    assert set(re.findall(r"\bbreakerd_\w+", ALERTS.read_text())) - served == set()


def test_every_panel_takes_its_data_source_from_the_variable():
    assert DASHBOARD["templating"]["list"][0].items() >= {"name": "datasource", "type": "datasource"}.items()
    assert {panel["datasource"]["uid"] for panel in PANELS} == {"${datasource}"}


def test_every_alert_links_to_its_own_runbook_entry():
    alerts = re.findall(r"- alert: (\w+)", ALERTS.read_text())
    assert re.findall(r"runbook: docs/runbook.md#(\w+)", ALERTS.read_text()) == [alert.lower() for alert in alerts]
    assert re.findall(r"^## (Breakerd\w+)$", page("runbook.md"), re.MULTILINE) == alerts
