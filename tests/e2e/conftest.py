import os
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from api_server import ApiServer
from harness.certificates import make_certificate
from harness.gateway import Playback
from harness.process import Sandbox
from harness.servers import Valkey
from harness.sidecar import Sidecar, Simulator
from support import ROOT, Localstripe

pytest_plugins = ["status_page"]

# A shell's background job ignores SIGINT. The programs that the tests stop with that signal must not inherit this.
signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def reporting_sandbox(folder):
    """Yields a sandbox, and afterwards prints the output of its processes, which pytest shows on a failure."""
    sandbox = Sandbox(folder)
    try:
        with sandbox:
            yield sandbox
    finally:
        for process in sandbox.processes:
            print(process.child.args, process.stdout(), process.stderr(), sep="\n")


@pytest.fixture(scope="session")
def binary():
    path = Path(os.environ.get("BREAKERD_BINARY", ROOT / "target/debug/breakerd")).resolve()
    assert path.is_file(), f"{path} is missing: run `cargo build`, or set BREAKERD_BINARY"
    return path


@pytest.fixture
def sandbox(tmp_path):
    with reporting_sandbox(tmp_path) as sandbox:
        yield sandbox


@pytest.fixture
def start_sidecar(binary, sandbox):
    """Runs breakerd on free ports with the given configuration, and a new journal unless `state_dir` has one."""

    def start(toml, state_dir=None):
        env = {"BREAKERD_STATE_DIR": state_dir or sandbox.new_folder() / "journal"}
        return Sidecar.start(sandbox, binary, toml, env=env)

    return start


@pytest.fixture
def mock(sandbox):
    return sandbox.own(Playback())


@pytest.fixture
def simulator(sandbox, binary):
    return Simulator.start(sandbox, binary)


@pytest.fixture
def localstripe(sandbox):
    return Localstripe(sandbox)


@pytest.fixture
def valkey(sandbox):
    return Valkey(sandbox)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with reporting_sandbox(tmp_path_factory.mktemp("cluster")) as sandbox:
        yield ApiServer(sandbox)


@pytest.fixture
def certificate(tmp_path):
    """Returns a server's self-signed certificate for 127.0.0.1."""
    return make_certificate(tmp_path / "server.pem")
