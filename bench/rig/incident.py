"""This module plays an incident over real sockets: it plans the calls, sends them, and scripts the gateway."""

import asyncio
import random
import re
from dataclasses import dataclass, field
from typing import Literal

from harness.channel import BROKEN, discard_body
from harness.http1 import Http1

HEALTHY_BEFORE = 4
HEALTHY_AFTER = 8
TIMEOUT = 10
FAILS_AFTER = 0.01
SLOWDOWN = 20
CHARGE = {":method": "POST", ":path": "/v1/charges", ":authority": "localhost", "content-length": "2"}

Fate = Literal["good", "fail", "hang", "pause", "slow"]


@dataclass(frozen=True)
class Incident:
    title: str
    fate: Fate
    seconds: float
    # These bounds apply to breakerd at 100 calls a second. None allows any number.
    most_doomed: int | None
    most_refused: int
    most_delayed: int | None = None
    share: float = 1
    # A good call's latency is log-normal, with a median of `latency` seconds and a sigma of `spread`.
    latency: float = 0.05
    spread: float = 0.4
    replicas: int = 1


@dataclass(frozen=True)
class PlannedCall:
    at: float
    replica: int
    is_vulnerable: bool
    # This is the call's latency, as a multiple of the median.
    slowness: float


def schedule(incident: Incident, rate: float, seed: int) -> list[PlannedCall]:
    dice, calls, at = random.Random(seed), [], 0.0
    while (at := at + dice.expovariate(rate)) < HEALTHY_BEFORE + incident.seconds + HEALTHY_AFTER:
        replica, is_vulnerable = dice.randrange(incident.replicas), dice.random() < incident.share
        calls.append(PlannedCall(at, replica, is_vulnerable, dice.lognormvariate(0, incident.spread)))
    return calls


async def read_message(connection: Http1) -> bytes:
    """Reads a whole request or response, and returns its head in lower case."""
    await connection.receive_head()
    await discard_body(connection)
    return connection.head.lower()


@dataclass
class Play:
    """A play is one target's run of an incident.

    A proxy may hold a call back, so the call's fate depends on when it reaches the gateway.
    """

    incident: Incident
    calls: list[PlannedCall]
    began: float = 0
    arrivals: dict[int, float] = field(default_factory=dict)
    lateness: list[float] = field(default_factory=list)
    unanswered: int = 0

    def now(self) -> float:
        return asyncio.get_running_loop().time() - self.began

    def fate(self, call: PlannedCall, arrival: float) -> Fate:
        is_struck = call.is_vulnerable and 0 <= arrival - HEALTHY_BEFORE < self.incident.seconds
        return self.incident.fate if is_struck else "good"

    def would_fail(self, number: int, arrival: float) -> bool:
        return self.fate(self.calls[number], arrival) in ("fail", "hang")

    async def respond(self, connection: Http1) -> None:
        """Acts as the gateway's script for one request."""
        fate: Fate = "good"
        if number := re.search(rb"\nx-call: (\d+)", await read_message(connection)):
            call, arrival = self.calls[int(number[1])], self.now()
            self.arrivals[int(number[1])] = arrival
            if (fate := self.fate(call, arrival)) == "hang":
                await connection.reader.read()
                connection.abort()
                return
            median = {"fail": FAILS_AFTER, "slow": SLOWDOWN * self.incident.latency}
            paused = HEALTHY_BEFORE + self.incident.seconds - arrival if fate == "pause" else 0
            await asyncio.sleep(paused + call.slowness * median.get(fate, self.incident.latency))
        connection.send_head({":status": "500" if fate == "fail" else "200", "content-length": "0"})

    async def send_all(self, ports: list[int]) -> None:
        """Starts each call on time, whether or not earlier ones have ended."""
        pools: list[list[Http1]] = [[] for _ in ports]
        self.began = asyncio.get_running_loop().time()
        async with asyncio.TaskGroup() as group:
            for number, call in enumerate(self.calls):
                await asyncio.sleep(call.at - self.now())
                self.lateness.append(self.now() - call.at)
                group.create_task(self.send(number, ports[call.replica], pools[call.replica]))
        for pool in pools:
            for connection in pool:
                connection.writer.close()

    async def send(self, number: int, port: int, idle: list[Http1]) -> None:
        while idle and idle[-1].reader.at_eof():
            idle.pop().writer.close()
        connection = idle.pop() if idle else Http1(*await asyncio.open_connection("127.0.0.1", port))
        try:
            connection.send_head(CHARGE | {"x-call": str(number)})
            await connection.send(b"{}", end=True)
            reusable = b"connection: close" not in await asyncio.wait_for(read_message(connection), TIMEOUT + 2)
        except BROKEN:
            reusable = False
            self.unanswered += 1
        if reusable:
            idle.append(connection)
        else:
            connection.writer.close()
