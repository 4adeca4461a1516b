"""A gateway that costs next to nothing: nginx with fixed answers."""

import contextlib
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from . import LOAD_CPU
from .peers import Job, nginx_with
from .process import free_port, pinned, program, scratch, serving

ANSWER_BYTES = 600
FAILING_PATH = "/fail"


@dataclass
class Gateway:
    folder: Path
    http: Job
    https: Job
    # HTTPS that closes the connection after each answer.
    closing: Job

    def path_answering(self, size: int) -> str:
        """Here the gateway reads a request's whole body, and then answers with `size` bytes."""
        (self.folder / "files" / str(size)).write_bytes(bytes(size))
        return f"/sized/{size}"

    def take_resumed_share(self) -> float:
        """Of the handshakes on `closing` since this was last asked."""
        log = self.folder / "handshakes"
        marks = log.read_text().split()
        log.write_text("")
        return marks.count("r") / len(marks)


def make_certificates(folder: Path) -> None:
    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    leaf = (
        "-CA ca.pem -CAkey ca.key -addext subjectAltName=DNS:localhost,IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    )
    for name, rest in (("ca", "-subj /CN=ca"), ("leaf", f"-subj /CN=localhost {leaf}")):
        arguments = f"{new} {rest} -keyout {name}.key -out {name}.pem".split()
        subprocess.run([program("openssl"), *arguments], cwd=folder, check=True, capture_output=True)


@contextlib.contextmanager
def gateway(cpu: int | None = LOAD_CPU) -> Iterator[Gateway]:
    with scratch() as folder:
        make_certificates(folder)
        (folder / "files").mkdir()
        plain, tls, closing = free_port(), free_port(), free_port()
        answer = f'location / {{ return 200 "{"y" * ANSWER_BYTES}"; }}'
        # `return` answers before the body has come, so /sized/ goes through nginx's own proxy, which waits for it.
        http = f"""
            default_type application/json; log_format resumed $ssl_session_reused;
            ssl_protocols TLSv1.2 TLSv1.3; ssl_certificate {folder}/leaf.pem; ssl_certificate_key {folder}/leaf.key;
            upstream itself {{ server 127.0.0.1:{plain}; keepalive 64; }}
            server {{
                listen 127.0.0.1:{plain} backlog=4096; listen 127.0.0.1:{tls} ssl backlog=4096;
                {answer}
                location {FAILING_PATH} {{ return 500 "{{}}"; }}
                location /files/ {{ root {folder}; sendfile on; }}
                location /sized/ {{
                    client_body_buffer_size 16m; proxy_max_temp_file_size 0; proxy_buffers 8 64k;
                    proxy_pass http://itself/files/; proxy_method GET; proxy_pass_request_body off;
                    proxy_set_header Content-Length ""; proxy_set_header Connection "";
                }}
            }}
            server {{
                listen 127.0.0.1:{closing} ssl backlog=4096; keepalive_timeout 0;
                access_log {folder}/handshakes resumed;
                {answer}
            }}"""
        with serving(pinned(cpu, nginx_with(folder, http, connections=8192)), plain, folder):
            yield Gateway(folder, Job(plain), Job(tls, folder / "ca.pem"), Job(closing, folder / "ca.pem"))
