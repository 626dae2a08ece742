"""Timing launches by the GPU's own clock."""

import torch

EventPair = tuple[torch.cuda.Event, torch.cuda.Event]


class EventTimer:
    """Lends events that the library records right beside each launch.

    Recorded from Python, they would count the interpreter's time as the kernel's. Read the times
    once the stream has been synchronised.
    """

    def __init__(self) -> None:
        self._pairs: list[EventPair] = []
        self._used = 0

    def reset(self) -> None:
        self._used = 0

    def event_pair(self) -> EventPair:
        if self._used == len(self._pairs):
            self._pairs.append((new_event(), new_event()))
        self._used += 1
        return self._pairs[self._used - 1]

    def last_event(self) -> torch.cuda.Event | None:
        return self._pairs[self._used - 1][1] if self._used else None

    def seconds_in_each(self) -> list[float]:
        return [_between(*events) for events in self._pairs[: self._used]]


def handles_of(events: EventPair) -> tuple[int, int]:
    return events[0].cuda_event, events[1].cuda_event


def new_event(timed: bool = True) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=timed)
    event.record()  # torch creates the CUDA event on first use
    return event


def _between(start: torch.cuda.Event, end: torch.cuda.Event) -> float:
    return float(start.elapsed_time(end)) / 1e3
