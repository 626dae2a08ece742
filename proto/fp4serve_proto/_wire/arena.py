"""Sharing out one buffer among calls."""

from bisect import bisect

_ALIGNMENT = 256


def padded(size: int) -> int:
    """To where a block could start, as does the second of two parts that share one."""
    return size + -size % _ALIGNMENT


class Arena:
    """First fit, so that a light load keeps to the same warm pages. Not for several threads."""

    def __init__(self, size: int) -> None:
        self._starts, self._ends = [0], [size - size % _ALIGNMENT]  # of the holes, in order
        self._blocks: dict[int, int] = {}  # their ends, by their starts
        self.taken = 0  # bytes

    def take(self, size: int) -> int | None:
        """The offset of a block, or None if no hole is large enough."""
        size = padded(size) or _ALIGNMENT
        starts, ends = self._starts, self._ends
        for index, start in enumerate(starts):
            if (end := start + size) <= ends[index]:
                if end == ends[index]:
                    del starts[index], ends[index]
                else:
                    starts[index] = end
                self._blocks[start] = end
                self.taken += size
                return start
        return None

    def give_back(self, start: int) -> None:
        end, starts, ends = self._blocks.pop(start), self._starts, self._ends
        self.taken -= end - start
        index = bisect(starts, start)
        if index < len(starts) and starts[index] == end:
            starts[index] = start
        else:
            starts.insert(index, start)
            ends.insert(index, end)
        if index and ends[index - 1] == start:
            del starts[index], ends[index - 1]
