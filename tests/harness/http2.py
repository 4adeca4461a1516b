"""This module speaks just enough HTTP/2 for a caller and a gateway.

It decodes no headers, because in Python that would cost more than all the rest.
"""

import asyncio
import struct
from collections.abc import Callable
from contextlib import suppress

from . import KIB
from .channel import BROKEN, Fields

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RST_STREAM, SETTINGS, PING, WINDOW_UPDATE, CONTINUATION = 0, 1, 3, 4, 6, 8, 9
END_STREAM = ACK = 1
END_HEADERS = 4
MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE, MAX_HEADER_LIST_SIZE = 3, 4, 6
CANCEL = 8
# This byte encodes `:status: 200` by its index in HPACK's static table.
STATUS_200 = b"\x88"
FRAME = 16 * KIB
FIRST_WINDOW = 65_535
WIDE_WINDOW = 1 << 30


def literal(text: str) -> bytes:
    """Returns the text as an HPACK string, with no Huffman coding."""
    if len(text) < 127:
        return bytes([len(text)]) + text.encode()
    length, rest = [127], len(text) - 127
    while rest >= 128:
        length.append(rest & 127 | 128)
        rest >>= 7
    return bytes([*length, rest]) + text.encode()


def header_block(fields: Fields) -> bytes:
    return b"".join(b"\0" + literal(name) + literal(value) for name, value in fields.items())


class Stream:
    def __init__(self, connection: "Http2", number: int) -> None:
        self.connection, self.number = connection, number
        self.largest_head = connection.settings.get(MAX_HEADER_LIST_SIZE, 64 * KIB)
        # The stream's send window has gained or lost this many bytes since the stream opened.
        self.credit = 0
        # The queue gets the head, the pieces of the body, and then empty bytes at the end or None for a reset.
        self.received: asyncio.Queue[bytes | None] = asyncio.Queue()
        self.may_send = asyncio.Event()
        self.has_ended = self.is_broken = False
        self.has_received_head = self.has_received_end = self.is_only_a_head = False
        self.trailers: Fields = {}
        connection.streams[number] = self

    def send_head(self, fields: Fields, *, whole: bool = True) -> None:
        block = header_block(fields)
        for start in range(0, len(block), FRAME):
            flags = END_HEADERS if whole and start + FRAME >= len(block) else 0
            self.connection.write(CONTINUATION if start else HEADERS, flags, self.number, block[start : start + FRAME])

    async def send(self, data: bytes, *, end: bool = False) -> None:
        connection, sent = self.connection, 0
        while sent < len(data):
            if self.is_broken:
                raise ConnectionResetError
            window = connection.settings.get(INITIAL_WINDOW_SIZE, FIRST_WINDOW) + self.credit
            if (size := min(len(data) - sent, FRAME, window, connection.window)) <= 0:
                self.may_send.clear()
                await self.may_send.wait()
                continue
            self.credit -= size
            connection.window -= size
            sent += size
            self.has_ended = end and sent == len(data) and not self.trailers
            connection.write(DATA, END_STREAM * self.has_ended, self.number, data[sent - size : sent])
            await connection.writer.drain()
        if end and self.trailers:
            connection.write(HEADERS, END_STREAM | END_HEADERS, self.number, header_block(self.trailers))
        elif end and not data:
            connection.write(DATA, END_STREAM, self.number)
        self.has_ended = end
        self.forget_if_over()

    def take(self, kind: int, flags: int, payload: bytes) -> None:
        self.has_received_end = bool(flags & END_STREAM)
        if not self.has_received_head:
            self.has_received_head, self.is_only_a_head = True, self.has_received_end
            self.received.put_nowait(payload)
        elif kind == DATA and payload:
            self.received.put_nowait(payload)
        if self.has_received_end:
            self.received.put_nowait(b"")
            self.forget_if_over()

    async def next(self) -> bytes:
        if (item := await self.received.get()) is None:
            raise ConnectionResetError
        return item

    async def receive_head(self) -> bool:
        return (await self.next()).startswith(STATUS_200) and not self.is_only_a_head

    async def receive(self) -> bytes:
        if (piece := await self.next()) and not self.has_received_end:
            self.connection.write(WINDOW_UPDATE, 0, self.number, len(piece).to_bytes(4))
        return piece

    def abort(self) -> None:
        if self.number in self.connection.streams:
            self.connection.write(RST_STREAM, 0, self.number, CANCEL.to_bytes(4))
            self.break_off()

    def break_off(self) -> None:
        self.is_broken = True
        self.received.put_nowait(None)
        self.may_send.set()
        del self.connection.streams[self.number]

    def forget_if_over(self) -> None:
        if self.has_ended and self.has_received_end:
            self.connection.streams.pop(self.number, None)


