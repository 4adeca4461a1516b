"""This module starts the targets of a measurement. A target is a peer's name, or the path of a breakerd binary."""

import contextlib
import os
import signal
import socket
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from http.client import HTTPException
from pathlib import Path

from harness.process import Sandbox, Server
from harness.servers import Valkey
from harness.sidecar import Sidecar, fetch

from .peers import PEERS, Job

RESPONSE_TIMEOUT = 10


@dataclass(frozen=True)
class Settings:
    """Settings add TOML, by its place in the file, and variables to breakerd's defaults. Peers ignore them."""

    top: str = ""
    defaults: str = ""
    tables: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    upstream: str = ""


DEFAULTS = Settings()
NO_FOLDER = Settings(top='state_dir = "off"')
# h2load can vary only a call's URL, so its loads put the key in the query.
KEY_IN_QUERY = Settings(tables='[routes.gateway]\nmethods = ["GET", "POST"]\nidempotency_key = { query = "key" }')


@contextlib.contextmanager
def scratch(cpu: int | None = None) -> Iterator[Sandbox]:
    """Yields a sandbox in a temporary folder. It inherits only PATH, since a variable could change what is measured."""
    with tempfile.TemporaryDirectory(prefix="breakerd-bench-") as folder:
        env = {"PATH": os.environ["PATH"], "HOME": folder}
        with Sandbox(Path(folder), cpu=cpu, env=env, stop_signal=signal.SIGKILL) as sandbox:
            yield sandbox


def wait_until_serving(server: Server, status: int = 200) -> None:
    """Waits until `GET /` gets the given status, since some proxies listen before they have their routes."""

    def responds() -> bool:
        try:
            fetch(f"{server.url}/", status=status, timeout=RESPONSE_TIMEOUT)
        except (OSError, HTTPException):
            return False
        return True

    server.process.wait_for(responds, "its first response")


def wait_until_listening(server: Server) -> None:
    def accepts() -> bool:
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", server.port)) == 0

    server.process.wait_for(accepts, "its port")


def configuration(job: Job, settings: Settings = DEFAULTS) -> str:
    """Returns the text of breakerd's configuration file."""
    return f"""
        {settings.top}
        [upstreams.gateway]
        url = "{job.scheme}://127.0.0.1:{job.upstream_port}"
        {f'ca_file = "{job.ca_file}"' if job.ca_file else ""}
        {settings.upstream}
        [defaults]
        timeout = "{job.timeout}s"
        {settings.defaults}
        {settings.tables}\n"""


@contextlib.contextmanager
def sidecar(
    binary: str,
    job: Job,
    settings: Settings = DEFAULTS,
    *,
    cpu: int | None = None,
    under: Sequence[str] = (),
    ready: Callable[[Server], None] = wait_until_serving,
) -> Iterator[Sidecar]:
    """Runs a build of breakerd. `under` is a command that wraps it, such as valgrind."""
    with scratch(cpu) as sandbox:
        server = Sidecar.start(sandbox, binary, configuration(job, settings), env=settings.env, under=under)
        server.admin_timeout = RESPONSE_TIMEOUT
        ready(server)
        yield server


@contextlib.contextmanager
def peer(name: str, job: Job, cpu: int | None, ready: Callable[[Server], None]) -> Iterator[Server]:
    with scratch(cpu) as sandbox:
        port = sandbox.reserve_port().port
        server = Server(PEERS[name](sandbox, port, job), port)
        ready(server)
        yield server


def proxy(
    target: str, job: Job, settings: Settings = DEFAULTS, *, cpu: int | None = None, uncalled: bool = False
) -> contextlib.AbstractContextManager[Server]:
    """Runs a target, whether it is a peer or a build of breakerd. Unless `uncalled`, it has served one call."""
    ready = wait_until_listening if uncalled else wait_until_serving
    return peer(target, job, cpu, ready) if target in PEERS else sidecar(target, job, settings, cpu=cpu, ready=ready)


@contextlib.contextmanager
def fleet(cpu: int | None = None) -> Iterator[tuple[Valkey, Settings]]:
    """Yields a new Valkey, and the settings that make breakerd join it."""
    with scratch(cpu) as sandbox:
        valkey = Valkey(sandbox, "--save", "")
        yield valkey, Settings(tables=f'[fleet]\nurl = "{valkey.url}"')
