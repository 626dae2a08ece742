"""A plan in words, with layers that are alike told together."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

from fp4serve_server.models.checkpoints.layer_plan import LayerPlan
from fp4serve_server.models.checkpoints.plan import ModelPlan

_AROUND_NUMBER = re.compile(r"(.*?\.)([0-9]+)(\..*)")


def served(plan: ModelPlan) -> Iterator[tuple[str, str]]:
    """Names, and what those layers are."""
    return _grouped((layer.name, _describe(layer)) for layer in plan.layers)


def skipped(plan: ModelPlan) -> Iterator[tuple[str, str]]:
    """Names, and why those modules are not served."""
    return _grouped(plan.skipped.items())


def _describe(layer: LayerPlan) -> str:
    total, inner, hidden, _ = layer.geometry
    return (
        f"{layer.format}; experts {layer.experts[0]}-{layer.experts[-1]} of {total}, "
        f"H = {hidden}, I = {inner}; {layer.computation}; "
        f"{layer.activations} activations ({layer.reason})"
    )


def _grouped(described: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Names come out as model.layers.{3-29,31}.mlp.experts."""
    groups = defaultdict[tuple[str, str, str], list[int]](list)
    for name, description in described:
        if parts := _AROUND_NUMBER.fullmatch(name):
            groups[parts[1], parts[3], description].append(int(parts[2]))
        else:
            yield name, description
    for (before, after, description), numbers in groups.items():
        middle = f"{{{_spans(numbers)}}}" if len(numbers) > 1 else numbers[0]
        yield f"{before}{middle}{after}", description


def _spans(numbers: list[int]) -> str:
    runs = groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else f"{span[0]}" for span in spans)
