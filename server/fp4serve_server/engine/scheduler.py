"""The queue, and which of its calls share the next launch. It has no clock and no thread."""

from fp4serve_server.calls.batch import Batch
from fp4serve_server.calls.call import Call
from fp4serve_server.calls.tasks import Part
from fp4serve_server.limits import Limits


class Batcher:
    """Batches are led in turn by the call that has waited longest and by the smallest.

    So neither kind can starve the other. A call in slices goes to the back after each.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._smallest_leads = False
        self.queue: dict[Call, None] = {}  # an ordered set

    def add(self, call: Call, *parts: Part) -> None:
        call.parts = (*parts, *call.parts)
        self.queue[call] = None

    def remove(self, call: Call) -> None:
        self.queue.pop(call, None)
        call.parts = ()

    def take(self, only_if_full: bool = False) -> Batch:
        """The next batch. A full one is one that could gain nothing by waiting."""
        calls, full = self._gather()
        if only_if_full and not full:
            return []
        batch = [(call, call.parts[0]) for call in calls]
        for call in calls:
            call.parts = call.parts[1:]
            del self.queue[call]
            if call.parts:
                self.queue[call] = None
        self._smallest_leads = not self._smallest_leads
        return batch

    def _gather(self) -> tuple[list[Call], bool]:
        if self._smallest_leads:
            leader = min(self.queue, key=lambda call: call.parts[0].nbytes)
        else:
            leader = next(iter(self.queue))
        first, calls = leader.parts[0], [leader]
        if leader.alone or not first.keys:
            return calls, True
        rows, nbytes, full = first.rows, first.nbytes, len(leader.parts) > 1
        for call in self.queue:
            part = call.parts[0]
            if call is leader or call.alone or part.keys.isdisjoint(first.keys):
                continue
            if self._limits.batch_holds(rows + part.rows, nbytes + part.nbytes):
                calls.append(call)
                rows, nbytes = rows + part.rows, nbytes + part.nbytes
            else:
                full = True
        return calls, full or rows == self._limits.batch_rows
