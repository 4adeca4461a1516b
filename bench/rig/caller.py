"""This module calls the scripted gateway through a proxy, in either version of HTTP."""

import asyncio
import socket
import struct
import uuid
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Literal, TypeVar

from harness import KIB
from harness.channel import BROKEN, Channel, discard_body, padding
from harness.http1 import Http1
from harness.http2 import INITIAL_WINDOW_SIZE, MAX_CONCURRENT_STREAMS, PREFACE, WIDE_WINDOW, Http2

GRPC = {"content-type": "application/grpc"}
# This size is just under the largest request head that breakerd accepts.
LARGEST_HEAD = 31 * KIB
Result = TypeVar("Result")


@dataclass(frozen=True)
class Request:
    """A request is a keyed write. `action` and `number` tell the scripted gateway how to respond."""

    action: str
    number: int = 0
    size: int = 1000
    path: str = "/v1/charges"
    has_largest_head: bool = False
    has_length: bool = True
    is_grpc: bool = False
    # This names the part of the request whose last byte is never sent.
    unfinished: Literal["head", "body"] | None = None

    async def send(self, channel: Channel) -> None:
        fields = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": self.path}
        fields["idempotency-key"] = str(uuid.uuid4())
        start = f"@{self.action} {self.number}{' grpc' * self.is_grpc};".encode()
        if self.is_grpc:
            fields |= GRPC | {"te": "trailers"}
            start = struct.pack(">BI", 0, self.size - 5) + start
        elif self.has_length:
            fields["content-length"] = str(self.size)
        if self.has_largest_head:
            fields |= padding(min(LARGEST_HEAD, channel.largest_head - KIB))
        channel.send_head(fields, whole=self.unfinished != "head")
        if self.unfinished != "head":
            left = self.size - bool(self.unfinished)
            while left:
                piece, start = start.ljust(min(left, 64 * KIB), b"x"), b""
                left -= len(piece)
                await channel.send(piece, end=not left and not self.unfinished)

    async def is_served(self, channel: Channel) -> bool:
        """Sends the request, and returns whether a 200 came back with its whole body."""
        try:
            await self.send(channel)
            is_ok = await channel.receive_head()
            await discard_body(channel)
        except BROKEN:
            return False
        return is_ok


def narrow(sock: socket.socket) -> socket.socket:
    """Keeps the kernel's buffers small, so that what a slow peer doesn't take piles up in the proxy."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 * KIB)
    return sock


class Caller:
    """A caller owns one connection to the proxy."""

    def __init__(self, connection: Http1 | Http2) -> None:
        self.connection = connection
        self.reading = asyncio.create_task(connection.read_frames()) if isinstance(connection, Http2) else None

    @classmethod
    async def connect(cls, port: int, http2: bool = False, *, slow: bool = False, wide: bool = False) -> "Caller":
        """Opens a connection.

        `slow` leaves the kernel little room for responses, and `wide` makes HTTP/2's windows so large that they hold
        nothing back.
        """
        sock = socket.socket()
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Closing resets the connection, or else thousands of ports would be left in TIME_WAIT.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            if slow:
                narrow(sock).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * KIB)
            await asyncio.get_running_loop().sock_connect(sock, ("127.0.0.1", port))
        except BaseException:
            sock.close()
            raise
        reader, writer = await asyncio.open_connection(sock=sock)
        if not http2:
            return cls(Http1(reader, writer))
        writer.write(PREFACE)
        caller = cls(connection := Http2(reader, writer, {INITIAL_WINDOW_SIZE: WIDE_WINDOW} if wide else {}))
        try:
            await connection.has_settings.wait()
        except BaseException:
            caller.close()
            raise
        return caller

    def most_calls(self) -> int:
        """Returns how many calls the connection can carry at once."""
        return self.connection.settings.get(MAX_CONCURRENT_STREAMS, 100) if isinstance(self.connection, Http2) else 1

    def channel(self) -> Channel:
        return self.connection.open_stream() if isinstance(self.connection, Http2) else self.connection

    def stop_reading(self) -> None:
        assert isinstance(self.connection.writer.transport, asyncio.Transport)
        if not self.connection.writer.is_closing():
            self.connection.writer.transport.pause_reading()

    def close(self) -> None:
        self.connection.writer.transport.abort()
        if self.reading:
            self.reading.cancel()


async def channels(port: int, http2: bool, count: int) -> tuple[list[Caller], list[Channel]]:
    """Opens channels for `count` calls at once, on as few connections as can carry them."""
    callers: list[Caller] = []
    opened: list[Channel] = []
    while len(opened) < count:
        callers.append(caller := await Caller.connect(port, http2))
        opened += [caller.channel() for _ in range(min(caller.most_calls(), count - len(opened)))]
    return callers, opened


def play(scene: Coroutine[object, object, Result]) -> Result:
    def report(loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
        # Python 3.11 can close a connection twice when it is reset, and complains the second time.
        if "_call_connection_lost" not in str(context["message"]) and not isinstance(context.get("exception"), BROKEN):
            loop.default_exception_handler(context)

    with asyncio.Runner() as runner:
        runner.get_loop().set_exception_handler(report)
        return runner.run(scene)
