"""This module compares builds of breakerd with its peers, in a table of figures and a table of verdicts."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from .load import Figures
from .report import spread, table
from .rounds import column, ratios

# Results hold each round's figures, keyed by the load and the target's title.
Results = dict[tuple[str, str], list[Figures]]


@dataclass(frozen=True)
class Row:
    title: str
    load: str
    figure: str
    unit: str

    def values(self, results: Results) -> dict[str, list[float]]:
        return {title: column(rounds, self.figure) for (load, title), rounds in results.items() if load == self.load}


@dataclass(frozen=True)
class Bound:
    row: Row
    # The bound applies to the ratio to the lowest of these rivals in the same round. With no rivals, the bound is in
    # the row's unit.
    rivals: tuple[str, ...]
    most: float | None = None
    aim: float | None = None
    # True applies the bound only to the build labelled "tuned", and False only to the other builds.
    tuned: bool | None = None

    def verdict(self, median: float) -> str:
        if self.most is None:
            return ""
        return "**missed**" if median > self.most else "aim met" if self.aim and median <= self.aim else "met"


def report(rows: Sequence[Row], bounds: Sequence[Bound], results: Results, builds: Sequence[str]) -> bool:
    """Prints the tables, and returns whether every bound holds."""
    titles = list(dict.fromkeys(title for _, title in results))
    figures = [
        [row.title, *(spread(values[title], row.unit) if title in values else "" for title in titles)]
        for row in rows
        if (values := row.values(results))
    ]
    table(["", *titles], figures)
    lines = []
    for bound in bounds:
        values = bound.row.values(results)
        rivals = [rival for rival in bound.rivals if rival in values]
        if not (rivals if bound.rivals else values):
            continue
        unit = "x" if rivals else bound.row.unit
        for build in builds:
            if build != "before" and bound.tuned in (None, build == "tuned"):
                judged = ratios(values[build], *(values[rival] for rival in rivals)) if rivals else values[build]
                limits = [f"{limit} {unit}" if limit else "" for limit in (bound.most, bound.aim)]
                verdict = bound.verdict(statistics.median(judged))
                lines.append([bound.row.title, build, " or ".join(rivals), spread(judged, unit), *limits, verdict])
    if lines:
        table(["", "build", "beside the lower of", "measured", "must reach", "aim", ""], lines)
    return not any("missed" in line[-1] for line in lines)
