"""Measured figures beside their targets."""

import operator
import sys
from collections.abc import Sequence
from typing import Literal, NamedTuple, NoReturn

Relation = Literal["under", "at most", "at least", "over"]
_HOLDS = {
    "under": operator.lt,
    "at most": operator.le,
    "at least": operator.ge,
    "over": operator.gt,
}


class Figure(NamedTuple):
    name: str
    measured: float  # NaN if it could not be, which meets no target
    limit: float | None = None  # without one, it is only reported
    relation: Relation = "under"

    @property
    def is_missed(self) -> bool:
        return self.limit is not None and not _HOLDS[self.relation](self.measured, self.limit)

    @property
    def target(self) -> str:
        return "" if self.limit is None else f"{self.relation} {self.limit:.4g}"


def judge(figures: Sequence[Figure]) -> NoReturn:
    width = max((len(figure.name) for figure in figures), default=0)
    for figure in figures:
        verdict = "MISSED" if figure.is_missed else "met" if figure.target else ""
        print(f"{figure.name:{width}}{figure.measured:10.3f}  {figure.target:15}{verdict}".rstrip())
    sys.exit(any(figure.is_missed for figure in figures))
