"""Counts a call's instructions and system calls against a budget. Counting needs no quiet machine.

Runs a release binary under callgrind twice, for N and for 2N keyed calls, one after another on one connection.
The difference leaves out starting and stopping. Needs valgrind, nginx and openssl.
"""

import argparse
import itertools
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

from harness.process import program
from harness.sidecar import Sidecar
from rig.call import CHARGE, connect, exchange, expect
from rig.options import Options, positive
from rig.peers import Job
from rig.refusal import CIRCUIT_OPEN, open_circuit
from rig.report import table
from rig.targets import NO_FOLDER, sidecar
from rig.upstream import fast_gateway


@dataclass
class Budget:
    title: str
    start: Callable[..., AbstractContextManager[Sidecar]]
    response: bytes
    instructions: int
    system_calls: float
    has_folder: bool = True


# The budgets are about 10% above the counts on x86-64, for other compilers and C libraries. Lower them as counts fall.
# valgrind hides the CPU's SHA instructions, so a key's hash counts as some 3,000. A lone caller pays for a whole commit
# of the journal, three to five system calls as its threads happen to meet, which a busy sidecar shares among many.
RELAYED = b"HTTP/1.1 200 "
BUDGETS = [
    Budget("a call relayed over HTTP", sidecar, RELAYED, instructions=64_500, system_calls=12.5),
    Budget("the same, with no folder", partial(sidecar, settings=NO_FOLDER), RELAYED, 57_000, 6.9, has_folder=False),
    Budget("a refusal while open", open_circuit, CIRCUIT_OPEN, instructions=32_000, system_calls=3.5),
]


def totals(budget: Budget, path: str, job: Job, calls: int) -> tuple[int, int]:
    """Returns the instructions and system calls of a whole run."""
    callgrind = [program("valgrind"), "--tool=callgrind", "--trace-syscalls=yes", "--callgrind-out-file=counts"]
    with budget.start(path, job, under=[*callgrind, "--vgdb=no", "--log-file=trace"]) as server:
        if server.journal()["on_disk"] != budget.has_folder:
            raise SystemExit(f"{path}: the journal was not in the state that is being measured")
        with connect(server.port) as connection:
            for _ in range(calls):
                expect(exchange(connection, CHARGE.fresh()), budget.response)
        # callgrind writes its counts as the program exits.
        server.process.stop()
        [instructions] = re.findall(r"(?m)^totals: (\d+)", (server.process.folder / "counts").read_text())
        names = re.findall(r"SYSCALL\[[\d,]+\]\( *\d+\) (\w+)", (server.process.folder / "trace").read_text())
        if not names:
            raise SystemExit("valgrind traced no system calls")
        # Reading the clock is a system call only under valgrind.
        return int(instructions), len(names) - names.count("sys_clock_gettime")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--calls", type=positive, metavar="N", help="default: 500, or 200 with --quick")


def run(options: Options) -> bool:
    lines, calls = [], options.calls or (200 if options.quick else 500)
    with fast_gateway(cpu=None) as upstream:
        for budget, (binary, label) in itertools.product(BUDGETS, options.binaries.items()):
            short, long = (totals(budget, binary, upstream.http, calls * n) for n in (1, 2))
            instructions, system_calls = ((more - less) / calls for less, more in zip(short, long, strict=True))
            within = instructions <= budget.instructions and system_calls <= budget.system_calls
            counts = f"{instructions:,.0f}", f"{budget.instructions:,}", f"{system_calls:.2f}", f"{budget.system_calls}"
            lines.append([budget.title, label, *counts, "ok" if within else "**over**"])
    table(["", "", "instructions", "budget", "system calls", "budget", ""], lines)
    return all(line[-1] == "ok" for line in lines)
