"""Measures what each feature, and each kind of growth, adds to a keyed write.

The calls and the set-up are speed's, with an HTTPS gateway: 64 busy connections, unless a row gives a rate. Valkey and
the collector share the CPU of the load and the gateway. Needs what speed does, and valkey-server for `fleet`.
With several builds, a last table compares each with the first, in the same round.
"""

import argparse
import signal
import socket
import statistics
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from rig import LOAD_CPU, PROXY_CPU
from rig.call import CHARGE, connect, exchange, expect
from rig.load import Figures, at_rate, flood, flooded, paced, warm_flood, warm_up
from rig.options import Options, add_rows, add_timing
from rig.report import preamble, spread, table
from rig.rounds import column, interleave, ratios
from rig.targets import DEFAULTS, NO_FOLDER, Settings, fleet, sidecar
from rig.upstream import FastGateway, fast_gateway

RATE = 500
LEAST_RESUMED = 0.9
Trial = Callable[[str, FastGateway, int], Figures]
# A large body is given as the field that ends it, its content type and its text.
LargeBody = tuple[str, str, str]
LARGE_XML = f"<order>{'<a/>' * 255_000}<id>1</id></order>"
LARGE_BODIES = {
    "JSON": ('json = "/order/id"', "application/json", f'{{"order": {{"items": [{"1," * 510_000}1], "id": 1}}}}'),
    "XML": ('xml = "order/id"', "text/xml", LARGE_XML),
    "form": ('form = "id"', "application/x-www-form-urlencoded", f"{'a=1&' * 255_000}id=1"),
    "multipart": ('xml = "order/id"', "multipart/related; boundary=b", f"--b\r\n\r\n{LARGE_XML}\r\n--b--"),
}


def in_fleet(is_frozen: bool, binary: str, upstream: FastGateway, seconds: int) -> Figures:
    with fleet(LOAD_CPU) as (valkey, settings), sidecar(binary, upstream.https, settings, cpu=PROXY_CPU) as server:
        warm_up(server, connections=16)
        if is_frozen:
            valkey.process.child.send_signal(signal.SIGSTOP)
        paced(server, 1, RATE)
        figures = paced(server, seconds, RATE)
        if server.metric("breakerd_fleet_connected") == is_frozen:
            raise SystemExit(f"{binary}: the fleet was not in the state that is being measured")
        return figures


def exporting_to(port: int) -> Settings:
    return Settings(env={"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"})


def traced(binary: str, upstream: FastGateway, seconds: int) -> Figures:
    figures = flooded(exporting_to(upstream.http.upstream_port), binary, upstream, seconds)
    if not upstream.take_exports():
        raise SystemExit(f"{binary} exported no spans")
    return figures


def with_dead_collector(binary: str, upstream: FastGateway, seconds: int) -> Figures:
    """Measures with a collector that lets breakerd connect, and never reads or responds."""
    with socket.create_server(("127.0.0.1", 0)) as collector:
        return flooded(exporting_to(collector.getsockname()[1]), binary, upstream, seconds)


def logging(binary: str, upstream: FastGateway, seconds: int) -> Figures:
    with sidecar(binary, upstream.https, Settings(top='access_log = "access.log"'), cpu=PROXY_CPU) as server:
        figures = warm_flood(server, seconds)
        if (
            server.metric("breakerd_log_lines_dropped_total")
            or not (server.process.folder / "access.log").stat().st_size
        ):
            raise SystemExit(f"{binary} did not log every call")
        return figures


def with_routes(count: int) -> Trial:
    """Returns a trial with `count` routes.

    The other routes share the called route's first segment and outrank it, so breakerd can't rule any of them out for
    free.
    """
    paths = [f"/v1/things{n}/{{id}}" for n in range(count - 1)] + [CHARGE.path]
    tables = "".join(f'[routes.r{n}]\npath = "{path}"\n' for n, path in enumerate(paths))
    return partial(flooded, Settings(tables=tables))


def crowded(connections: int, binary: str, upstream: FastGateway, seconds: int) -> Figures:
    """Measures many connections over plain HTTP.

    Thousands of handshakes at once would measure the gateway instead, which has only part of one CPU.
    """
    settings = Settings("max_connections = 4096", "max_in_flight = 4096")
    with sidecar(binary, replace(upstream.http, timeout=30), settings, cpu=PROXY_CPU) as server:
        return warm_flood(server, seconds, connections)


def reconnecting(binary: str, upstream: FastGateway, seconds: int) -> Figures:
    with sidecar(binary, upstream.closing, cpu=PROXY_CPU) as server:
        warm_up(server, connections=8)
        upstream.take_resumed_share()
        figures = flood(server, seconds, connections=8)
        if upstream.take_resumed_share() < LEAST_RESUMED:
            raise SystemExit(f"{binary} does not resume its TLS sessions")
        return figures


def beside_large_bodies(
    body: LargeBody, reads_field: bool, binary: str, upstream: FastGateway, seconds: int
) -> Figures:
    """Measures small calls while another caller sends a 1 MiB body 20 times a second."""
    field, content_type, text = body
    head = f"POST /large HTTP/1.1\r\nHost: localhost\r\nContent-Type: {content_type}\r\nContent-Length: {len(text)}"
    request, has_ended = f"{head}\r\n\r\n{text}".encode(), threading.Event()
    settings = Settings(tables='[routes.large]\npath = "/large"\n' + f"reference = {{ {field} }}" * reads_field)

    def upload(port: int) -> None:
        with connect(port) as connection:
            while not has_ended.wait(0.05):
                expect(exchange(connection, request))

    with sidecar(binary, upstream.https, settings, cpu=PROXY_CPU) as server, ThreadPoolExecutor() as pool:
        warm_up(server, connections=16)
        uploading = pool.submit(upload, server.port)
        try:
            figures = paced(server, seconds, RATE)
        finally:
            has_ended.set()
        uploading.result()
        if "breakerd_unread_fields_total{" in server.metrics():
            raise SystemExit(f"{binary} did not find the field")
        return figures


