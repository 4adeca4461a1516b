"""One call's two messages, as a caller or a gateway sees them, in either version of HTTP."""

import asyncio
from typing import Protocol

Fields = dict[str, str]
BROKEN = (OSError, asyncio.IncompleteReadError)
# Nearly the most headers that breakerd accepts.
MOST_HEADERS = 90


class Channel(Protocol):
    # The largest head that the other end has said it accepts, in bytes.
    largest_head: int

    def send_head(self, fields: Fields, *, whole: bool = True) -> None:
        """`fields` start with HTTP/2's pseudo-headers. Without `whole`, the head's end is never sent."""

    async def send(self, data: bytes, *, end: bool = False) -> None:
        """Waits while the other end takes no more."""

    async def receive_head(self) -> bool:
        """Returns whether it is a 200 that isn't a gRPC error."""

    async def receive(self) -> bytes:
        """The next piece of the body, or nothing at its end."""

    def abort(self) -> None: ...


def padding(size: int) -> Fields:
    """Headers that take about `size` bytes, by HTTP/2's count of 32 more for each."""
    return {f"x-{n:02}": "p" * (size // MOST_HEADERS - 36) for n in range(MOST_HEADERS if size else 0)}


async def discard_body(channel: Channel) -> int:
    """Returns its size."""
    size = 0
    while piece := await channel.receive():
        size += len(piece)
    return size
