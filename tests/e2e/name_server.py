"""This DNS server (RFC 1035) runs on loopback and knows one name."""

import os
import socket
import socketserver
import struct
import threading

TYPE_A = b"\x00\x01"
SERVER_FAILURE, NO_SUCH_NAME = 2, 3


class NameServer(socketserver.UDPServer):
    """Resolves `name` to `address`. Needs root: resolv.conf can name no port but 53.

    With no `address` the name doesn't exist. `fault` is None, "silent" or "servfail".
    """

    def __init__(self, name, ip=None):
        # An address made from the process id keeps clear of the system's resolver and of other test runs.
        high, low = divmod(os.getpid() % 65536, 256)
        self.ip = ip or f"127.153.{high}.{low}"
        self.name = b"".join(bytes([len(label)]) + label.encode() for label in name.split(".")) + b"\0"
        self.address = "127.0.0.1"
        self.fault = None
        self.asked = 0
        self.answered = 0
        super().__init__((self.ip, 53), _Query)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Query(socketserver.BaseRequestHandler):
    def handle(self):
        query, reply_socket = self.request
        name_end = query.index(b"\0", 12) + 1
        address, fault = self.server.address, self.server.fault
        wants_address = query[name_end : name_end + 2] == TYPE_A
        self.server.asked += wants_address
        if fault == "silent":
            return
        known = address and not fault and query[12:name_end].lower() == self.server.name
        answer = b""
        if known and wants_address:
            # The record points to the question's name, and has type A, class IN, no caching and four bytes of data.
            answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(address)
            self.server.answered += 1
        # The flags mark an authoritative answer.
        flags = 0x8580 | (SERVER_FAILURE if fault else 0 if known else NO_SUCH_NAME)
        header = query[:2] + struct.pack("!5H", flags, 1, 1 if answer else 0, 0, 0)
        reply_socket.sendto(header + query[12 : name_end + 4] + answer, self.client_address)
