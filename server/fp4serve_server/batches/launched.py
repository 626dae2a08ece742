"""What is known of a batch once it has been queued."""

from collections.abc import Hashable
from typing import NamedTuple


class Launched(NamedTuple):
    kernels: tuple[str, ...]
    shape: Hashable  # launches with the same one should take about as long
    counts_clipping: bool = False  # in the lane's counters
