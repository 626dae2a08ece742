"""The queue of requests, and the choice of those that share the next launch."""

from collections import deque

from fp4serve_server.engine.request import Batch, Chunk, Request
from fp4serve_server.limits import Limits


class Scheduler:
    """Builds batches around the oldest request and around the smallest one, in turn.

    So neither large nor small requests can starve the others. A request of several chunks goes to
    the back of the queue after each.
    """

    def __init__(self, limits: Limits, merges: bool = True) -> None:
        self._limits = limits
        self._merges = merges
        self._smallest_leads = False
        self.queue: dict[Request, deque[Chunk]] = {}  # It holds the chunks yet to be launched.

    def add(self, request: Request, *chunks: Chunk) -> None:
        """Queue chunks ahead of any that the request has queued already."""
        self.queue.setdefault(request, deque()).extendleft(reversed(chunks))

    def next_batch(self, only_if_full: bool = False) -> Batch:
        """Take a batch from the queue. A full batch is one that could gain nothing by waiting."""
        batch, is_full = self._gather()
        if only_if_full and not is_full:
            return []
        for request, _ in batch:
            chunks = self.queue.pop(request)
            chunks.popleft()
            if chunks:
                self.queue[request] = chunks
        self._smallest_leads = not self._smallest_leads
        return batch

    def _gather(self) -> tuple[Batch, bool]:
        queue = self.queue
        if self._smallest_leads:
            leader = min(queue, key=lambda request: queue[request][0].nbytes)
        else:
            leader = next(iter(queue))
        first = queue[leader][0]
        batch = [(leader, first)]
        if leader.retry_unbatched or not (self._merges and first.batch_keys):
            return batch, True
        rows, nbytes = first.rows, first.nbytes
        is_full = len(queue[leader]) > 1
        for request, chunks in queue.items():
            chunk = chunks[0]
            if request is leader or request.retry_unbatched:
                continue
            if chunk.batch_keys.isdisjoint(first.batch_keys):
                continue
            if self._limits.batch_holds(rows + chunk.rows, nbytes + chunk.nbytes):
                batch.append((request, chunk))
                rows += chunk.rows
                nbytes += chunk.nbytes
            else:
                is_full = True
        return batch, is_full or rows == self._limits.batch_rows
