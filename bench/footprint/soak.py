"""Mixed traffic with faults, outages and reloads, at a steady rate."""

import asyncio
import random
import signal
import time
from collections import Counter

from . import KIB
from .sidecar import Sidecar
from .wire import BROKEN, Client, request

CALLERS = 20
PAUSE = 0.08
# Each period has one reload, and ends in two seconds of outage.
PERIOD = 20
SETTINGS = """
access_log = "stdout"
[routes.all]
methods = ["GET", "POST"]
timeout = "500ms"
breaker.cooldown = "500ms"
retry = { resend_writes_with_header = "idempotency-key", backoff = "10ms" }
"""
SHARES = {
    "/bytes/500": 880,
    f"/bytes/{200 * KIB}": 20,
    "/status/402": 40,
    "/status/503": 25,
    "/reset/0": 10,
    "/cut/500": 10,
    f"/cut/{100 * KIB}": 10,
    "/hang/0": 5,
}


async def soak(sidecar: Sidecar, seconds: int) -> tuple[list[int], Counter[int]]:
    """Returns the resident memory at each second, and how many calls got each status (0 for none)."""
    began, statuses = time.monotonic(), Counter[int]()

    async def call_until_the_end(dice: random.Random) -> None:
        client = await Client.connect(sidecar.port)
        while (now := time.monotonic() - began) < seconds:
            in_outage = now % PERIOD > PERIOD - 2
            path = "/status/500" if in_outage else dice.choices(list(SHARES), list(SHARES.values()))[0]
            key = [f"idempotency-key: {dice.getrandbits(128):x}"] if dice.random() < 0.7 else []
            length = dice.choices([0, 300, 100 * KIB], [30, 68, 2])[0]
            client.writer.write(request(f"{'POST' if length else 'GET'} {path}", *key, length=length))
            try:
                status = await client.response() if dice.random() > 0.02 else 0
            except BROKEN:
                status = 0
            statuses[status] += 1
            if status == 0 or dice.random() < 0.05:
                client.close()
                client = await Client.connect(sidecar.port)
            await asyncio.sleep(dice.uniform(0, 2 * PAUSE))
        client.close()

    samples = []
    async with asyncio.TaskGroup() as callers:
        for seed in range(CALLERS):
            callers.create_task(call_until_the_end(random.Random(seed)))
        for second in range(seconds):
            await asyncio.sleep(began + second + 1 - time.monotonic())
            samples.append(sidecar.memory())
            if second % PERIOD == 0:
                sidecar.process.send_signal(signal.SIGHUP)
    return samples, statuses
