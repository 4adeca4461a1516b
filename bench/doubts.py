"""Times how soon an outage's doubts end by themselves, and what a list of 100,000 doubts costs.

recovery: The simulator books 200 payments and fails them all, on a lone sidecar and on three replicas with default
settings. Each replica has a handler that looks payments up at the simulator. Needs valkey-server.

list: A sidecar holds 50,000 open and 50,000 resolved doubts. The run times searches, pages, exports and payments, and
then adds open doubts until some are dropped. Needs nginx and openssl. The rows for the status page also need Chromium
and the Python package playwright, and are left out without them.
"""

import argparse
import asyncio
import bisect
import contextlib
import importlib.util
import itertools
import json
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from typing import Any

from harness.gateway import Gateway, read_request, respond
from harness.http1 import Http1
from harness.process import Sandbox, installed
from harness.process import run as run_program
from harness.sidecar import Sidecar, Simulator, fetch
from rig import PROXY_CPU
from rig.call import Call, connect, exchange, expect
from rig.load import Figures, paced
from rig.options import Options, add_rows, positive
from rig.report import machine, number, table
from rig.targets import Settings, fleet, scratch, sidecar
from rig.upstream import FAILING_PATH, fast_gateway

MOST_RECOVERY_SECONDS = 60
RATE_LIMIT = 5
OUTAGE_SECONDS = 15
CALLS_PER_SECOND = 10

MOST_SEARCH_MS = 20
# The status page shows this many rows, and the sidecar resolves at most `BATCH` doubts in one request.
PAGE = 25
BATCH = 1000
PAYMENTS_PER_SECOND = 500
# A sidecar keeps no more open doubts than this in any memory, so dropping resolved ones would make no room past it.
MOST_OPEN = 100_000
# Shadow mode keeps the failing route's circuit from blocking the calls that make the doubts.
ROUTES = f"""
    [routes.charge]
    path = "/v1/charges"
    [routes.failing]
    path = "{FAILING_PATH}"
    reference = {{ header = "Order" }}
    breaker.mode = "shadow"
"""


def verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def listed(server: Sidecar, query: str) -> Any:
    return json.loads(fetch(f"{server.admin_url}/internal/doubts?{query}"))


def total(server: Sidecar, state: str) -> int:
    return int(listed(server, f"state={state}&limit=1")["total"])


