"""This module takes breakerd's requests. In your service, one route of your web framework does the same."""

import hmac
import json
import logging
import os
from collections.abc import Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from reconcile import Search, reconcile


def serve(searches: Mapping[str, Search]) -> None:
    """`searches` has a search for each route that makes payments."""
    authorization = f"Bearer {os.environ['RECONCILE_TOKEN']}".encode()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            if not hmac.compare_digest(self.headers.get("Authorization", "").encode(), authorization):
                self.respond(401, {})
                return
            try:
                answer = reconcile(json.loads(self.rfile.read(int(self.headers["Content-Length"]))), searches)
            except Exception:
                # A 200 would tell breakerd that a resolution has been applied.
                logging.exception("could not reconcile")
                self.respond(500, {})
            else:
                self.respond(200, answer)

        def respond(self, status: int, answer: Mapping[str, str]) -> None:
            body = json.dumps(answer).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", int(os.environ.get("PORT", 8083))), Handler) as server:
        print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
