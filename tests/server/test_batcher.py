"""Who goes when, and with whom, apart from any device."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4serve_server.calls.call import Call
from fp4serve_server.calls.tasks import GemmTask, parts_of
from fp4serve_server.engine.scheduler import Batcher
from fp4serve_server.limits import Limits
from fp4serve_server.observability.slow_launch import Pace

ROW_BYTES = 76  # 32 of activations, 32 of results, and what a batch may note


def call_of(*problems):
    """Each problem is a key and its group sizes. Offsets count rows, a million to a problem."""
    call = Call("grouped_gemm", 0, 0, print)
    call.tasks = []
    for index, (key, sizes) in enumerate(problems):
        start, half = 32 * index * 10**6, torch.float16
        fields = {"values": start, "value_width": 32, "out": start, "out_width": 32, "inline": {}}
        fields |= {"scales": 0, "scale_width": 0, "global_scale": 1, "k": 16, "n": 16, "path": "a"}
        fields |= {"dtype": half, "out_dtype": half, "resident": None, "first_expert": 0}
        task = GemmTask(index=index, key=key, rows=sum(sizes), group_sizes=sizes, **fields)
        call.tasks.append(task)
    return call


class Queue(Batcher):
    def __init__(self, *calls, **limits):
        super().__init__(Limits(**limits))
        for call in calls:
            self.put(call)

    def put(self, call):
        if parts := parts_of(call.tasks, self._limits):
            self.add(call, *parts)


def batches(batcher):
    while batcher.queue:
        yield [call for call, _ in batcher.take()]


def test_calls_merge_by_their_weights():
    a, b, a2, inline, inline2 = (call_of((key, [4])) for key in ("a", "b", "a", None, None))
    assert list(batches(Queue(a, b, a2, inline, inline2))) == [
        [a, a2],
        [b],
        [inline],
        [inline2],
    ]


def test_only_a_batch_that_can_gain_nothing_goes_ahead():
    batcher = Queue(call_of(("a", [4])), batch_rows=10)
    assert batcher.take(only_if_full=True) == []
    batcher.put(call_of(("a", [7])))
    assert [part.rows for _, part in batcher.take(only_if_full=True)] == [4]


def test_a_small_call_waits_for_one_large_batch_at_most():
    for taken_before in range(4):
        batcher = Queue(*(call_of(("a", [1000])) for _ in range(50)), batch_rows=100)
        for _ in range(taken_before):
            batcher.take()
        batcher.put(small := call_of(("b", [1])))
        assert [small] in [next(batches(batcher)) for _ in range(2)]


def test_small_calls_that_never_stop_do_not_starve_a_large_one():
    slices, small_callers = 5, 3
    batcher = Queue(large := call_of(("a", [100 * slices])), batch_rows=100)
    for _ in range(slices * (small_callers + 2)):
        while len(batcher.queue) <= small_callers:
            batcher.put(call_of((object(), [1])))
        batcher.take()
    assert not large.parts


PROBLEMS = st.tuples(st.sampled_from(["a", "b", None]), st.lists(st.integers(0, 30), max_size=4))


@given(
    st.lists(st.lists(PROBLEMS, min_size=1, max_size=3), max_size=6),
    st.integers(1, 50),
    st.integers(1, 50 * ROW_BYTES),
)
def test_every_row_runs_once_with_its_expert_and_within_the_budgets(requests, rows, nbytes):
    def rows_of(call, task):
        assert task.out == task.values
        experts = np.arange(len(task.group_sizes)).repeat(task.group_sizes)
        assert len(experts) == task.rows
        return [(id(call), task.out // 32 + row, expert) for row, expert in enumerate(experts)]

    calls = [call_of(*problems) for problems in requests]
    expected = [row for call in calls for task in call.tasks for row in rows_of(call, task)]
    batcher, found = Queue(*calls, batch_rows=rows, batch_bytes=nbytes), []
    while batcher.queue:
        batch = [r for c, part in batcher.take() for t in part.tasks for r in rows_of(c, t)]
        assert 0 < len(batch) <= max(1, min(rows, nbytes // ROW_BYTES))
        found += batch
    assert sorted(found) == sorted(expected)


def test_a_launch_is_slow_beside_others_of_its_shape():
    pace = Pace()
    assert not any(pace.is_slow("small", seconds) for seconds in [1e-3, 1e-2] + [1e-3, 2e-3] * 30)
    assert not any(pace.is_slow("large", 1.0) for _ in range(20))
    assert [pace.is_slow("small", seconds) for seconds in (60, 1e-3, 1e-2)] == [True, False, True]
    lasting = [pace.is_slow("small", 2e-2) for _ in range(100)]
    assert (lasting[0], lasting[-1]) == (True, False)
