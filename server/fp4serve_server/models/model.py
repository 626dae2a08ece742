"""Making the layers of `serve --model` resident."""

import logging
import time

from fp4serve_kernels.runtime import available_kernels, check_layer
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server import heap
from fp4serve_server.errors import StartupError
from fp4serve_server.limits import Limits
from fp4serve_server.models.checkpoints import memory, summary
from fp4serve_server.models.checkpoints.fingerprints import compute_fingerprints
from fp4serve_server.models.checkpoints.layer_plan import LayerPlan
from fp4serve_server.models.checkpoints.loader import read_layer
from fp4serve_server.models.checkpoints.options import LoadOptions
from fp4serve_server.models.checkpoints.plan import ModelPlan, make_plan
from fp4serve_server.models.loader import LoadedWeights, WeightLoader
from fp4serve_server.observability.progress import progress_bar

_log = logging.getLogger(__name__)


def plan_model(model: str, options: LoadOptions) -> ModelPlan:
    plan = make_plan(model, options)
    for warning in plan.warnings:
        _log.warning("%s", warning)
    for names, reason in summary.skipped(plan):
        _log.info("skipping %s: %s", names, reason)
    plan.faults.raise_any(f"as `fp4serve inspect` shows, {model}")
    return plan


def describe_model(plan: ModelPlan, options: LoadOptions) -> pb.Model:
    """For clients that put shards together."""
    model = pb.Model(layers_elsewhere=plan.elsewhere)
    for layer in plan.layers:
        held = {"first_expert": layer.experts.start, "experts": len(layer.experts)}
        model.layers.add(name=layer.name, total_experts=layer.geometry.experts, **held)
    if plan.files and options.is_partial:
        model.fingerprints.update(compute_fingerprints(plan.files))
    return model


def load_model(
    plan: ModelPlan, placement: WeightLoader, limits: Limits
) -> dict[str, LoadedWeights]:
    need = memory.estimate(
        plan.layers, available_kernels(placement.device, placement.kernel).layout, limits
    )
    memory.check_fit(need, placement.device)
    if need.layers > limits.max_resident_bytes:
        raise StartupError(
            f"the model's layers take {memory.in_bytes(need.layers)}, over the limit of "
            f"{memory.in_bytes(limits.max_resident_bytes)}: raise --max-resident-bytes"
        )
    started = time.monotonic()
    residents = {}
    with progress_bar() as bar:
        for layer in bar.track(plan.layers, description="Loading layers"):
            residents[layer.name] = _load(layer, placement)
            heap.trim()
    for names, description in summary.served(plan):
        _log.info("loaded %s: %s", names, description)
    _log.info("loaded %s in %.1f s", memory.in_units(need.layers), time.monotonic() - started)
    return residents


def _load(plan: LayerPlan, placement: WeightLoader) -> LoadedWeights:
    """The host's copy goes when this returns, before the next layer is read."""
    layer = read_layer(plan, placement.device)
    return placement.load(check_layer(layer, placement.activations), read_only=True)
