"""Checks that breakerd serves 900 calls at once within 96 MiB, and survives ten times each of its limits.

It runs in a cgroup of its own, where it must find the limit itself, or else under RLIMIT_DATA with max_memory set.
The gateway speaks TLS. In each push breakerd must refuse calls, stay alive, finish the calls that were in flight
before, and serve again afterwards. One process takes all the pushes of a version, so what one leaves meets the next.
--quick has three rows, offers twice each limit, and leaves out HTTP/2 callers of an HTTP/1.1 gateway. Needs openssl.
"""

import argparse
import asyncio
import contextlib
import http.client
import sys
import time
from dataclasses import dataclass, field
from functools import partial

from harness import MIB, TIMEOUT
from harness.channel import BROKEN
from harness.process import wait_for_async
from harness.sidecar import Sidecar
from rig.caller import Caller, Request, channels, play
from rig.confine import Confinement, confinement, data_limit
from rig.options import Options, positive
from rig.pushes import PATHS, PUSHES, Crowd, Push
from rig.report import table
from rig.scripted import Scripted, behind
from rig.targets import Settings, sidecar

ORDINARY_CALLS = 900
ANSWER_BYTES = 3000
WITNESSES = 8
# The circuits must stay closed, or they would shed the load before the limits meet it.
ROUTE = """
methods = ["POST"]
breaker = { consecutive_failures = 1000000, failure_rate = "off", slow_call = "off", wait_on_silence = false }
retry = { resend_writes_with_header = "idempotency-key", budget = 1.0 }
"""
ROUTES = "".join(f'[routes.{path[1:]}]\npath = "{path}"{ROUTE}' for path in PATHS)


@dataclass(frozen=True)
class Version:
    title: str
    http2_callers: bool
    http2_gateway: bool


VERSIONS = {
    "http1": Version("HTTP/1.1", False, False),
    "http2": Version("HTTP/2", True, True),
    "mixed": Version("HTTP/2 to HTTP/1.1", True, False),
}
ROWS = ["ordinary", *PUSHES, "together"]
QUICK_ROWS = ["ordinary", "unread", "together"]


class Failed(Exception):
    pass


@dataclass
class Trial:
    """A trial runs one row of the table on a sidecar that is already running."""

    server: Sidecar
    gateway: Scripted
    version: Version
    offered: int = 0
    refused: int = 0
    peaks: dict[str, float] = field(default_factory=lambda: dict.fromkeys(("calls", "counted", "resident"), 0))

    def check_alive(self) -> None:
        if self.server.process.child.poll() is not None:
            raise Failed("killed")

    def raise_peak(self, name: str, level: float) -> None:
        self.peaks[name] = max(self.peaks[name], level)

    async def sample(self) -> None:
        self.raise_peak("resident", self.server.process.resident_mib())
        self.raise_peak("calls", await asyncio.to_thread(self.server.metric, "breakerd_calls_in_flight"))
        self.raise_peak("counted", await asyncio.to_thread(self.server.metric, "breakerd_memory_used_bytes") / MIB)

    async def watch(self) -> None:
        while True:
            with contextlib.suppress(OSError, http.client.HTTPException):
                await self.sample()
            await asyncio.sleep(0.25)

    def overloaded(self) -> int:
        return int(self.server.metric("breakerd_errors_total", code="overloaded"))

    async def start(self, action: str, count: int, stack: contextlib.ExitStack) -> "list[asyncio.Task[bool]]":
        """Starts ordinary calls, and returns once each has reached the gateway or has failed."""
        callers, opened = await channels(self.server.port, self.version.http2_callers, count)
        for caller in callers:
            stack.callback(caller.close)
        calls: list[asyncio.Task[bool]] = []
        for n, channel in enumerate(opened):
            calls.append(asyncio.create_task(Request(action, ANSWER_BYTES, path=PATHS[n % 4]).is_served(channel)))
            if len(calls) % 50 == 0 or len(calls) == count:
                await wait_for_async(
                    lambda: self.gateway.requests[action] + sum(call.done() for call in calls) >= len(calls),
                    "calls to reach the gateway",
                )
        return calls

    async def ordinary(self) -> None:
        with contextlib.ExitStack() as stack:
            calls = await self.start("wait", ORDINARY_CALLS, stack)
            await self.sample()
            self.gateway.cue("wait")
            self.offered = len(calls)
            self.refused = (await asyncio.wait_for(asyncio.gather(*calls), TIMEOUT)).count(False)
        if self.refused:
            raise Failed("not all served")

    async def wait_until_steady(self) -> None:
        """Returns once the gateway gets no more requests, and the memory has stopped growing."""
        before = None
        while before != (before := (self.gateway.requests.total(), int(self.server.process.peak_mib()))):
            await asyncio.sleep(0.3)
        await self.sample()

    async def push(self, pushes: list[tuple[Push, bool]], times: float) -> None:
        """Offers each push at `times` its limit. The flag beside a push says whether its callers speak HTTP/2."""
        crowd, overloaded = Crowd(self.server.port), self.overloaded()
        with contextlib.closing(await Caller.connect(self.server.port, self.version.http2_callers)) as caller:
            streams = caller.most_calls()

        async def offer(share: float) -> None:
            async with asyncio.TaskGroup() as group:
                for push, http2 in pushes:
                    group.create_task(crowd.offer(push, http2, streams, int(push.limit * share), self.check_alive))
            await self.wait_until_steady()

        with contextlib.ExitStack() as stack:
            witnesses = await self.start("witness", WITNESSES, stack)
            try:
                # The calls get in while they are cheap. Then all their responses come, and then more calls.
                await offer(times * 0.6)
                self.gateway.cue("held", "head", "endless")
                await self.wait_until_steady()
                await offer(times * 0.4)
                self.refused = max(self.overloaded() - overloaded, crowd.turned_away)
                self.gateway.cue("witness")
                await asyncio.wait(witnesses, timeout=0.5)
            finally:
                self.offered = crowd.offered
                await crowd.dismiss()
                self.gateway.cue("over", "witness", "held", "head", "endless")
            if not all(await asyncio.wait_for(asyncio.gather(*witnesses), TIMEOUT)):
                raise Failed("lost a call in flight")
        if not self.refused and any(push.must_refuse for push, _ in pushes):
            raise Failed("refused nothing")

    async def recover(self) -> None:
        await wait_for_async(lambda: self.server.metric("breakerd_calls_in_flight") == 0, "its calls to end")
        deadline = time.monotonic() + TIMEOUT
        while True:
            with contextlib.ExitStack() as stack:
                self.gateway.rewind()
                if all(await asyncio.gather(*await self.start("bytes", 100, stack))):
                    return
            if time.monotonic() > deadline:
                raise Failed("doesn't serve again")
            await asyncio.sleep(0.2)

    def pushes(self, row: str) -> list[tuple[Push, bool]]:
        http2 = self.version.http2_callers
        chosen = PUSHES.values() if row == "together" else [PUSHES[row]]
        # In the row "together", HTTP/1.1 callers join the HTTP/2 callers.
        speaks = {http2, False} if row == "together" else {http2}
        return [
            (push, version)
            for push in chosen
            for version in sorted(speaks)
            if (version or not push.needs_http2) and (self.version.http2_gateway or push is not PUSHES["grpc"])
        ]

    async def run(self, row: str, times: int) -> str:
        """Runs the row, and returns its verdict."""
        watching, peak, verdict = asyncio.create_task(self.watch()), self.server.process.peak_mib(), "ok"
        try:
            if row == "ordinary":
                await self.ordinary()
            else:
                pushes = self.pushes(row)
                await self.push(pushes, max(times / len(pushes), 0.5))
            await self.recover()
        except* (Failed, http.client.HTTPException, *BROKEN) as errors:
            verdict = f"**{str(errors.exceptions[0]) or repr(errors.exceptions[0])}**"
            # A dying sidecar closes its sockets a moment before its exit can be seen.
            await asyncio.sleep(1)
        watching.cancel()
        if (status := self.server.process.child.poll()) is not None:
            # A failed allocation or a panic is reported in plain text, and the rest of the log is JSON.
            print(
                *(line for line in self.server.process.stderr().splitlines() if line[:1] != "{"),
                sep="\n",
                file=sys.stderr,
            )
            return f"**killed** (status {status})"
        if self.server.process.peak_mib() > peak:
            self.raise_peak("resident", self.server.process.peak_mib())
        return verdict


