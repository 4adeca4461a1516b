"""Reads breakerd's traces with others' code: the collector's receiver in otel-tui, and OTLP's generated messages."""

import contextlib
import os
import pty
import re
import subprocess
import termios

import pytest
from harness.process import clean_environment, wait_for
from harness.sidecar import Sidecar
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from support import http

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Viewer:
    """A viewer runs otel-tui on a terminal of its own."""

    def __init__(self, sandbox):
        otlp, grpc = sandbox.reserve_port(), sandbox.reserve_port()
        self.url = f"http://{otlp.address}"
        self._terminal, child_side = pty.openpty()
        sandbox.callback(os.close, self._terminal)
        os.set_blocking(self._terminal, False)
        termios.tcsetwinsize(child_side, (60, 250))
        ports = (f"--http={otlp.port}", f"--grpc={grpc.port}")
        self._child = subprocess.Popen(
            ("setsid", "--ctty", "otel-tui", "--host=127.0.0.1", *ports, "--disable-internal-metrics"),
            env=clean_environment() | {"TERM": "xterm", "HOME": str(sandbox.folder)},
            stdin=child_side,
            stdout=child_side,
            stderr=child_side,
        )
        sandbox.callback(os.close, child_side)
        sandbox.callback(self._child.wait)
        sandbox.callback(self._child.kill)
        self._drawn = b""
        wait_for(self._is_listening, "otel-tui's start")

    def _is_listening(self):
        self._text()
        try:
            return http("GET", self.url) is not None
        except OSError:
            return False

    def _text(self):
        """Returns all that otel-tui has drawn.

        Spaces are removed, since it may move the cursor instead of drawing one.
        """
        with contextlib.suppress(BlockingIOError):
            self._drawn += os.read(self._terminal, 1 << 16)
        assert self._child.poll() is None, self._drawn
        return re.sub(r"\x1b(\[[\d;?]*[a-zA-Z]|\(B)| ", "", self._drawn.decode(errors="replace"))

    def wait_for(self, text):
        wait_for(lambda: text.replace(" ", "") in self._text(), f"{text} on the screen")


@pytest.fixture
def fail_one_payment(binary, sandbox):
    """Starts a sidecar whose gateway is down, and makes a call of three attempts."""

    def pay(collector, **variables):
        gateway = f'[upstreams.gateway]\nurl = "http://{sandbox.reserve_port().address}"\n'
        config = f'{gateway}[routes.capture]\npath = "/v1/charges/{{id}}"\n'
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector, "OTEL_BSP_SCHEDULE_DELAY": "10"} | variables
        sidecar = Sidecar.start(sandbox, binary, config, env=env)
        answer = http("POST", f"{sidecar.url}/v1/charges/ch_1", headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
        assert answer.headers["Breakerd-Error"] == "connect_failed"
        return sidecar

    return pay


def test_a_real_receiver_takes_both_encodings_and_shows_the_trace(sandbox, fail_one_payment):
    for protocol, compression in (("http/protobuf", "gzip"), ("http/json", "none")):
        viewer = Viewer(sandbox)
        sidecar = fail_one_payment(
            viewer.url,
            OTEL_EXPORTER_OTLP_PROTOCOL=protocol,
            OTEL_EXPORTER_OTLP_COMPRESSION=compression,
            OTEL_SERVICE_NAME="checkout-sidecar",
        )
        viewer.wait_for("checkout-sidecar")
        viewer.wait_for("POST /v1/charges/{id}")
        wait_for(lambda sidecar=sidecar: sidecar.metric("breakerd_spans_exported_total") == 4, "the receiver's answer")


def values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


def test_by_default_an_export_is_protobuf_with_every_field_in_its_place(mock, fail_one_payment):
    mock.script = [(200, ExportTraceServiceResponse(partial_success={"rejected_spans": 1}).SerializeToString())]
    sidecar = fail_one_payment(mock.url)
    wait_for(lambda: sidecar.metric("breakerd_spans_exported_total") == 3, "the export")

    assert sidecar.metric("breakerd_spans_dropped_total") == 1
    ((method, path, headers, body),) = mock.requests
    assert (method, path, headers["Content-Type"]) == ("POST", "/v1/traces", "application/x-protobuf")
    export = ExportTraceServiceRequest.FromString(body)
    size = export.ByteSize()
    export.DiscardUnknownFields()
    assert export.ByteSize() == size

    (resource,) = export.resource_spans
    assert values(resource.resource.attributes)["service.name"] == resource.scope_spans[0].scope.name == "breakerd"
    call, *attempts = resource.scope_spans[0].spans
    assert (call.trace_id.hex(), call.parent_span_id.hex(), call.kind) == (TRACE, PARENT, Span.SPAN_KIND_SERVER)
    assert (call.name, call.status.code) == ("POST /v1/charges/{id}", Status.STATUS_CODE_ERROR)
    assert (
        values(call.attributes).items() >= {"http.response.status_code": 503, "breakerd.delivery": "not_sent"}.items()
    )
    assert [(each.parent_span_id, each.kind) for each in attempts] == [(call.span_id, Span.SPAN_KIND_CLIENT)] * 3
    backoffs = [event for event in call.events if event.name == "breakerd.wait.backoff"]
    for before, backoff, after in zip(attempts[:-1], backoffs, attempts[1:], strict=True):
        ended = backoff.time_unix_nano + int(values(backoff.attributes)["breakerd.duration_ms"] * 1e6)
        assert before.end_time_unix_nano <= backoff.time_unix_nano <= ended <= after.start_time_unix_nano
