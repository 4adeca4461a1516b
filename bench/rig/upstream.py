"""The timed benchmarks use nginx with fixed responses as their gateway, because it costs next to nothing."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.certificates import Certificate, make_certificate
from harness.servers import Nginx

from . import LOAD_CPU
from .peers import Job
from .targets import scratch

ANSWER_BYTES = 600
FAILING_PATH = "/fail"
GRPC_PATH = "/payments.Charges/Create"


@dataclass
class FastGateway:
    folder: Path
    http: Job
    https: Job
    # This HTTPS port closes the connection after each response.
    closing: Job
    # This HTTPS port speaks HTTP/2, and also serves gRPC at GRPC_PATH. It accepts HTTP/1.1 too.
    http2: Job

    def path_for(self, response_bytes: int, is_grpc: bool) -> str:
        """Returns a path on the `http2` port that reads a request of any size, and sends a response of this size."""
        path = f"/sized/{'grpc' if is_grpc else 'plain'}/{response_bytes}"
        if not (file := self.folder / path[1:]).exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(grpc_message(response_bytes))
        return path

    def take_exports(self) -> int:
        """Returns how many batches of spans the `http` port has received since the last call."""
        return len(self.take_log("exports"))

    def take_resumed_share(self) -> float:
        """Returns the share of handshakes on the `closing` port that were resumed since the last call."""
        marks = self.take_log("handshakes")
        return marks.count("r") / len(marks)

    def take_log(self, name: str) -> list[str]:
        lines = (self.folder / name).read_text().splitlines()
        (self.folder / name).write_text("")
        return lines


def grpc_message(size: int) -> bytes:
    """Returns a gRPC message of `size` bytes, including its five-byte prefix."""
    return b"\0" + (size - 5).to_bytes(4) + b"x" * (size - 5)


def make_chain(folder: Path) -> tuple[Path, Certificate]:
    """Returns the file of a new CA, and a certificate that the CA has issued for a gateway on loopback."""
    ca = make_certificate(folder / "ca.pem")
    return ca.file, make_certificate(folder / "localhost.pem", "DNS:localhost,IP:127.0.0.1", issuer=ca, is_ca=False)


@contextlib.contextmanager
def fast_gateway(cpu: int | None = LOAD_CPU, idle_seconds: float = 75) -> Iterator[FastGateway]:
    """Runs the gateway. It closes a connection, used or not, after `idle_seconds`, and never announces that limit."""
    with scratch(cpu) as sandbox:
        folder = sandbox.folder
        ca_file, leaf = make_chain(folder)
        (folder / "answer").write_bytes(grpc_message(ANSWER_BYTES))
        plain, tls, closing, http2 = (sandbox.reserve_port().port for _ in range(4))
        answer = f'location / {{ return 200 "{"y" * ANSWER_BYTES}"; }}'
        # `return` responds before the body has come, which in HTTP/2 resets the stream. `mirror` waits for the body.
        # A file is served only for GET, which `error_page` turns the POST into.
        after_body = "mirror /nothing; error_page 403 404 405 =200"
        http = f"""
            default_type application/json; log_format resumed $ssl_session_reused;
            keepalive_timeout {idle_seconds * 1000:.0f}ms; client_header_timeout {idle_seconds * 1000:.0f}ms;
            ssl_protocols TLSv1.2 TLSv1.3; ssl_certificate {leaf.file}; ssl_certificate_key {leaf.key};
            server {{
                listen 127.0.0.1:{plain} backlog=4096; listen 127.0.0.1:{tls} ssl backlog=4096;
                {answer}
                location {FAILING_PATH} {{ return 500 "{{}}"; }}
                location /v1/traces {{ access_log {folder}/exports; return 200 ""; }}
            }}
            server {{
                listen 127.0.0.1:{closing} ssl backlog=4096; keepalive_timeout 0;
                access_log {folder}/handshakes resumed;
                {answer}
            }}
            server {{
                listen 127.0.0.1:{http2} ssl http2; root {folder}; open_file_cache max=8; open_file_cache_errors on;
                etag off; log_not_found off;
                location / {{ {after_body} /answer; }}
                location {GRPC_PATH} {{ {after_body} /grpc; }}
                location = /nothing {{ client_max_body_size 0; return 204; }}
                location = /answer {{ }}
                location = /grpc {{ alias {folder}/answer; default_type application/grpc; add_trailer grpc-status 0; }}
                location /sized/ {{
                    client_max_body_size 0; client_body_buffer_size 16m;
                    location /sized/plain/ {{ {after_body} $uri; }}
                    location /sized/grpc/ {{
                        {after_body} $uri; default_type application/grpc; add_trailer grpc-status 0;
                    }}
                }}
            }}"""
        Nginx(sandbox, plain, http, connections=8192)
        yield FastGateway(folder, Job(plain), Job(tls, ca_file), Job(closing, ca_file), Job(http2, ca_file, http2=True))
