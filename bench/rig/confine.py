"""A hard limit on one program's memory."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.process import program


@dataclass(frozen=True)
class Confinement:
    # The command that runs a program within it.
    under: tuple[str, ...]
    is_cgroup: bool


def data_limit(size: int) -> Confinement:
    """An allocation past it fails, and so ends the program."""
    return Confinement((program("prlimit"), f"--data={size}"), is_cgroup=False)


def new_cgroup() -> tuple[Path, str]:
    """Its folder and the file of its limit. It lies below this process's own, whose limits so go on applying."""
    own, name = Path("/proc/self/cgroup").read_text(), f"breakerd-bench-{os.getpid()}"
    if version_1 := re.search(r"(?m)^\d+:memory:(.*)", own):
        return Path(f"/sys/fs/cgroup/memory/{version_1[1]}/{name}"), "memory.limit_in_bytes"
    return Path(f"/sys/fs/cgroup/{own.rpartition('0::')[2].strip()}/{name}"), "memory.max"


@contextlib.contextmanager
def confinement(size: int) -> Iterator[Confinement]:
    """A cgroup, or RLIMIT_DATA where none can be made."""
    folder, limit = new_cgroup()
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir()
            stack.callback(folder.rmdir)
            with (folder / limit).open("r+") as file:
                file.write(str(size))
            for name, value in (("memory.memsw.limit_in_bytes", size), ("memory.swap.max", 0)):
                if (folder / name).exists():
                    (folder / name).write_text(str(value))
            made = Confinement(("sh", "-c", 'echo $$ >"$0" && exec "$@"', str(folder / "cgroup.procs")), is_cgroup=True)
        except OSError:
            made = data_limit(size)
        yield made
