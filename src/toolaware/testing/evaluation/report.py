"""An evaluation's figures, with 95% intervals."""

import json
import os
from dataclasses import dataclass
from math import sqrt
from pathlib import Path
from typing import NamedTuple

from toolaware.dto.base import DTO
from toolaware.errors import ConfigError
from toolaware.testing.evaluation.cases import Call

MEASURES = ("route", "tool", "arguments", "no call")
_Z = 1.959964


class Row(DTO):
    """A line of a results file. `setup` and `case` are digests of what it was made from."""

    setup: dict[str, str] = {}
    case: str = ""
    id: str = ""
    right: dict[str, bool] = {}
    routed: bool
    calls: list[Call]
    error: str | None = None
    input_tokens: int
    output_tokens: int
    seconds: float = 0.0


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def _wilson(marks: list[bool]) -> Estimate:
    n, k = len(marks), sum(marks)
    centre, half = k + _Z**2 / 2, _Z * sqrt(k * (n - k) / n + _Z**2 / 4)
    return Estimate(k / n, max(0.0, (centre - half) / (n + _Z**2)), min(1.0, (centre + half) / (n + _Z**2)))


def _newcombe(before: list[bool], after: list[bool]) -> Estimate:
    """The change in a paired share: method 10 of Newcombe, Statistics in Medicine 17 (1998), 2635."""
    n, a, b = len(before), _wilson(before), _wilson(after)
    agreement = n * sum(map(min, before, after)) - sum(before) * sum(after)
    spread = sqrt(sum(before) * (n - sum(before)) * sum(after) * (n - sum(after)))
    phi = (max(agreement - n / 2, 0) if agreement > 0 else agreement) / spread if spread else 0
    down, up = (
        sqrt(x * x - 2 * phi * x * y + y * y)
        for x, y in ((b.value - b.low, a.high - a.value), (b.high - b.value, a.value - a.low))
    )
    change = b.value - a.value
    return Estimate(change, change - down, change + up)


@dataclass(frozen=True)
class Evaluation:
    """One run, with a row for each case. Print it for a table."""

    rows: list[Row]

    @property
    def accuracy(self) -> dict[str, Estimate]:
        return {measure: _wilson(marks) for measure, marks in self.marks().items()}

    def marks(self) -> dict[str, list[bool]]:
        return {m: marks for m in MEASURES if (marks := [r.right[m] for r in self.rows if m in r.right])}

    def cells(self) -> dict[str, str]:
        cells = {
            measure: "{} of {}, {:.0%} ({:.0%} to {:.0%})".format(sum(marks), len(marks), *_wilson(marks))
            for measure, marks in self.marks().items()
        }
        for name in ("input_tokens", "output_tokens", "seconds"):
            mean = sum(getattr(row, name) for row in self.rows) / len(self.rows)
            cells[name.replace("_", " ")] = f"{mean:.1f} a case"
        return {**cells, "errors": str(sum(bool(row.error) for row in self.rows))}

    def __str__(self) -> str:
        return "\n".join(f"{name:15}{cell}" for name, cell in self.cells().items())


@dataclass(frozen=True)
class Comparison:
    """Two runs on the cases that they share, and the second's accuracy less the first's. Print it for a table."""

    before: Evaluation
    after: Evaluation
    difference: dict[str, Estimate]

    def __str__(self) -> str:
        before, after = self.before.cells(), self.after.cells()
        change = {name: "{:+.0%} ({:+.0%} to {:+.0%})".format(*e) for name, e in self.difference.items()}
        lines = [("", "before", "after", "difference")]
        lines += [(name, before[name], after[name], change.get(name, "")) for name in before]
        return "\n".join("{:15}{:34}{:34}{}".format(*line).rstrip() for line in lines)


def read_rows(results: Path, lines: list[bytes]) -> dict[str, Row]:
    """The last row of each case in these lines of a results file."""
    rows = {}
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                row = Row.model_validate(json.loads(line))
                rows[row.case] = row
        except (ValueError, RecursionError):
            raise ConfigError(
                f"{results}, line {number} is not a result. Name another results file."
            ) from None
    return rows


def _load(run: Evaluation | str | os.PathLike[str]) -> Evaluation:
    if isinstance(run, Evaluation):
        return run
    try:
        rows = read_rows(Path(run), Path(run).read_bytes().split(b"\n"))
    except OSError as error:
        raise ConfigError(f"{run} cannot be read ({error.strerror}). Name a results file.") from None
    if not rows:
        raise ConfigError(f"{run} holds no result. Name another results file.")
    return Evaluation(list(rows.values()))


def compare(
    before: Evaluation | str | os.PathLike[str], after: Evaluation | str | os.PathLike[str]
) -> Comparison:
    """Pair two runs, or their results files, case by case. A case that differs or that one lacks is left out.

    It gives `before`, `after`, and `difference[measure]` as `(change, low, high)`, with Newcombe's paired 95%
    interval.
    """
    before, after = _load(before), _load(after)
    later = {row.case: row for row in after.rows}
    first = Evaluation([row for row in before.rows if row.case in later])
    if not first.rows:
        raise ConfigError("These runs share no case. Evaluate both on the same file.")
    second = Evaluation([later[row.case] for row in first.rows])
    return Comparison(first, second, {m: _newcombe(a, second.marks()[m]) for m, a in first.marks().items()})
