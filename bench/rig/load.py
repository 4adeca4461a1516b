"""The timed loads send calls as fast as the proxy allows (with wrk, or h2load for HTTP/2), or at a fixed rate."""

import contextlib
import gc
import json
import os
import re
import select
import socket
import statistics
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from harness.process import Server, pinned, program, run

from . import LOAD_CPU, PROXY_CPU
from .call import AUTHORIZATION, CHARGE, Call, connect, expect, is_whole, receive
from .targets import Settings, proxy
from .upstream import ANSWER_BYTES, GRPC_PATH, FastGateway, grpc_message

Figures = dict[str, float]
Protocol = Literal["HTTP/1.1", "HTTP/2", "gRPC"]
MOST_IN_FLIGHT = 256

SEND = """
local head, rest, sent = %s, "\\r\\n\\r\\n" .. string.rep("x", %d), 0
function request()
  sent = sent + 1
  return head .. string.format("%%012x", sent) .. rest
end
"""
MEASURE = """
function done(summary, latency)
  local e = summary.errors
  print("RESULT", summary.requests, summary.duration, latency:percentile(50), latency:percentile(99),
    e.status, e.connect + e.read + e.write + e.timeout)
end
"""
# The warm-up ends with no call in flight. Most proxies drop the upstream connection of a caller that leaves, and
# would pay for new handshakes during the measurement.
WARM_UP = """
local calls, busy, next_call = %d, %d, request
function request()
  if sent < calls then return next_call() end
  busy = busy - 1
  if busy == 0 then print("WARM") os.exit(0) end
  return ""
end
"""


def wrk(server: Server, seconds: int, connections: int, call: Call, ending: str) -> str:
    # The script ends each key with a count, in place of a UUID's last twelve digits.
    head = call.head_up_to_key() + str(uuid.uuid4())[:-12]
    script = server.process.folder / "call.lua"
    script.write_text(SEND % (json.dumps(head), call.body_bytes) + ending)
    options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", f"--script={script}"]
    return run(*pinned(LOAD_CPU, [program("wrk"), *options, server.url]))


def send_calls(server: Server, calls: int, connections: int = 64, call: Call = CHARGE, seconds: int = 60) -> None:
    """Sends this many calls at full speed, and returns once each has its response."""
    if "WARM" not in wrk(server, seconds, connections, call, WARM_UP % (calls, connections)):
        raise SystemExit(f"{server.process.child.args!r} did not answer {calls} calls in {seconds} s")


def warm_up(server: Server, connections: int = 64, call: Call = CHARGE) -> None:
    """Sends calls so that the first handshakes and the first use of memory stay out of the measurement."""
    send_calls(server, min(connections * 30, 10_000), connections, call)


def flood(server: Server, seconds: int, connections: int = 64, call: Call = CHARGE, refused: bool = False) -> Figures:
    """Measures at full speed. Every call must succeed, or with `refused`, every call must get an error status."""
    before = server.process.cpu_seconds()
    output = wrk(server, seconds, connections, call, MEASURE)
    cpu = server.process.cpu_seconds() - before
    calls, took_us, p50, p99, error_statuses, broken = map(int, output.rpartition("RESULT")[2].split())
    if not calls or broken or error_statuses != (calls if refused else 0):
        raise SystemExit(
            f"{server.process.child.args!r}: {calls} calls, {error_statuses} error statuses, {broken} broken"
        )
    return {
        "calls": calls,
        "cpu_us": cpu / calls * 1e6,
        "per_second": calls / took_us * 1e6,
        "p50_us": p50,
        "p99_us": p99,
        "peak_mib": server.process.peak_mib(),
    }


def warm_flood(server: Server, seconds: int, connections: int = 64, call: Call = CHARGE) -> Figures:
    warm_up(server, connections, call)
    return flood(server, seconds, connections, call)


@dataclass(frozen=True)
class Shape:
    """A shape describes the calls that h2load sends, and the size of the response that each must get."""

    protocol: Protocol
    path: str
    request_bytes: int = CHARGE.body_bytes
    response_bytes: int = ANSWER_BYTES
    extra_headers: tuple[str, ...] = ()


