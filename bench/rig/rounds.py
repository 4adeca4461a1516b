"""Trials take turns in rounds, so that a slow spell of the machine falls on all of them."""

import sys
from collections.abc import Callable, Mapping
from typing import TypeVar

from .load import Figures

Name = TypeVar("Name")


def interleave(trials: Mapping[Name, Callable[[], Figures]], rounds: int) -> dict[Name, list[Figures]]:
    results: dict[Name, list[Figures]] = {name: [] for name in trials}
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        # The order reverses each round, so that no trial always runs before its rival.
        for name in list(trials)[:: -1 if number % 2 else 1]:
            results[name].append(trials[name]())
    return results


def column(rounds: list[Figures], figure: str) -> list[float]:
    return [figures[figure] for figures in rounds]


def ratios(values: list[float], *baselines: list[float]) -> list[float]:
    """Returns each value divided by the lowest baseline of the same round."""
    return [value / min(others) for value, *others in zip(values, *baselines, strict=True)]
