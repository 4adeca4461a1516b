"""Measures resident memory per call in flight (beside nginx and HAProxy), per idle connection, and for a long stream.

An HTTPS gateway holds its 3,000-byte answers until 500 calls of 1,000 bytes have come. The second such wave is
measured, against one call in flight, so that connections and buffers have been used before. The stream is 200 MB, and
its reader stops for a while and then takes it slowly. A build labelled `before` has no bounds, and the others are
compared with it. Needs nginx, HAProxy and openssl.
"""

import argparse
import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from functools import partial

from harness.process import wait_for_async
from rig.caller import Caller, Request, play
from rig.compare import Bound, Row, report
from rig.load import Figures
from rig.options import Options, add_peers, add_rows, positive
from rig.peers import PEERS
from rig.report import preamble
from rig.rounds import interleave
from rig.scripted import behind
from rig.targets import proxy, sidecar

CALLS = 500
AT_ONCE = 25
ANSWER_BYTES = 3000
IDLE_CONNECTIONS = 2000
STREAM_BYTES = 200_000_000
READ_BYTES_A_SECOND = 50_000_000


async def expect_served(caller: Caller, request: Request) -> None:
    if not await request.is_served(caller.channel()):
        raise RuntimeError("a call failed")


async def in_flight(http2: bool, target: str) -> Figures:
    async with behind(partial(proxy, target), http2=http2) as (server, gateway):
        callers = [await Caller.connect(server.port, http2)]
        each = callers[0].most_calls()
        callers += [await Caller.connect(server.port, http2) for _ in range((CALLS - 1) // each)]

        async def wave(count: int) -> float:
            gateway.rewind()
            async with asyncio.TaskGroup() as calls:
                for n in range(1, count + 1):
                    calls.create_task(expect_served(callers[(n - 1) // each], Request("wait", ANSWER_BYTES)))
                    if n % AT_ONCE == 0 or n == count:
                        await wait_for_async(partial(has_arrived, n), "calls to reach the gateway")
                await asyncio.sleep(0.5)
                resident = server.process.resident_mib()
                gateway.cue("wait")
            return resident

        def has_arrived(count: int) -> bool:
            return gateway.requests["wait"] >= count

        one, _, all_of_them = [await wave(count) for count in (1, CALLS, CALLS)]
        for caller in callers:
            caller.close()
        return {"one_mib": one, "each_kib": (all_of_them - one) * 1024 / CALLS}


async def idle(binary: str) -> Figures:
    async with behind(partial(sidecar, binary), http2=False) as (server, _):
        with contextlib.ExitStack() as stack:
            before = server.process.resident_mib()
            for _n in range(IDLE_CONNECTIONS):
                caller = stack.enter_context(contextlib.closing(await Caller.connect(server.port)))
                await expect_served(caller, Request("bytes", ANSWER_BYTES))
            # A connection lets go of its buffers within half a second.
            await asyncio.sleep(1)
            if server.metric("breakerd_connections") < IDLE_CONNECTIONS:
                raise SystemExit(f"{binary} closed some connections")
            return {"each_kib": (server.process.resident_mib() - before) * 1024 / IDLE_CONNECTIONS}


async def stream(http2: bool, binary: str) -> Figures:
    async with behind(partial(sidecar, binary), http2=http2) as (server, _):
        with contextlib.closing(await Caller.connect(server.port, http2)) as caller:
            await expect_served(caller, Request("bytes", ANSWER_BYTES))
            before, received, channel = server.process.resident_mib(), 0, caller.channel()
            await Request("bytes", STREAM_BYTES).send(channel)
            await channel.receive_head()
            await asyncio.sleep(2)
            now = asyncio.get_running_loop().time
            began = now()
            while piece := await channel.receive():
                received += len(piece)
                await asyncio.sleep(began + received / READ_BYTES_A_SECOND - now())
        if received != STREAM_BYTES:
            raise SystemExit(f"only {received} bytes came through {binary}")
        return {"added_mib": server.process.peak_mib() - before}


LOADS: dict[str, Callable[[str], Coroutine[object, object, Figures]]] = {
    "calls": partial(in_flight, False),
    "calls-http2": partial(in_flight, True),
    "idle": idle,
    "stream": partial(stream, False),
    "stream-http2": partial(stream, True),
}
ROWS = [
    ONE := Row("with one call in flight", "calls", "one_mib", "MiB"),
    EACH := Row("each further call in flight", "calls", "each_kib", "KiB"),
    EACH_HTTP2 := Row("each further call in flight, HTTP/2", "calls-http2", "each_kib", "KiB"),
    IDLE := Row("each of 2,000 idle connections", "idle", "each_kib", "KiB"),
    STREAM := Row("200 MB to a slow reader adds", "stream", "added_mib", "MiB"),
    STREAM_HTTP2 := Row("200 MB to a slow reader adds, HTTP/2", "stream-http2", "added_mib", "MiB"),
]
BOUNDS = [
    Bound(EACH, ("nginx", "HAProxy"), 1, 0.6),
    Bound(IDLE, (), 20),
    Bound(STREAM, (), 3),
    Bound(STREAM_HTTP2, (), 3),
    *(Bound(row, ("before",)) for row in (ONE, EACH, EACH_HTTP2, IDLE)),
]


def trial(load: str, target: str) -> Figures:
    return play(LOADS[load](target))


def add_options(parser: argparse.ArgumentParser) -> None:
    add_peers(parser, "nginx", "haproxy")
    add_rows(parser, LOADS)
    parser.add_argument("--rounds", type=positive, help="default: 3, or 1 with --quick")


def run(options: Options) -> bool:
    rounds = options.rounds or (1 if options.quick else 3)
    trials = {
        (load, title): partial(trial, load, target)
        for load in options.rows
        for target, title in options.titles().items()
        if load == "calls" or target not in PEERS
    }
    results = interleave(trials, rounds)
    preamble(f"{rounds} rounds")
    return report(ROWS, BOUNDS, results, list(options.binaries.values()))
