#!/usr/bin/env python3
"""How the cost of a call grows with routes, connections, bodies, logging, handshakes and workers.

Also the admin port's latency under full load, and what a proxy uses with no traffic. The set-up and the needs are
speed.py's: unless a row says otherwise, 64 connections send small keyed calls to an HTTPS gateway.
Exits 1 if 1,000 routes cost over 10% more than one, or if breakerd's TLS sessions don't resume.
"""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from rig import PROXY_CPU
from rig.call import CHARGE, Call
from rig.gateway import Gateway, gateway
from rig.load import Figures, flood, percentiles, undisturbed, warm_flood, warm_up
from rig.peers import PEERS
from rig.process import get
from rig.report import machine, number, spread, table
from rig.rounds import column, interleave, ratios
from rig.targets import DEFAULTS, Settings, parse, parser_for, positive, proxy

Trial = Callable[[str, Gateway, int], Figures]
MOST_FOR_ROUTES = 1.1
LEAST_RESUMED_PERCENT = 90
IDLE_SECONDS = 10
ADMIN_PATHS = ("/healthz", "/internal/circuit-breaker", "/metrics")
UNITS = {"cpu_us": "µs", "p99_us": "µs", "peak_mib": "MiB", "per_second": "", "resumed": "%", "dropped": "%"}
NAMES = {
    "cpu_us": "CPU per call",
    "p99_us": "p99",
    "peak_mib": "peak memory",
    "per_second": "calls a second",
    "resumed": "sessions resumed",
    "dropped": "lines dropped",
}


def flooding(settings: Settings = DEFAULTS, connections: int = 64, cpu: int | None = PROXY_CPU, size: int = 0) -> Trial:
    def trial(target: str, upstream: Gateway, seconds: int) -> Figures:
        call = Call(upstream.path_answering(size), size) if size else CHARGE
        with proxy(target, upstream.https, settings, cpu=cpu) as server:
            return warm_flood(server, seconds, connections, call)

    return trial


def crowded(connections: int, target: str, upstream: Gateway, seconds: int) -> Figures:
    """Over HTTP: thousands of handshakes at once would measure the gateway, which has part of one CPU."""
    settings = Settings("max_connections = 4096", "max_in_flight = 4096")
    with proxy(target, replace(upstream.http, room=2200), settings, cpu=PROXY_CPU) as server:
        return warm_flood(server, seconds, connections)


def with_routes(count: int) -> Trial:
    """The other routes share the called one's first segment and outrank it, so none is ruled out for free."""
    paths = [f"/v1/things{n}/{{id}}" for n in range(count - 1)] + [CHARGE.path]
    return flooding(Settings(tables="".join(f'[routes.r{n}]\npath = "{path}"\n' for n, path in enumerate(paths))))


def logging(target: str, upstream: Gateway, seconds: int) -> Figures:
    with proxy(target, upstream.https, Settings(top='access_log = "access.log"'), cpu=PROXY_CPU) as server:
        figures = warm_flood(server, seconds)
        if not (server.folder / "access.log").stat().st_size:
            raise SystemExit(f"{target} wrote no access log")
        return figures | {"dropped": 100 * server.metric("log_lines_dropped_total") / server.metric("calls_total")}


def reconnecting(target: str, upstream: Gateway, seconds: int) -> Figures:
    with proxy(target, upstream.closing, cpu=PROXY_CPU) as server:
        warm_up(server, connections=8)
        upstream.take_resumed_share()
        return flood(server, seconds, connections=8) | {"resumed": 100 * upstream.take_resumed_share()}


@dataclass
class Comparison:
    title: str
    before: Trial
    after: Trial
    figures: tuple[str, ...]
    with_peers: bool = False


USUAL = flooding()
COMPARISONS = {
    "routes": Comparison("1 to 1,000 routes", with_routes(1), with_routes(1000), ("cpu_us", "peak_mib")),
    "connections": Comparison(
        "64 to 2,000 connections, HTTP gateway",
        partial(crowded, 64),
        partial(crowded, 2000),
        ("cpu_us", "peak_mib"),
        with_peers=True,
    ),
    # One connection, because breakerd's default max_buffered refuses more such uploads at once.
    "bodies": Comparison(
        "1 KiB to 10 MiB each way, one connection",
        flooding(connections=1, size=1 << 10),
        flooding(connections=1, size=10 << 20),
        ("cpu_us", "peak_mib"),
        with_peers=True,
    ),
    "log": Comparison("access log off to on (a file)", USUAL, logging, ("cpu_us", "p99_us", "dropped")),
    "handshakes": Comparison(
        "pooled to a new TLS connection for each call, 8 callers",
        flooding(connections=8),
        reconnecting,
        ("cpu_us", "resumed"),
        with_peers=True,
    ),
    "workers": Comparison(
        "1 to 2 workers, sharing every CPU with the load",
        flooding(cpu=None),
        flooding(Settings("workers = 2"), cpu=None),
        ("cpu_us", "per_second", "p99_us"),
    ),
}


