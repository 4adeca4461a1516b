"""Measures what a payment waits for when the gateway is far away, and what a proxy costs while it has little to do.

The gateway speaks TLS 1.3, responds at once, and closes idle connections without notice. A relay adds the round trip.
A payment on a ready connection takes one round trip, and one that must connect first takes three.

quiet: Each gap between payments is longer than the gateway's idle limit.
steady: Payments arrive at random, 20 a second.
edge: Each payment starts at about the moment when the gateway closes the previous one's connection.
idle: The proxy gets no call, or only one. This gateway's idle limit is 75 s.
transfer: One call moves 10 MB over HTTP/2, on an open connection with a round trip of 50 ms.

Every target gets the same payments, and all rows but the last run at the same time. A bound is checked only with the
options that it was set for. Needs nginx, HAProxy, h2load and openssl, and includes Envoy if it is installed.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

from harness.process import Server
from rig.call import CHARGE
from rig.caller import Caller, Request, play
from rig.compare import Bound, Results, Row, report
from rig.link import Link
from rig.load import Figures, Shape, h2load
from rig.options import Options, add_peers, add_rows, positive
from rig.peers import PEERS, Job
from rig.report import machine
from rig.targets import DEFAULTS, KEY_IN_QUERY, Settings, proxy
from rig.upstream import ANSWER_BYTES, FastGateway, fast_gateway

ROUND_TRIP_MS, IDLE_LIMIT, SEED = 100, 4, 1
# A run lasts for this many of the gateway's idle limits.
FULL_RUN, QUICK_RUN = 15, 5
STEADY_RATE = 20
# A payment that takes more round trips than this has waited for a handshake, or for most of one.
WAITED = 1.8
# The targets start this many seconds apart, so that they don't compete for a CPU at every payment.
STAGGER = 0.037
# An idle proxy has this many seconds to finish the work of its start, or of its one call.
SETTLING = 5
TRANSFER_BYTES, TRANSFER_ROUND_TRIP = 10_000_000, 0.05
# This maps the gateway's idle limit to the most connections that a quiet sidecar may open in a minute.
MOST_CONNECTIONS = {4: 20, 60: 4}

# Each pattern draws the gap before the next payment from the idle limit and the round trip. A payment meets the
# gateway's close on its way if the gap exceeds the idle limit by less than a round trip.
PATTERNS: dict[str, Callable[[random.Random, float, float], float]] = {
    "quiet": lambda draw, idle, _: idle * draw.uniform(1.2, 1.8),
    "steady": lambda draw, _, __: draw.expovariate(STEADY_RATE),
    "edge": lambda draw, idle, round_trip: idle + round_trip * draw.uniform(-0.5, 1.5),
}
FIGURES = {
    "payments": "payments",
    "round_trips": "median latency, in round trips",
    "waited": "payments that waited to connect",
    "lost": "payments lost",
    "connections": "connections a minute",
    "millicores": "millicores",
}
PAYMENT_ROWS = {
    (pattern, figure): Row(f"{pattern}: {title}", pattern, figure, "")
    for pattern in PATTERNS
    for figure, title in FIGURES.items()
}
IDLE_ROWS = [
    NEVER_CALLED := Row("idle: millicores, never called", "never called", "millicores", ""),
    CALLED_ONCE := Row(f"idle: millicores, from {SETTLING} s after one call", "called once", "millicores", ""),
]
TRANSFER_ROWS = [
    GRPC_RESPONSE := Row("a 10 MB gRPC response at 50 ms", "transfer", "gRPC response", "s"),
    Row("a 10 MB HTTP/2 response at 50 ms", "transfer", "HTTP/2 response", "s"),
    Row("a 10 MB gRPC request at 50 ms", "transfer", "gRPC request", "s"),
    Row("a 10 MB HTTP/2 request at 50 ms", "transfer", "HTTP/2 request", "s"),
]


@dataclass
class DistantProxy:
    server: Server
    link: Link


Measurement = Callable[[DistantProxy], Awaitable[Figures]]


@contextlib.asynccontextmanager
async def far_from(
    job: Job, round_trip: float, target: str, settings: Settings, egress_proxy: bool
) -> AsyncIterator[DistantProxy]:
    """Starts a target a round trip away from the job's gateway. Only breakerd can use an egress proxy."""
    is_tunnelled = egress_proxy and target not in PEERS
    async with Link(job.upstream_port, round_trip, is_tunnelled).listening() as link:
        if is_tunnelled:
            settings = replace(settings, upstream=f'{settings.upstream}\negress_proxy = "http://127.0.0.1:{link.port}"')
        with proxy(target, replace(job, upstream_port=link.port), settings, uncalled=True) as server:
            yield DistantProxy(server, link)


