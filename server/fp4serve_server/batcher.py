"""The queue, and which of its calls share the next launch. It has no clock and no thread."""

from collections.abc import Iterator
from itertools import pairwise

from fp4serve_server.calls import Call, Part
from fp4serve_server.limits import Limits
from fp4serve_server.tasks import Task


class Batcher:
    """Batches are led in turn by the call that has waited longest and by the smallest.

    So neither kind can starve the other. A call in slices goes to the back after each.
    """

    def __init__(self, limits: Limits, merges: bool) -> None:
        self._rows, self._bytes, self._merges = limits.batch_rows, limits.batch_bytes, merges
        self._smallest_leads = False
        self.queue: dict[Call, None] = {}  # an ordered set

    def add(self, call: Call) -> None:
        """Its slices depend on nothing but the call, so that alone it always gets the same bits."""
        part = None
        for task in call.tasks:
            row_bytes = sum(task.rows.widths) + task.n * task.out_dtype.itemsize
            for piece in self._pieces(task, row_bytes):
                rows = piece.rows.count
                if part is None or not self._fits(part.rows + rows, part.nbytes + rows * row_bytes):
                    call.parts.append(part := Part(call, [], set(), 0, 0))
                part.tasks.append(piece)
                part.rows += rows
                part.nbytes += rows * row_bytes
                if not self._merges:
                    piece.key = None
                elif piece.key is not None:
                    part.keys.add(piece.key)
        if part:
            self.queue[call] = None

    def remove(self, call: Call) -> None:
        self.queue.pop(call, None)
        call.parts.clear()

    def put_back(self, part: Part) -> None:
        part.call.parts.appendleft(part)
        self.queue[part.call] = None

    def take(self, only_if_full: bool = False) -> list[Part]:
        """The next batch. A full one is one that could gain nothing by waiting."""
        batch, full = self._gather()
        if only_if_full and not full:
            return []
        for part in batch:
            call = part.call
            call.parts.popleft()
            del self.queue[call]
            if call.parts:
                self.queue[call] = None
        self._smallest_leads = not self._smallest_leads
        return batch

    def _gather(self) -> tuple[list[Part], bool]:
        waiting = [call.parts[0] for call in self.queue]
        leader = waiting[0]
        if self._smallest_leads and len(waiting) > 1:
            leader = min(waiting, key=lambda part: part.nbytes)
        if leader.call.alone or not leader.keys:
            return [leader], True
        batch, rows, nbytes = [leader], leader.rows, leader.nbytes
        full = len(leader.call.parts) > 1
        for part in waiting:
            if part is leader or part.call.alone or part.keys.isdisjoint(leader.keys):
                continue
            if self._fits(rows + part.rows, nbytes + part.nbytes):
                batch.append(part)
                rows, nbytes = rows + part.rows, nbytes + part.nbytes
            else:
                full = True
        return batch, full or rows == self._rows

    def _fits(self, rows: int, nbytes: int) -> bool:
        return rows <= self._rows and nbytes <= self._bytes

    def _pieces(self, task: Task, row_bytes: int) -> Iterator[Task]:
        rows = task.rows.count
        slices = -(-rows // max(1, min(self._rows, self._bytes // row_bytes)))
        if slices == 1:
            yield task
        elif slices:
            for start, stop in pairwise(rows * i // slices for i in range(slices + 1)):
                yield task.cut(start, stop)