class Handler:
    """A handler answers questions by asking the simulator, and notes when each question arrives."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        self.arrivals: list[float] = []

    async def answer(self, connection: Http1) -> None:
        request = await read_request(connection)
        self.arrivals.append(time.monotonic())
        is_booked = await asyncio.to_thread(self._is_booked, json.loads(request.body)["reference"])
        await respond(connection, 200, {"outcome": "made" if is_booked else "unknown"}, close=False)

    def _is_booked(self, reference: str) -> bool:
        try:
            return bool(json.loads(fetch(f"{self._simulator.url}/v1/charges?order_id={reference}"))["data"])
        except HTTPException:
            return False

    def most_in_a_second(self) -> int:
        """Returns the most questions in any period of one second, wherever it begins."""
        times = sorted(self.arrivals)
        return max(bisect.bisect_left(times, first + 1) - index for index, first in enumerate(times))


def start_replica(sandbox: Sandbox, binary: str, simulator: Simulator, handler: Handler, tables: str) -> Sidecar:
    config = f"""
        [upstreams.gateway]
        url = "{simulator.url}"
        [routes.charge]
        path = "/v1/charges"
        reference = {{ json = "/order_id" }}
        reconcile.url = "{sandbox.own(Gateway(handler.answer)).url}/reconcile"
        {tables}\n"""
    replica = Sidecar.start(sandbox, binary, config)
    if tables:
        replica.wait_for_fleet()
    return replica


def book_and_fail(simulator: Simulator, replicas: Sequence[Sidecar], payments: int) -> None:
    """Puts payments in doubt. The gateway is slow, so that all are in flight before a failure opens the circuit."""

    def pay(order: int) -> None:
        url = f"{replicas[order % len(replicas)].url}/v1/charges"
        fetch(url, {"amount": 1200, "order_id": f"order-{order}"}, status=500)

    simulator.set_faults(errors=1, after_charging=True, latency="2s")
    with ThreadPoolExecutor(payments) as pool:
        list(pool.map(pay, range(payments)))
    simulator.set_faults(errors=1)
    if len(simulator.booked("succeeded")) != payments:
        raise SystemExit("the gateway did not book every payment")


def keep_calling(replicas: Sequence[Sidecar], until: Callable[[], bool]) -> None:
    """Sends reads, which make no new doubts, since a circuit needs calls to find that the gateway has recovered."""
    for replica in itertools.cycle(replicas):
        if until():
            return
        with contextlib.suppress(HTTPException):
            fetch(f"{replica.url}/v1/charges?order_id=order-0")
        time.sleep(1 / CALLS_PER_SECOND)


def recover(binary: str, size: int, tables: str, payments: int) -> tuple[float, Handler]:
    """Returns the seconds from the gateway's recovery until no replica has an open doubt, and the handler."""
    with scratch() as sandbox:
        simulator = Simulator.start(sandbox, binary)
        handler = Handler(simulator)
        replicas = [start_replica(sandbox, binary, simulator, handler, tables) for _ in range(size)]
        book_and_fail(simulator, replicas, payments)
        repair_at = time.monotonic() + OUTAGE_SECONDS
        keep_calling(replicas, lambda: time.monotonic() > repair_at)
        if any(total(replica, "open") != payments for replica in replicas):
            raise SystemExit("not every payment was in doubt at the end of the outage")

        def is_over() -> bool:
            if time.monotonic() > repair_at + 5 * MOST_RECOVERY_SECONDS:
                raise SystemExit(f"{total(replicas[0], 'open')} doubts were never resolved")
            return all(replica.journal()["in_doubt"] == 0 for replica in replicas)

        simulator.set_faults()
        repaired = time.monotonic()
        keep_calling(replicas, is_over)
        took = time.monotonic() - repaired
        resolved = listed(replicas[0], "state=resolved")["doubts"]
        if [doubt["resolution"]["outcome"] for doubt in resolved] != ["made"] * payments:
            raise SystemExit("not every doubt was resolved as made")
        return took, handler


def measure_recovery(binary: str, options: Options) -> bool:
    payments = options.booked or (20 if options.quick else 200)
    runs = {"a lone sidecar": recover(binary, 1, "", payments)}
    with fleet() as (_, joining):
        runs["three replicas"] = recover(binary, 3, joining.tables, payments)
    lines = []
    for title, (took, handler) in runs.items():
        most = handler.most_in_a_second()
        is_met = took <= MOST_RECOVERY_SECONDS and most <= RATE_LIMIT
        lines.append([title, f"{took:.1f} s", str(len(handler.arrivals)), str(most), verdict(is_met)])
    columns = [f"all resolved after (at most {MOST_RECOVERY_SECONDS} s)", "questions"]
    table([f"{payments} booked doubts", *columns, f"most in one second (at most {RATE_LIMIT})", ""], lines)
    return all(line[-1] == "met" for line in lines)


def make_doubts(server: Sidecar, orders: Iterable[int]) -> None:
    failing = Call(FAILING_PATH)
    with connect(server.port) as connection:
        for order in orders:
            request = failing.fresh().replace(b"\r\n", b"\r\nOrder: order-%d\r\n" % order, 1)
            expect(exchange(connection, request), b"HTTP/1.1 500 ")


def milliseconds(action: Callable[[Any], object], arguments: Iterable[object]) -> list[float]:
    """Calls `action` with each argument, and returns how long each call took."""
    times = []
    for argument in arguments:
        began = time.perf_counter()
        action(argument)
        times.append((time.perf_counter() - began) * 1000)
    return times


