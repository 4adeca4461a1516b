"""Checks that the default limits refuse no payment while a healthy gateway takes 0.5 to 3 s over each.

Each row starts a new breakerd with no setting but its upstream and routes, so the load is the first traffic that it
sees. Where there are several routes, one of them gets all the payments, which is the hardest case for its share.
A row fails if a payment isn't served, a circuit opens, or this machine could not keep up the rate.
It needs openssl and nginx.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from harness import TIMEOUT
from harness.channel import BROKEN, Channel, discard_body
from harness.gateway import listen, serving
from harness.process import Sandbox, wait_for_async
from harness.servers import Nginx
from harness.sidecar import Sidecar
from rig.caller import Caller, Request, play
from rig.options import Options, add_rows, positive
from rig.report import machine, table
from rig.targets import scratch
from rig.upstream import make_chain

RATE, BATCH = 1000, 2000
QUICKEST, SLOWEST = 0.5, 3.0
# A hung route is offered more calls than the default memory holds, and a healthy one then gets this many a second.
HUNG_CALLS, RATE_BESIDE_HUNG = 4000, 100
# The load counts only if it took at most this many times as long to offer as it should have.
MOST_LAG = 1.1
ROUTES = "".join(f'[routes.{name}]\npath = "/{name}"\n' for name in ("charges", "refunds", "hung"))
PAYMENT, HUNG_PAYMENT = Request("bytes", size=300, path="/charges"), Request("hang", size=300, path="/hung")


@dataclass
class SlowGateway:
    """This gateway takes a random time over each payment, and never responds to `HUNG_PAYMENT`."""

    dice: random.Random
    hung: int = 0
    in_flight: int = 0
    most_in_flight: int = 0

    async def respond(self, channel: Channel) -> None:
        await channel.receive_head()
        hangs = (await channel.receive()).startswith(b"@hang")
        await discard_body(channel)
        if hangs:
            self.hung += 1
            await asyncio.Event().wait()
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        await asyncio.sleep(self.dice.uniform(QUICKEST, SLOWEST))
        self.in_flight -= 1
        channel.send_head({":status": "200", "content-length": "600"})
        await channel.send(bytes(600), end=True)


@dataclass
class Service:
    """The service makes payments through breakerd, and counts those that were served and those that were not."""

    port: int
    is_pooled: bool
    pool: list[Caller] = field(default_factory=list)
    served: Counter[bool] = field(default_factory=Counter)
    has_kept_up: bool = True

    async def pay(self, request: Request = PAYMENT) -> None:
        try:
            caller = self.pool.pop() if self.pool else await Caller.connect(self.port)
        except BROKEN:
            self.served[False] += 1
            return
        with contextlib.ExitStack() as stack:
            stack.callback(caller.close)
            is_served = await request.is_served(caller.channel())
            self.served[is_served] += 1
            if is_served and self.is_pooled:
                self.pool.append(caller)
                stack.pop_all()

    async def pay_steadily(self, rate: int, seconds: int) -> None:
        began = time.monotonic()
        async with asyncio.TaskGroup() as group:
            for number in range(rate * seconds):
                if (early := began + number / rate - time.monotonic()) > 0:
                    await asyncio.sleep(early)
                group.create_task(self.pay())
            self.has_kept_up = time.monotonic() - began <= seconds * MOST_LAG


async def steady(service: Service, _: SlowGateway, seconds: int) -> None:
    await service.pay_steadily(RATE, seconds)


async def batch(service: Service, _: SlowGateway, _seconds: int) -> None:
    if service.is_pooled:
        service.pool = [await Caller.connect(service.port) for _ in range(BATCH)]
    await asyncio.gather(*[service.pay() for _ in range(BATCH)])


async def beside_hung(service: Service, gateway: SlowGateway, seconds: int) -> None:
    other = Service(service.port, is_pooled=False)
    calls: list[asyncio.Task[None]] = []
    while len(calls) < HUNG_CALLS:
        calls.extend(asyncio.create_task(other.pay(HUNG_PAYMENT)) for _ in range(500))
        await wait_for_async(lambda: gateway.hung + other.served[False] >= len(calls), "calls to hang or be refused")
    await service.pay_steadily(RATE_BESIDE_HUNG, seconds)
    for call in calls:
        call.cancel()


@dataclass(frozen=True)
class Load:
    title: str
    offer: Callable[[Service, SlowGateway, int], Awaitable[None]]


LOADS = {
    "steady": Load(f"{RATE:,} a second", steady),
    "batch": Load(f"{BATCH:,} at once", batch),
    "hung": Load(f"{RATE_BESIDE_HUNG} a second beside a hung route", beside_hung),
}


@dataclass(frozen=True)
class Layout:
    has_several_routes: bool
    has_tls: bool
    is_pooled: bool

    def titles(self) -> list[str]:
        return [
            "several" if self.has_several_routes else "one",
            "HTTPS" if self.has_tls else "HTTP",
            "pooled" if self.is_pooled else "new",
        ]


LAYOUTS = list(itertools.starmap(Layout, itertools.product((False, True), repeat=3)))
QUICK_LAYOUTS = [Layout(has_several_routes=True, has_tls=False, is_pooled=False)]


def behind_tls(sandbox: Sandbox, gateway_port: int) -> str:
    """Puts nginx in front of the gateway, and returns the upstream's settings.

    Thousands of handshakes would stall this process for up to a second, and the gateway would no longer be healthy.
    """
    ca_file, leaf = make_chain(sandbox.folder)
    port = sandbox.reserve_port().port
    http = f"""
        upstream gateway {{ server 127.0.0.1:{gateway_port}; keepalive {HUNG_CALLS}; }}
        server {{
            listen 127.0.0.1:{port} ssl backlog=4096;
            ssl_protocols TLSv1.3; ssl_certificate {leaf.file}; ssl_certificate_key {leaf.key};
            location / {{ proxy_pass http://gateway; proxy_set_header Connection ""; }}
        }}"""
    Nginx(sandbox, port, http, connections=3 * HUNG_CALLS)
    return f'url = "https://127.0.0.1:{port}"\nca_file = "{ca_file}"'


async def measure(binary: str, load: Load, layout: Layout, options: Options) -> list[str]:
    gateway, seconds = SlowGateway(random.Random(options.seed)), options.seconds or (5 if options.quick else 10)
    with scratch() as sandbox:
        async with serving(gateway.respond, listen()) as port:
            upstream = behind_tls(sandbox, port) if layout.has_tls else f'url = "http://127.0.0.1:{port}"'
            routes = ROUTES if layout.has_several_routes else ""
            server = Sidecar.start(sandbox, binary, f"[upstreams.gateway]\n{upstream}\n{routes}")
            service = Service(server.port, layout.is_pooled)
            await asyncio.wait_for(load.offer(service, gateway, seconds), seconds + 2 * TIMEOUT)
            for caller in service.pool:
                caller.close()
            faults = {
                "not all served": service.served[False] > 0,
                "a circuit opened": any(line["route"] != "hung" for line in server.log("circuit changed state")),
                "the load fell behind": not service.has_kept_up,
            }
            verdict = ", ".join(f"**{fault}**" for fault, is_found in faults.items() if is_found) or "ok"
            counts = [f"{count:,}" for count in (service.served.total(), service.served[False], gateway.most_in_flight)]
            return [load.title, *layout.titles(), *counts, f"{server.process.peak_mib():.0f} MiB", verdict]


def add_options(parser: argparse.ArgumentParser) -> None:
    add_rows(parser, LOADS)
    parser.add_argument("--seconds", type=positive, help="of a steady load (default: 10, or 5 with --quick)")
    parser.add_argument("--seed", type=int, default=1, help="of the gateway's latencies (default: %(default)s)")


def run(options: Options) -> bool:
    holds = True
    for binary, label in options.binaries.items():
        lines = []
        for row, layout in itertools.product(options.rows, QUICK_LAYOUTS if options.quick else LAYOUTS):
            if row != "hung" or layout.has_several_routes:
                lines.append(play(measure(binary, LOADS[row], layout, options)))
                print(*lines[-1], sep=", ", file=sys.stderr)
        print(f"{label}, on {machine()}.\n")
        heading = ["load", "routes", "gateway", "connections", "payments", "not served", "most in flight", "resident"]
        table([*heading, ""], lines)
        holds &= all(line[-1] == "ok" for line in lines)
    return holds
