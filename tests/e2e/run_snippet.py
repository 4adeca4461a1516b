"""Usage: FILE PORT CALLS. Prints what the file's `charge` returns for each list of arguments in the JSON list CALLS."""

import json
import os
import runpy
import sys

file, port, calls = sys.argv[1:]


def allow_only_the_sidecar(event, arguments):
    """Ends the process if it connects to anything but the sidecar. An SDK might catch an exception."""
    match event, arguments:
        case ("socket.getaddrinfo", (host, to_port, *_)) | ("socket.connect", (_, (host, to_port, *_))):
            if (host, str(to_port)) != ("127.0.0.1", port):
                print(f"the SDK tried to bypass breakerd, for {host}:{to_port}", file=sys.stderr, flush=True)
                os._exit(1)


sys.addaudithook(allow_only_the_sidecar)
charge = runpy.run_path(file)["charge"]
for call in json.loads(calls):
    print(charge(*call))
