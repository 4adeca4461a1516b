"""Usage: SNIPPET ADDRESS OPTIONS. Runs grpcio, set up by the snippet, on the commands of grpc_clients.py."""

import json
import queue
import runpy
import sys
import threading

import grpc

file, address, options = sys.argv[1:]
snippet = runpy.run_path(file)
channel = snippet["connect"](address, json.loads(options).items())


def report(**event):
    print(json.dumps(event), flush=True)


def as_text(metadata):
    return {name: value.hex() if name.endswith("-bin") else value for name, value in metadata or ()}


def start(requests, path, kind, metadata, seconds, message):
    metadata = [(name, bytes.fromhex(value) if name.endswith("-bin") else value) for name, value in metadata.items()]
    method = getattr(channel, kind)(path)
    request = iter(requests.get, None) if kind.startswith("stream") else message.encode()
    call = (method if kind.endswith("stream") else method.future)(request, metadata=metadata, timeout=seconds)
    threading.Thread(target=follow, args=(call, kind), daemon=True).start()
    return call


def follow(call, kind):
    fate = None
    try:
        for message in call if kind.endswith("stream") else [call.result()]:
            report(message=message.decode())
    except grpc.RpcError as error:
        fate = snippet["fate"](error)
    headers, trailers = as_text(call.initial_metadata()), as_text(call.trailing_metadata())
    report(code=call.code().name, details=call.details(), headers=headers, trailers=trailers, fate=fate)


for line in sys.stdin:
    match json.loads(line):
        case ["start", arguments]:
            requests = queue.SimpleQueue()
            call = start(requests, **arguments)
        case ["send", message]:
            requests.put(message.encode())
        case ["end"]:
            requests.put(None)
        case ["cancel"]:
            call.cancel()
