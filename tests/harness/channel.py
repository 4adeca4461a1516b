"""A channel carries one call's request and response, for a caller or a gateway, in either version of HTTP."""

import asyncio
from typing import Protocol

Fields = dict[str, str]
BROKEN = (OSError, asyncio.IncompleteReadError)
# This is nearly the most headers that breakerd accepts.
MOST_HEADERS = 90


class Channel(Protocol):
    # The other end has said that it accepts heads of up to this many bytes.
    largest_head: int

    def send_head(self, fields: Fields, *, whole: bool = True) -> None:
        """Sends a head whose fields start with HTTP/2's pseudo-headers. Unless `whole`, its end is never sent."""

    async def send(self, data: bytes, *, end: bool = False) -> None:
        """Sends part of the body, and waits for as long as the other end accepts no more."""

    async def receive_head(self) -> bool:
        """Receives a head, and returns whether the message is a 200 response that isn't a gRPC error."""

    async def receive(self) -> bytes:
        """Returns the next piece of the body, or no bytes at the end of the body."""

    def abort(self) -> None: ...


def padding(size: int) -> Fields:
    """Returns headers that take about `size` bytes, counting 32 more for each header as HTTP/2 does."""
    return {f"x-{n:02}": "p" * (size // MOST_HEADERS - 36) for n in range(MOST_HEADERS if size else 0)}


async def discard_body(channel: Channel) -> int:
    """Reads the rest of a body, and returns its size."""
    size = 0
    while piece := await channel.receive():
        size += len(piece)
    return size
