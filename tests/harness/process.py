"""This module runs programs, gives them folders and ports, and waits for them."""

import asyncio
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol, TypeVar

from . import TIMEOUT


class Closable(Protocol):
    def close(self) -> None: ...


Argument = str | Path
Value = TypeVar("Value")
Resource = TypeVar("Resource", bound=Closable)


def wait_for(condition: Callable[[], Value | None], what: object, pause: float = 0.02) -> Value:
    """Returns the condition's first true value. `what` names the awaited event in the error message."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(pause)
    return value


async def wait_for_async(condition: Callable[[], bool], what: str) -> None:
    """Waits as `wait_for` does, and lets the event loop run meanwhile."""
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        await asyncio.sleep(0.01)


def installed(name: str) -> str | None:
    """Returns a program's path, if it has one. A variable with the program's name in capitals overrides PATH."""
    return os.environ.get(name.upper()) or shutil.which(name) or shutil.which(name, path="/usr/sbin")


def program(name: str) -> str:
    """Returns a program's path, or exits with advice if the program is not installed."""
    if path := installed(name):
        return path
    raise SystemExit(f"{name} is not installed: put it on PATH or set {name.upper()}")


def pinned(cpu: int | None, command: Sequence[Argument]) -> Sequence[Argument]:
    """Returns a command that runs only on the given CPU, or on any CPU if none is given."""
    return command if cpu is None else ["taskset", "--cpu-list", str(cpu), *command]


def clean_environment() -> dict[str, str]:
    """Returns this process's environment without the variables that configure breakerd or name an HTTP proxy."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("BREAKERD_", "OTEL_")) and not name.lower().endswith("_proxy")
    }


def run(*command: Argument, **options: Any) -> str:
    """Runs a command that must succeed, and returns its standard output."""
    output: str = subprocess.check_output(command, text=True, **options)
    return output


def attempt(*command: Argument, env: Mapping[str, str] = {}, **options: Any) -> subprocess.CompletedProcess[str]:
    """Runs a command that may fail, and captures both of its outputs. `env` is added to a clean environment."""
    return subprocess.run(command, env={**clean_environment(), **env}, capture_output=True, text=True, **options)


class ReservedPort:
    """This loopback port refuses connections until a server binds it, and the kernel gives it to nobody else."""

    def __init__(self) -> None:
        self._socket = socket.socket()
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._socket.bind(("127.0.0.1", 0))
        self.port: int = self._socket.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"

    def close(self) -> None:
        self._socket.close()


class Process:
    """A process runs in the background in `folder`, and writes its two outputs to files there."""

    def __init__(self, command: Sequence[Argument], folder: Path, env: Mapping[str, Argument]) -> None:
        self.folder = folder
        with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
            self.child = subprocess.Popen(
                command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
            )

    def stdout(self) -> str:
        return (self.folder / "stdout").read_text(errors="replace")

    def stderr(self) -> str:
        return (self.folder / "stderr").read_text(errors="replace")

    def wait_for(self, condition: Callable[[], Value | None], what: object) -> Value:
        """Returns the condition's first true value, and fails at once if the process ends first."""

        def check() -> Value | None:
            if self.child.poll() is not None:
                raise RuntimeError(f"{self.child.args!r} ended before {what}:\n{self.stderr()[-4000:]}")
            return condition()

        return wait_for(check, what)

    def wait_for_output(self, pattern: str) -> re.Match[str]:
        """Returns the first match of a regular expression in either output of the process."""
        return self.wait_for(lambda: re.search(pattern, self.stdout() + self.stderr()), f"the output {pattern!r}")

    def cpu_seconds(self) -> float:
        # This is Linux's id for a process's CPU clock. Unlike /proc, the clock is exact and counts ended threads.
        return time.clock_gettime(~self.child.pid << 3 | 2)

    def resident_mib(self) -> float:
        return self._status_mib("VmRSS")

    def peak_mib(self) -> float:
        return self._status_mib("VmHWM")

    def _status_mib(self, field: str) -> float:
        """Returns a size from the kernel's status file, or 0 if the process has just ended."""
        status = Path(f"/proc/{self.child.pid}/status").read_text()
        return sum(map(int, re.findall(rf"{field}:\s+(\d+)", status))) / 1024

    def kill(self) -> None:
        self.child.kill()
        self.child.wait()

    def stop(self, how: signal.Signals = signal.SIGINT) -> None:
        """Sends a signal and waits for the process to end. A process that doesn't end is killed, and the call fails."""
        self.child.send_signal(how)
        try:
            self.child.wait(TIMEOUT)
        finally:
            self.kill()


class Server:
    """A server is a process that listens on a loopback port."""

    def __init__(self, process: Process, port: int, scheme: str = "http") -> None:
        self.process = process
        self.port = port
        self.address = f"127.0.0.1:{port}"
        self.url = f"{scheme}://{self.address}"


class Sandbox(ExitStack):
    """A sandbox owns the processes and ports of one test or measurement, and releases them in reverse order.

    Its processes run on `cpu` if one is given, inherit `env` or else a clean environment, and end by `stop_signal`.
    """

    def __init__(
        self,
        folder: Path,
        *,
        cpu: int | None = None,
        env: Mapping[str, str] | None = None,
        stop_signal: signal.Signals = signal.SIGINT,
    ) -> None:
        super().__init__()
        self.folder = folder
        self.processes: list[Process] = []
        self._cpu = cpu
        self._env = env or clean_environment()
        self._stop_signal = stop_signal

    def own(self, resource: Resource) -> Resource:
        """Returns the resource, and closes it when the sandbox closes."""
        self.callback(resource.close)
        return resource

    def reserve_port(self) -> ReservedPort:
        return self.own(ReservedPort())

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def write(self, name: str, text: str) -> Path:
        """Writes a file in the sandbox's folder, and returns the file's path."""
        (self.folder / name).write_text(text)
        return self.folder / name

    def spawn(self, *command: Argument, env: Mapping[str, Argument] = {}, folder: Path | None = None) -> Process:
        """Starts a program in `folder` or else in a new one. breakerd's default journal goes in that folder too."""
        folder = folder or self.new_folder()
        process = Process(pinned(self._cpu, command), folder, {**self._env, "XDG_STATE_HOME": folder / "state", **env})
        self.callback(process.stop, self._stop_signal)
        self.processes.append(process)
        return process
