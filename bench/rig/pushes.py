"""A push is a way to fill breakerd's memory. Each is offered many times beyond the limit that it meets."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from harness import KIB, MIB
from harness.channel import BROKEN, Channel

from .caller import Caller, Request

# This is about breakerd's default within 96 MiB.
MAX_CONNECTIONS = 2048
# One route may take only its share of the calls, so it takes several to fill the memory.
PATHS = [f"/route{n}" for n in range(4)]
BODY_SIZES = [20 * KIB, 60 * KIB, 300 * KIB, 20 * KIB, 60 * KIB, MIB, 5 * MIB]
# Past this many connections, the newest make way for the next, so that this process keeps within its descriptors.
MOST_OPEN = 2 * MAX_CONNECTIONS
AT_ONCE = 128
_numbers = itertools.count()


def body(n: int) -> Request:
    """Returns the nth request with a large body.

    The sizes vary, which leaves the allocator holding the most memory. Some bodies stall, and some are never read.
    """
    size, has_length = BODY_SIZES[n % len(BODY_SIZES)], n % 2 == 0
    action = ("hang", "hang", "early")[n % 3]
    return Request(action, size=size, has_length=has_length, unfinished=None if n % 3 else "body")


@dataclass(frozen=True)
class Push:
    title: str
    # This returns the nth request, or None to open a connection and send nothing.
    request: Callable[[int], Request | None]
    # It takes this many calls to reach the limit.
    limit: int = MAX_CONNECTIONS
    # Each HTTP/2 connection opens this multiple of the streams that breakerd allows. 0 means a single stream.
    streams: float = 0.5
    reads: bool = True
    needs_http2: bool = False
    # This is false where breakerd may close connections instead of refusing calls.
    must_refuse: bool = True


PUSHES = {
    "idle": Push("idle connections", lambda _: None, streams=0, must_refuse=False),
    "connections": Push("connections, each with a hung call", lambda _: Request("hang"), streams=0),
    "streams": Push("streams, each with a hung call", lambda _: Request("hang"), streams=10, needs_http2=True),
    "hung": Push("hung calls with the largest heads", lambda _: Request("hang", has_largest_head=True)),
    "heads": Push(
        "the largest heads, unfinished",
        lambda _: Request("hang", has_largest_head=True, unfinished="head"),
        streams=0,
        must_refuse=False,
    ),
    "bodies": Push("bodies of 20 KiB to 5 MiB, stalled or never read", body, limit=100, streams=0.05),
    "held": Push("answers of 63 KiB that stall, all at once", lambda _: Request("held")),
    "answer-heads": Push("answers with the largest heads, all at once", lambda _: Request("head")),
    "unread": Push("endless answers that nobody reads", lambda _: Request("endless"), reads=False),
    "retries": Push("hung retries after large answers", lambda _: Request("retried", next(_numbers))),
    "grpc": Push(
        "gRPC streams that nobody reads, either way",
        lambda n: Request("deaf", size=MIB, is_grpc=True) if n % 2 else Request("endless", is_grpc=True),
        reads=False,
        needs_http2=True,
    ),
}


@dataclass
class Crowd:
    """A crowd holds the callers of a push. Each caller stays until it is refused or dismissed."""

    port: int
    offered: int = 0
    turned_away: int = 0
    visits: list["asyncio.Task[None]"] = field(default_factory=list)
    # This counts the calls that have not been sent whole yet.
    sending: int = 0

    async def offer(self, push: Push, http2: bool, streams_allowed: int, count: int, check: Callable[[], None]) -> None:
        each = max(1, int(push.streams * streams_allowed)) if http2 else 1
        numbers: Iterator[int] = iter(range(count))
        for turn in itertools.count():
            if not (batch := list(itertools.islice(numbers, each))):
                break
            self.offered += len(batch)
            self.visits.append(asyncio.create_task(self.visit(push, http2, batch, wide=turn % 2 == 1)))
            if (turn + 1) % max(1, AT_ONCE // each) == 0:
                await self.let_them_send()
                check()
        await self.let_them_send()

    async def let_them_send(self) -> None:
        """Waits until the callers have sent their requests, or have stopped making progress."""
        before = -1
        while before != (before := self.sending):
            await asyncio.sleep(0.005)
        self.visits = [visit for visit in self.visits if not visit.done()]
        for visit in self.visits[MOST_OPEN - 4 * AT_ONCE : -4 * AT_ONCE]:
            visit.cancel()

    async def visit(self, push: Push, http2: bool, numbers: list[int], wide: bool) -> None:
        self.sending += 1
        try:
            caller = await Caller.connect(self.port, http2, slow=not push.reads, wide=wide and not push.reads)
        except BROKEN:
            self.turned_away += len(numbers)
            return
        finally:
            self.sending -= 1
        with contextlib.closing(caller), contextlib.suppress(*BROKEN):
            requests = [replace(one, path=PATHS[n % len(PATHS)]) for n in numbers if (one := push.request(n))]
            # Half of the HTTP/2 callers that don't read grant no window, and half leave their socket unread.
            if not push.reads and (wide or not http2):
                caller.stop_reading()
            if not requests:
                await caller.connection.writer.wait_closed()
            await asyncio.gather(*[self.call(request, caller.channel()) for request in requests])

    async def call(self, request: Request, channel: Channel) -> None:
        with contextlib.suppress(*BROKEN):
            self.sending += 1
            try:
                await request.send(channel)
            finally:
                self.sending -= 1
            if await channel.receive_head():
                await asyncio.Event().wait()
        self.turned_away += 1
        channel.abort()

    async def dismiss(self) -> None:
        for visit in self.visits:
            visit.cancel()
        await asyncio.gather(*self.visits, return_exceptions=True)
