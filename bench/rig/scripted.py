"""This script makes the fake gateway do what the start of each request's body says: `@ACTION NUMBER;`."""

import asyncio
import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from harness import KIB
from harness.channel import BROKEN, Channel, Fields, discard_body, padding
from harness.gateway import listen, serving
from harness.http2 import Stream
from harness.process import Server

from .caller import GRPC, narrow
from .peers import Job
from .targets import scratch
from .upstream import make_chain

Proxy = TypeVar("Proxy", bound=Server)
INSTRUCTION = re.compile(rb"@(\w+) (\d+)( grpc)?;")
LONGEST_INSTRUCTION = 40
# This size is just under what breakerd buffers of a response, and just under the largest response head it accepts.
HELD = LARGEST_HEAD = 63 * KIB
# Each of these actions waits until `Scripted.cue` is called with its name.
CUED = {"wait", "witness", "held", "head", "endless"}


class Scripted:
    def __init__(self) -> None:
        self.requests: Counter[str] = Counter()
        self.cues: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self.failed_once: set[int] = set()

    def cue(self, *names: str) -> None:
        """Lets the calls with these actions go on, now and until `rewind`. The cue "over" breaks off hanging calls."""
        for name in names:
            self.cues[name].set()

    def rewind(self) -> None:
        self.cues.clear()
        self.requests.clear()

    async def respond(self, channel: Channel) -> None:
        try:
            await channel.receive_head()
            start = piece = await channel.receive()
            while piece and len(start) < LONGEST_INSTRUCTION:
                start += (piece := await channel.receive())
            found = INSTRUCTION.search(start[:LONGEST_INSTRUCTION])
            action, number = (found[1].decode(), int(found[2])) if found else ("bytes", 2)
            if piece and action not in ("early", "deaf"):
                await discard_body(channel)
            self.requests[action] += 1
            if action in CUED:
                await self.cues[action].wait()
            ok = {":status": "200"}
            if found and found[3] and isinstance(channel, Stream):
                ok, channel.trailers = ok | GRPC, {"grpc-status": "0"}
            if not await self.act(channel, ok, action, number):
                await self.cues["over"].wait()
                channel.abort()
        except BROKEN:
            channel.abort()

    async def act(self, channel: Channel, ok: Fields, action: str, number: int) -> bool:
        """Performs the action, and returns whether the call is over."""
        largest_head = padding(min(LARGEST_HEAD, channel.largest_head - KIB))
        match action:
            case "bytes" | "wait" | "witness":
                channel.send_head(ok | {"content-length": str(number)})
                for left in range(number, 0, -64 * KIB):
                    await channel.send(bytes(min(left, 64 * KIB)), end=left <= 64 * KIB)
            case "status":
                channel.send_head({":status": str(number), "content-length": "2"})
                await channel.send(b"{}", end=True)
            case "cut":
                channel.send_head(ok | {"content-length": str(number + 1)})
                await channel.send(bytes(number))
                channel.abort()
            case "reset":
                channel.abort()
            case "hang" | "deaf":
                return False
            case "early":
                channel.send_head(ok | {"content-type": "text/event-stream"})
                return False
            case "head":
                channel.send_head(ok | largest_head)
                return False
            case "held":
                channel.send_head(ok)
                await channel.send(bytes(HELD))
                return False
            case "endless":
                channel.send_head(ok)
                while not self.cues["over"].is_set():
                    await channel.send(bytes(HELD))
                    await asyncio.sleep(0)
                return False
            case "retried":
                # breakerd keeps this unfinished response, and its connection, while the next attempt hangs.
                if number not in self.failed_once:
                    self.failed_once.add(number)
                    channel.send_head({":status": "503"} | largest_head)
                    await channel.send(bytes(3 * HELD))
                return False
            case _:
                raise ValueError(f"no action is named {action}")
        return True


@contextlib.asynccontextmanager
async def behind(
    start: Callable[[Job], contextlib.AbstractContextManager[Proxy]], *, http2: bool = True
) -> AsyncIterator[tuple[Proxy, Scripted]]:
    """Yields the proxy that `start` runs, and the script of its HTTPS gateway, which offers HTTP/2 if `http2`."""
    with scratch() as sandbox:
        script = Scripted()
        ca_file, leaf = make_chain(sandbox.folder)
        async with serving(script.respond, narrow(listen()), leaf, script.respond if http2 else None) as port:
            with contextlib.ExitStack() as stack:
                proxy = start(Job(port, ca_file, timeout=600))
                # The proxy starts in a thread, because this loop must respond to the call that shows it is ready.
                yield await asyncio.to_thread(lambda: stack.enter_context(proxy)), script