class Http2:
    """This is an HTTP/2 connection whose preface has passed. Given `accept`, it is the server's end."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        settings: dict[int, int],
        accept: Callable[[Stream], None] | None = None,
    ) -> None:
        self.reader, self.writer, self.accept = reader, writer, accept
        self.streams: dict[int, Stream] = {}
        self.last_number = -1
        self.window, self.unreturned = FIRST_WINDOW, 0
        # These are the settings that the other end has sent.
        self.settings: dict[int, int] = {}
        self.has_settings = asyncio.Event()
        self.write(SETTINGS, 0, 0, b"".join(struct.pack(">HI", *setting) for setting in settings.items()))
        self.write(WINDOW_UPDATE, 0, 0, WIDE_WINDOW.to_bytes(4))

    def write(self, kind: int, flags: int, number: int, payload: bytes = b"") -> None:
        if not self.writer.is_closing():
            self.writer.write(len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, number) + payload)

    def open_stream(self) -> Stream:
        if self.writer.is_closing():
            raise ConnectionResetError
        self.last_number += 2
        return Stream(self, self.last_number)

    async def read_frames(self) -> None:
        try:
            with suppress(*BROKEN):
                while True:
                    start = await self.reader.readexactly(9)
                    kind, flags, number = struct.unpack(">BBI", start[3:])
                    payload = await self.reader.readexactly(int.from_bytes(start[:3]))
                    if number:
                        self.on_stream(kind, flags, number, payload)
                    else:
                        self.on_connection(kind, flags, payload)
        finally:
            self.writer.transport.abort()
            self.has_settings.set()
            for stream in list(self.streams.values()):
                stream.break_off()

    def on_connection(self, kind: int, flags: int, payload: bytes) -> None:
        if kind == SETTINGS and not flags & ACK:
            self.settings.update(struct.iter_unpack(">HI", payload))
            self.write(SETTINGS, ACK, 0)
            self.has_settings.set()
        elif kind == PING and not flags & ACK:
            self.write(PING, ACK, 0, payload)
        elif kind == WINDOW_UPDATE:
            self.window += int.from_bytes(payload)
        for stream in self.streams.values():
            stream.may_send.set()

    def on_stream(self, kind: int, flags: int, number: int, payload: bytes) -> None:
        # The connection's window is kept wide open, so that only a stream's own window holds the other end back.
        self.unreturned += len(payload) if kind == DATA else 0
        if self.unreturned > WIDE_WINDOW // 2:
            self.write(WINDOW_UPDATE, 0, 0, self.unreturned.to_bytes(4))
            self.unreturned = 0
        if self.accept and kind == HEADERS and number > self.last_number:
            self.last_number = number
            self.accept(Stream(self, number))
        if not (stream := self.streams.get(number)):
            return
        if kind == RST_STREAM:
            stream.break_off()
        elif kind == WINDOW_UPDATE:
            stream.credit += int.from_bytes(payload)
            stream.may_send.set()
        elif kind in (HEADERS, DATA):
            stream.take(kind, flags, payload)
