"""This module puts a hard limit on one program's memory."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.process import program


@dataclass(frozen=True)
class Confinement:
    # This command runs a program within the limit.
    under: tuple[str, ...]
    is_cgroup: bool


def data_limit(size: int) -> Confinement:
    """Returns a confinement by RLIMIT_DATA. An allocation past the limit fails, which ends the program."""
    return Confinement((program("prlimit"), f"--data={size}"), is_cgroup=False)


def new_cgroup() -> tuple[Path, str]:
    """Returns the folder for a new cgroup, and the name of its limit's file.

    The cgroup lies below this process's own, so that the existing limits still apply.
    """
    own, name = Path("/proc/self/cgroup").read_text(), f"breakerd-bench-{os.getpid()}"
    if version_1 := re.search(r"(?m)^\d+:memory:(.*)", own):
        return Path(f"/sys/fs/cgroup/memory/{version_1[1]}/{name}"), "memory.limit_in_bytes"
    return Path(f"/sys/fs/cgroup/{own.rpartition('0::')[2].strip()}/{name}"), "memory.max"


@contextlib.contextmanager
def confinement(size: int) -> Iterator[Confinement]:
    """Yields a confinement by a cgroup, or by RLIMIT_DATA where no cgroup can be made."""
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
