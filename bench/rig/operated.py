"""This module runs a sidecar with a past, and does to it what an operator would."""

import contextlib
import json
import signal
import time
from collections.abc import Callable, Iterator
from http.client import HTTPConnection
from typing import Any

from harness import TIMEOUT
from harness.process import Sandbox, attempt, wait_for
from harness.sidecar import Sidecar, fetch

from .call import CHARGE, Call, connect, exchange, expect
from .peers import Job
from .targets import Settings, configuration, scratch
from .upstream import FAILING_PATH

ORDER = Call("/v1/orders")
# The usual pause between two looks at a condition is longer than much of what is timed here.
BRIEF_PAUSE = 0.001


class CommandError(Exception):
    """breakerd did not do what was asked of it."""


def command(binary: str, *arguments: str, expected: str = "", status: int = 0) -> None:
    """Runs one of breakerd's commands, which must end with `status` and print the expected text."""
    ran = attempt(binary, *arguments)
    if ran.returncode != status or expected not in ran.stdout + ran.stderr:
        raise CommandError(f"`breakerd {arguments[0]}` exited with {ran.returncode}: {ran.stderr[-300:]}")


def routes_file(job: Job, routes: int, tables: str = "") -> str:
    """Returns a configuration with this many routes. All but `charge` and `order` fail, and are named r0, r1, ..."""
    tables += f'\n[routes.charge]\n[routes.order]\npath = "{ORDER.path}"\nrepeats = "refuse"\n'
    tables += "".join(f'[routes.r{n}]\npath = "{FAILING_PATH}/r{n}/{{id}}"\n' for n in range(routes - 2))
    return configuration(job, Settings(top='state_dir = "state"', tables=tables))


class OperatedSidecar:
    """This sidecar keeps its ports and its folder through restarts."""

    server: Sidecar

    def __init__(self, sandbox: Sandbox, binary: str, config: str) -> None:
        self._sandbox, self._binary = sandbox, binary
        self._file = sandbox.write("proxy.toml", config)
        self._listen, self._admin = sandbox.reserve_port(), sandbox.reserve_port()
        self.admin_url = f"http://{self._admin.address}"
        self.start()
        self.read_start()

    def start(self) -> None:
        """Starts the sidecar, and returns as soon as it has served a payment."""
        addresses = ("--listen", self._listen.address, "--admin-listen", self._admin.address)
        self._process = self._sandbox.spawn(self._binary, "run", "--config", self._file, *addresses)

        def serves() -> bool:
            with contextlib.suppress(ConnectionRefusedError), connect(self._listen.port) as connection:
                return exchange(connection, CHARGE.fresh()).startswith(b"HTTP/1.1 200 ")
            return False

        wait_for(serves, "the first payment", BRIEF_PAUSE)

    def read_start(self) -> None:
        self.server = Sidecar(self._process)

    def stop(self, how: signal.Signals = signal.SIGINT) -> None:
        self._process.child.send_signal(how)
        wait_for(lambda: self._process.child.poll() is not None, "the stop", BRIEF_PAUSE)

    def reload(self) -> None:
        with (self._process.folder / "stderr").open("rb") as log:
            end = log.seek(0, 2)
            self._process.child.send_signal(signal.SIGHUP)

            def has_reloaded() -> bool:
                log.seek(end)
                return b"configuration reloaded" in log.read()

            wait_for(has_reloaded, "the reload", BRIEF_PAUSE)

    def call(self, request: bytes, status: int = 200) -> bytes:
        with connect(self._listen.port) as connection:
            response = exchange(connection, request)
        expect(response, b"HTTP/1.1 %d " % status)
        return response

    def get(self, path: str) -> str:
        return fetch(f"{self.admin_url}{path}")

    def post(self, path: str, body: object = ()) -> str:
        return fetch(f"{self.admin_url}{path}", body)

    def command(self, *arguments: str) -> None:
        command(self._binary, *arguments, "--admin-url", self.admin_url)

    def read_first_event(self) -> None:
        with contextlib.closing(HTTPConnection(self._admin.address, timeout=TIMEOUT)) as connection:
            connection.request("GET", "/internal/events")
            next(line for line in connection.getresponse() if line.startswith(b"data:"))

    def new_doubt(self) -> str:
        """Puts a write in doubt, and returns the doubt's id."""
        self.post("/internal/circuit-breaker/r0/reset")
        self.call(Call(f"{FAILING_PATH}/r0/1").fresh(), 500)
        doubts: list[Any] = self.server.internal("doubts?route=r0")["doubts"]
        return str(doubts[-1]["id"])

    def new_claim(self) -> str:
        """Makes an order whose key is then taken, and returns the id of its claim."""
        self.call(request := ORDER.fresh())
        refusal = json.loads(self.call(request, 409).partition(b"\r\n\r\n")[2])
        if "claim" not in refusal["first"]:
            raise CommandError("the refusal of a repeat names no claim")
        return str(refusal["first"]["claim"])

    def make_past(self, routes: int) -> None:
        """Gives every route an outage, and each failing route a call and a doubt."""
        with connect(self._listen.port) as connection:
            for n in range(routes - 2):
                expect(exchange(connection, Call(f"{FAILING_PATH}/r{n}/1").fresh()), b"HTTP/1.1 500 ")
        for control in ("force-open", "reset"):
            self.post(f"/internal/controls/{control}?all=true&scope=local")

    def longest_call_until(self, is_over: Callable[[], bool]) -> float:
        """Sends a payment every few milliseconds, and returns the longest latency. A hold may refuse the payments."""
        longest = 0.0
        with connect(self._listen.port) as connection:
            while not (longest and is_over()):
                began = time.perf_counter()
                exchange(connection, CHARGE.fresh())
                longest = max(longest, time.perf_counter() - began)
                time.sleep(5 * BRIEF_PAUSE)
        return longest


@contextlib.contextmanager
def operated(binary: str, config: str) -> Iterator[OperatedSidecar]:
    with scratch() as sandbox:
        yield OperatedSidecar(sandbox, binary, config)