def resolve_every_second_doubt(server: Sidecar) -> list[float]:
    """Returns each batch's time. Resolved doubts are no older than open ones, so age can't explain which go first."""

    def resolve(ids: list[str]) -> None:
        body = {"as": "made", "note": "ch_3MmlLrLkdIwHu7ix0snN0B15", "doubts": [{"id": it} for it in ids]}
        results = json.loads(fetch(f"{server.admin_url}/internal/doubts/resolve", body))["results"]
        if any(result["status"] != 200 for result in results):
            raise SystemExit("the sidecar refused to resolve a doubt")

    pages = (listed(server, f"offset={at}&limit={BATCH}") for at in range(0, total(server, "open"), BATCH))
    ids = [doubt["id"] for page in pages for doubt in page["doubts"]][::2]
    return milliseconds(resolve, (ids[at : at + BATCH] for at in range(0, len(ids), BATCH)))


def time_reads(binary: str, server: Sidecar, each: int, references: list[str]) -> dict[str, list[float]]:
    """Times each way of reading the list, and checks that it returns the rows that it should."""

    def page(query: str, rows: int = PAGE) -> None:
        if len(listed(server, f"limit={PAGE}&{query}")["doubts"]) != rows:
            raise SystemExit(f"?{query} did not return {rows} rows")

    def export(state: str) -> None:
        if fetch(f"{server.admin_url}/internal/doubts?state={state}&format=csv").count("\n") != 2 * each + 1:
            raise SystemExit("the export lacks rows")

    def command(reference: str) -> None:
        options = ("--admin-url", server.admin_url, "--reference", reference, "--state", "all")
        if reference not in run_program(binary, "doubts", *options):
            raise SystemExit(f"`breakerd doubts` did not find {reference}")

    queries = {
        "the first page": "offset=0",
        "a middle page": f"offset={each // 2}",
        "the last page": f"offset={each - PAGE}",
        "a filter by a cause that every doubt has": "state=all&cause=failure",
    }
    return {
        "a search by reference": milliseconds(lambda it: page(f"state=all&reference={it}", 1), references),
        **{title: milliseconds(page, [query] * 50) for title, query in queries.items()},
        "a filter by a cause that none has": milliseconds(lambda it: page(it, 0), ["state=all&cause=timeout"] * 50),
        "the CSV of all": milliseconds(export, ["all"] * 5),
        "`breakerd doubts --reference`": milliseconds(command, references[:20]),
    }


def time_status_page(server: Sidecar, references: list[str]) -> dict[str, list[float]]:
    chromium = installed("chromium")
    if not chromium or not importlib.util.find_spec("playwright"):
        return {}
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        tab = browser.new_page()

        def wait_for_row(start: str) -> None:
            # A locator polls ever more slowly, and this polls at each frame.
            tab.evaluate(
                """async (start) => {
                    while (!document.querySelector("td.payment")?.textContent.concat("\\n").startsWith(start)) {
                        await new Promise(requestAnimationFrame);
                    }
                }""",
                start,
            )

        def load(url: str) -> None:
            tab.goto(url)
            wait_for_row("order-")

        def search(reference: str) -> None:
            tab.get_by_label("Reference").fill(reference)
            tab.keyboard.press("Enter")
            wait_for_row(f"{reference}\n")

        return {
            "the status page, until it shows doubts": milliseconds(load, [server.admin_url] * 10),
            "a search on the status page": milliseconds(search, references[:20]),
        }


@contextlib.contextmanager
def reading(server: Sidecar, queries: Sequence[str]) -> Iterator[None]:
    """Sends the queries without pause. A thread would hold up the payments' timing, so this uses a process."""

    def read() -> None:
        for query in itertools.cycle(queries):
            fetch(f"{server.admin_url}/internal/doubts?{query}")

    reader = multiprocessing.get_context("fork").Process(target=read)
    reader.start()
    try:
        yield
        if not reader.is_alive():
            raise SystemExit("a read of the list failed while payments flowed")
    finally:
        reader.kill()
        reader.join()


