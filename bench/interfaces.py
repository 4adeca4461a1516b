"""Times each interface that users call, on a small and a large input, so that what grows badly stands out.

admin: This times the admin port, the commands that use it, a reload, a stop and a start. Each route has had a call, a
doubt and an outage. Payments flow meanwhile, and the last column has the longest of them on the large input.
fleet: The same rows run on one of two replicas. Needs valkey-server.
page: This times the status page. It needs Chromium and the Python package playwright, and is left out without them.
commands: These commands need no sidecar.
proxy: Calls of several shapes go one at a time to an HTTPS gateway, through breakerd and through its peers.

No time has a bound, but every step must succeed. Needs two CPUs, nginx, HAProxy, h2load and openssl.
"""

import argparse
import contextlib
import itertools
import json
import math
import random
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache, partial
from http.client import HTTPException
from pathlib import Path
from typing import Any, get_args

from harness.process import Server
from rig import PROXY_CPU
from rig.browser import browser_tab, has_browser, wait_until
from rig.call import CHARGE
from rig.caller import Caller, Request, play
from rig.load import Figures, Protocol, Shape, h2load, undisturbed
from rig.operated import CommandError, OperatedSidecar, command, operated, routes_file
from rig.options import Options, add_peers, add_rows, positive
from rig.peers import Job
from rig.report import machine, number, table
from rig.rounds import column, interleave, ratios
from rig.targets import KEY_IN_QUERY, fleet, proxy, scratch
from rig.upstream import ANSWER_BYTES, FastGateway, fast_gateway

FEW_ROUTES, SHORT_LOG = 3, 1000
# A step is not repeated once its rounds have taken this long.
LONGEST_STEP_MS = 10_000
GATEWAYS = ("stripe", "adyen", "braintree", "mercadopago", "paypal", "pix", "soap")


@dataclass(frozen=True)
class Step:
    """A step times `action`. Each time, `prepare` runs first, untimed, and its result is the action's argument."""

    action: Callable[[Any], object]
    prepare: Callable[[], object] = lambda: None
    # Payments can't flow during a step that stops the sidecar.
    interrupts: bool = False

    def milliseconds(self, rounds: int) -> float:
        """Returns the median time, or NaN if breakerd reports a failure, so that the other steps still run."""
        times: list[float] = []
        try:
            while len(times) < rounds and sum(times) < LONGEST_STEP_MS:
                argument, began = self.prepare(), time.perf_counter()
                self.action(argument)
                times.append((time.perf_counter() - began) * 1000)
        except (CommandError, HTTPException, TimeoutError) as error:
            print(error, file=sys.stderr)
            return math.nan
        return statistics.median(times)


def always(action: Callable[..., object], *arguments: object, **options: object) -> Step:
    """Returns a step that calls the action with the same arguments each time."""
    return Step(lambda _: action(*arguments, **options))


def sidecar_steps(sidecar: OperatedSidecar, routes: int) -> dict[str, Step]:
    def reset_all() -> None:
        sidecar.post("/internal/controls/reset?all=true")

    def hold_all() -> None:
        sidecar.post("/internal/controls/force-open?all=true")

    def restart() -> None:
        sidecar.stop()
        sidecar.start()

    route = "/internal/circuit-breaker/r0"
    charted = "&".join(f"route=r{n}" for n in range(min(routes - 2, 100)))
    reads = ["/healthz", "/readyz", "/", "/metrics", "/internal/circuit-breaker", route, "/internal/fleet"]
    reads += ["/internal/outages", "/internal/outages?limit=10", "/internal/outages?route=r0", "/internal/accept-gap"]
    commands = ["health", "status", "status --json", "status --fleet", "doubts", "doubts --json", "doubts --csv"]
    commands += ["accept-gap --dry-run", "accept-gap"]
    get, post, run = sidecar.get, sidecar.post, sidecar.command
    return {
        **{f"`GET {path}`": always(get, path) for path in reads},
        "`GET /internal/figures`, up to 100 routes": always(get, f"/internal/figures?{charted}"),
        "`GET /internal/events`, until an event": always(sidecar.read_first_event),
        "`POST /internal/accept-gap`": always(post, "/internal/accept-gap"),
        **{f"`breakerd {line}`": always(run, *line.split()) for line in commands},
        "`GET /internal/doubts/ID`": Step(lambda it: get(f"/internal/doubts/{it}"), sidecar.new_doubt),
        "`POST .../ID/resolve`": Step(lambda it: post(f"/internal/doubts/{it}/resolve?as=made"), sidecar.new_doubt),
        "`breakerd resolve`": Step(lambda it: run("resolve", it, "--as", "made"), sidecar.new_doubt),
        "`POST .../ID/release`": Step(lambda it: post(f"/internal/keys/{it}/release"), sidecar.new_claim),
        "`breakerd release-key`": Step(lambda it: run("release-key", it), sidecar.new_claim),
        "`POST .../ROUTE/force-open`": Step(lambda _: post(f"{route}/force-open"), partial(post, f"{route}/reset")),
        "`breakerd force-close ROUTE`": Step(lambda _: run("force-close", "r0"), partial(post, f"{route}/reset")),
        "`POST .../force-open?all=true`": Step(lambda _: hold_all(), reset_all),
        "`breakerd reset --all`": Step(lambda _: run("reset", "--all"), hold_all),
        "a reload": always(sidecar.reload),
        "a stop": Step(lambda _: sidecar.stop(), restart, interrupts=True),
        "a start, until the first payment": Step(lambda _: sidecar.start(), sidecar.stop, interrupts=True),
        "the same after a kill": Step(lambda _: sidecar.start(), lambda: sidecar.stop(signal.SIGKILL), interrupts=True),
    }


