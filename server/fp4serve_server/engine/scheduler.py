"""The queue of requests, and the choice of those that share the next launch."""

import math
from collections import deque

from fp4serve_server.engine.request import Batch, Chunk, Request
from fp4serve_server.limits import MAX_IN_PLACE_REQUESTS, Limits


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

    def next_batch(self, only_if_full: bool = False, now: float = math.inf) -> Batch:
        """Take a batch from the queue. A full batch is one that could gain nothing by waiting."""
        batch, is_full = self._gather(now)
        if not batch or (only_if_full and not is_full):
            return []
        for request, _ in batch:
            chunks = self.queue.pop(request)
            chunks.popleft()
            if chunks:
                self.queue[request] = chunks
        self._smallest_leads = not self._smallest_leads
        return batch

    def _gather(self, now: float) -> tuple[Batch, bool]:
        queue = self.queue
        due = (request for request in queue if request.held_until <= now)
        if self._smallest_leads:
            leader = min(due, key=lambda request: queue[request][0].nbytes, default=None)
        else:
            leader = next(due, None)
        if not leader:
            return [], False
        first = queue[leader][0]
        batch = [(leader, first)]
        if leader.runs_unbatched or not (self._merges and first.batch_keys):
            return batch, True
        rows, nbytes = first.rows, first.nbytes
        is_full = len(queue[leader]) > 1
        in_place, fits_in_place = leader.runs_in_place, not leader.is_pageable
        for request, chunks in queue.items():
            chunk = chunks[0]
            if request is leader or request.runs_unbatched:
                continue
            if chunk.batch_keys.isdisjoint(first.batch_keys):
                continue
            would_fit = fits_in_place and not request.is_pageable
            would_fit = would_fit and len(batch) < MAX_IN_PLACE_REQUESTS
            if (in_place or request.runs_in_place) and not would_fit:
                continue
            if self._limits.batch_holds(rows + chunk.rows, nbytes + chunk.nbytes):
                in_place, fits_in_place = in_place or request.runs_in_place, would_fit
                batch.append((request, chunk))
                rows += chunk.rows
                nbytes += chunk.nbytes
            else:
                is_full = True
        return batch, is_full or rows == self._limits.batch_rows
