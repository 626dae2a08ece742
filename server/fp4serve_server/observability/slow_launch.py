"""Noticing launches that take far longer than others of their shape.

That is how a throttled GPU shows, or one that another process is using.
"""

from collections import OrderedDict
from collections.abc import Hashable

_FEWEST_LAUNCHES = 8  # of a shape, before one is judged
_REMEMBERED_LAUNCHES = 64
_MOST_SHAPES = 4096
# The work behind one shape varies by up to twice, and the shortest kernels jitter.
_FACTOR, _SLACK_SECONDS = 4, 100e-6


class Pace:
    def __init__(self) -> None:
        self._shapes: OrderedDict[Hashable, tuple[int, float]] = OrderedDict()  # count and mean

    def is_slow(self, shape: Hashable, seconds: float) -> bool:
        count, mean = self._shapes.pop(shape, (0, seconds))
        limit = _FACTOR * mean + _SLACK_SECONDS
        # One outlier must not hide the next, while a lasting change becomes the usual.
        mean += (min(seconds, limit) - mean) / min(count + 1, _REMEMBERED_LAUNCHES)
        self._shapes[shape] = count + 1, mean
        if len(self._shapes) > _MOST_SHAPES:
            self._shapes.popitem(last=False)
        return count >= _FEWEST_LAUNCHES and seconds > limit