def time_beside_payments(sidecar: OperatedSidecar, step: Step, rounds: int) -> Figures:
    if step.interrupts:
        return {"ms": step.milliseconds(rounds)}
    over = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        longest = pool.submit(sidecar.longest_call_until, over.is_set)
        try:
            took = step.milliseconds(rounds)
        finally:
            over.set()
    return {"ms": took, "longest_ms": longest.result() * 1000}


def chosen(steps: Mapping[str, Step], options: Options) -> Iterator[tuple[str, Step]]:
    return ((title, step) for title, step in steps.items() if options.only in title)


def time_sidecar(in_fleet: bool, binary: str, job: Job, routes: int, options: Options) -> dict[str, Figures]:
    with contextlib.ExitStack() as stack:
        config = routes_file(job, routes, stack.enter_context(fleet())[1].tables if in_fleet else "")
        replicas = [stack.enter_context(operated(binary, config)) for _ in range(1 + in_fleet)]
        if in_fleet:
            for replica in replicas:
                replica.server.wait_for_fleet()
        (sidecar := replicas[0]).make_past(routes)
        steps = chosen(sidecar_steps(sidecar, routes), options)
        return {title: time_beside_payments(sidecar, step, options.rounds) for title, step in steps}


def time_page(binary: str, job: Job, routes: int, options: Options) -> dict[str, Figures]:
    with operated(binary, routes_file(job, routes)) as sidecar, browser_tab() as tab:
        sidecar.make_past(routes)

        def load() -> None:
            tab.goto(sidecar.admin_url)
            wait_until(tab, "document.querySelector('#routes h2')")

        def filter_by(text: str) -> None:
            # The page hides its filter while there are few routes, so a script fills it in.
            tab.locator("#filter").evaluate("(box, text) => { box.value = text; box.oninput(); }", text)
            wait_until(tab, f"document.querySelector('#routes h2').textContent.includes('{text}')")

        def show(control: str, state: str) -> None:
            sidecar.post(f"/internal/circuit-breaker/charge/{control}")
            # The page's own buttons send this event, which ends the wait for the next poll.
            tab.evaluate("document.dispatchEvent(new Event('refresh'))")
            wait_until(tab, f"document.querySelector('#routes > *').dataset.state === '{state}'")

        load()
        steps = {
            "loading, until it shows routes": always(load),
            "showing a new hold": Step(lambda _: show("force-open", "open"), partial(show, "reset", "closed")),
            "filtering the routes": Step(lambda _: filter_by("order"), partial(filter_by, "")),
        }
        return {title: time_beside_payments(sidecar, step, options.rounds) for title, step in chosen(steps, options)}


