"""An incident played over real sockets: the calls, a gateway that fails them on cue, and the caller."""

import asyncio
import contextlib
import random
import re
from dataclasses import dataclass

from footprint.wire import BROKEN, head, read_body, request

HEALTHY_BEFORE = 4
HEALTHY_AFTER = 8
TIMEOUT = 10


@dataclass(frozen=True)
class Incident:
    title: str
    fate: str
    share: float
    seconds: float
    # For breakerd, at 100 calls a second. None: any number.
    most_doomed: int | None
    most_refused: int


@dataclass(frozen=True)
class PlannedCall:
    at: float
    fate: str
    takes_ms: int


def schedule(incident: Incident, rate: float, seed: int) -> list[PlannedCall]:
    dice, calls, at = random.Random(seed), [], 0.0
    while (at := at + dice.expovariate(rate)) < HEALTHY_BEFORE + incident.seconds + HEALTHY_AFTER:
        bad = 0 <= at - HEALTHY_BEFORE < incident.seconds and dice.random() < incident.share
        takes_ms = round((10 if bad else 50) * dice.lognormvariate(0, 0.4))
        calls.append(PlannedCall(at, incident.fate if bad else "good", takes_ms))
    return calls


async def read_message(reader: asyncio.StreamReader) -> bytes:
    """Returns its head, in lower case."""
    its_head = (await reader.readuntil(b"\r\n\r\n")).lower()
    async for _ in read_body(reader, its_head):
        pass
    return its_head


async def obedient_gateway(calls: list[PlannedCall], arrived: set[int]) -> asyncio.Server:
    """Gives each call its planned fate, and notes its number in `arrived`."""

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(*BROKEN, asyncio.CancelledError), contextlib.closing(writer):
            while True:
                call = PlannedCall(0, "good", 0)
                if number := re.search(rb"\nx-call: (\d+)", await read_message(reader)):
                    arrived.add(int(number[1]))
                    call = calls[int(number[1])]
                if call.fate == "hang":
                    await reader.read()
                    return
                await asyncio.sleep(call.takes_ms / 1000)
                status = "200 OK" if call.fate == "good" else "500 Internal Server Error"
                writer.write(head(f"HTTP/1.1 {status}", "content-length: 2") + b"{}")

    return await asyncio.start_server(serve, "127.0.0.1", 0, backlog=4096)


async def send_all(port: int, calls: list[PlannedCall]) -> tuple[list[float], int]:
    """Starts each call on time, whether or not earlier ones have ended.

    Returns how late each one started, and how many got no response at all.
    """
    idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
    clock, lateness, unanswered = asyncio.get_running_loop().time, [], 0

    async def send(number: int) -> None:
        nonlocal unanswered
        while idle and idle[-1][0].at_eof():
            idle.pop()[1].close()
        reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
        writer.write(request("POST /v1/charges", f"x-call: {number}", length=2))
        try:
            reusable = b"connection: close" not in await asyncio.wait_for(read_message(reader), TIMEOUT + 2)
        except BROKEN:
            reusable = False
            unanswered += 1
        if reusable:
            idle.append((reader, writer))
        else:
            writer.close()

    began = clock()
    async with asyncio.TaskGroup() as group:
        for number, call in enumerate(calls):
            await asyncio.sleep(began + call.at - clock())
            lateness.append(clock() - began - call.at)
            group.create_task(send(number))
    for _, writer in idle:
        writer.close()
    return lateness, unanswered
