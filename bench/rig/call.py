"""Every load sends this call: a payment's POST, with an idempotency key that no other call has."""

import re
import socket
import uuid
from dataclasses import dataclass

AUTHORIZATION = "Authorization: Bearer test_0123456789012345678901234567"


@dataclass(frozen=True)
class Call:
    path: str = "/v1/charges"
    body_bytes: int = 300

    def head_up_to_key(self) -> str:
        return (
            f"POST {self.path} HTTP/1.1\r\n"
            "Host: localhost\r\n"
            "Content-Type: application/json\r\n"
            "Accept: application/json\r\n"
            "User-Agent: payment-service/1.0\r\n"
            f"{AUTHORIZATION}\r\n"
            f"Content-Length: {self.body_bytes}\r\n"
            "Idempotency-Key: "
        )

    def fresh(self) -> bytes:
        return f"{self.head_up_to_key()}{uuid.uuid4()}\r\n\r\n{'x' * self.body_bytes}".encode()


CHARGE = Call()


def connect(port: int) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", port), timeout=30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def receive(connection: socket.socket) -> bytes:
    if piece := connection.recv(1 << 16):
        return piece
    raise SystemExit("the proxy closed a connection in the middle of the load")


def is_whole(response: bytes) -> bool:
    head, end, body = response.partition(b"\r\n\r\n")
    if length := re.search(rb"(?i)\ncontent-length: *(\d+)", head):
        return bool(end) and len(body) >= int(length[1])
    return body.endswith(b"0\r\n\r\n")


def exchange(connection: socket.socket, request: bytes) -> bytes:
    connection.sendall(request)
    response = b""
    while not is_whole(response):
        response += receive(connection)
    return response


def expect(response: bytes, wanted: bytes = b"HTTP/1.1 200 ") -> None:
    if wanted not in response:
        raise SystemExit(f"expected {wanted!r} in this response:\n{response[:1000].decode(errors='replace')}")
