"""A DNS server on loopback that knows one name (RFC 1035)."""

import os
import socket
import socketserver
import struct
import threading

TYPE_A = b"\x00\x01"


class NameServer(socketserver.UDPServer):
    """Resolves `name` to 127.0.0.1. Needs root: resolv.conf can name no port but 53."""

    def __init__(self, name):
        # An address made from the process id keeps clear of the system's resolver and of other test runs.
        high, low = divmod(os.getpid() % 65536, 256)
        self.ip = f"127.153.{high}.{low}"
        self.name = b"".join(bytes([len(label)]) + label.encode() for label in name.split(".")) + b"\0"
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
        known = query[12:name_end].lower() == self.server.name
        answer = b""
        if known and query[name_end : name_end + 2] == TYPE_A:
            # A pointer to the question's name, type A, class IN, no caching, four bytes.
            answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton("127.0.0.1")
            self.server.answered += 1
        flags = 0x8580 if known else 0x8583  # an authoritative answer, or "no such name"
        header = query[:2] + struct.pack("!5H", flags, 1, 1 if answer else 0, 0, 0)
        reply_socket.sendto(header + query[12 : name_end + 4] + answer, self.client_address)
