"""These helpers serve only the end-to-end tests. The ones that the benchmarks share are in tests/harness."""

import ctypes
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import requests
from harness import TIMEOUT
from harness.process import clean_environment

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
CLONE_NEWNET = 0x40000000


def page(name):
    return (ROOT / "docs" / name).read_text()


def code_block(name, heading, language):
    """Returns the only block in that language between that heading of a page and the next heading."""
    (section,) = (part for part in re.split("\n##+ ", page(name)) if part.startswith(f"{heading}\n"))
    (block,) = re.findall(rf"^```{language}\n(.*?)^```$", section, re.MULTILINE | re.DOTALL)
    return block


def direct_session():
    session = requests.Session()
    session.trust_env = False
    return session


def http(method, url, **options):
    with direct_session() as session:
        return session.request(method, url, timeout=TIMEOUT, **options)


@contextmanager
def in_network(pid=None):
    """Moves this thread, and all that it starts, into the network namespace of a process, or else into a new one."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as original:
        if pid:
            with Path(f"/proc/{pid}/ns/net").open() as other:
                status = libc.setns(other.fileno(), CLONE_NEWNET)
        else:
            status = libc.unshare(CLONE_NEWNET)
        assert status == 0, os.strerror(ctypes.get_errno())
        try:
            yield
        finally:
            assert libc.setns(original.fileno(), CLONE_NEWNET) == 0


class Driver:
    """A driver is a client program that takes commands and reports events, each as one line of JSON."""

    def __init__(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.child = subprocess.Popen(command, env=clean_environment(), encoding="utf-8", **pipes)

    def command(self, *words):
        print(json.dumps(words), file=self.child.stdin, flush=True)

    def event(self):
        line = self.child.stdout.readline()
        assert line, "the client ended: are requirements.txt and package-lock.json installed?"
        return json.loads(line)

    def close(self):
        self.child.kill()
        self.child.communicate()


class Localstripe:
    """This gateway stops and starts on one port. It ignores idempotency keys, so it shows every duplicate."""

    KEY = "sk_test_localstripe"

    def __init__(self, sandbox):
        self._sandbox = sandbox
        self.port = sandbox.reserve_port().port
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.address}"
        self.start()

    def start(self):
        """Starts the gateway with no charges."""
        self.process = self._sandbox.spawn(sys.executable, "-u", HERE / "serve_localstripe.py", str(self.port))
        self.process.wait_for_output("Running on")

    def ledger(self, kind):
        """Returns the gateway's own list of one kind of object, such as "charges"."""
        reply = http("GET", f"{self.url}/v1/{kind}", params={"limit": 100}, auth=(self.KEY, ""))
        reply.raise_for_status()
        return reply.json()["data"]


class Prometheus:
    def __init__(self, sandbox, config):
        self._address = sandbox.reserve_port().address
        options = (f"--config.file={config}", f"--web.listen-address={self._address}", "--storage.tsdb.path=data")
        self.process = sandbox.spawn("prometheus", *options)
        self.process.wait_for_output("ready to receive web requests")

    def get(self, path, **parameters):
        reply = http("GET", f"http://{self._address}/api/v1/{path}", params=parameters)
        assert reply.ok, f"{parameters}: {reply.text}"
        return reply.json()["data"]
