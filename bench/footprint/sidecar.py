"""The process under measurement, with a gateway behind it."""

import asyncio
import json
import re
import resource
import subprocess
import tempfile
import urllib.request
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from . import KIB, MIB
from .gateway import Gateway

ANY_PORTS = ["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"]


@dataclass
class Sidecar:
    process: "subprocess.Popen[bytes]"
    gateway: Gateway
    port: int
    admin: str
    # What `check` prints.
    settings: str
    worst_case: int

    def memory(self, field: str = "VmRSS") -> int:
        """In bytes. VmRSS is resident now, and VmHWM is the most that it has been."""
        if self.process.poll() is not None:
            raise RuntimeError(f"breakerd ended with status {self.process.returncode}")
        return KIB * number(rf"{field}:\s*(\d+) kB", Path(f"/proc/{self.process.pid}/status").read_text())

    def metric(self, name: str) -> int:
        """The sum of its series."""
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{self.admin}/metrics") as page:
            return sum(int(value) for value in re.findall(rf"(?m)^breakerd_{name}\S* (\d+)$", page.read().decode()))


def number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    if not found:
        raise RuntimeError(f"nothing matches {pattern} in:\n{text}")
    return int(found[1])


@asynccontextmanager
async def running(
    binary: Path, settings: str = "", *, host: str = "127.0.0.1", capped: bool = False, read_log: bool = False
) -> AsyncIterator[Sidecar]:
    """With `capped`, an allocation past the figure that `check` prints fails, and so ends the process."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        gateway = Gateway(folder)
        upstream = f"[upstreams.gateway]\nurl = 'https://{host}:{gateway.port}'\nca_file = 'ca.pem'\n"
        (folder / "proxy.toml").write_text(f"{settings}\n{upstream}")
        checked = subprocess.check_output([binary, "check"], cwd=folder, env={}, text=True)
        worst_case = MIB * number(r"Worst-case memory: (\d+) MiB", checked)
        pipe = subprocess.PIPE
        with subprocess.Popen([binary, "run", *ANY_PORTS], cwd=folder, env={}, stdout=pipe, stderr=pipe) as process:
            server = await gateway.start()
            try:
                assert process.stderr
                assert process.stdout
                started = next(line for line in map(json.loads, process.stderr) if line["message"] == "started")
                if capped:
                    resource.prlimit(process.pid, resource.RLIMIT_DATA, (worst_case, worst_case))
                for log in (process.stdout, process.stderr) if read_log else ():
                    await asyncio.get_running_loop().connect_read_pipe(asyncio.Protocol, log)
                port = int(started["listen"].rpartition(":")[2])
                yield Sidecar(process, gateway, port, started["admin_listen"], checked, worst_case)
            finally:
                process.kill()
                server.close()
                gateway.stopped.set()
                # Lets the loop see the pipes end before they are closed under it.
                await asyncio.sleep(0.2)
