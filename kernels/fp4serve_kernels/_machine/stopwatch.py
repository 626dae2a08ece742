"""Timing launches by the GPU's own clock."""

import torch

Lap = tuple[torch.cuda.Event, torch.cuda.Event]


class Stopwatch:
    """Lends events that the library records right beside each launch.

    Recorded from Python, they would count the interpreter's time as the kernel's. Read the times
    once the stream has been synchronised.
    """

    def __init__(self) -> None:
        self._laps: list[Lap] = []
        self._used = 0

    def reset(self) -> None:
        self._used = 0

    def event_pair(self) -> Lap:
        if self._used == len(self._laps):
            self._laps.append((new_event(), new_event()))
        self._used += 1
        return self._laps[self._used - 1]

    def last_event(self) -> torch.cuda.Event | None:
        return self._laps[self._used - 1][1] if self._used else None

    def seconds_in_each(self) -> list[float]:
        return [_between(*lap) for lap in self._laps[: self._used]]


def handles_of(lap: Lap) -> tuple[int, int]:
    return lap[0].cuda_event, lap[1].cuda_event


def new_event(timed: bool = True) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=timed)
    event.record()  # torch creates the CUDA event on first use
    return event


def _between(start: torch.cuda.Event, end: torch.cuda.Event) -> float:
    return float(start.elapsed_time(end)) / 1e3
