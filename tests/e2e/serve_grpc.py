"""Usage: CERTIFICATE KEY. Serves a ledger with grpcio over TLS. It prints its port, and then all that reaches it.

Messages are plain bytes, so there is no protobuf to compile. A call's `end` metadata says how it ends: with the
status of that name, or "never".
"""

import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc


def report(**event):
    os.write(sys.stdout.fileno(), f"{json.dumps(event)}\n".encode())


def begin(context):
    metadata = {name: value.hex() if name.endswith("-bin") else value for name, value in context.invocation_metadata()}
    report(call=metadata, seconds_left=context.time_remaining())
    context.set_trailing_metadata([("entry", "17"), ("proof-bin", b"\x00\xff")])


def end(context):
    ending = dict(context.invocation_metadata()).get("end", "OK")
    if ending == "never":
        is_over = threading.Event()
        if context.add_callback(is_over.set):
            is_over.wait()
        report(cancelled=True)
    elif ending != "OK":
        context.abort(grpc.StatusCode[ending], "saldo não disponível: 100%")


def unary(request, context):
    begin(context)
    end(context)
    context.send_initial_metadata([("request-id", "req_1")])
    return request.upper()


def server_stream(request, context):
    begin(context)
    yield from request.upper().split()
    end(context)


def client_stream(requests, context):
    begin(context)
    received = []
    for request in requests:
        report(message=request.decode())
        received.append(request)
    end(context)
    return b" ".join(received).upper()


def both_streams(requests, context):
    begin(context)
    yield from (request.upper() for request in requests)
    end(context)


methods = {
    "Book": grpc.unary_unary_rpc_method_handler(unary),
    "Balance": grpc.unary_unary_rpc_method_handler(unary),
    "Watch": grpc.unary_stream_rpc_method_handler(server_stream),
    "Import": grpc.stream_unary_rpc_method_handler(client_stream),
    "Sync": grpc.stream_stream_rpc_method_handler(both_streams),
}
handlers = [grpc.method_handlers_generic_handler("ledger.Ledger", methods)]
server = grpc.server(ThreadPoolExecutor(8), handlers, options=[("grpc.so_reuseport", 0)])
certificate, key = (Path(name).read_bytes() for name in sys.argv[1:])
port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key, certificate)]))
server.start()
report(port=port)
try:
    server.wait_for_termination()
except KeyboardInterrupt:
    server.stop(grace=None)
