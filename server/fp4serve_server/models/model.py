"""Plans and loads the layers of `serve --model`."""

import logging
import time

from fp4serve_kernels.runtime import available_kernels
from fp4serve_proto.checkpoints.identity import Identity
from fp4serve_proto.checkpoints.reader.errors import as_checkpoint_error, sanitize
from fp4serve_proto.checkpoints.reader.layer_plan import LayerPlan
from fp4serve_proto.checkpoints.reader.loader import read_layer
from fp4serve_proto.checkpoints.reader.options import LoadOptions
from fp4serve_proto.checkpoints.reader.plan import ModelPlan, make_plan
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server import heap
from fp4serve_server.errors import StartupError
from fp4serve_server.limits import Limits
from fp4serve_server.models.checkpoints import fingerprints, memory, report
from fp4serve_server.models.loader import LoadedWeights, Origin, WeightLoader
from fp4serve_server.observability.logs import fields
from fp4serve_server.observability.progress import progress_bar

_log = logging.getLogger(__name__)


def plan_model(model: str, options: LoadOptions) -> ModelPlan:
    plan = make_plan(model, options)
    for warning in plan.warnings:
        _log.warning("%s", warning)
    for names, reason in report.skipped(plan):
        _log.info("skipping %s: %s", names, reason)
    plan.faults.raise_any(f"as `fp4serve inspect` shows, {model}")
    return plan


def describe_model(plan: ModelPlan, options: LoadOptions) -> pb.Model:
    """Describe this server's part of the model, for clients that combine shards."""
    assert plan.files
    assert plan.identity
    model = _identify(plan.identity)
    _log.info(
        "the model is identified",
        extra=fields(model=model.name, revision=model.revision, digest=model.digest),
    )
    model.layers_elsewhere.extend(plan.layers_elsewhere)
    for layer in plan.layers:
        held = {"first_expert": layer.experts.start, "experts": len(layer.experts)}
        model.layers.add(name=layer.name, total_experts=layer.shape.experts, **held)
    if options.is_partial:
        model.fingerprints.update(fingerprints.compute_fingerprints(plan.files))
    return model


def load_model(plan: ModelPlan, loader: WeightLoader, limits: Limits) -> dict[str, LoadedWeights]:
    layout = available_kernels(loader.device, loader.kernel).layout
    need = memory.estimate(plan.layers, layout, limits)
    memory.check_fit(need, loader.device)
    if need.layers > limits.max_resident_bytes:
        raise StartupError(
            f"the model's layers take {memory.format_bytes(need.layers)}, over the limit of "
            f"{memory.format_bytes(limits.max_resident_bytes)}: raise --max-resident-bytes"
        )
    assert plan.files
    assert plan.identity
    started = time.monotonic()
    model = _identify(plan.identity)
    loaded = {}
    with progress_bar() as bar:
        for layer in bar.track(plan.layers, description="Loading layers"):
            with as_checkpoint_error():
                digest = plan.identity.layer_digest(layer.name)
            loaded[layer.name] = _load(layer, Origin(digest=digest, model=model), loader)
            heap.trim()
    plan.files.check_unchanged()
    for names, description in report.served(plan):
        _log.info("loaded %s: %s", names, description)
    _log.info("loaded %s in %.1f s", memory.format_size(need.layers), time.monotonic() - started)
    return loaded


def _identify(identity: Identity) -> pb.Model:
    # A folder's name may not be valid UTF-8, which the protocol needs.
    return pb.Model(
        name=sanitize(identity.name), revision=identity.revision, digest=identity.digest
    )


def _load(plan: LayerPlan, origin: Origin, loader: WeightLoader) -> LoadedWeights:
    """The host's copy is freed when this returns, before the next layer is read."""
    layer = read_layer(plan, loader.device)
    return loader.load(loader.check(layer), origin)
