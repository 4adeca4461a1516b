"""The fake gateway runs in this process, and hands each request to a script.

A script is a coroutine function that reads one request from a channel, and then responds, waits or breaks off.
"""

import asyncio
import contextlib
import io
import json
import socket
import ssl
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from concurrent.futures import Future
from http.client import HTTPMessage, parse_headers
from typing import Any, NamedTuple

from .certificates import Certificate
from .channel import BROKEN
from .http1 import Http1
from .http2 import MAX_CONCURRENT_STREAMS, PREFACE, Http2, Stream

STREAMS_PER_CONNECTION = 100
# In place of a response, this makes the gateway read the request and close the connection.
LOST = "lost"

Script = Callable[[Http1], Coroutine[object, object, None]]
Http2Script = Callable[[Stream], Coroutine[object, object, None]]


def listen(port: int = 0, ip: str = "127.0.0.1") -> socket.socket:
    return socket.create_server((ip, port))


@contextlib.asynccontextmanager
async def serving(
    script: Script,
    listener: socket.socket,
    certificate: Certificate | None = None,
    http2_script: Http2Script | None = None,
) -> AsyncIterator[int]:
    """Runs the gateway on the current event loop, and yields its port.

    The gateway speaks HTTPS if it has a certificate, and then also offers HTTP/2 if it has a script for streams.
    """
    tasks: set[asyncio.Task[None]] = set()

    def accept(stream: Stream) -> None:
        assert http2_script
        # The event loop holds only a weak reference to a task.
        tasks.add(task := asyncio.create_task(http2_script(stream)))
        task.add_done_callback(tasks.discard)

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with contextlib.suppress(*BROKEN, asyncio.CancelledError):
                if certificate and writer.get_extra_info("ssl_object").selected_alpn_protocol() == "h2":
                    await reader.readexactly(len(PREFACE))
                    await Http2(reader, writer, {MAX_CONCURRENT_STREAMS: STREAMS_PER_CONNECTION}, accept).read_frames()
                while not writer.is_closing():
                    await script(Http1(reader, writer))
        finally:
            writer.transport.abort()

    tls = None
    if certificate:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(*certificate)
        tls.set_alpn_protocols(["h2", "http/1.1"] if http2_script else ["http/1.1"])
    with contextlib.closing(await asyncio.start_server(serve, sock=listener, ssl=tls, backlog=4096)):
        yield listener.getsockname()[1]


class Gateway:
    """This gateway runs a script on a thread of its own, for callers that have no event loop."""

    def __init__(
        self, script: Script, listener: socket.socket | None = None, certificate: Certificate | None = None
    ) -> None:
        listener = listener or listen()
        ip, self.port = listener.getsockname()
        self.url = f"{'https' if certificate else 'http'}://{ip}:{self.port}"
        self._closed: Future[None] = Future()

        async def serve_until_closed() -> None:
            async with serving(script, listener, certificate):
                await asyncio.wrap_future(self._closed)

        self._thread = threading.Thread(target=asyncio.run, args=(serve_until_closed(),), daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Closes the port and every connection. A second call does nothing."""
        if not self._closed.done():
            self._closed.set_result(None)
        self._thread.join()


class ReceivedRequest(NamedTuple):
    method: str
    path: str
    headers: HTTPMessage
    body: bytes


async def read_request(connection: Http1) -> ReceivedRequest:
    await connection.receive_head()
    head = io.BytesIO(connection.head)
    method, path, _ = head.readline().decode().split()
    body = b""
    while piece := await connection.receive():
        body += piece
    return ReceivedRequest(method, path, parse_headers(head), body)


async def respond(connection: Http1, status: int, body: object, *headers: tuple[str, str], close: bool = True) -> None:
    """Sends a whole response. A body that is neither text nor bytes is sent as JSON."""
    data = body if isinstance(body, bytes) else (body if isinstance(body, str) else json.dumps(body)).encode()
    framing = {"content-length": str(len(data)), "connection": "close" if close else "keep-alive"}
    connection.send_head({":status": str(status), **dict(headers), **framing})
    await connection.send(data, end=True)
    if close:
        connection.writer.close()
        await connection.writer.wait_closed()


class Playback(Gateway):
    """This gateway records each request in `requests`, and plays the next response in `script`.

    A response is `(status, body, *headers)` or `LOST`. A path in `fixed` always gets the response given there, and
    its requests are not recorded. Responses wait for as long as `is_paused` is true.
    """

    def __init__(self, listener: socket.socket | None = None, certificate: Certificate | None = None) -> None:
        self.script: list[Sequence[Any]] = []
        self.fixed: dict[str, Sequence[Any]] = {}
        self.requests: list[ReceivedRequest] = []
        self.is_paused = False
        super().__init__(self._play, listener, certificate)

    async def _play(self, connection: Http1) -> None:
        request = await read_request(connection)
        if request.path not in self.fixed:
            self.requests.append(request)
        while self.is_paused:
            await asyncio.sleep(0.01)
        response = self.fixed.get(request.path) or self.script.pop(0)
        if response == LOST:
            connection.abort()
        else:
            await respond(connection, *response)