def report_payments(server: Sidecar, each: int, references: list[str], seconds: int) -> None:
    def cell(figures: Figures, name: str) -> str:
        return f"{number(figures[name])} µs, {number(figures[name] / alone[name])} x"

    alone = paced(server, seconds, PAYMENTS_PER_SECOND)
    results = {"nothing else": alone}
    for title, queries in {
        "searches": [f"state=all&reference={reference}" for reference in references],
        "reads of the last page": [f"offset={each - PAGE}&limit={PAGE}"],
        "exports": ["state=all&format=csv"],
    }.items():
        with reading(server, queries):
            results[f"{title} without pause"] = paced(server, seconds, PAYMENTS_PER_SECOND)
    lines = [[title, cell(figures, "p50_us"), cell(figures, "p99_us")] for title, figures in results.items()]
    table([f"{PAYMENTS_PER_SECOND} payments a second, beside", "median latency", "p99"], lines)


def overfill(server: Sidecar, each: int, max_mib: int) -> bool:
    """Adds open doubts until one is dropped. Returns whether resolved ones went first, within max_memory."""
    lines, step = [], max(each // 5, 5000)
    for added in itertools.count(0, step):
        still_open, resolved = total(server, "open"), total(server, "resolved")
        dropped = each + added - still_open
        sizes = (server.process.resident_mib(), server.process.peak_mib())
        lines.append(
            [*(f"{it:,}" for it in (added, still_open, resolved, dropped)), *(f"{it:.0f} MiB" for it in sizes)]
        )
        if dropped:
            break
        make_doubts(server, range(2 * each + added, 2 * each + added + step))
    table(["open doubts added", "open", "resolved", "open ones dropped", "resident memory", "its peak"], lines)
    bounds = {
        f"Resolved doubts go first, until {MOST_OPEN:,} are open": resolved == 0 or still_open == MOST_OPEN,
        f"Memory stays within max_memory, {max_mib} MiB": server.process.peak_mib() <= max_mib,
    }
    print(*(f"{title}: {verdict(is_met)}." for title, is_met in bounds.items()), "", sep="\n")
    return all(bounds.values())


def measure_list(binary: str, options: Options) -> bool:
    each = options.doubts or (5000 if options.quick else 50_000)
    references = [f"order-{order}" for order in random.Random(1).choices(range(2 * each), k=500)]
    settings = Settings(top=f"max_memory = '{options.max_memory}MiB'", tables=ROUTES)
    with fast_gateway() as upstream, sidecar(binary, upstream.http, settings, cpu=PROXY_CPU) as server:
        make_doubts(server, range(2 * each))
        resolving = resolve_every_second_doubt(server)
        held = total(server, "open"), total(server, "resolved")
        if held != (each, each):
            raise SystemExit(f"{options.max_memory} MiB kept only {held[0]:,} open and {held[1]:,} resolved doubts")
        times = time_reads(binary, server, each, references) | {f"resolving {min(each, BATCH):,} at once": resolving}
        times |= time_status_page(server, references)
        lines = [[title, f"{number(statistics.median(it))} ms", f"{number(max(it))} ms"] for title, it in times.items()]
        table([f"{each:,} open and {each:,} resolved doubts", "median", "worst"], lines)
        is_quick = max(times["a search by reference"]) < MOST_SEARCH_MS
        print(f"Every search takes under {MOST_SEARCH_MS} ms: {verdict(is_quick)}.\n")
        report_payments(server, each, references, seconds=2 if options.quick else 10)
        return overfill(server, each, options.max_memory) and is_quick


PARTS = {"recovery": measure_recovery, "list": measure_list}


def add_options(parser: argparse.ArgumentParser) -> None:
    add_rows(parser, PARTS)
    parser.add_argument("--booked", type=positive, help="payments in the outage (default: 200, or 20 with --quick)")
    parser.add_argument("--doubts", type=positive, help="of each state (default: 50000, or 5000 with --quick)")
    parser.add_argument("--max-memory", type=positive, default=256, metavar="MIB", help="for the list (default: 256)")


def run(options: Options) -> bool:
    results = []
    for binary, label in options.binaries.items():
        print(f"{label}, on {machine()}.\n")
        results += [PARTS[part](binary, options) for part in options.rows]
    return all(results)
