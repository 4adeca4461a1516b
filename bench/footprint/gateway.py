"""An HTTPS gateway that does what each request's path says: /ACTION/NUMBER."""

import asyncio
import socket
import ssl
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path

from . import KIB
from .wire import BROKEN, LARGEST_ANSWER_HEAD, chunk, head, narrow, read_body

CERTIFICATE = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=gateway "
    "-addext subjectAltName=IP:127.0.0.1,DNS:localhost -addext basicConstraints=CA:FALSE -keyout key.pem -out ca.pem"
)
# Just under what breakerd holds back of an answer.
HELD = 63 * KIB


class Gateway:
    def __init__(self, folder: Path) -> None:
        subprocess.run(CERTIFICATE.split(), cwd=folder, check=True, capture_output=True)
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(folder / "ca.pem", folder / "key.pem")
        self.socket = narrow(socket.socket())
        self.socket.bind(("127.0.0.1", 0))
        self.port: int = self.socket.getsockname()[1]
        self.requests: Counter[str] = Counter()
        self.failed_once: set[int] = set()
        self.stopped = asyncio.Event()

    async def start(self) -> asyncio.Server:
        return await asyncio.start_server(self.serve, sock=self.socket, ssl=self.tls, backlog=4096)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(*BROKEN, asyncio.CancelledError):
            while True:
                its_head = await reader.readuntil(b"\r\n\r\n")
                _, action, number = its_head.split()[1].decode().split("/")
                if action == "early":
                    writer.write(head("HTTP/1.1 200 OK", "content-type: text/event-stream"))
                    await self.stopped.wait()
                    break
                async for _ in read_body(reader, its_head):
                    pass
                self.requests[action] += 1
                if not await self.act(action, int(number), writer):
                    break
        writer.transport.abort()

    async def act(self, action: str, number: int, writer: asyncio.StreamWriter) -> bool:
        """Returns whether the connection stays open."""
        largest = head("HTTP/1.1 200 OK", "transfer-encoding: chunked", "request-id: 1", padding=LARGEST_ANSWER_HEAD)
        match action:
            case "bytes":
                writer.write(head("HTTP/1.1 200 OK", f"content-length: {number}"))
                for left in range(number, 0, -64 * KIB):
                    writer.write(bytes(min(left, 64 * KIB)))
                    await writer.drain()
            case "status":
                writer.write(head(f"HTTP/1.1 {number} Asked For", "content-length: 0"))
            case "cut":
                writer.write(head("HTTP/1.1 200 OK", f"content-length: {number + 1}") + bytes(number))
                await writer.drain()
                return False
            case "reset":
                return False
            case "hang":
                pass
            case "held":
                writer.write(largest + chunk(HELD // 2) * 2 + chunk(0))
            case "endless":
                writer.write(largest + chunk(HELD))
                while True:
                    writer.write(chunk(HELD))
                    await writer.drain()
                    await asyncio.sleep(0)
            case "retried" if number not in self.failed_once:
                # breakerd keeps this unfinished answer, and its connection, while it tries again.
                self.failed_once.add(number)
                writer.write(largest.replace(b"200 OK", b"503 No") + chunk(HELD) * 3)
            case "retried":
                self.failed_once.remove(number)
                writer.write(largest[:-2])
            case _:
                raise ValueError(f"no action is named {action}")
        return True
