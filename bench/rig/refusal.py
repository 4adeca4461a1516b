"""This module starts proxies that refuse every call."""

import contextlib
from collections.abc import Iterator, Sequence

from harness.process import Server
from harness.servers import Nginx
from harness.sidecar import Sidecar

from .call import CHARGE, Call, connect, exchange, expect
from .peers import Job
from .targets import Settings, scratch, sidecar, wait_until_serving
from .upstream import FAILING_PATH

CIRCUIT_OPEN = b'"code":"circuit_open"'
FAILURES_TO_OPEN = 5


@contextlib.contextmanager
def open_circuit(binary: str, job: Job, *, cpu: int | None = None, under: Sequence[str] = ()) -> Iterator[Sidecar]:
    """Yields a sidecar whose circuit was opened by real failures, and stays open for longer than any run."""
    with sidecar(binary, job, Settings(defaults='breaker.cooldown = "1h"'), cpu=cpu, under=under) as server:
        with connect(server.port) as connection:
            for _ in range(FAILURES_TO_OPEN):
                expect(exchange(connection, Call(FAILING_PATH).fresh()), b"HTTP/1.1 500 ")
            expect(exchange(connection, CHARGE.fresh()), CIRCUIT_OPEN)
        yield server


@contextlib.contextmanager
def nginx_refusing(cpu: int) -> Iterator[Server]:
    with scratch(cpu) as sandbox:
        port = sandbox.reserve_port().port
        http = f"""server {{
            listen 127.0.0.1:{port}; default_type application/json; return 503 '{{"error":"unavailable"}}';
        }}"""
        server = Nginx(sandbox, port, http)
        wait_until_serving(server, 503)
        yield server