async def pay(server: Server, delay: float = 0) -> float | None:
    """Sends one payment after the delay. Returns its latency, or None if it was lost."""
    await asyncio.sleep(delay)
    with contextlib.closing(await Caller.connect(server.port)) as caller:
        began = time.monotonic()
        is_served = await Request("bytes", size=CHARGE.body_bytes).is_served(caller.channel())
        return time.monotonic() - began if is_served else None


async def millicores(server: Server, seconds: float) -> float:
    before = server.process.cpu_seconds()
    await asyncio.sleep(seconds)
    return (server.process.cpu_seconds() - before) / seconds * 1000


async def send_pattern(pattern: str, options: Options, distant: DistantProxy) -> Figures:
    draw, round_trip = random.Random(options.seed), options.round_trip / 1000
    gaps = (PATTERNS[pattern](draw, options.idle_limit, round_trip) for _ in itertools.count())
    starts = itertools.takewhile(lambda start: start < options.seconds, itertools.accumulate(gaps, initial=0.0))
    payments = asyncio.gather(*(pay(distant.server, start) for start in starts))
    cpu = await millicores(distant.server, options.seconds)
    connections, latencies = distant.link.connections, await payments
    served = [latency / round_trip for latency in latencies if latency is not None]
    if not served:
        raise SystemExit(f"{distant.server.process.child.args!r} served no payment")
    return {
        "payments": len(latencies),
        "round_trips": statistics.median(served),
        "waited": sum(round_trips > WAITED for round_trips in served),
        "lost": len(latencies) - len(served),
        "connections": connections / options.seconds * 60,
        "millicores": cpu,
    }


async def stay_idle(is_called: bool, seconds: float, distant: DistantProxy) -> Figures:
    if is_called and await pay(distant.server) is None:
        raise SystemExit(f"{distant.server.process.child.args!r} did not serve its one call")
    await asyncio.sleep(SETTLING)
    return {"millicores": await millicores(distant.server, seconds)}


async def measure_side_by_side(options: Options, impatient: FastGateway, patient: FastGateway) -> Results:
    loads: dict[str, tuple[FastGateway, Measurement]] = {
        pattern: (impatient, partial(send_pattern, pattern, options)) for pattern in PATTERNS if pattern in options.rows
    }
    if "idle" in options.rows:
        for row in IDLE_ROWS:
            loads[row.load] = patient, partial(stay_idle, row is CALLED_ONCE, options.seconds)
    settings = Settings(upstream='protocol = "http2"') if options.http2 else DEFAULTS

    async def after(delay: float, measure: Measurement, distant: DistantProxy) -> list[Figures]:
        await asyncio.sleep(delay)
        return [await measure(distant)]

    async with contextlib.AsyncExitStack() as stack:
        trials = {}
        # Starting a proxy blocks the event loop, so no measurement begins until all of them run.
        for (load, (gateway, measure)), (target, title) in itertools.product(loads.items(), options.titles().items()):
            job = replace(gateway.http2, http2=options.http2)
            starting = far_from(job, options.round_trip / 1000, target, settings, options.egress_proxy)
            trials[load, title] = measure, await stack.enter_async_context(starting)
        figures = await asyncio.gather(*(after(1 + n * STAGGER, *trial) for n, trial in enumerate(trials.values())))
        return dict(zip(trials, figures, strict=True))


