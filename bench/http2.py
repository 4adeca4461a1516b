"""Measures CPU per call over HTTP/2 and gRPC, beside HAProxy and Envoy.

64 streams on one connection carry speed's calls, each with a fresh key, to a gateway that speaks HTTP/2 over TLS.
A gRPC call is unary, with one message each way and a trailer. Needs two CPUs, nginx, HAProxy, h2load and openssl.
"""

import argparse
from functools import partial

from rig import PROXY_CPU
from rig.compare import Bound, Row, report
from rig.load import Figures, flood_http2
from rig.options import Options, add_peers, add_rows, add_timing
from rig.report import preamble
from rig.rounds import interleave
from rig.targets import KEY_IN_QUERY, proxy
from rig.upstream import FastGateway, fast_gateway

LOADS = {"http2": "HTTP/2", "grpc": "gRPC"}
WARM_UP_CALLS = 2000
# h2load is given a number of calls, so this many stand for a second.
CALLS_A_SECOND = 20_000
CPU = [Row(f"CPU per call, {title}", load, "cpu_us", "µs") for load, title in LOADS.items()]
ROWS = [
    *CPU,
    Row("calls a second, gRPC", "grpc", "per_second", ""),
    Row("peak memory, gRPC", "grpc", "peak_mib", "MiB"),
]
BOUNDS = [*(Bound(row, ("Envoy",), 0.5) for row in CPU), *(Bound(row, ("HAProxy",)) for row in CPU)]


def trial(load: str, target: str, upstream: FastGateway, calls: int) -> Figures:
    with proxy(target, upstream.http2, KEY_IN_QUERY, cpu=PROXY_CPU) as server:
        flood_http2(server, WARM_UP_CALLS, load == "grpc")
        return flood_http2(server, calls, load == "grpc")


def add_options(parser: argparse.ArgumentParser) -> None:
    add_peers(parser, "haproxy", "envoy", choices=("haproxy", "envoy"))
    add_rows(parser, LOADS)
    add_timing(parser, full=(9, 2), quick=(5, 1))


def run(options: Options) -> bool:
    titles, (rounds, seconds) = options.titles(), options.rounds_and_seconds()
    with fast_gateway() as upstream:
        trials = {
            (load, title): partial(trial, load, target, upstream, seconds * CALLS_A_SECOND)
            for load in options.rows
            for target, title in titles.items()
        }
        results = interleave(trials, rounds)
    preamble(f"{rounds} rounds of {seconds * CALLS_A_SECOND:,} calls")
    return report(ROWS, BOUNDS, results, list(options.binaries.values()))