async def measure(binary: str, version: Version, within: Confinement, options: Options) -> list[list[str]]:
    size = options.mib * MIB
    settings = Settings("" if within.is_cgroup else f'max_memory = "{options.mib}MiB"', tables=ROUTES)
    rows, lines = list(options.rows or (QUICK_ROWS if options.quick else ROWS)), []
    start = partial(sidecar, binary, settings=settings, under=within.under)
    while rows:
        async with behind(start, http2=version.http2_gateway) as (server, gateway):
            if (found := server.metric("breakerd_memory_limit_bytes")) > size:
                raise SystemExit(f"{binary} takes its limit to be {found / MIB:.0f} MiB, and it is {options.mib}")
            verdict = "ok"
            # After a failure, the next row gets a new process.
            while rows and verdict == "ok":
                row, trial, began = rows.pop(0), Trial(server, gateway, version), time.monotonic()
                if row in PUSHES and not trial.pushes(row):
                    continue
                verdict = await trial.run(row, options.times or (2 if options.quick else 10))
                title = {"ordinary": "ordinary calls", "together": "all of these together"}.get(row)
                counts = [f"{count:,.0f}" for count in (trial.offered, trial.refused, trial.peaks["calls"])]
                peaks = [f"{trial.peaks[name]:.0f} MiB" for name in ("counted", "resident")]
                lines.append([version.title, title or PUSHES[row].title, *counts, *peaks, verdict])
                print(*lines[-1], f"{time.monotonic() - began:.0f} s", sep=", ", file=sys.stderr)
    return lines


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", nargs="+", choices=ROWS, help="default: all")
    parser.add_argument("--versions", nargs="+", choices=VERSIONS, help="default: all")
    parser.add_argument("--times", type=positive, help="each limit (default 10)")
    parser.add_argument("--mib", type=positive, default=96, help="default: %(default)s")
    parser.add_argument("--rlimit", action="store_true", help="use RLIMIT_DATA even where a cgroup can be made")


def run(options: Options) -> bool:
    holds, size = True, options.mib * MIB
    for binary, label in options.binaries.items():
        lines = []
        with contextlib.nullcontext(data_limit(size)) if options.rlimit else confinement(size) as within:
            for name in options.versions or list(VERSIONS)[: 2 if options.quick else None]:
                lines += play(measure(binary, VERSIONS[name], within, options))
        print(f"{label}, {'in a cgroup' if within.is_cgroup else 'under an RLIMIT_DATA'} of {options.mib} MiB.\n")
        table(["", "load", "offered", "refused", "most in flight", "counted", "resident", ""], lines)
        holds &= all(line[-1] == "ok" for line in lines)
    return holds
