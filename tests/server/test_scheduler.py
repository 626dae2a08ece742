"""The scheduler decides which requests run when and together, apart from any device."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4serve_server.engine.request import GemmOp, Outcome, Request, RequestSpec, RowFormat
from fp4serve_server.engine.scheduler import Scheduler
from fp4serve_server.limits import Limits
from fp4serve_server.observability.metrics import SlowLaunchDetector

ROW_BYTES = 76  # A row has 32 bytes of activations, 32 of results, and 12 of metadata.
FORMAT = RowFormat(16, 16, torch.float16, torch.float16, 32, 0, 32, 64)


def call_of(*problems):
    """Each problem is a key and its group sizes. Offsets count rows, a million to a problem."""
    ops = []
    for index, (key, sizes) in enumerate(problems):
        start = 32 * index * 10**6
        fields = {"values_offset": start, "scales_offset": 0, "out_offset": start, "index": index}
        fields |= {"weights": None, "format": FORMAT, "global_scale": 1, "first_expert": 0}
        ops.append(GemmOp(batch_key=key, rows=sum(sizes), group_sizes=sizes, **fields))
    spec = RequestSpec("grouped_gemm", ops, Limits())
    return Request(spec, None, None, print, 0, 0, Outcome())


class Queue(Scheduler):
    def __init__(self, *calls, **limits):
        super().__init__(Limits(**limits))
        for call in calls:
            self.put(call)

    def put(self, call):
        call.spec.limits = self._limits
        if call.spec.split():
            self.add(call, *call.spec.chunks)


def batches(scheduler):
    while scheduler.queue:
        yield [call for call, _ in scheduler.next_batch()]


def test_calls_merge_by_their_weights():
    a, b, a2, inline, inline2 = (call_of((key, [4])) for key in ("a", "b", "a", None, None))
    assert list(batches(Queue(a, b, a2, inline, inline2))) == [
        [a, a2],
        [b],
        [inline],
        [inline2],
    ]


def test_only_a_batch_that_can_gain_nothing_goes_ahead():
    scheduler = Queue(call_of(("a", [4])), batch_rows=10)
    assert scheduler.next_batch(only_if_full=True) == []
    scheduler.put(call_of(("a", [7])))
    assert [chunk.rows for _, chunk in scheduler.next_batch(only_if_full=True)] == [4]


def test_a_small_call_waits_for_one_large_batch_at_most():
    for taken_before in range(4):
        scheduler = Queue(*(call_of(("a", [1000])) for _ in range(50)), batch_rows=100)
        for _ in range(taken_before):
            scheduler.next_batch()
        scheduler.put(small := call_of(("b", [1])))
        assert [small] in [next(batches(scheduler)) for _ in range(2)]


def test_small_calls_that_never_stop_do_not_starve_a_large_one():
    slices, small_callers = 5, 3
    scheduler = Queue(large := call_of(("a", [100 * slices])), batch_rows=100)
    for _ in range(slices * (small_callers + 2)):
        while len(scheduler.queue) <= small_callers:
            scheduler.put(call_of((object(), [1])))
        scheduler.next_batch()
    assert large not in scheduler.queue


PROBLEMS = st.tuples(st.sampled_from(["a", "b", None]), st.lists(st.integers(0, 30), max_size=4))


@given(
    st.lists(st.lists(PROBLEMS, min_size=1, max_size=3), max_size=6),
    st.integers(1, 50),
    st.integers(1, 50 * ROW_BYTES),
)
def test_every_row_runs_once_with_its_expert_and_within_the_budgets(requests, rows, nbytes):
    def rows_of(call, op):
        assert op.out_offset == op.values_offset
        experts = np.arange(len(op.group_sizes)).repeat(op.group_sizes)
        assert len(experts) == op.rows
        return [(id(call), op.out_offset // 32 + row, expert) for row, expert in enumerate(experts)]

    calls = [call_of(*problems) for problems in requests]
    expected = [row for call in calls for op in call.spec.ops for row in rows_of(call, op)]
    scheduler, found = Queue(*calls, batch_rows=rows, batch_bytes=nbytes), []
    while scheduler.queue:
        batch = [r for c, chunk in scheduler.next_batch() for t in chunk.ops for r in rows_of(c, t)]
        assert 0 < len(batch) <= max(1, min(rows, nbytes // ROW_BYTES))
        found += batch
    assert sorted(found) == sorted(expected)


def test_a_launch_is_slow_beside_others_of_its_shape():
    detector = SlowLaunchDetector()
    assert not any(
        detector.is_slow("small", seconds) for seconds in [1e-3, 1e-2] + [1e-3, 2e-3] * 30
    )
    assert not any(detector.is_slow("large", 1.0) for _ in range(20))
    assert [detector.is_slow("small", seconds) for seconds in (60, 1e-3, 1e-2)] == [
        True,
        False,
        True,
    ]
    lasting = [detector.is_slow("small", 2e-2) for _ in range(100)]
    assert (lasting[0], lasting[-1]) == (True, False)


def test_a_held_call_starts_no_batch_but_joins_one():
    held, other, joining = call_of(("a", [1])), call_of(("b", [1])), call_of(("a", [2]))
    held.held_until = 5
    queue = Queue(held, other)
    assert [call for call, _ in queue.next_batch(now=1)] == [other]
    assert not queue.next_batch(now=2)
    queue.put(joining)
    assert [call for call, _ in queue.next_batch(now=3)] == [joining, held]


def test_pageable_memory_is_kept_out_of_a_batch_that_runs_in_place():
    pinned, pageable, in_place, last = calls = [call_of(("a", [1])) for _ in range(4)]
    pageable.is_pageable = in_place.runs_in_place = True
    for order, batch in [
        (calls, [pinned, pageable, last]),
        ([pinned, in_place, pageable, last], [pinned, in_place, last]),
    ]:
        assert [call for call, _ in Queue(*order).next_batch()] == batch
