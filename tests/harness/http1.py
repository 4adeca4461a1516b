"""This module speaks just enough HTTP/1.1 for a caller and a gateway."""

import asyncio
import re

from . import KIB
from .channel import Fields

PIECE = 64 * KIB


class Http1:
    """An HTTP/1.1 connection is the channel of each of its calls in turn."""

    largest_head = 64 * KIB

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        # This is the last head that was received.
        self.head = b""
        self.sends_chunks = self.receives_chunks = False
        self.left = 0

    def send_head(self, fields: Fields, *, whole: bool = True) -> None:
        if ":status" in fields:
            lines = [f"HTTP/1.1 {fields[':status']} Scripted"]
        else:
            lines = [f"{fields[':method']} {fields[':path']} HTTP/1.1", f"host: {fields[':authority']}"]
        lines += [f"{name}: {value}" for name, value in fields.items() if not name.startswith(":")]
        self.sends_chunks = "content-length" not in fields
        lines += ["transfer-encoding: chunked"] * self.sends_chunks
        self.write("\r\n".join([*lines, "\r\n" if whole else ""]).encode())

    async def send(self, data: bytes, *, end: bool = False) -> None:
        for start in range(0, len(data), PIECE):
            piece = data[start : start + PIECE]
            self.write(b"%x\r\n%b\r\n" % (len(piece), piece) if self.sends_chunks else piece)
            await self.writer.drain()
        if end and self.sends_chunks:
            self.write(b"0\r\n\r\n")

    def write(self, data: bytes) -> None:
        if self.writer.is_closing():
            raise ConnectionResetError
        self.writer.write(data)

    async def receive_head(self) -> bool:
        self.head = await self.reader.readuntil(b"\r\n\r\n")
        head = self.head.lower()
        length = re.search(rb"\ncontent-length: *(\d+)", head)
        self.left = int(length[1]) if length else 0
        self.receives_chunks = b"\ntransfer-encoding: chunked" in head
        return head.startswith(b"http/1.1 200 ")

    async def receive(self) -> bytes:
        if self.receives_chunks:
            size = int(await self.reader.readuntil(b"\r\n"), 16)
            self.receives_chunks = size > 0
            return (await self.reader.readexactly(size + 2))[:-2]
        piece = await self.reader.readexactly(min(self.left, PIECE))
        self.left -= len(piece)
        return piece

    def abort(self) -> None:
        self.writer.transport.abort()
