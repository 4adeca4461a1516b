"""The service's reconcile handler. It is a program of its own, so that the test can kill it.

Its arguments are three addresses: its own, the gateway's, and that of the service's table of orders.
"""

import json
import sys
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

LISTEN, GATEWAY, ORDERS = sys.argv[1:]


def call(address: str, method: str, target: str) -> bytes:
    with closing(HTTPConnection(address, timeout=1)) as connection:
        connection.request(method, target)
        response = connection.getresponse()
        if response.status != 200:
            raise ConnectionError(f"{target} got {response.status}")
        return response.read()


def reconcile(doubt: dict[str, Any]) -> dict[str, str]:
    order = doubt["reference"]
    if "resolution" in doubt:
        if doubt["resolution"]["outcome"] == "not_made":
            call(ORDERS, "POST", f"/{order}/requeue")
        return {}
    charges = json.loads(call(GATEWAY, "GET", f"/v1/charges?order_id={order}"))["data"]
    if not charges:
        # This only lets the test count empty searches. It is breakerd that decides when one may be believed.
        call(ORDERS, "POST", f"/{order}/missed")
        return {"outcome": "not_made"}
    outcome = "made" if charges[0]["paid"] else "declined"
    call(ORDERS, "POST", f"/{order}/{outcome}")
    return {"outcome": outcome, "note": charges[0]["id"]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        doubt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            status, body = 200, json.dumps(reconcile(doubt)).encode()
        except OSError:
            status, body = 502, b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """Drops the line that would be printed for each request."""


class Server(ThreadingHTTPServer):
    # The default of five would drop connections in a burst of questions.
    request_queue_size = 256


host, port = LISTEN.split(":")
Server((host, int(port)), Handler).serve_forever()
