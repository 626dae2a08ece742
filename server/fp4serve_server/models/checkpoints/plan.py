"""Deciding, from headers alone, which of a checkpoint's layers are served, and how."""

from dataclasses import dataclass, field

from fp4serve_server.models.checkpoints.config import ModelConfig, read_config
from fp4serve_server.models.checkpoints.errors import CheckpointError, ValidationErrors, sanitize
from fp4serve_server.models.checkpoints.families import read_expert_config
from fp4serve_server.models.checkpoints.files import CONFIG, CheckpointFiles
from fp4serve_server.models.checkpoints.index import (
    LayerKeys,
    index_layers,
    layer_number,
    orphan_routers,
)
from fp4serve_server.models.checkpoints.layer_plan import LayerPlan, listed_as, plan_layer
from fp4serve_server.models.checkpoints.options import LoadOptions
from fp4serve_server.models.checkpoints.safetensors_file import FLOATS
from fp4serve_server.models.checkpoints.schemes import Schemes, check_no_rotations

_SHARED = "shared experts are left to the client"
_DRAFT = "draft experts that are not NVFP4 are left to the client"
_UNQUANTISED = "not quantised, and --quantize was not given"
_FP8 = "FP8, not NVFP4"
_NOT_CHOSEN = "not in --layers"
_ELSEWHERE = "on another shard"


@dataclass
class ModelPlan:
    layers: list[LayerPlan] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # from a module's name to the reason
    warnings: list[str] = field(default_factory=list)
    faults: ValidationErrors = field(
        default_factory=ValidationErrors
    )  # with any, nothing may be served
    files: CheckpointFiles | None = None  # unless they could not be found

    @property
    def elsewhere(self) -> list[str]:
        """The layers that other shards serve."""
        return [name for name, reason in self.skipped.items() if reason == _ELSEWHERE]


def make_plan(model: str, options: LoadOptions) -> ModelPlan:
    """`model` is a path or a Hugging Face id. Faults are listed in the result, not raised."""
    plan = ModelPlan()
    with plan.faults.collect():
        plan.files = CheckpointFiles(model)
        _fill(plan, plan.files, options)
    return plan


def _fill(plan: ModelPlan, files: CheckpointFiles, options: LoadOptions) -> None:
    config = read_config(files)
    with plan.faults.collect():
        check_no_rotations(config)
    computation = read_expert_config(config)
    if computation.family is None:
        plan.warnings.append(
            f"model type {sanitize(repr(computation.model_type))} is not a known one, so {CONFIG} "
            f"is taken at its word that the experts compute {computation}"
        )

    def is_chosen(name: str) -> bool:
        return options.layers is None or any(layer_number(name) in r for r in options.layers)

    layers, shared = index_layers(names := files.names())
    if not layers:
        raise CheckpointError(
            f"nothing to serve: {files.repo or files.folder} has no routed experts under any known "
            "name, in NVFP4 or for --quantize"
        )
    if not any(is_chosen(found.name) for found in layers):
        first, last = (layer_number(found.name) for found in (layers[0], layers[-1]))
        raise CheckpointError(
            f"--layers matches no layer with routed experts: the first is {first}, and the last "
            f"is {last}"
        )
    for span in options.layers or ():
        if not any(layer_number(found.name) in span for found in layers):
            spelled = "-".join(map(str, dict.fromkeys((span[0], span[-1]))))
            plan.warnings.append(f"--layers has {spelled}, where there are no routed experts")
    for router in filter(is_chosen, orphan_routers(layers, names)):
        plan.faults.append(f"{router} is a router, and all of its experts are missing")
    chosen = [found for found in layers if is_chosen(found.name)]
    elsewhere = _of_other_shards(chosen, config, options)
    quantized = (found for found in chosen if found.layout.quantized)
    schemes = Schemes(config, {found.name: listed_as(found, computation) for found in quantized})
    for found in layers:
        with plan.faults.collect():
            if not is_chosen(found.name):
                plan.skipped[found.name] = _NOT_CHOSEN
            elif found.name in elsewhere:
                plan.skipped[found.name] = _ELSEWHERE
            elif reason := _reason_to_skip(found, files, config, options.quantize):
                plan.skipped[found.name] = reason
            else:
                plan.layers.append(plan_layer(found, files, config, schemes, computation, options))
    plan.skipped |= dict.fromkeys(filter(is_chosen, shared), _SHARED)
    if not plan.layers and not plan.faults:
        name = chosen[0].name
        raise CheckpointError(
            f"nothing to serve: no routed experts are NVFP4 ({name}: {plan.skipped[name]}). "
            "--quantize converts bf16, fp16 and fp32 ones at load"
        )


def _of_other_shards(
    layers: list[LayerKeys], config: ModelConfig, options: LoadOptions
) -> set[str]:
    """By names alone, on which the shards agree whichever files each of them has."""

    def will_be_served(found: LayerKeys) -> bool:
        is_plain = not (found.layout.quantized or found.unknown)
        is_draft = config.is_draft(found.name, layer_number(found.name))
        is_nvfp4 = found.has(found.layout.suffixes.global_scale)
        return is_nvfp4 or (options.quantize and is_plain and not is_draft)

    if not (names := [found.name for found in layers if will_be_served(found)]):
        return set()
    return set(names).difference(options.layer_partition.of(names, "layers to serve"))


def _reason_to_skip(
    found: LayerKeys, files: CheckpointFiles, config: ModelConfig, quantize: bool
) -> str | None:
    """By names where they are enough, so that shards are not fetched only to be passed over."""
    layout = found.layout
    if found.has(layout.suffixes.global_scale):
        return None
    if config.is_draft(found.name, layer_number(found.name)):
        return _DRAFT
    if any(name.endswith("_scale_inv") for name in found.unknown):
        return _FP8
    may_skip = not (layout.quantized or found.unknown or quantize)
    if may_skip and files.repo:
        return _UNQUANTISED
    names = (found.tails.get(stem + layout.suffixes.weights) for stem in layout.stems.values())
    dtypes = {stored.dtype for name in names if name and (stored := files.stored(name))}
    if dtypes == {"F8_E4M3"}:
        return _FP8
    if not layout.quantized and not found.unknown and "U8" in dtypes:
        raise CheckpointError(f"{found.name} has packed weights, but all their scales are missing")
    return _UNQUANTISED if may_skip and dtypes and dtypes <= set(FLOATS) else None
