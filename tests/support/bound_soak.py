"""One caller of the bound layers' soak. It calls until it is killed, and checks every result."""

import itertools
import mmap
import random
import sys

import torch

from fp4serve_client import Client
from tests.support.bound import captured, in_process, padded_call

NAMES = ("plain", "other")
CALLS, WRONG, COUNTERS = range(3)  # These are the places of a caller's counters.

_CASES, _ROUNDS, _IN_FLIGHT = 24, 4, 4
_PIPELINED_TOKENS = 1100


def counters_in(path):
    with open(path, "r+b") as file:  # noqa: PTH123
        return memoryview(mmap.mmap(file.fileno(), 8 * COUNTERS)).cast("Q")


def main(addresses, device, memory, path):
    counters, client = counters_in(path), Client(addresses)
    most = _PIPELINED_TOKENS if (device, memory) == ("cuda", "host") else 16
    bound = [client.bind(name, max_tokens=most, device=device, memory=memory) for name in NAMES]
    torch.seed()  # An answer that went to the wrong process is then a wrong one.
    plan = [(index % 2, random.choice([1, 2, 5, 16])) for index in range(_IN_FLIGHT)]
    plan[0] = 0, most
    cases = []  # Each call of the plan has its x, ids, weights and result, stacked by case.
    for layer, tokens in plan:
        calls = [padded_call(tokens, device) for _ in range(_CASES)]
        rows = [(*call, in_process(NAMES[layer], *call)) for call in calls]
        cases.append([torch.stack(column) for column in zip(*rows, strict=True)])
    picks = torch.zeros(_ROUNDS, 1, dtype=torch.int64, device=device)

    def step():
        wrong = torch.zeros((), dtype=torch.int64, device=device)
        for pick in picks:
            given = [[stack[pick][0] for stack in each] for each in cases]
            pending = [bound[it[0]].send(*call[:3]) for it, call in zip(plan, given, strict=True)]
            for each, (*_, expected) in zip(pending, given, strict=True):
                wrong += (each.wait() != expected).any()
        return wrong

    graph, wrong = captured(step) if device != "cpu" else (None, None)
    for _ in itertools.count():
        picks.random_(_CASES)
        if graph:
            graph.replay()
        counters[WRONG] += int(wrong if graph else step())
        client.check()
        counters[CALLS] += _ROUNDS * _IN_FLIGHT


if __name__ == "__main__":
    main(*sys.argv[1:])
