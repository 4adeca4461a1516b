"""Sends calls from curl and h2load through breakerd to nginx, over TLS with HTTP/2."""

import json
import random
import re
import signal
import threading
from collections import Counter, namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from harness import TIMEOUT
from harness.process import clean_environment, run, wait_for
from harness.servers import Nginx
from support import http

BODY = "amount=100"
PRIOR_KNOWLEDGE = "--http2-prior-knowledge"
LoggedRequest = namedtuple("LoggedRequest", "worker protocol target status body")


class NginxGateway(Nginx):
    """This nginx speaks TLS and HTTP/2, and passes each call to a second nginx, so that calls take a while."""

    def __init__(self, sandbox, certificate, settings):
        front, back = sandbox.reserve_port(), sandbox.reserve_port()
        booking = 'location / { return 200 "booked $request_uri $content_length"; }'
        Nginx(sandbox, back.port, f"server {{ listen {back.address}; client_max_body_size 0; {booking} }}")
        config = f"""
            log_format ledger '$pid $server_protocol $request_uri $status $request_body';
            upstream back {{ server {back.address}; keepalive 500; }}
            server {{
                listen {front.address} ssl http2; access_log access.log ledger; client_max_body_size 0;
                ssl_certificate {certificate.file}; ssl_certificate_key {certificate.key};
                {settings}
                location /files/ {{ alias ./; }}
                location / {{ proxy_pass http://back; proxy_set_header Connection ""; proxy_next_upstream off; }}
            }}"""
        super().__init__(sandbox, front.port, config, reloadable=True)
        self._requests, self._read = [], 0

    def requests(self):
        """Returns the requests that nginx has logged. It logs each one just after responding."""
        with (self.process.folder / "access.log").open("rb") as log:
            log.seek(self._read)
            *lines, unfinished = log.read().split(b"\n")
            self._read = log.tell() - len(unfinished)
        self._requests += [LoggedRequest(*line.decode().split(" ")) for line in lines]
        return self._requests

    def stop(self):
        """Stops nginx gracefully, and returns every request that it ever received."""
        self.process.stop(signal.SIGQUIT)
        return self.requests()


@pytest.fixture
def start(sandbox, certificate, start_sidecar):
    def start_with(protocol="auto", settings=""):
        nginx = NginxGateway(sandbox, certificate, settings)
        return nginx, start_sidecar(f"""
            [upstreams.gateway]
            url = "https://{nginx.address}"
            ca_file = "{certificate.file}"
            connect_timeout = "{TIMEOUT}s"
            protocol = "{protocol}"
        """)

    return start_with


def curl(*arguments):
    return run("curl", "--disable", "--silent", "--show-error", *arguments, env=clean_environment(), timeout=TIMEOUT)


def pay(sidecar, folder, orders, *options):
    """Has h2load send one write for each order, on one connection. All must succeed."""
    (folder / "orders").write_text("".join(f"{sidecar.url}/{order}\n" for order in orders))
    (folder / "body").write_text(BODY)
    files = ("--input-file", folder / "orders", "--data", folder / "body")
    report = run("h2load", *files, "--requests", str(len(orders)), *options, timeout=TIMEOUT)
    assert re.search(rf" {len(orders)} succeeded,.*^status codes: {len(orders)} 2xx", report, re.M | re.S), report


def assert_each_was_booked_once(orders, nginx, sidecar):
    requests = nginx.stop()
    times = Counter(request.target for request in requests)
    assert ([order for order in range(orders) if times[f"/{order}"] != 1], len(requests)) == ([], orders)
    assert {(request.protocol, request.status, request.body) for request in requests} == {("HTTP/2.0", "200", BODY)}
    # A journal entry ends when its response has been written, and a connection is counted until its entries end.
    wait_for(lambda: sidecar.metric("breakerd_connections") == 0, "the callers to be gone")
    assert (sidecar.doubts(), sidecar.metric("breakerd_unheard_writes_total")) == ([], 0)
    assert sidecar.metric("breakerd_calls_total", outcome="success") == sidecar.metric("breakerd_calls_total") == orders


@pytest.mark.parametrize(
    ("option", "protocol", "near", "far"),
    [
        (PRIOR_KNOWLEDGE, "auto", "2", "HTTP/2.0"),
        (PRIOR_KNOWLEDGE, "http1", "2", "HTTP/1.1"),
        ("--http1.1", "auto", "1.1", "HTTP/1.1"),
        ("--http1.1", "http2", "1.1", "HTTP/2.0"),
        ("--http2", "auto", "1.1", "HTTP/1.1"),  # curl asks for an upgrade, which breakerd ignores.
    ],
)
def test_curl_pays_uploads_and_downloads_over_each_pair_of_versions(option, protocol, near, far, start, tmp_path):
    nginx, sidecar = start(protocol)
    paid = curl(option, "--data", BODY, "--write-out", " %{http_version}", f"{sidecar.url}/pay?a=%20")
    assert paid == f"booked /pay?a=%20 {len(BODY)} {near}"

    large = nginx.process.folder / "large"
    large.write_bytes(random.Random(1).randbytes(3 << 20))
    assert curl(option, "--data-binary", f"@{large}", f"{sidecar.url}/upload") == f"booked /upload {3 << 20}"
    curl(option, "--output", tmp_path / "copy", f"{sidecar.url}/files/large")
    assert (tmp_path / "copy").read_bytes() == large.read_bytes()
    assert [(request.protocol, request.status) for request in nginx.stop()] == [(far, "200")] * 3


def test_curl_reads_an_error_over_http2(start):
    nginx, sidecar = start()
    http("POST", f"{sidecar.admin_url}/internal/circuit-breaker/gateway/force-open").raise_for_status()
    said = "\n%{http_version} %{http_code} %header{breakerd-delivery}"
    body, summary = curl(PRIOR_KNOWLEDGE, "--data", BODY, "--write-out", said, sidecar.url).rsplit("\n", 1)
    assert (summary, json.loads(body)["errorCode"], nginx.stop()) == ("2 503 not_sent", "circuit_open", [])


def test_h2load_has_more_streams_than_nginx_allows_on_connections_that_nginx_keeps_retiring(start, tmp_path):
    nginx, sidecar = start(settings="http2_max_concurrent_streams 8; keepalive_requests 100;")
    pay(sidecar, tmp_path, range(2000), "--max-concurrent-streams", "64")
    assert_each_was_booked_once(2000, nginx, sidecar)


def test_a_hundred_reloads_of_nginx_under_load_lose_no_write_repeat_none_and_leave_none_in_doubt(start, tmp_path):
    # Only a reload ends a connection, so a write that reaches the new worker shows that the old worker sent GOAWAY.
    nginx, sidecar = start(settings="keepalive_requests 1000000000;")
    is_over = threading.Event()

    def pay_until_over():
        orders = 0
        while not is_over.is_set():
            pay(sidecar, tmp_path, range(orders, orders + 2000), "--max-concurrent-streams", "32")
            orders += 2000
        return orders

    def has_booked(worker):
        return load.done() or any(request.worker == worker for request in nginx.requests()[-100:])

    with ThreadPoolExecutor() as threads:
        load = threads.submit(pay_until_over)
        try:
            wait_for(lambda: load.done() or nginx.requests(), "the first write")
            for _ in range(100):
                wait_for(partial(has_booked, nginx.reload()), "a write to reach the new worker")
        finally:
            is_over.set()
    assert_each_was_booked_once(load.result(), nginx, sidecar)
    assert len({request.worker for request in nginx.requests()}) == 101
