"""Proxies that refuse every call."""

import contextlib
from collections.abc import Iterator, Sequence

from .call import CHARGE, Call, connect, exchange, expect
from .gateway import FAILING_PATH
from .peers import Job, nginx_with
from .process import Server, free_port, pinned, scratch, serving
from .targets import Settings, proxy

CIRCUIT_OPEN = b'"code":"circuit_open"'
FAILURES_TO_OPEN = 5


@contextlib.contextmanager
def open_circuit(binary: str, job: Job, *, cpu: int | None = None, under: Sequence[str] = ()) -> Iterator[Server]:
    """Opened by real failures, for longer than any run."""
    with proxy(binary, job, Settings(defaults='breaker.cooldown = "1h"'), cpu=cpu, under=under) as server:
        with connect(server.port) as connection:
            for _ in range(FAILURES_TO_OPEN):
                expect(exchange(connection, Call(FAILING_PATH).fresh()), b"HTTP/1.1 500 ")
            expect(exchange(connection, CHARGE.fresh()), CIRCUIT_OPEN)
        yield server


@contextlib.contextmanager
def nginx_refusing(cpu: int) -> Iterator[Server]:
    with scratch() as folder:
        port = free_port()
        http = f"""server {{
            listen 127.0.0.1:{port}; default_type application/json; return 503 '{{"error":"unavailable"}}';
        }}"""
        with serving(pinned(cpu, nginx_with(folder, http)), port, folder, ready_status=503) as server:
            yield server
