"""Keeps engines in step, since their calls merge only if they reach a layer together.

An engine calls its layers in a cycle, at a steady pace. So its last cycle says when it will next
reach any layer, and a call can be held for an engine that is close behind.
"""

import math
import weakref
from collections.abc import Container, Hashable
from dataclasses import dataclass, field

_MIN_PATIENCE_SECONDS = 100e-6
# An engine that is many layers ahead waits once, and then stays in step. Such waits are bounded,
# and so is their share of the time, in case the others can never keep up.
_MAX_CATCH_UP_SECONDS = 0.02
_CATCH_UP_SHARE = 0.1
_MAX_LAYERS = 1024
_BUSY_SECONDS = 0.05  # This is longer than the gap between two of an engine's steps.


@dataclass(slots=True, weakref_slot=True, eq=False)
class Pace:
    """What is known of one caller. Times go by `perf_counter`."""

    layer: Hashable = None  # It called this one last.
    called_at: float = -math.inf
    finished_at: float | None = None  # It is None until that call has been computed.
    held_until: float = 0.0
    launch_seconds: float = 0.0
    # Each layer has the one that followed it, and the seconds between the two calls.
    successors: dict[Hashable, tuple[Hashable, float]] = field(default_factory=dict)

    @property
    def patience(self) -> float:
        """Merging saves about one launch, so it is worth a wait of that length."""
        return max(self.launch_seconds, _MIN_PATIENCE_SECONDS)

    @property
    def max_hold(self) -> float:
        """Callers that are in step wait this long for each other, before any prediction is made."""
        return 2 * self.patience

    def skip_to(self, layer: Hashable, now: float) -> None:
        """Record a call that a standing order has just launched."""
        self.layer, self.called_at, self.finished_at = layer, now, now + self.launch_seconds

    def finish(self, now: float, launch_seconds: float) -> None:
        self.finished_at = now
        self.launch_seconds = launch_seconds
        self.held_until = 0.0

    def arrival_at(self, layer: Hashable, now: float) -> float | None:
        """Predict when it calls a layer, unless it is idle, held, or over half a cycle away."""
        if self.finished_at is None and (self.layer == layer or self.held_until > now):
            return None
        time = now + self.launch_seconds if self.finished_at is None else self.finished_at
        at = self.layer
        for _ in range(max(1, len(self.successors) // 2)):
            at, gap = self.successors.get(at, (None, -math.inf))
            time += gap
            if time + self.patience < now:
                break
            if at == layer:
                return time
            time += self.launch_seconds
        return None


class Lockstep:
    def __init__(self) -> None:
        self._paces = weakref.WeakValueDictionary[Hashable, Pace]()
        self._catching_up: tuple[Hashable, float] = None, 0.0  # at this layer, until this time
        self._may_catch_up_at = 0.0

    def pace_of(self, caller: Hashable) -> Pace:
        return self._paces.setdefault(caller, Pace())

    def are_alone(self, paces: Container[Pace], now: float) -> bool:
        """Say whether no caller but these has made a call lately."""
        since = now - _BUSY_SECONDS
        return all(pace.called_at < since or pace in paces for pace in self._paces.values())

    def arrive(self, pace: Pace, layer: Hashable, now: float) -> float:
        """Record a call, and return until when it should be held, or 0."""
        if len(pace.successors) >= _MAX_LAYERS:
            pace.successors.clear()
        if pace.layer is not None:
            gap = 0.0 if pace.finished_at is None else now - pace.finished_at
            pace.successors[pace.layer] = layer, gap
        pace.layer, pace.called_at, pace.finished_at = layer, now, None

        # If one engine of a group did not wait, its batch would take the group's held calls too.
        is_joining = layer == self._catching_up[0] and now < self._catching_up[1]
        may_catch_up = is_joining or now >= self._may_catch_up_at
        latest = now + max(pace.patience, _MAX_CATCH_UP_SECONDS * may_catch_up)
        arrivals = (other.arrival_at(layer, now) for other in self._paces.values())
        last = max((time for time in arrivals if time and time <= latest), default=0.0)
        if last > now + pace.patience and not is_joining:
            self._catching_up = layer, last
            self._may_catch_up_at = now + (last - now) / _CATCH_UP_SHARE
        pace.held_until = last and last + pace.patience
        return pace.held_until
