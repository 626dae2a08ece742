"""What `fp4serve inspect` prints."""

from typing import Any

from fp4serve_server.models.checkpoints import summary
from fp4serve_server.models.checkpoints.layer_plan import LayerPlan
from fp4serve_server.models.checkpoints.memory import MemoryEstimate
from fp4serve_server.models.checkpoints.plan import ModelPlan


def as_text(plan: ModelPlan, need: MemoryEstimate) -> str:
    sections = {
        "Layers": [f"{names}: {what}" for names, what in summary.served(plan)],
        "Skipped": [f"{names}: {reason}" for names, reason in summary.skipped(plan)],
        "Memory needed": [] if plan.faults else [str(need)],
        "Warnings": plan.warnings,
        "Faults": plan.faults or ["none"],
    }
    return "\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)


def as_record(plan: ModelPlan, need: MemoryEstimate) -> dict[str, Any]:
    return {
        "layers": [_layer_record(layer) for layer in plan.layers],
        "skipped": [{"name": name, "reason": reason} for name, reason in plan.skipped.items()],
        "bytes_needed": need._asdict() | {"total": need.total},
        "warnings": plan.warnings,
        "faults": plan.faults,
    }


def _layer_record(layer: LayerPlan) -> dict[str, Any]:
    return {
        "name": layer.name,
        "format": layer.format,
        "first_expert": layer.experts.start,
        "experts": len(layer.experts),
        "total_experts": layer.geometry.experts,
        "hidden": layer.geometry.hidden,
        "intermediate": layer.geometry.inner,
        "activation": layer.computation.activation,
        "limit": layer.computation.limit,
        "alpha": layer.computation.alpha,
        "router_weight_on_input": layer.computation.router_weight_on_input,
        "has_bias": any(matrices.bias for matrices in layer.matrices),
        "activations": layer.activations,
        "activations_reason": layer.reason,
    }
