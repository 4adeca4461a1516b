"""An HTTPS gateway on 127.0.0.1:443 that takes one call, and holds its answer until SIGUSR1."""

import signal
import ssl
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer


class Gateway(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        print("received", self.headers["Host"], self.path, body)
        signal.sigwait([signal.SIGUSR1])
        self.send_response(200)
        self.send_header("Content-Length", "7")
        self.end_headers()
        self.wfile.write(b"charged")


signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain(*sys.argv[1:])
with HTTPServer(("127.0.0.1", 443), Gateway) as server:
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    print("listening")
    server.handle_request()
