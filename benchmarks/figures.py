"""Measured figures beside their targets."""

import sys
from collections.abc import Sequence
from typing import NamedTuple, NoReturn


class Figure(NamedTuple):
    name: str
    measured: float
    must_be_under: float


def judge(figures: Sequence[Figure]) -> NoReturn:
    for name, measured, limit in figures:
        verdict = "met" if measured < limit else "MISSED"
        print(f"{name:36}{measured:9.3f}  under {limit:<7.4g} {verdict}")
    sys.exit(any(figure.measured >= figure.must_be_under for figure in figures))
