#!/usr/bin/env python3
"""Measures breakerd's resident memory and checks it against its bounds. Needs Linux and the openssl command."""

import argparse
import asyncio
import resource
import statistics
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from footprint import KIB, MIB, limits, soak
from footprint.sidecar import running
from footprint.wire import Client, read_body, request

IDLE_CONNECTIONS = 2000
LARGE_ANSWER = 200_000_000
# The top-level limits, and the route's.
LIMITS = {
    "small": ("max_connections = 64\nmax_buffered = '4MiB'", "max_in_flight = 16\nmax_request_body = '2MiB'"),
    "busy": ("max_connections = 512\nmax_buffered = '4MiB'", "max_in_flight = 500\nmax_request_body = '2MiB'"),
    "default": ("", ""),
}


@dataclass
class Figure:
    name: str
    measured: float
    bound: int
    note: str = ""

    def holds(self) -> bool:
        return self.measured <= self.bound

    def __str__(self) -> str:
        unit, size = ("MiB", MIB) if self.bound >= MIB else ("KiB", KIB)
        figures = f"{self.measured / size:7.1f} of {self.bound / size:4.0f} {unit}"
        return f"{'ok' if self.holds() else 'OVER':4} {self.name:42} {figures}  {self.note}".rstrip()


async def idle(binary: Path) -> AsyncIterator[Figure]:
    async with running(binary) as sidecar:
        call = request("POST /bytes/500", length=300)
        first = await Client.connect(sidecar.port)
        await first.call(call)
        before = sidecar.memory()

        async def each(name: str) -> Figure:
            # A connection lets go of its buffers within half a second.
            await asyncio.sleep(1)
            if sidecar.metric("connections") != IDLE_CONNECTIONS + 1:
                raise RuntimeError("not every connection is open")
            return Figure(name, (sidecar.memory() - before) / IDLE_CONNECTIONS, 20 * KIB)

        clients = [await Client.connect(sidecar.port) for _ in range(IDLE_CONNECTIONS)]
        yield await each("idle connection, never used")
        for client in clients:
            if await client.call(call) != 200:
                raise RuntimeError("a call failed")
        yield await each("idle connection, after a call")
        for client in [first, *clients]:
            client.close()


async def stream(binary: Path) -> AsyncIterator[Figure]:
    async with running(binary) as sidecar:
        client = await Client.connect(sidecar.port)
        await client.call(request("GET /bytes/500"))
        before, received = sidecar.memory(), 0
        client.writer.write(request(f"GET /bytes/{LARGE_ANSWER}"))
        its_head = await client.reader.readuntil(b"\r\n\r\n")
        await asyncio.sleep(2)
        async for size in read_body(client.reader, its_head):
            received += size
            await asyncio.sleep(0.002)
        client.close()
        if received != LARGE_ANSWER:
            raise RuntimeError(f"only {received} bytes came")
        yield Figure("200 MB answer to a slow reader adds", sidecar.memory("VmHWM") - before, 3 * MIB)


async def stranded(binary: Path) -> AsyncIterator[Figure]:
    """The gateway begins its answers and never reads the bodies, which so stay in breakerd."""
    buffered = 32 * MIB
    async with running(binary, f"max_buffered = '{buffered // MIB}MiB'") as sidecar:
        before, upload = sidecar.memory(), request("POST /early/0", length=buffered // 4)
        clients = [await Client.connect(sidecar.port) for _ in range(4 * limits.TIMES)]
        statuses = set()
        for client in clients:
            client.writer.write(upload)
            statuses.add((await client.reader.readline()).split()[1])
        added = sidecar.memory("VmHWM") - before
        for client in clients:
            client.close()
        if b"200" not in statuses:
            raise RuntimeError("no body reached the gateway")
        yield Figure("320 MiB of bodies, never read, add", added, 2 * buffered)


async def pushed(binary: Path, name: str) -> AsyncIterator[Figure]:
    settings = limits.SETTINGS.format(limits=LIMITS[name][0], route_limits=LIMITS[name][1])
    for stall, words in [("endless", "slow readers"), ("retried", "stalled retries")]:
        async with running(binary, settings, capped=True) as sidecar:
            levels = await limits.Push(sidecar, stall).run()
            yield Figure(f"{name} limits pushed, {words}", sidecar.memory("VmHWM"), sidecar.worst_case, levels)


async def soaked(binary: Path, seconds: int) -> AsyncIterator[Figure]:
    async with running(binary, soak.SETTINGS, host="localhost", read_log=True) as sidecar:
        samples, statuses = await soak.soak(sidecar, seconds)
    if not all(statuses[status] for status in (0, 200, 402, 503, 504)):
        raise RuntimeError(f"the soak lacked some kind of result: {statuses}")
    fifths = [statistics.median(samples[n * seconds // 5 : (n + 1) * seconds // 5]) for n in range(5)]
    note = f"{statuses.total()} calls; MiB in each fifth: " + " ".join(f"{fifth / MIB:.2f}" for fifth in fifths)
    # The first fifth is the warm-up.
    yield Figure(f"growth over a {seconds} s soak", fifths[-1] - fifths[1], 512 * KIB, note)


def report_in_background(loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
    # Python 3.11 can close a connection twice when it is reset, and complains the second time.
    if "_call_connection_lost" not in str(context["message"]):
        loop.default_exception_handler(context)


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of breakerd")
    parser.add_argument("--only", choices=["idle", "stream", "stranded", *LIMITS], help="run one check")
    parser.add_argument("--soak", type=int, metavar="SECONDS", help="run the soak instead, for 60 s or more")
    arguments = parser.parse_args()
    binary = arguments.binary.resolve()
    if not binary.is_file():
        parser.error(f"{binary} is not a file")
    if arguments.soak is not None and arguments.soak < 60:
        parser.error("--soak needs 60 seconds or more")
    _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))

    asyncio.get_running_loop().set_exception_handler(report_in_background)

    checks = {"idle": idle(binary), "stream": stream(binary), "stranded": stranded(binary)}
    checks |= {name: pushed(binary, name) for name in LIMITS}
    chosen = [check for name, check in checks.items() if arguments.only in (None, name)]
    status = 0
    for check in [soaked(binary, arguments.soak)] if arguments.soak else chosen:
        async for figure in check:
            print(figure, flush=True)
            status |= not figure.holds()
    return status


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
