#!/usr/bin/env python3
"""CPU per call, latency and memory of breakerd beside its peers. Needs two CPUs, nginx, HAProxy, wrk and openssl.

A call is a 300-byte POST with a fresh idempotency key and a 600-byte answer. Each proxy has one worker and one CPU to
itself. The load and the gateway share the other CPU and can limit the throughput, so compare CPU per call.
Each round starts every proxy anew and warms it up. Exits 1 if a median misses "must reach".
"""

import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rig import PROXY_CPU
from rig.gateway import Gateway, gateway
from rig.load import Figures, flood, paced, warm_flood, warm_up
from rig.peers import PEERS
from rig.refusal import nginx_refusing, open_circuit
from rig.report import machine, spread, table
from rig.rounds import column, interleave, ratios
from rig.targets import parse, parser_for, positive, proxy

FIXED_RATE = 1000
BASELINES = ("nginx", "haproxy")
Results = dict[tuple[str, str], list[Figures]]


def over_https(target: str, upstream: Gateway, seconds: int) -> Figures:
    with proxy(target, upstream.https, cpu=PROXY_CPU) as server:
        return warm_flood(server, seconds)


def over_http(target: str, upstream: Gateway, seconds: int) -> Figures:
    with proxy(target, upstream.http, cpu=PROXY_CPU) as server:
        return warm_flood(server, seconds)


def at_fixed_rate(target: str, upstream: Gateway, seconds: int) -> Figures:
    with proxy(target, upstream.https, cpu=PROXY_CPU) as server:
        # The warm-up fills the pool, so that two calls that happen to overlap don't wait for a handshake.
        warm_up(server, connections=16)
        return paced(server, seconds, FIXED_RATE)


def refusing(target: str, upstream: Gateway, seconds: int) -> Figures:
    is_peer = target in PEERS
    with nginx_refusing(PROXY_CPU) if is_peer else open_circuit(target, upstream.https, cpu=PROXY_CPU) as server:
        warm_up(server)
        figures = flood(server, seconds, refused=True)
        if not is_peer:
            counted = server.metric("errors_total", 'code="circuit_open"')
            if counted < figures["calls"] or server.metric("errors_total", 'code="(?!circuit_open")'):
                raise SystemExit(f"{target}: some refusals were not circuit_open")
        return figures


LOADS: dict[str, Callable[[str, Gateway, int], Figures]] = {
    "https": over_https,
    "http": over_http,
    "paced": at_fixed_rate,
    "refusal": refusing,
}


@dataclass
class Row:
    title: str
    load: str
    figure: str
    unit: str
    # The most that it must be, and the aim: ratios, but for memory, which is in its unit.
    bounds: tuple[float, float] | None = None


ROWS = [
    Row("CPU per call, HTTPS upstream", "https", "cpu_us", "µs", (0.9, 0.7)),
    Row("CPU per call, HTTP upstream", "http", "cpu_us", "µs", (1.1, 0.9)),
    Row("p99 at 64 connections, HTTPS", "https", "p99_us", "µs", (1.1, 0.9)),
    Row("p99 at 64 connections, HTTP", "http", "p99_us", "µs", (1.1, 0.9)),
    Row("p99 at 1,000 calls a second, HTTPS", "paced", "p99_us", "µs", (1.1, 0.9)),
    Row("CPU per refusal (nginx: a fixed 503)", "refusal", "cpu_us", "µs", (1.25, 1)),
    Row("peak memory at 64 connections, HTTPS", "https", "peak_mib", "MiB", (15, 8)),
    Row("calls a second at 64 connections, HTTPS", "https", "per_second", ""),
    Row("median latency at 1,000 calls a second, HTTPS", "paced", "p50_us", "µs"),
    Row("CPU per call at 1,000 calls a second, HTTPS", "paced", "cpu_us", "µs"),
]


def measured(row: Row, results: Results) -> dict[str, list[float]]:
    return {target: column(rounds, row.figure) for (load, target), rounds in results.items() if load == row.load}


def print_figures(results: Results, titles: dict[str, str]) -> None:
    lines = [
        [row.title, *(spread(values[target], row.unit) if target in values else "" for target in titles)]
        for row in ROWS
        if (values := measured(row, results))
    ]
    table(["", *titles.values()], lines)


def print_verdicts(results: Results, titles: dict[str, str]) -> bool:
    """Returns whether every "must reach" holds."""
    binaries = [target for target in titles if target not in PEERS]
    lines, holds = [], True
    for row in ROWS:
        values = measured(row, results)
        baselines = [values[peer] for peer in BASELINES if peer in values]
        is_ratio = row.figure != "peak_mib"
        if not row.bounds or not (baselines if is_ratio else values):
            continue
        (must, aim), unit = row.bounds, "x" if is_ratio else row.unit
        cells = []
        for target in binaries:
            judged = ratios(values[target], *baselines) if is_ratio else values[target]
            median = statistics.median(judged)
            holds &= median <= must
            verdict = "aim met" if median <= aim else "met" if median <= must else "**missed**"
            cells.append(f"{spread(judged, unit)}, {verdict}")
        lines.append([row.title, *cells, f"{must} {unit}", f"{aim} {unit}"])
    if lines:
        rivals = " and ".join(titles[peer] for peer in BASELINES if peer in titles)
        table(
            [
                f"against the better of {rivals}" if rivals else "",
                *map(titles.__getitem__, binaries),
                "must reach",
                "aim",
            ],
            lines,
        )
    return holds


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rows", nargs="+", choices=LOADS, default=list(LOADS), help="the loads to run (default: all)")
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--seconds", type=positive, default=3, help="of each measurement (default 3)")
    options, titles = parse(parser)
    with gateway() as upstream:
        trials = {
            (load, target): partial(LOADS[load], target, upstream, options.seconds)
            for load in options.rows
            for target in titles
            if load != "refusal" or target == "nginx" or target not in PEERS
        }
        results = interleave(trials, options.rounds)
    print(f"Median (least-most) of {options.rounds} rounds of {options.seconds} s, on {machine()}.\n")
    print_figures(results, titles)
    sys.exit(0 if print_verdicts(results, titles) else 1)


if __name__ == "__main__":
    main()
