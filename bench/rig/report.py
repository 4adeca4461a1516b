"""This module prints results as Markdown, ready to paste into the docs."""

import os
import platform
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (heading, ["---"] * len(heading), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def number(value: float) -> str:
    """Formats a number with about three significant digits."""
    return f"{value:,.{0 if abs(value) >= 100 or value == 0 else 1 if abs(value) >= 10 else 2}f}"


def spread(values: Sequence[float], unit: str = "") -> str:
    """Formats the median, followed by the least and the greatest value."""
    median = f"{number(statistics.median(values))} {unit}".rstrip()
    return f"{median} ({number(min(values))}-{number(max(values))})" if len(values) > 1 else median


def preamble(rounds: str) -> None:
    print(f"Median (least-most) of {rounds}, on {machine()}.\n")


def machine() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    return f"{os.cpu_count()} CPUs ({models[0]}), Linux {platform.release()}"
