from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from fp4serve_proto.wire.memory import Arena

SIZE = 16384


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5000)), max_size=60))
def test_blocks_never_overlap_and_all_the_room_comes_back(steps):
    arena, held = Arena(SIZE + 100), {}
    for takes, number in steps:
        if not takes and held:
            arena.free(start := sorted(held)[number % len(held)])
            del held[start]
        elif (start := arena.allocate(number)) is not None:
            assert start % 256 == 0
            assert start not in held
            held[start] = start + number
        else:
            edges = pairwise([(0, 0), *sorted(held.items()), (SIZE, SIZE)])
            assert all(after[0] - before[1] < number + 512 for before, after in edges)
        spans = [*sorted(held.items()), (SIZE, SIZE)]
        assert all(before[1] <= after[0] for before, after in pairwise(spans))
    for start in held:
        arena.free(start)
    assert arena.allocate(SIZE) == 0
