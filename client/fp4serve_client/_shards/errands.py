"""Work that may block, each piece on its own thread, so that a silent host holds up no other."""

import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait

from fp4serve_client._links.deadlines import seconds_left
from fp4serve_client._messages import errors

Errand = Future[bool]  # whether it succeeded


class Errands:
    """Any thread may start one, and one at a time may wait."""

    def __init__(self) -> None:
        self._running: dict[Hashable, Errand] = {}
        self._overdue = weakref.WeakSet[Errand]()
        self._lock = threading.Lock()

    def start(self, key: Hashable, work: Callable[[], bool], may_join: bool) -> Errand:
        """With `may_join`, one of that key that is still running will do."""

        def run() -> None:
            succeeded = False
            try:
                succeeded = work()
            finally:
                with self._lock:
                    if self._running.get(key) is errand:
                        del self._running[key]
                errand.set_result(succeeded)

        with self._lock:
            if may_join and key in self._running:
                return self._running[key]
            errand = self._running[key] = Future()
        threading.Thread(target=run, name="fp4serve survey", daemon=True).start()
        return errand

    def wait_for_one_then(
        self, seconds: float, errands: Iterable[Errand], deadline: float
    ) -> set[Errand]:
        """Until all have ended, or for so long after one has succeeded. Returns the rest."""
        pending = set(errands)
        while pending:
            done, pending = wait(pending, seconds_left(deadline), FIRST_COMPLETED)
            if not done:
                raise errors.expired()
            if any(errand.result() for errand in done):
                break
        return self.wait_at_most(seconds, pending, deadline)

    def wait_at_most(
        self, seconds: float, errands: Iterable[Errand], deadline: float
    ) -> set[Errand]:
        """Leaves the caller half of its time, and waits for no errand twice. Returns the rest."""
        pending = set(errands)
        seconds = min(seconds, (deadline - time.monotonic()) / 2)
        self._overdue.update(wait(pending.difference(self._overdue), seconds).not_done)
        return {errand for errand in pending if not errand.done()}
