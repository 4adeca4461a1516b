"""Measures how well a breaker judges, by playing the same incidents through breakerd and its peers over real sockets.

Calls arrive at random (seeded): 4 s healthy, the incident, 8 s healthy. Every proxy gives up after 10 s. breakerd runs
its default breaker, and each peer the nearest thing it has to "open after 5 failures, try again after 2 s". Where there
are replicas, breakerd's share a Valkey, which needs valkey-server. A breaker should keep three costs low:
  doomed   calls that reached the gateway and failed there
  refused  calls that the gateway would have served if sent at once, and that never reached it
  delayed  calls that reached it over 0.25 s late
Exits 1 if breakerd's median passes a bound (they apply at 100 calls a second), or if the machine could not keep time.
"""

import argparse
import asyncio
import contextlib
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from harness.gateway import listen, serving
from rig.incident import TIMEOUT, Incident, PlannedCall, Play, schedule
from rig.options import Options, add_peers, positive
from rig.peers import PEERS, Job
from rig.report import machine, table
from rig.targets import DEFAULTS, fleet, proxy

BOUNDED_RATE = 100
LONGEST_STALL = 0.15
DELAYED_AFTER = 0.25
MOST_TRIES = 2
INCIDENTS = {
    "hang": Incident("hang 15 s", "hang", 15, 70, 70),
    "slow-hang": Incident("hang 15 s, calls take 500 ms", "hang", 15, 230, 200, latency=0.5, spread=0.5),
    "down": Incident("down 15 s", "fail", 15, 40, 60),
    "blip": Incident("blip 0.3 s", "fail", 0.3, 14, 25),
    "brownout": Incident("30% fail for 15 s", "fail", 15, None, 20, share=0.3),
    "pause": Incident("pause 1.5 s", "pause", 1.5, 0, 0),
    "slowdown": Incident("20 times slower for 15 s", "slow", 15, 0, 0),
    "none": Incident("none, with a long tail", "good", 15, 0, 0, most_delayed=2, spread=0.8),
    "fleet-hang": Incident("hang 15 s, 20 replicas", "hang", 15, 140, 130, replicas=20),
    "fleet-down": Incident("down 15 s, 20 replicas", "fail", 15, 70, 90, replicas=20),
}


@dataclass
class Costs:
    doomed: int
    refused: int
    delayed: int
    lateness: list[float]
    unanswered: int


def costs_of(play: Play) -> Costs:
    calls, arrivals = play.calls, play.arrivals
    return Costs(
        sum(play.would_fail(number, arrival) for number, arrival in arrivals.items()),
        sum(number not in arrivals and not play.would_fail(number, call.at) for number, call in enumerate(calls)),
        sum(arrival - calls[number].at > DELAYED_AFTER for number, arrival in arrivals.items()),
        play.lateness,
        play.unanswered,
    )


def start_replicas(stack: contextlib.AsyncExitStack, target: str, job: Job, replicas: int) -> list[int]:
    settings = stack.enter_context(fleet())[1] if replicas > 1 and target not in PEERS else DEFAULTS
    return [stack.enter_context(proxy(target, job, settings)).port for _ in range(replicas)]


async def play_all(targets: list[str], incident: Incident, calls: list[PlannedCall]) -> dict[str, Costs]:
    """Plays an incident through all targets at once, each with a gateway of its own."""
    plays, ports = {target: Play(incident, calls) for target in targets}, {}
    async with contextlib.AsyncExitStack() as stack:
        for target, play in plays.items():
            port = await stack.enter_async_context(serving(play.respond, listen()))
            job = Job(port, timeout=TIMEOUT, room=len(calls), breaker=True)
            # The proxies start in a thread, because this loop must respond to the call that shows a proxy is ready.
            ports[target] = await asyncio.to_thread(start_replicas, stack, target, job, incident.replicas)
        await asyncio.sleep(1)
        await asyncio.gather(*(play.send_all(ports[target]) for target, play in plays.items()))
    return {target: costs_of(play) for target, play in plays.items()}


def play_one(targets: list[str], name: str, rate: int, seed: int) -> dict[str, Costs]:
    """Plays one incident with one seed.

    A run is repeated if the machine stalls, since calls then go out in a bunch and distort the counts.
    """
    for _ in range(MOST_TRIES):
        costs = asyncio.run(play_all(targets, INCIDENTS[name], schedule(INCIDENTS[name], rate, seed)))
        if (stall := max(max(cost.lateness) for cost in costs.values())) <= LONGEST_STALL:
            break
        print(f"{name}, seed {seed}: a call started {stall:.2f} s late", file=sys.stderr)
    counts = ", ".join(f"{target} {cost.doomed}/{cost.refused}/{cost.delayed}" for target, cost in costs.items())
    print(f"{name}, seed {seed}: {counts}", file=sys.stderr)
    return costs


def medians(seeds: list[Costs]) -> list[float]:
    return [statistics.median(getattr(one, cost) for one in seeds) for cost in ("doomed", "refused", "delayed")]


def bounds(incident: Incident) -> list[int | None]:
    return [incident.most_doomed, incident.most_refused, incident.most_delayed]


def is_within_bounds(incident: Incident, seeds: list[Costs]) -> bool:
    return all(most is None or cost <= most for cost, most in zip(medians(seeds), bounds(incident), strict=True))


def extremes(seeds: list[Costs]) -> str:
    doomed, refused = [one.doomed for one in seeds], [one.refused for one in seeds]
    return f"{min(doomed)}-{max(doomed)} / {min(refused)}-{max(refused)}"


def report(results: dict[Incident, dict[str, list[Costs]]], titles: dict[str, str], bounded: bool) -> bool:
    """Prints the tables, and returns whether the bounds hold."""
    lines, holds = [], True
    for incident, by_target in results.items():
        line = [incident.title]
        for target, seeds in by_target.items():
            missed = bounded and target not in PEERS and not is_within_bounds(incident, seeds)
            holds &= not missed
            line.append("{:g} / {:g} / {:g}".format(*medians(seeds)) + (", **missed**" if missed else ""))
        lines.append(line + [" / ".join("any" if most is None else str(most) for most in bounds(incident))] * bounded)
    table(["doomed / refused / delayed, median", *titles.values(), *["breakerd, at most"] * bounded], lines)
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


def add_options(parser: argparse.ArgumentParser) -> None:
    add_peers(parser, "haproxy", "envoy", "traefik", "caddy")
    parser.add_argument("--rows", nargs="+", choices=INCIDENTS, default=list(INCIDENTS), help="default: all")
    parser.add_argument("--rate", type=positive, default=BOUNDED_RATE, help="calls a second (default 100)")
    parser.add_argument("--seeds", type=positive, help="how many (default: 5, or 1 with --quick)")
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--jobs", type=positive, help="runs at once (default: as many as make 2,000 calls a second)")


def run(options: Options) -> bool:
    titles = options.titles()
    seeds = range(options.first_seed, options.first_seed + (options.seeds or (1 if options.quick else 5)))
    with ProcessPoolExecutor(options.jobs or max(1, 2000 // (options.rate * len(titles)))) as pool:
        runs = {
            INCIDENTS[name]: [pool.submit(play_one, list(titles), name, options.rate, seed) for seed in seeds]
            for name in options.rows
        }
    results = {
        incident: {target: [one.result()[target] for one in by_seed] for target in titles}
        for incident, by_seed in runs.items()
    }
    print(f"{options.rate} calls a second, seeds {seeds[0]} to {seeds[-1]}, on {machine()}.\n")
    return report(results, titles, bounded=options.rate == BOUNDED_RATE)