def h2load(server: Server, shape: Shape, calls: int, at_once: int = 1) -> Figures:
    """Measures calls at full speed. The key is in the query, because h2load can vary only a call's URL."""
    start = str(uuid.uuid4())[:-12]
    addresses = "".join(f"{server.url}{shape.path}?key={start}{n:012x}\n" for n in range(calls))
    (server.process.folder / "addresses").write_text(addresses)
    (server.process.folder / "body").write_bytes(grpc_message(shape.request_bytes))
    is_grpc = shape.protocol == "gRPC"
    headers = ["content-type: application/grpc", "te: trailers"] if is_grpc else ["content-type: application/json"]
    headers += [AUTHORIZATION, *shape.extra_headers]
    options = ["-c1", f"-m{at_once}", f"-n{calls}", "-N30", "-d", "body", "-i", "addresses"]
    options += ["--h1"] * (shape.protocol == "HTTP/1.1")
    command = [program("h2load"), *options, *(f"-H{header}" for header in headers)]
    before = server.process.cpu_seconds()
    output = run(*pinned(LOAD_CPU, command), cwd=server.process.folder)
    cpu = server.process.cpu_seconds() - before
    # A gRPC error is a 200 too, but has no body.
    if f" {calls} 2xx" not in output or f"({calls * shape.response_bytes}) data" not in output:
        raise SystemExit(
            f"{server.process.child.args!r} did not answer every call:\n{output}{server.process.stderr()[-1000:]}"
        )
    [(took, unit)] = re.findall(r"finished in ([\d.]+)(s|ms|us),", output)
    seconds = float(took) * {"s": 1, "ms": 1e-3, "us": 1e-6}[unit]
    return {
        "cpu_us": cpu / calls * 1e6,
        "seconds": seconds,
        "per_second": calls / seconds,
        "peak_mib": server.process.peak_mib(),
    }


def flood_http2(server: Server, calls: int, is_grpc: bool) -> Figures:
    """Measures 64 streams on one connection."""
    return h2load(server, Shape("gRPC", GRPC_PATH) if is_grpc else Shape("HTTP/2", CHARGE.path), calls, at_once=64)


def paced(server: Server, seconds: int, rate: int) -> Figures:
    """Starts each call on time, on a new connection if all are busy, so that a stall hides no slow call."""
    with undisturbed(), contextlib.ExitStack() as stack:
        idle = [stack.enter_context(connect(server.port))]
        waiting: dict[socket.socket, tuple[float, bytes]] = {}
        requests = [CHARGE.fresh() for _ in range(seconds * rate)]
        latencies: list[float] = []
        before, began, sent = server.process.cpu_seconds(), time.perf_counter(), 0
        held_back = False
        while len(latencies) < len(requests):
            due, full = began + sent / rate, len(waiting) >= MOST_IN_FLIGHT
            until_next = due - time.perf_counter() if sent < len(requests) and not full else 1
            held_back = full or (held_back and until_next <= 0)
            # This uses select, because epoll and poll round their wait up to a millisecond.
            for connection in select.select(waiting, [], [], max(until_next, 0))[0]:
                now = time.perf_counter()
                since, response = waiting.pop(connection)
                if is_whole(response := response + receive(connection)):
                    expect(response)
                    latencies.append((now - since) * 1e6)
                    idle.append(connection)
                else:
                    waiting[connection] = since, response
            if time.perf_counter() > began + seconds + 30:
                raise SystemExit(f"{server.process.child.args!r} left {len(waiting)} calls unanswered")
            if until_next <= 0:
                connection = idle.pop() if idle else stack.enter_context(connect(server.port))
                # The latency leaves out the timer's own lateness, and includes any wait for a free connection.
                waiting[connection] = due if held_back else time.perf_counter(), b""
                connection.sendall(requests[sent])
                sent += 1
        return {"cpu_us": (server.process.cpu_seconds() - before) / sent * 1e6, **percentiles(latencies)}


def flooded(settings: Settings, target: str, upstream: FastGateway, seconds: int) -> Figures:
    """Starts a target in front of the HTTPS gateway, and measures it at full speed."""
    with proxy(target, upstream.https, settings, cpu=PROXY_CPU) as server:
        return warm_flood(server, seconds)


def at_rate(rate: int, settings: Settings, target: str, upstream: FastGateway, seconds: int) -> Figures:
    """Starts a target in front of the HTTPS gateway, and measures it at `rate` calls a second."""
    with proxy(target, upstream.https, settings, cpu=PROXY_CPU) as server:
        # The warm-up fills the pool, so that two calls that happen to overlap don't wait for a handshake.
        warm_up(server, connections=16)
        return paced(server, seconds, rate)


def percentiles(latencies_us: list[float]) -> Figures:
    cuts = statistics.quantiles(latencies_us, n=100, method="inclusive")
    return {"p50_us": cuts[49], "p99_us": cuts[98]}


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Keeps this thread off the proxy's CPU, and the garbage collector's pauses out of the latencies."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {LOAD_CPU})
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        os.sched_setaffinity(0, allowed)
