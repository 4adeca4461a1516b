"""Checks that memory stays flat through mixed traffic with faults, outages and reloads.

Half of the callers speak HTTP/2. Keys are kept for a few seconds, so that the journal reaches its size early.
The first fifth of the run is the warm-up. Needs openssl.
"""

import argparse
import asyncio
import contextlib
import random
import signal
import statistics
import time
from functools import partial

from harness import KIB
from harness.channel import BROKEN
from rig.caller import Caller, Request, play
from rig.options import Options, positive
from rig.report import table
from rig.scripted import behind
from rig.targets import Settings, sidecar

CALLERS = 20
PAUSE = 0.08
# Each period has one reload, and ends in two seconds of outage.
PERIOD = 20
MOST_GROWTH_MIB = 0.5
ROUTE = """
[routes.gateway]
methods = ["GET", "POST"]
timeout = "500ms"
breaker.cooldown = "500ms"
retry = { resend_writes_with_header = "idempotency-key", backoff = "10ms" }
"""
SETTINGS = Settings('access_log = "access.log"\nkeep_keys = "10s"', tables=ROUTE)
SHARES = {
    ("bytes", 500): 880,
    ("bytes", 200 * KIB): 20,
    ("status", 402): 40,
    ("status", 503): 25,
    ("reset", 0): 10,
    ("cut", 500): 10,
    ("cut", 100 * KIB): 10,
    ("hang", 0): 5,
}


async def keep_calling(port: int, seed: int, began: float, seconds: int) -> None:
    dice = random.Random(seed)
    while time.monotonic() - began < seconds:
        with (
            contextlib.closing(await Caller.connect(port, http2=seed % 2 == 1)) as caller,
            contextlib.suppress(*BROKEN),
        ):
            while dice.random() > 0.05:
                await asyncio.sleep(dice.uniform(0, 2 * PAUSE))
                in_outage = (time.monotonic() - began) % PERIOD > PERIOD - 2
                action, number = ("status", 500) if in_outage else dice.choices(list(SHARES), list(SHARES.values()))[0]
                request = Request(action, number, size=300 if dice.random() > 0.02 else 100 * KIB)
                if dice.random() < 0.02:
                    await request.send(caller.channel())
                    break
                if not await request.is_served(caller.channel()):
                    break


async def soak(binary: str, seconds: int) -> tuple[int, list[float]]:
    """Returns the number of calls, and the median of resident memory in each fifth."""
    async with behind(partial(sidecar, binary, settings=SETTINGS)) as (server, _):
        began, samples = time.monotonic(), []
        async with asyncio.TaskGroup() as callers:
            for seed in range(CALLERS):
                callers.create_task(keep_calling(server.port, seed, began, seconds))
            for second in range(seconds):
                await asyncio.sleep(began + second + 1 - time.monotonic())
                samples.append(server.process.resident_mib())
                if second % PERIOD == 0:
                    server.process.child.send_signal(signal.SIGHUP)
        for code in ("circuit_open", "timeout", "connection_lost"):
            if not server.metric("breakerd_errors_total", code=code):
                raise SystemExit(f"the soak of {binary} met no {code}")
        fifths = [statistics.median(samples[n * seconds // 5 : (n + 1) * seconds // 5]) for n in range(5)]
        return int(server.metric("breakerd_calls_total")), fifths


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--periods", type=positive, help=f"of {PERIOD} s (default: 30, or 5 with --quick)")


def run(options: Options) -> bool:
    lines, seconds = [], PERIOD * (options.periods or (5 if options.quick else 30))
    for binary, label in options.binaries.items():
        calls, fifths = play(soak(binary, seconds))
        verdict = "ok" if (growth := fifths[-1] - fifths[1]) <= MOST_GROWTH_MIB else "**missed**"
        sizes = " ".join(f"{fifth:.1f}" for fifth in fifths)
        lines.append([label, f"{calls:,}", sizes, f"{growth:.2f} MiB", f"{MOST_GROWTH_MIB} MiB", verdict])
    table([f"{seconds} s", "calls", "MiB in each fifth", "growth", "bound", ""], lines)
    return all(line[-1] == "ok" for line in lines)
