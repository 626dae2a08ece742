"""Who goes when, and with whom, apart from any device."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4serve_server.batcher import Batcher
from fp4serve_server.calls import Call
from fp4serve_server.limits import Limits
from fp4serve_server.pace import Pace
from fp4serve_server.tasks import GemmTask, Rows

ROW_BYTES = 64  # 32 of activations and 32 of results


def call_of(*problems):
    """Each problem is a key and its group sizes. Addresses count rows, a million to a problem."""
    call = Call("grouped_gemm", print)
    call.tasks = []
    for index, (key, sizes) in enumerate(problems):
        start = 32 * index * 10**6
        rows = Rows(sum(sizes), 16, torch.float16, start, 0, 1.0)
        call.tasks.append(GemmTask(rows, 16, torch.float16, start, "v", key, None, sizes, 0))
    return call


def batcher_of(*calls, merges=True, **limits):
    batcher = Batcher(Limits(**limits), merges)
    for call in calls:
        batcher.add(call)
    return batcher


def batches(batcher):
    while batcher.queue:
        yield [part.call for part in batcher.take()]


def test_calls_merge_by_their_weights():
    a, b, a2, inline, inline2 = (call_of((key, [4])) for key in ("a", "b", "a", None, None))
    assert list(batches(batcher_of(a, b, a2, inline, inline2))) == [
        [a, a2],
        [b],
        [inline],
        [inline2],
    ]


def test_nothing_merges_when_batching_is_off():
    calls = [call_of(("a", [4])) for _ in range(3)]
    assert list(batches(batcher_of(*calls, merges=False))) == [[call] for call in calls]


def test_only_a_batch_that_can_gain_nothing_goes_ahead():
    batcher = batcher_of(call_of(("a", [4])), batch_rows=10)
    assert batcher.take(only_if_full=True) == []
    batcher.add(call_of(("a", [7])))
    assert [part.rows for part in batcher.take(only_if_full=True)] == [4]


def test_a_small_call_waits_for_one_large_batch_at_most():
    for taken_before in range(4):
        batcher = batcher_of(*(call_of(("a", [1000])) for _ in range(50)), batch_rows=100)
        for _ in range(taken_before):
            batcher.take()
        batcher.add(small := call_of(("b", [1])))
        assert [small] in [next(batches(batcher)) for _ in range(2)]


def test_small_calls_that_never_stop_do_not_starve_a_large_one():
    slices, small_callers = 5, 3
    batcher = batcher_of(large := call_of(("a", [100 * slices])), batch_rows=100)
    for _ in range(slices * (small_callers + 2)):
        while len(batcher.queue) <= small_callers:
            batcher.add(call_of((object(), [1])))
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
        assert task.out == task.rows.values
        experts = np.arange(len(task.group_sizes)).repeat(task.group_sizes)
        assert len(experts) == task.rows.count
        return [(id(call), task.out // 32 + row, expert) for row, expert in enumerate(experts)]

    calls = [call_of(*problems) for problems in requests]
    expected = [row for call in calls for task in call.tasks for row in rows_of(call, task)]
    batcher, found = batcher_of(*calls, batch_rows=rows, batch_bytes=nbytes), []
    while batcher.queue:
        batch = [r for part in batcher.take() for t in part.tasks for r in rows_of(part.call, t)]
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