def write_logs(folder: Path, lines: int, routes: int, replicas: int) -> list[str]:
    """Writes an access log for each replica. The calls come 20 a second, and every tenth minute is an outage."""
    draw, files = random.Random(1), [folder / f"{routes}-{replicas}-{n}.log" for n in range(replicas)]
    with contextlib.ExitStack() as stack:
        logs = [stack.enter_context(file.open("w")) for file in files]
        for second in (n / 20 for n in range(lines)):
            fails = draw.random() < (0.95 if second // 60 % 10 == 9 else 0.01)
            call = {
                "time": datetime.fromtimestamp(1_700_000_000 + second, UTC).isoformat(timespec="milliseconds"),
                "route": f"r{draw.randrange(routes)}",
                "method": "POST",
                "status": 503 if fails else 200,
                "duration_ms": round(draw.lognormvariate(6, 0.5), 1),
                "outcome": "failure" if fails else "success",
                "attempts": 1,
            }
            print(json.dumps(call), file=draw.choice(logs))
    return [str(file) for file in files]


def time_commands(binary: str, job: Job, routes: int, options: Options) -> dict[str, Figures]:
    is_large = routes > FEW_ROUTES
    lines, config = options.lines if is_large else SHORT_LOG, routes_file(job, routes)
    with scratch() as sandbox:
        run = partial(command, binary)
        good, bad = sandbox.write("good.toml", config), sandbox.write("bad.toml", f"{config}timeuot = '1s'\n")
        logs = cache(partial(write_logs, sandbox.folder, lines))

        def tune(routes: int, replicas: int, *flags: str) -> Step:
            return Step(lambda files: run("tune", *files, *flags, expected="r0"), partial(logs, routes, replicas))

        steps = {
            "`check`": always(run, "check", "--config", good),
            "`check --no-secrets`": always(run, "check", "--no-secrets", "--config", good),
            "`check`, with a misspelt key": always(run, "check", "--config", bad, expected="timeuot", status=2),
            "`schema` (no input)": always(run, "schema"),
            "`completions` (no input)": always(run, "completions", "bash"),
            f"`init` (1 or {len(GATEWAYS)} gateways)": always(run, "init", *GATEWAYS[: None if is_large else 1]),
            "`tune`, one route": tune(1, 1),
            "`tune`, 100 routes": tune(100, 1),
            "`tune --fleet`, one route on 20 replicas": tune(1, 20, "--fleet"),
        }
        return {title: {"ms": step.milliseconds(options.rounds)} for title, step in chosen(steps, options)}


SIZED_PARTS: dict[str, Callable[[str, Job, int, Options], dict[str, Figures]]] = {
    "admin": partial(time_sidecar, False),
    "fleet": partial(time_sidecar, True),
    "page": time_page,
    "commands": time_commands,
}


def cell(value: float, unit: str) -> str:
    return "**failed**" if math.isnan(value) else f"{number(value)} {unit}"


def report_growth(part: str, binary: str, gateway: FastGateway, options: Options) -> bool:
    """Prints a part's table, and returns whether all of its steps succeeded."""
    small, large = (SIZED_PARTS[part](binary, gateway.http, routes, options) for routes in (FEW_ROUTES, options.routes))
    sizes = [f"{FEW_ROUTES} routes", f"{options.routes:,} routes"]
    if part == "commands":
        sizes = [f"{sizes[0]} or {SHORT_LOG:,} lines", f"{sizes[1]} or {options.lines:,} lines"]
    lines = [
        [
            title,
            *(cell(it["ms"], "ms") for it in (small[title], figures)),
            cell(figures["ms"] / small[title]["ms"], "x"),
            cell(figures["longest_ms"], "ms") if "longest_ms" in figures else "",
        ]
        for title, figures in large.items()
    ]
    table([f"{options.binaries[binary]}: {part}", *sizes, "growth", "longest payment"], lines)
    return not any(math.isnan(figures["ms"]) for figures in (*small.values(), *large.values()))


@dataclass(frozen=True)
class Load:
    calls: int
    request_bytes: int = CHARGE.body_bytes
    response_bytes: int = ANSWER_BYTES
    headers: tuple[str, ...] = ()
    reconnects: bool = False


def random_headers(count: int, value_bytes: int) -> tuple[str, ...]:
    return tuple(f"x-field-{n}: {random.Random(n).randbytes(value_bytes // 2).hex()}" for n in range(count))


LOADS = {
    "a small call": Load(1000),
    "a 40 KB request": Load(500, request_bytes=40_000),
    "a 5 MB request": Load(10, request_bytes=5_000_000),
    "a 40 KB response": Load(500, response_bytes=40_000),
    "a 5 MB response": Load(10, response_bytes=5_000_000),
    "80 short headers": Load(500, headers=random_headers(80, 20)),
    "12 KB of headers": Load(200, headers=random_headers(12, 1000)),
    "a new connection for each call": Load(500, reconnects=True),
}


async def reconnect(server: Server, shape: Shape, calls: int) -> Figures:
    request = Request("bytes", size=shape.request_bytes, path=shape.path, is_grpc=shape.protocol == "gRPC")
    before, began = server.process.cpu_seconds(), time.perf_counter()
    for _ in range(calls):
        with contextlib.closing(await Caller.connect(server.port, shape.protocol != "HTTP/1.1")) as caller:
            if not await request.is_served(caller.channel()):
                raise SystemExit(f"{server.process.child.args!r} did not serve a call on a new connection")
    return {"cpu_us": (server.process.cpu_seconds() - before) / calls * 1e6, "seconds": time.perf_counter() - began}


def send(server: Server, gateway: FastGateway, protocol: Protocol, load: Load) -> Figures:
    path = gateway.path_for(load.response_bytes, protocol == "gRPC")
    shape = Shape(protocol, path, load.request_bytes, load.response_bytes, load.headers)
    with undisturbed():
        figures = play(reconnect(server, shape, load.calls)) if load.reconnects else h2load(server, shape, load.calls)
    return {"cpu_us": figures["cpu_us"], "latency_us": figures["seconds"] / load.calls * 1e6}


def compare_proxies(gateway: FastGateway, protocol: Protocol, options: Options) -> Iterator[list[str]]:
    """Yields a line of the table for each load."""
    job = replace(gateway.http2, http2=protocol != "HTTP/1.1", http2_callers=protocol != "HTTP/1.1")
    with contextlib.ExitStack() as stack:
        start = partial(proxy, job=job, settings=KEY_IN_QUERY, cpu=PROXY_CPU, uncalled=True)
        servers = {target: stack.enter_context(start(target)) for target in options.titles()}
        for name, load in LOADS.items():
            if options.only not in (title := f"{protocol}, {name}"):
                continue
            trials = {target: partial(send, server, gateway, protocol, load) for target, server in servers.items()}
            # The first round only warms up.
            results = {target: rounds[1:] for target, rounds in interleave(trials, 1 + options.rounds).items()}
            figures = [{it: column(results[it], figure) for it in servers} for figure in ("cpu_us", "latency_us")]
            cells = [" / ".join(number(statistics.median(each[target])) for each in figures) for target in servers]
            for build in options.binaries if options.peers else ():
                beside = (ratios(each[build], *(each[peer] for peer in options.peers)) for each in figures)
                cells.append(" / ".join(f"{number(statistics.median(values))} x" for values in beside))
            yield [title, *cells]


def report_proxies(gateway: FastGateway, options: Options) -> None:
    lines = list(itertools.chain(*(compare_proxies(gateway, protocol, options) for protocol in get_args(Protocol))))
    beside = [f"{label} beside the best peer" for label in options.binaries.values() if options.peers]
    table(["CPU / latency of a call, in µs", *options.titles().values(), *beside], lines)


def add_options(parser: argparse.ArgumentParser) -> None:
    add_peers(parser, "nginx", "haproxy", choices=("nginx", "haproxy", "envoy"))
    add_rows(parser, [*SIZED_PARTS, "proxy"])
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the lines whose titles contain this text")
    parser.add_argument("--rounds", type=positive, help="default: 5, or 3 with --quick")
    parser.add_argument("--routes", type=positive, help="in the large input (default: 10000, or 1000 with --quick)")
    parser.add_argument("--lines", type=positive, help="in the large log (default: 100000, or 10000 with --quick)")


def run(options: Options) -> bool:
    options.rounds = options.rounds or (3 if options.quick else 5)
    options.lines = options.lines or (10_000 if options.quick else 100_000)
    options.routes = max(FEW_ROUTES + 1, options.routes or (1000 if options.quick else 10_000))
    print(f"Median of {options.rounds} rounds, on {machine()}.\n")
    with fast_gateway() as gateway:
        parts = [part for part in options.rows if part in SIZED_PARTS and (part != "page" or has_browser())]
        succeeded = [report_growth(part, binary, gateway, options) for part in parts for binary in options.binaries]
        if "proxy" in options.rows:
            report_proxies(gateway, options)
    return all(succeeded)
