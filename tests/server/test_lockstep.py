"""Engines are kept in step. These tests simulate the clock, the device and the engines."""

import random
from dataclasses import dataclass, field

import pytest

from fp4serve_server.engine.lockstep import Lockstep, Pace

LAYERS = 24
TICK, LAUNCH, ATTENTION, SAMPLING = 5e-6, 100e-6, 60e-6, 400e-6


@dataclass(eq=False)
class Engine:
    layer: int
    attention: float = ATTENTION
    stops_at: float = 1.0
    arrives_at: float | None = 0.0
    held_until: float = 0.0
    calls: int = 0
    holds: list = field(default_factory=list)  # Each has when it began, and how long it could last.
    pace: Pace | None = None


def simulate(engines, seconds=0.3, holds=True):
    """Return the size of each batch. A launch takes as long however many calls it merges."""
    lockstep, rng = Lockstep(), random.Random(0)
    for engine in engines:
        engine.pace = lockstep.pace_of(id(engine))
    queue, running, free_at, sizes = [], [], 0.0, []
    for now in (1e-3 + TICK * tick for tick in range(int(seconds / TICK))):
        if running and now >= free_at:
            for engine in running:
                engine.pace.finish(now, LAUNCH)
                engine.calls += 1
                engine.layer = (engine.layer + 1) % LAYERS
                gap = engine.attention if engine.layer else SAMPLING
                engine.arrives_at = now + gap * rng.uniform(0.9, 1.1)
            running = []
        for engine in engines:
            if engine.arrives_at is not None and engine.arrives_at <= now < engine.stops_at:
                engine.arrives_at = None
                engine.held_until = holds * lockstep.arrive(engine.pace, engine.layer, now)
                if engine.held_until:
                    engine.holds.append((now, engine.held_until - now))
                queue.append(engine)
        leader = next((engine for engine in queue if engine.held_until <= now), None)
        if leader and not running:
            running = [engine for engine in queue if engine.layer == leader.layer]
            queue = [engine for engine in queue if engine not in running]
            free_at = now + LAUNCH
            sizes.append(len(running))
    return sizes


@pytest.mark.parametrize(
    "starts", [(0, 1), (0, 12), (0, 5, 11, 18), (3, 3, 15, 15), (0, 6, 12, 18)]
)
def test_engines_that_start_apart_end_up_in_one_batch(starts):
    apart, together = ([Engine(layer) for layer in starts] for _ in range(2))
    simulate(apart, holds=False)
    sizes = simulate(together)
    assert sizes[-500:] == [len(starts)] * 500
    assert sum(it.calls for it in together) > sum(it.calls for it in apart)


def test_an_engine_that_is_alone_is_never_held():
    engine = Engine(0)
    simulate([engine], 0.05)
    assert engine.calls > 200
    assert not engine.holds


def test_an_engine_that_has_gone_idle_is_not_waited_for_again():
    busy, idle = Engine(0), Engine(7, stops_at=0.1)
    assert 2 in simulate([busy, idle], 0.2)
    late = [seconds for began, seconds in busy.holds if began > idle.stops_at]
    assert len(late) <= 2
    assert sum(late) < SAMPLING + 4 * LAUNCH


def test_a_slow_engine_does_not_set_the_pace_of_a_quick_one():
    calls = []
    for holds in (False, True):
        quick = Engine(0)
        simulate([quick, Engine(3, attention=20 * ATTENTION)], 0.6, holds)
        calls.append(quick.calls)
    assert calls[1] > 0.85 * calls[0]