@dataclass
class Row:
    title: str
    before: Trial
    after: Trial
    figure: str = "cpu_us"
    # The bound is a ratio for CPU time. For any other figure, it is the most that the feature may add.
    bound: float | None = None


def large_body_row(kind: str, body: LargeBody) -> Row:
    without, with_field = (partial(beside_large_bodies, body, reads_field) for reads_field in (False, True))
    # The parser's thread shares the proxy's one CPU, so a call can wait for a slice of the kernel's scheduler.
    return Row(f"a field in another call's 1 MiB of {kind}", without, with_field, "p99_us", 4000)


USUAL, STEADY = partial(flooded, DEFAULTS), partial(at_rate, RATE, DEFAULTS)
STEADY_NO_FOLDER, HEALTHY_FLEET = partial(at_rate, RATE, NO_FOLDER), partial(in_fleet, False)
REFUSING = Settings(defaults='repeats = "refuse"')
CLAIMS, STEADY_CLAIMS = partial(flooded, REFUSING), partial(at_rate, RATE, REFUSING)
FEW, MANY = partial(crowded, 64), partial(crowded, 2000)
FIGURES = {"cpu_us": "CPU per call", "p50_us": "median latency", "p99_us": "p99", "peak_mib": "peak memory"}
ROWS = {
    "journal": [
        Row("the journal's folder", partial(flooded, NO_FOLDER), USUAL, bound=1.1),
        Row(f"the journal's folder, {RATE} a second", STEADY_NO_FOLDER, STEADY),
        Row(f"the journal's folder, {RATE} a second", STEADY_NO_FOLDER, STEADY, "p50_us"),
    ],
    "sync": [
        *(Row(f"a synced claim, {RATE} a second", STEADY, STEADY_CLAIMS, figure) for figure in ("p50_us", "p99_us")),
        *(Row("a synced claim", USUAL, CLAIMS, figure) for figure in ("cpu_us", "p50_us")),
    ],
    "fleet": [
        Row(f"a healthy Valkey, {RATE} a second", STEADY, HEALTHY_FLEET),
        Row(f"a healthy Valkey, {RATE} a second", STEADY, HEALTHY_FLEET, "p50_us", 500),
        Row(f"a frozen Valkey after 1 s, {RATE} a second", STEADY, partial(in_fleet, True), "p99_us", 1000),
    ],
    "tracing": [
        Row("tracing every call", USUAL, traced),
        *(Row("a dead collector", USUAL, with_dead_collector, figure) for figure in ("cpu_us", "p99_us", "peak_mib")),
    ],
    "log": [Row("an access log in a file", USUAL, logging)],
    "fields": [large_body_row(kind, body) for kind, body in LARGE_BODIES.items()],
    "routes": [Row("1,000 routes in place of 1", with_routes(1), with_routes(1000), bound=1.1)],
    "connections": [Row("2,000 connections in place of 64, HTTP", FEW, MANY, one) for one in ("cpu_us", "peak_mib")],
    "handshakes": [Row("a resumed TLS handshake for each call", USUAL, reconnecting)],
}


def cells(row: Row, before: list[float], after: list[float]) -> list[str]:
    unit = "MiB" if row.figure == "peak_mib" else "µs"
    if row.figure == "cpu_us":
        change, change_unit = ratios(after, before), "x"
    else:
        change, change_unit = [more - less for less, more in zip(before, after, strict=True)], f"{unit} more"
    bound = f"{row.bound} {change_unit}" + ", **missed**" * (statistics.median(change) > row.bound) if row.bound else ""
    return [spread(before, unit), spread(after, unit), spread(change, change_unit), bound]


def compare_builds(rows: list[Row], results: dict[tuple[Trial, str], list[Figures]], labels: dict[str, str]) -> None:
    """Prints each build's figures as a multiple of the first build's in the same round."""
    first, *others = labels

    def ratio(trial: Trial, binary: str, figure: str) -> str:
        return spread(ratios(column(results[trial, binary], figure), column(results[trial, first], figure)), "x")

    for binary in others:
        lines = [
            [row.title, FIGURES[row.figure], *(ratio(trial, binary, row.figure) for trial in (row.before, row.after))]
            for row in rows
        ]
        table([f"{labels[binary]} beside {labels[first]}", "", "without", "with"], lines)


def add_options(parser: argparse.ArgumentParser) -> None:
    add_rows(parser, ROWS)
    add_timing(parser, full=(7, 2), quick=(3, 1))


def run(options: Options) -> bool:
    rows, (rounds, seconds) = [row for name in options.rows for row in ROWS[name]], options.rounds_and_seconds()
    with fast_gateway() as upstream:
        trials = {
            (trial, binary): partial(trial, binary, upstream, seconds)
            for row in rows
            for trial in (row.before, row.after)
            for binary in options.binaries
        }
        results = interleave(trials, rounds)
    preamble(f"{rounds} rounds of {seconds} s")
    holds = True
    for binary, label in options.binaries.items():
        lines = []
        for row in rows:
            before, after = (column(results[trial, binary], row.figure) for trial in (row.before, row.after))
            lines.append([row.title, FIGURES[row.figure], *cells(row, before, after)])
        table([label, "", "without", "with", "change in the same round", "bound"], lines)
        holds &= not any("missed" in line[-1] for line in lines)
    if len(options.binaries) > 1:
        compare_builds(rows, results, options.binaries)
    return holds
