"""Measured figures, and the targets that they must meet."""

import sys
from collections.abc import Sequence
from operator import ge, gt, le, lt
from typing import Literal, NamedTuple, NoReturn

_RELATIONS = {"under": lt, "at most": le, "at least": ge, "over": gt}


class Figure(NamedTuple):
    name: str
    measured: float  # NaN means that it was not measured, and meets no target.
    limit: float | None = None  # A figure without a limit is only reported.
    relation: Literal["under", "at most", "at least", "over"] = "under"

    @property
    def is_missed(self) -> bool:
        return self.limit is not None and not _RELATIONS[self.relation](self.measured, self.limit)

    @property
    def target(self) -> str:
        return "" if self.limit is None else f"{self.relation} {self.limit:.4g}"


def report_and_exit(figures: Sequence[Figure]) -> NoReturn:
    width = max((len(figure.name) for figure in figures), default=0)
    for figure in figures:
        verdict = "MISSED" if figure.is_missed else "met" if figure.target else ""
        print(f"{figure.name:{width}}{figure.measured:10.3f}  {figure.target:15}{verdict}".rstrip())
    sys.exit(any(figure.is_missed for figure in figures))
