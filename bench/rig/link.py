"""A link relays TCP connections to a gateway on loopback, and delays them as a long network path would."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from harness import MIB
from harness.channel import BROKEN


class Link:
    """A link adds a round trip to TCP's handshake, and half of one to each byte and to a close.

    It has no limit on bandwidth, no loss and no slow start. As an egress proxy, it first expects a CONNECT request,
    and leads to its own gateway whatever that request names.
    """

    port: int

    def __init__(self, gateway_port: int, round_trip: float, is_egress_proxy: bool = False) -> None:
        self._gateway_port, self._round_trip, self._is_egress_proxy = gateway_port, round_trip, is_egress_proxy
        self.connections = 0

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator["Link"]:
        with contextlib.closing(await asyncio.start_server(self._relay, "127.0.0.1", 0, limit=MIB)) as server:
            self.port = server.sockets[0].getsockname()[1]
            yield self

    async def _relay(self, from_proxy: asyncio.StreamReader, to_proxy: asyncio.StreamWriter) -> None:
        self.connections += 1
        with contextlib.closing(to_proxy), contextlib.suppress(*BROKEN, asyncio.CancelledError):
            if self._is_egress_proxy:
                await from_proxy.readuntil(b"\r\n\r\n")
            # The kernel has already accepted the connection, so the handshake's round trip passes here.
            await asyncio.sleep(self._round_trip)
            from_gateway, to_gateway = await asyncio.open_connection("127.0.0.1", self._gateway_port, limit=MIB)
            if self._is_egress_proxy:
                to_proxy.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            with contextlib.closing(to_gateway):
                await asyncio.gather(self._delay(from_proxy, to_gateway), self._delay(from_gateway, to_proxy))

    async def _delay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Copies one direction of a connection, and then closes it."""
        clock = asyncio.get_running_loop().time
        # Each piece waits here with its time of arrival. An empty piece stands for the close.
        under_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def depart() -> None:
            with contextlib.suppress(OSError):
                while piece := await reader.read(MIB):
                    under_way.put_nowait((clock() + self._round_trip / 2, piece))
            under_way.put_nowait((clock() + self._round_trip / 2, b""))

        async def arrive() -> None:
            while not writer.is_closing():
                due, piece = await under_way.get()
                await asyncio.sleep(due - clock())
                if piece and not writer.is_closing():
                    writer.write(piece)
                else:
                    writer.close()

        await asyncio.gather(depart(), arrive())