def cells(before: list[Figures], after: list[Figures], figure: str) -> list[str]:
    values = column(after, figure)
    if figure not in before[0]:
        return ["", spread(values, UNITS[figure]), ""]
    base = column(before, figure)
    return [spread(base, UNITS[figure]), spread(values, UNITS[figure]), spread(ratios(values, base), "x")]


def misses(name: str, before: list[Figures], after: list[Figures], figure: str) -> bool:
    if (name, figure) == ("routes", "cpu_us"):
        return statistics.median(ratios(column(after, figure), column(before, figure))) > MOST_FOR_ROUTES
    return figure == "resumed" and statistics.median(column(after, figure)) < LEAST_RESUMED_PERCENT


def compare(names: list[str], titles: dict[str, str], upstream: Gateway, rounds: int, seconds: int) -> bool:
    """Returns whether the bounds hold."""
    pairs = [
        (name, target) for name in names for target in titles if COMPARISONS[name].with_peers or target not in PEERS
    ]
    trials = {
        (trial, target): partial(trial, target, upstream, seconds)
        for name, target in pairs
        for trial in (COMPARISONS[name].before, COMPARISONS[name].after)
    }
    results, lines, holds = interleave(trials, rounds), [], True
    for name, target in pairs:
        comparison = COMPARISONS[name]
        before, after = results[comparison.before, target], results[comparison.after, target]
        for figure in comparison.figures:
            missed = target not in PEERS and misses(name, before, after, figure)
            holds &= not missed
            label = NAMES[figure] + ", **missed**" * missed
            lines.append([comparison.title, titles[target], label, *cells(before, after, figure)])
    table(["change", "proxy", "figure", "before", "after", "ratio"], lines)
    return holds


def admin_under_load(target: str, upstream: Gateway, seconds: int) -> Figures:
    """Each request has a connection of its own, as a health check's does."""
    latencies: dict[str, list[float]] = {path: [] for path in ADMIN_PATHS}
    with proxy(target, upstream.https, cpu=PROXY_CPU) as server, ThreadPoolExecutor() as pool, undisturbed():
        warm_up(server)
        load = pool.submit(flood, server, seconds)
        while not load.done() or len(latencies["/metrics"]) < 2:
            for path in ADMIN_PATHS:
                time.sleep(0.002)
                began = time.perf_counter()
                if (status := get(server.admin_port, path)[0]) != 200:
                    raise SystemExit(f"{target} answered {path} with {status}")
                latencies[path].append((time.perf_counter() - began) * 1e6)
        figures = {f"{path} {name}": us for path in ADMIN_PATHS for name, us in percentiles(latencies[path]).items()}
        return figures | {f"a relayed call {name}": value for name, value in load.result().items()}


def admin(titles: dict[str, str], upstream: Gateway, rounds: int, seconds: int) -> None:
    trials = {target: partial(admin_under_load, target, upstream, seconds) for target in titles if target not in PEERS}
    lines = [
        [what, titles[target], *(spread(column(results, f"{what} {name}"), "µs") for name in ("p50_us", "p99_us"))]
        for target, results in interleave(trials, rounds).items()
        for what in (*ADMIN_PATHS, "a relayed call")
    ]
    table(["under full load", "proxy", "median", "p99"], lines)


def idle(titles: dict[str, str], upstream: Gateway) -> None:
    """After some traffic, so that there is a pool to look after."""
    with contextlib.ExitStack() as stack:
        servers = {target: stack.enter_context(proxy(target, upstream.https, cpu=PROXY_CPU)) for target in titles}
        for server in servers.values():
            warm_up(server)
        time.sleep(2)
        before = {target: (server.cpu_seconds(), server.wake_ups()) for target, server in servers.items()}
        time.sleep(IDLE_SECONDS)
        lines = []
        for target, server in servers.items():
            cpu, woken = before[target]
            wake_ups = sum(count - woken.get(thread, 0) for thread, count in server.wake_ups().items())
            lines.append([titles[target], f"{number((server.cpu_seconds() - cpu) * 1000)} ms", str(wake_ups)])
    table([f"{IDLE_SECONDS} s with no traffic", "CPU time", "wake-ups"], lines)


def main() -> None:
    parser, rows = parser_for(__doc__), [*COMPARISONS, "admin", "idle"]
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows, help="default: all")
    parser.add_argument("--rounds", type=positive, default=3, help="default: %(default)s")
    parser.add_argument("--seconds", type=positive, default=2, help="of each measurement (default 2)")
    options, titles = parse(parser)
    print(f"Median (least-most) of {options.rounds} rounds of {options.seconds} s, on {machine()}.\n", flush=True)
    with gateway() as upstream:
        names = [name for name in COMPARISONS if name in options.rows]
        holds = not names or compare(names, titles, upstream, options.rounds, options.seconds)
        if "admin" in options.rows:
            admin(titles, upstream, options.rounds, options.seconds)
        if "idle" in options.rows:
            idle(titles, upstream)
    sys.exit(0 if holds else 1)


if __name__ == "__main__":
    main()
