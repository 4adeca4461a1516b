"""Measures CPU per call, latency and memory over HTTP/1.1, beside nginx and HAProxy.

A call is a 300-byte POST with a fresh idempotency key and a 600-byte answer. Each proxy has one worker and one CPU to
itself. The load and the gateway share the other CPU and can limit the throughput, so compare CPU per call.
Each round starts every proxy anew and warms it up. A build labelled `tuned` has the tighter bounds, and one labelled
`before` has none: the others are compared with it. Needs two CPUs, nginx, HAProxy, wrk and openssl.
"""

import argparse
import re
from collections.abc import Callable
from functools import partial

from harness.sidecar import Sidecar
from rig import PROXY_CPU
from rig.compare import Bound, Row, report
from rig.load import Figures, at_rate, flood, flooded, warm_flood, warm_up
from rig.options import Options, add_peers, add_rows, add_timing
from rig.peers import PEERS
from rig.refusal import nginx_refusing, open_circuit
from rig.report import preamble
from rig.rounds import interleave
from rig.targets import DEFAULTS, proxy
from rig.upstream import FastGateway, fast_gateway

FIXED_RATE = 1000


def over_http(target: str, upstream: FastGateway, seconds: int) -> Figures:
    with proxy(target, upstream.http, cpu=PROXY_CPU) as server:
        return warm_flood(server, seconds)


def refusing(target: str, upstream: FastGateway, seconds: int) -> Figures:
    is_peer = target in PEERS
    with nginx_refusing(PROXY_CPU) if is_peer else open_circuit(target, upstream.https, cpu=PROXY_CPU) as server:
        warm_up(server)
        figures = flood(server, seconds, refused=True)
        if isinstance(server, Sidecar):
            others = re.search(r'(?m)^breakerd_errors_total\S*code="(?!circuit_open")\S* [1-9]', server.metrics())
            counted = server.metric("breakerd_errors_total", code="circuit_open")
            if counted < figures["calls"] or others:
                raise SystemExit(f"{target}: some refusals were not circuit_open")
        return figures


LOADS: dict[str, Callable[[str, FastGateway, int], Figures]] = {
    "https": partial(flooded, DEFAULTS),
    "http": over_http,
    "paced": partial(at_rate, FIXED_RATE, DEFAULTS),
    "refusal": refusing,
}

ROWS = [
    HTTPS := Row("CPU per call, HTTPS upstream", "https", "cpu_us", "µs"),
    HTTP := Row("CPU per call, HTTP upstream", "http", "cpu_us", "µs"),
    MEMORY := Row("peak memory at 64 connections, HTTPS", "https", "peak_mib", "MiB"),
    Row("calls a second at 64 connections, HTTPS", "https", "per_second", ""),
    Row("p99 at 64 connections, HTTPS", "https", "p99_us", "µs"),
    Row("median latency at 1,000 calls a second, HTTPS", "paced", "p50_us", "µs"),
    Row("p99 at 1,000 calls a second, HTTPS", "paced", "p99_us", "µs"),
    Row("CPU per call at 1,000 calls a second, HTTPS", "paced", "cpu_us", "µs"),
    Row("CPU per refusal (nginx: a fixed 503)", "refusal", "cpu_us", "µs"),
]
RIVALS = ("nginx", "HAProxy")
BOUNDS = [
    Bound(HTTPS, RIVALS, 1, 0.8, tuned=True),
    Bound(HTTPS, RIVALS, 1.15, 1, tuned=False),
    Bound(HTTP, RIVALS, 1.15, 0.95, tuned=True),
    Bound(HTTP, RIVALS, tuned=False),
    Bound(MEMORY, (), 18, 12),
    Bound(HTTPS, ("before",)),
    Bound(HTTP, ("before",)),
]


def add_options(parser: argparse.ArgumentParser) -> None:
    add_peers(parser, "nginx", "haproxy")
    add_rows(parser, LOADS)
    add_timing(parser, full=(9, 2), quick=(5, 1))


def run(options: Options) -> bool:
    titles, (rounds, seconds) = options.titles(), options.rounds_and_seconds()
    with fast_gateway() as upstream:
        trials = {
            (load, title): partial(LOADS[load], target, upstream, seconds)
            for load in options.rows
            for target, title in titles.items()
            if load != "refusal" or target == "nginx" or target not in PEERS
        }
        results = interleave(trials, rounds)
    preamble(f"{rounds} rounds of {seconds} s")
    return report(ROWS, BOUNDS, results, list(options.binaries.values()))
