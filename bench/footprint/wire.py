"""Just enough HTTP/1.1 for both ends."""

import asyncio
import re
import socket
import struct
from collections.abc import AsyncIterator

from . import KIB

# A little under the largest heads that breakerd accepts, in nearly the most headers that it accepts.
LARGEST_REQUEST_HEAD = 31 * KIB
LARGEST_ANSWER_HEAD = 63 * KIB
MOST_HEADERS = 90
BROKEN = (OSError, asyncio.IncompleteReadError)


def head(line: str, *headers: str, padding: int = 0) -> bytes:
    filler = [f"x-{n:02}: " + "p" * (padding // MOST_HEADERS - 8) for n in range(MOST_HEADERS if padding else 0)]
    return "\r\n".join([line, *headers, *filler, "", ""]).encode()


def request(start: str, *headers: str, length: int = 0, padding: int = 0) -> bytes:
    framing = f"content-length: {length}"
    return head(f"{start} HTTP/1.1", "host: localhost", framing, *headers, padding=padding) + bytes(length)


def chunk(length: int) -> bytes:
    return b"%x\r\n%b\r\n" % (length, bytes(length))


def narrow(sock: socket.socket) -> socket.socket:
    """Keeps the kernel's buffers small, so that what a slow peer doesn't take piles up in breakerd."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 * KIB)
    return sock


async def read_body(reader: asyncio.StreamReader, its_head: bytes) -> AsyncIterator[int]:
    """Yields the size of each piece."""
    if length := re.search(rb"(?i)\ncontent-length: *(\d+)", its_head):
        for left in range(int(length[1]), 0, -64 * KIB):
            yield len(await reader.readexactly(min(left, 64 * KIB)))
    elif b"chunked" in its_head:
        while size := int(await reader.readuntil(b"\r\n"), 16):
            yield len(await reader.readexactly(size + 2)) - 2
        await reader.readexactly(2)


class Client:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    @classmethod
    async def connect(cls, port: int, *, slow: bool = False) -> "Client":
        sock = socket.socket()
        sock.setblocking(False)
        # Closing resets, or thousands of ports would be left waiting.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if slow:
            narrow(sock).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * KIB)
        await asyncio.get_running_loop().sock_connect(sock, ("127.0.0.1", port))
        return cls(*await asyncio.open_connection(sock=sock))

    def send_and_stop_reading(self, data: bytes) -> None:
        assert isinstance(self.writer.transport, asyncio.Transport)
        self.writer.transport.pause_reading()
        self.writer.write(data)

    def is_writing(self) -> bool:
        return self.writer.transport.get_write_buffer_size() > 0

    async def call(self, data: bytes) -> int:
        """Returns the status, once the whole response has come."""
        self.writer.write(data)
        return await self.response()

    async def response(self) -> int:
        its_head = await self.reader.readuntil(b"\r\n\r\n")
        async for _ in read_body(self.reader, its_head):
            pass
        return int(its_head.split()[1])

    def close(self) -> None:
        self.writer.transport.abort()
