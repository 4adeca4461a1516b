#!/usr/bin/env python3
"""How well a breaker judges: the same incidents through breakerd and its peers, over real sockets.

Calls arrive at random (seeded): 4 s healthy, the incident, 8 s healthy. Each call's fate is fixed beforehand; a good
call takes about 50 ms, and every proxy gives up after 10 s. breakerd runs its default breaker, and each peer the
nearest thing it has to "open after 5 failures, try again after 2 s". A breaker should keep two costs low:
  doomed   calls that reached the gateway and failed there
  refused  calls that the gateway would have served, and that never reached it
Exits 1 if breakerd's median passes a bound (they apply at 100 calls a second), or if the machine could not keep time.
"""

import asyncio
import contextlib
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from rig.incident import TIMEOUT, Incident, PlannedCall, obedient_gateway, schedule, send_all
from rig.peers import PEERS, Job
from rig.report import machine, table
from rig.targets import parse, parser_for, positive, proxy

BOUNDED_RATE = 100
LONGEST_STALL = 0.15
MOST_TRIES = 2
INCIDENTS = {
    "down": Incident("down 15 s", "fail", 1, 15, most_doomed=40, most_refused=100),
    "hang": Incident("hang 15 s", "hang", 1, 15, most_doomed=400, most_refused=150),
    "brownout": Incident("30% fail for 15 s", "fail", 0.3, 15, most_doomed=None, most_refused=50),
    "blip": Incident("blip 0.3 s", "fail", 1, 0.3, most_doomed=12, most_refused=70),
}


@dataclass
class Costs:
    doomed: int
    refused: int
    lateness: list[float]
    unanswered: int


async def play(targets: list[str], calls: list[PlannedCall]) -> dict[str, Costs]:
    """Through all targets at once, each with a gateway of its own."""
    arrived: dict[str, set[int]] = {target: set() for target in targets}
    with contextlib.ExitStack() as stack:
        ports = []
        for target in targets:
            gateway = stack.enter_context(contextlib.closing(await obedient_gateway(calls, arrived[target])))
            job = Job(gateway.sockets[0].getsockname()[1], timeout=TIMEOUT, room=len(calls), breaker=True)
            # In a thread, because this loop's gateway must answer the call that shows the proxy is ready.
            ports.append((await asyncio.to_thread(stack.enter_context, proxy(target, job))).port)
        await asyncio.sleep(1)
        sent = await asyncio.gather(*(send_all(port, calls) for port in ports))
    good = {number for number, call in enumerate(calls) if call.fate == "good"}
    return {
        target: Costs(len(arrived[target] - good), len(good - arrived[target]), *how)
        for target, how in zip(targets, sent, strict=True)
    }


def run(targets: list[str], name: str, rate: int, seed: int) -> dict[str, Costs]:
    """A stall of the machine sends calls in a bunch, which distorts the counts, so such a run is repeated."""
    for _ in range(MOST_TRIES):
        costs = asyncio.run(play(targets, schedule(INCIDENTS[name], rate, seed)))
        if (stall := max(max(cost.lateness) for cost in costs.values())) <= LONGEST_STALL:
            break
        print(f"{name}, seed {seed}: a call started {stall:.2f} s late", file=sys.stderr)
    counts = ", ".join(f"{target} {cost.doomed}/{cost.refused}" for target, cost in costs.items())
    print(f"{name}, seed {seed}: {counts}", file=sys.stderr)
    return costs


def medians(seeds: list[Costs]) -> tuple[float, float]:
    return statistics.median(one.doomed for one in seeds), statistics.median(one.refused for one in seeds)


def is_within_bounds(incident: Incident, seeds: list[Costs]) -> bool:
    doomed, refused = medians(seeds)
    return (incident.most_doomed is None or doomed <= incident.most_doomed) and refused <= incident.most_refused


def extremes(seeds: list[Costs]) -> str:
    doomed, refused = [one.doomed for one in seeds], [one.refused for one in seeds]
    return f"{min(doomed)}-{max(doomed)} / {min(refused)}-{max(refused)}"


def report(results: dict[Incident, dict[str, list[Costs]]], titles: dict[str, str], bounded: bool) -> bool:
    """Returns whether the bounds hold."""
    lines, holds = [], True
    for incident, by_target in results.items():
        line = [incident.title]
        for target, seeds in by_target.items():
            missed = bounded and target not in PEERS and not is_within_bounds(incident, seeds)
            holds &= not missed
            line.append("{:g} / {:g}".format(*medians(seeds)) + (", **missed**" if missed else ""))
        lines.append(line + [f"{incident.most_doomed or 'any'} / {incident.most_refused}"] * bounded)
    table(["doomed / refused, median", *titles.values(), *["breakerd, at most"] * bounded], lines)
    ranges = [[incident.title, *map(extremes, by_target.values())] for incident, by_target in results.items()]
    table(["least-most", *titles.values()], ranges)
    runs = [one for by_target in results.values() for seeds in by_target.values() for one in seeds]
    lateness = [late for one in runs for late in one.lateness]
    p99_ms, unanswered = statistics.quantiles(lateness, n=100)[98] * 1000, sum(one.unanswered for one in runs)
    punctuality = f"99% started within {p99_ms:.0f} ms of their time and all within {max(lateness) * 1000:.0f} ms"
    print(f"Of {len(lateness):,} calls, {punctuality}; {unanswered} got no response.")
    if max(lateness) > LONGEST_STALL:
        print("\n**These counts are distorted**: the machine could not keep time. Use fewer --jobs or --peers.")
        return False
    return holds


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--incident", nargs="+", action="extend", choices=INCIDENTS, help="default: all")
    parser.add_argument("--rate", type=positive, default=BOUNDED_RATE, help="calls a second (default 100)")
    parser.add_argument("--seeds", type=positive, default=5, help="how many (default 5)")
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--jobs", type=positive, help="runs at once (default: as many as make 2,000 calls a second)")
    options, titles = parse(parser)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    with ProcessPoolExecutor(options.jobs or max(1, 2000 // (options.rate * len(titles)))) as pool:
        runs = {
            INCIDENTS[name]: [pool.submit(run, list(titles), name, options.rate, seed) for seed in seeds]
            for name in options.incident or INCIDENTS
        }
    results = {
        incident: {target: [one.result()[target] for one in by_seed] for target in titles}
        for incident, by_seed in runs.items()
    }
    print(f"{options.rate} calls a second, seeds {seeds[0]} to {seeds[-1]}, on {machine()}.\n")
    sys.exit(0 if report(results, titles, bounded=options.rate == BOUNDED_RATE) else 1)


if __name__ == "__main__":
    main()
