"""This module starts `breakerd run` and `breakerd simulate`, and reads their state."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from . import TIMEOUT
from .process import Argument, Process, Sandbox, Server, wait_for

ANY_PORT = "127.0.0.1:0"


def fetch(url: str, payload: object = None, *, status: int = 200, timeout: float = TIMEOUT) -> str:
    """Sends a GET, or a POST if there is a JSON payload. Returns the response's body, which must have `status`."""
    parts = urlsplit(url)
    target = f"{parts.path}?{parts.query}" if parts.query else parts.path
    with closing(HTTPConnection(parts.netloc, timeout=timeout)) as connection:
        if payload is None:
            connection.request("GET", target)
        else:
            connection.request("POST", target, json.dumps(payload), {"Content-Type": "application/json"})
        response = connection.getresponse()
        body = response.read().decode()
    if response.status != status:
        raise HTTPException(f"{url} responded with {response.status}: {body}")
    return body


class Sidecar(Server):
    """A sidecar is a `breakerd run` process, seen through its log and its admin port."""

    admin_timeout: float = TIMEOUT

    def __init__(self, process: Process) -> None:
        """Waits until the process logs its start, and takes its addresses from that line."""
        self.process = process
        started = process.wait_for(lambda: self.log("started"), "its start")[0]
        super().__init__(process, int(started["listen"].rpartition(":")[2]))
        self.admin_url = f"http://{started['admin_listen']}"

    @classmethod
    def start(
        cls,
        sandbox: Sandbox,
        binary: Argument,
        config: str | Path | None,
        *,
        listen: str | None = None,
        admin_listen: str = ANY_PORT,
        env: Mapping[str, Argument] = {},
        under: Sequence[Argument] = (),
    ) -> Self:
        """Runs breakerd with a configuration file, with TOML text, or with `env` alone.

        Text is saved as proxy.toml in the process's folder. `under` is a command that wraps breakerd, such as valgrind.
        """
        # On port 0, breakerd would have no default folder for its journal.
        listen = listen or sandbox.reserve_port().address
        folder = sandbox.new_folder()
        if isinstance(config, str):
            (folder / "proxy.toml").write_text(config)
            config = folder / "proxy.toml"
        options = ("--listen", listen, "--admin-listen", admin_listen, *(("--config", config) if config else ()))
        return cls(sandbox.spawn(*under, binary, "run", *options, env=env, folder=folder))

    def log(self, message: str | None = None) -> list[dict[str, Any]]:
        """Returns the lines logged so far, or only those with the given message."""
        whole_lines = self.process.stderr().split("\n")[:-1]
        lines = [json.loads(line) for line in whole_lines if line.startswith("{")]
        return [line for line in lines if message in (None, line.get("message"))]

    def internal(self, path: str) -> Any:
        """Returns the JSON that the admin port serves at `/internal/PATH`."""
        return json.loads(fetch(f"{self.admin_url}/internal/{path}", timeout=self.admin_timeout))

    def state(self, route: str) -> Any:
        return self.internal(f"circuit-breaker/{route}")["state"]

    def journal(self) -> Any:
        return self.internal("circuit-breaker")["journal"]

    def doubts(self) -> Any:
        return self.internal("doubts")["doubts"]

    def metrics(self) -> str:
        return fetch(f"{self.admin_url}/metrics", timeout=self.admin_timeout)

    def metric(self, name: str, **labels: object) -> float:
        """Returns the sum of the metric's series that have these labels. At least one such series must exist."""
        series = re.findall(rf"^{name}(\{{.*\}})? (\S+)$", self.metrics(), re.MULTILINE)
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        values = [float(value) for found, value in series if all(label in found for label in wanted)]
        if not values:
            raise LookupError(f"no series of {name} has {labels}")
        return sum(values)

    def wait_for_fleet(self) -> None:
        """Waits until the sidecar has joined its fleet, and can confirm that a key is new."""
        joined = {"fleet_connected": True, "gap": False}
        self.process.wait_for(lambda: self.journal().items() >= joined.items(), "its fleet")

    def kill_when_recorded(self, folder: Path) -> None:
        """Kills the sidecar once the journal under `folder` is up to date.

        A busy machine can stall the journal for a moment, and a kill at that moment would leave a gap.
        """
        (status,) = folder.rglob("status")
        wait_for(lambda: not self.journal()["disk_failing"] and "unrecorded" not in status.read_text(), "a sound disk")
        self.process.kill()


class Simulator(Server):
    """A simulator is a `breakerd simulate` process: a gateway that has faults on demand and a ledger of its charges."""

    def __init__(self, process: Process) -> None:
        super().__init__(process, int(process.wait_for_output(r"http://127\.0\.0\.1:(\d+)\n")[1]))

    @classmethod
    def start(cls, sandbox: Sandbox, binary: Argument) -> Self:
        return cls(sandbox.spawn(binary, "simulate", "--listen", ANY_PORT))

    def set_faults(self, **faults: object) -> None:
        fetch(f"{self.url}/_sim/faults", faults)

    def ledger(self) -> Any:
        return json.loads(fetch(f"{self.url}/_sim/ledger"))

    def calls(self) -> Any:
        return self.ledger()["calls"]["received"]

    def booked(self, status: str) -> list[dict[str, Any]]:
        return [entry for entry in self.ledger()["entries"] if entry["status"] == status]

    def times_charged(self) -> Counter[str]:
        return Counter(entry["order_id"] for entry in self.booked("succeeded"))

    def charged_twice(self) -> list[str]:
        return [order_id for order_id, times in self.times_charged().items() if times > 1]