async def measure_transfers(target: str, gateway: FastGateway, egress_proxy: bool) -> Figures:
    """Times each transfer on a new proxy, so that none gains from a window that an earlier one has widened."""
    job, figures = replace(gateway.http2, http2_callers=True, timeout=60), {}
    for protocol in ("gRPC", "HTTP/2"):
        small = Shape(protocol, gateway.path_for(ANSWER_BYTES, protocol == "gRPC"))
        large_path = gateway.path_for(TRANSFER_BYTES, protocol == "gRPC")
        shapes = {
            "response": replace(small, path=large_path, response_bytes=TRANSFER_BYTES),
            "request": replace(small, request_bytes=TRANSFER_BYTES),
        }
        for direction, shape in shapes.items():
            async with far_from(job, TRANSFER_ROUND_TRIP, target, KEY_IN_QUERY, egress_proxy) as distant:
                await asyncio.to_thread(h2load, distant.server, small, 1)
                timed = await asyncio.to_thread(h2load, distant.server, shape, 1)
                figures[f"{protocol} {direction}"] = timed["seconds"]
    return figures


def bounds(options: Options) -> list[Bound]:
    found = [Bound(NEVER_CALLED, (), 0.3), Bound(CALLED_ONCE, (), 0.3), Bound(GRPC_RESPONSE, (), 1)]
    # In a shorter run, the first payments weigh too much, since they come before the idle limit is known.
    if options.seconds >= FULL_RUN * options.idle_limit:
        if options.round_trip >= ROUND_TRIP_MS:
            found.append(Bound(PAYMENT_ROWS["quiet", "round_trips"], (), 1.1))
        if most := MOST_CONNECTIONS.get(options.idle_limit):
            found.append(Bound(PAYMENT_ROWS["quiet", "connections"], (), most))
    chosen = options.round_trip, options.idle_limit, options.seconds, options.seed
    if chosen == (ROUND_TRIP_MS, IDLE_LIMIT, FULL_RUN * IDLE_LIMIT, SEED):
        found += [Bound(PAYMENT_ROWS["steady", "waited"], (), 7), Bound(PAYMENT_ROWS["edge", "lost"], (), 1)]
        if not (options.http2 or options.egress_proxy):
            found.append(Bound(PAYMENT_ROWS["steady", "millicores"], ("HAProxy",), 1.2, 0.8))
    return found


def add_options(parser: argparse.ArgumentParser) -> None:
    add_peers(parser, *(peers := ("nginx", "haproxy", "envoy", "envoy-preconnect")), choices=peers)
    add_rows(parser, [*PATTERNS, "idle", "transfer"])
    usual = "default: %(default)s"
    parser.add_argument("--round-trip", type=positive, default=ROUND_TRIP_MS, metavar="MS", help=usual)
    parser.add_argument("--idle-limit", type=positive, default=IDLE_LIMIT, metavar="SECONDS", help=usual)
    parser.add_argument("--seconds", type=positive, help=f"default: {FULL_RUN} idle limits; {QUICK_RUN} with --quick")
    parser.add_argument("--seed", type=int, default=SEED, help=f"for the gaps between payments ({usual})")
    parser.add_argument("--http2", action="store_true", help="every proxy speaks HTTP/2 to the gateway")
    parser.add_argument("--egress-proxy", action="store_true", help="breakerd reaches the gateway through CONNECT")


def run(options: Options) -> bool:
    options.seconds = options.seconds or options.idle_limit * (QUICK_RUN if options.quick else FULL_RUN)
    with fast_gateway(None, options.idle_limit) as impatient, fast_gateway(None) as patient:
        results = play(measure_side_by_side(options, impatient, patient))
        if "transfer" in options.rows:
            for target, title in options.titles().items():
                results["transfer", title] = [play(measure_transfers(target, patient, options.egress_proxy))]
    way = ", over HTTP/2" * options.http2 + ", with an egress proxy for breakerd" * options.egress_proxy
    print(f"{options.seconds} s at a round trip of {options.round_trip} ms and an idle limit of {options.idle_limit} s")
    print(f"(seed {options.seed}{way}), on {machine()}.\n")
    rows = [*PAYMENT_ROWS.values(), *IDLE_ROWS, *TRANSFER_ROWS]
    return report(rows, bounds(options), results, list(options.binaries.values()))
