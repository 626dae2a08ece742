"""Describes a plan, for `fp4serve inspect` and the server's log."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from fp4serve_proto.checkpoints.reader.layer_plan import LayerPlan
from fp4serve_proto.checkpoints.reader.plan import ModelPlan
from fp4serve_server.models.checkpoints.memory import MemoryEstimate

_AROUND_NUMBER = re.compile(r"(.*?\.)([0-9]+)(\..*)")


def served(plan: ModelPlan) -> Iterator[tuple[str, str]]:
    return _grouped((layer.name, _describe(layer)) for layer in plan.layers)


def skipped(plan: ModelPlan) -> Iterator[tuple[str, str]]:
    return _grouped(plan.skipped.items())


def as_text(plan: ModelPlan, memory: MemoryEstimate) -> str:
    sections = {
        "Layers": [f"{names}: {what}" for names, what in served(plan)],
        "Skipped": [f"{names}: {reason}" for names, reason in skipped(plan)],
        "Memory needed": [] if plan.faults else [str(memory)],
        "Warnings": plan.warnings,
        "Faults": plan.faults or ["none"],
    }
    return "\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)


def as_record(plan: ModelPlan, memory: MemoryEstimate) -> dict[str, Any]:
    return {
        "layers": [_layer_record(layer) for layer in plan.layers],
        "skipped": [{"name": name, "reason": reason} for name, reason in plan.skipped.items()],
        "bytes_needed": memory._asdict() | {"total": memory.total},
        "warnings": plan.warnings,
        "faults": plan.faults,
    }


def _layer_record(layer: LayerPlan) -> dict[str, Any]:
    return {
        "name": layer.name,
        "format": layer.format,
        "first_expert": layer.experts.start,
        "experts": len(layer.experts),
        "total_experts": layer.shape.experts,
        "hidden": layer.shape.hidden,
        "intermediate": layer.shape.intermediate,
        "activation": layer.expert_config.activation,
        "limit": layer.expert_config.limit,
        "alpha": layer.expert_config.alpha,
        "router_weight_on_input": layer.expert_config.family.router_weight_on_input,
        "has_bias": any(matrices.bias for matrices in layer.matrices),
        "activations": layer.activations,
        "activations_reason": layer.activations_reason,
    }


def _describe(layer: LayerPlan) -> str:
    total, intermediate, hidden, _ = layer.shape
    return (
        f"{layer.format}; experts {layer.experts[0]}-{layer.experts[-1]} of {total}, "
        f"H = {hidden}, I = {intermediate}; {layer.expert_config}; "
        f"{layer.activations} activations ({layer.activations_reason})"
    )


def _grouped(described: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Merge the names that share a description, as in model.layers.{3-29,31}.mlp.experts."""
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
