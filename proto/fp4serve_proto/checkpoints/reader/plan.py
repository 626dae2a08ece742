"""Decides, from headers alone, which of a checkpoint's layers are served, and how."""

from dataclasses import dataclass, field

from fp4serve_proto.checkpoints.identity import Identity
from fp4serve_proto.checkpoints.reader import index
from fp4serve_proto.checkpoints.reader.config import read_config
from fp4serve_proto.checkpoints.reader.errors import CheckpointError, ValidationErrors, sanitize
from fp4serve_proto.checkpoints.reader.expert_config import read_expert_config
from fp4serve_proto.checkpoints.reader.files import CheckpointFiles
from fp4serve_proto.checkpoints.reader.index import LayerKeys, layer_number
from fp4serve_proto.checkpoints.reader.layer_plan import LayerPlan, plan_layer
from fp4serve_proto.checkpoints.reader.options import LoadOptions
from fp4serve_proto.checkpoints.reader.safetensors_file import FLOATS
from fp4serve_proto.checkpoints.reader.schemes import Schemes

_SHARED = "shared experts are left to the client"
_DRAFT = "draft experts that are not NVFP4 are left to the client"
_UNQUANTISED = "not quantised, and --quantize was not given"
_FP8 = "FP8, not NVFP4"
_NOT_CHOSEN = "not in --layers"
_ELSEWHERE = "on another shard"


@dataclass
class ModelPlan:
    """A plan with any faults must not be served."""

    layers: list[LayerPlan] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # skipped[module] is the reason.
    warnings: list[str] = field(default_factory=list)
    faults: ValidationErrors = field(default_factory=ValidationErrors)
    files: CheckpointFiles | None = None  # It is None if the checkpoint was not found.
    identity: Identity | None = None  # It reads no weights until a digest is asked for.

    @property
    def layers_elsewhere(self) -> list[str]:
        return [name for name, reason in self.skipped.items() if reason == _ELSEWHERE]


def make_plan(model: str, options: LoadOptions) -> ModelPlan:
    """`model` is a path or a Hugging Face id. Faults are listed in the result, not raised."""
    plan = ModelPlan()
    with plan.faults.collect():
        plan.files = CheckpointFiles(model, options.revision)
        _fill(plan, plan.files, options)
        plan.identity = plan.files.identity
    return plan


def _fill(plan: ModelPlan, files: CheckpointFiles, options: LoadOptions) -> None:
    config = read_config(files)
    expert_config = read_expert_config(config, options.expert_activation)
    if unknown := expert_config.unknown_type:
        plan.warnings.append(
            f"model type {sanitize(repr(unknown))} is not a known one, so --expert-activation is "
            f"taken at its word that the experts compute {expert_config}"
        )

    def is_chosen(name: str) -> bool:
        return options.layers is None or any(layer_number(name) in r for r in options.layers)

    layers, shared = index.index_layers(files, config, expert_config)
    if not layers:
        raise CheckpointError(
            f"nothing to serve: {files.repo or files.folder} has no routed experts under any known "
            "name, in NVFP4 or for --quantize"
        )
    chosen = [keys for keys in layers if is_chosen(keys.name)]
    if not chosen:
        raise CheckpointError(
            f"--layers matches no layer with routed experts: the first is {layers[0].number}, and "
            f"the last is {layers[-1].number}"
        )
    for span in options.layers or ():
        if not any(keys.number in span for keys in layers):
            spelled = "-".join(map(str, dict.fromkeys((span[0], span[-1]))))
            plan.warnings.append(f"--layers has {spelled}, where there are no routed experts")
    for router in filter(is_chosen, index.orphan_routers(layers, files.weight_map)):
        plan.faults.append(f"{router} is a router, and all of its experts are missing")
    if transform := index.find_transform(layers, files.weight_map):
        plan.faults.append(
            f"{transform} looks like a rotation or a scaling of inputs, which fp4serve does not "
            "apply: export the model as plain NVFP4"
        )
    elsewhere = _on_other_shards(chosen, options)
    schemes = Schemes(config, [keys for keys in chosen if keys.layout.quantized])
    for keys in layers:
        with plan.faults.collect():
            if not is_chosen(keys.name):
                plan.skipped[keys.name] = _NOT_CHOSEN
            elif keys.name in elsewhere:
                plan.skipped[keys.name] = _ELSEWHERE
            elif reason := _reason_to_skip(keys, options.quantize):
                plan.skipped[keys.name] = reason
            else:
                plan.layers.append(plan_layer(keys, schemes, options))
    plan.skipped |= dict.fromkeys(filter(is_chosen, shared), _SHARED)
    if not plan.layers and not plan.faults:
        name = chosen[0].name
        raise CheckpointError(
            f"nothing to serve: no routed experts are NVFP4 ({name}: {plan.skipped[name]}). "
            "--quantize converts bf16, fp16 and fp32 ones at load"
        )


def _on_other_shards(layers: list[LayerKeys], options: LoadOptions) -> set[str]:
    """Decide by names alone, so that the shards agree whichever files each of them has."""

    def will_be_served(keys: LayerKeys) -> bool:
        is_plain = not (keys.layout.quantized or keys.unknown)
        is_nvfp4 = keys.has(keys.layout.suffixes.global_scale)
        return is_nvfp4 or (options.quantize and is_plain and not keys.is_draft)

    names = [keys.name for keys in layers if will_be_served(keys)]
    own = options.layer_partition.of(names, "layers to serve") if names else []
    return set(names).difference(own)


def _reason_to_skip(keys: LayerKeys, quantize: bool) -> str | None:
    """Decide by names where possible, so that no file is downloaded only to be skipped."""
    layout = keys.layout
    if keys.has(layout.suffixes.global_scale):
        return None
    if keys.is_draft:
        return _DRAFT
    if any(name.endswith("_scale_inv") for name in keys.unknown):
        return _FP8
    may_skip = not (layout.quantized or keys.unknown or quantize)
    if may_skip and keys.files.repo:
        return _UNQUANTISED
    names = (keys.templates.get(stem + layout.suffixes.weights) for stem in layout.stems.values())
    dtypes = {stored.dtype for name in names if name and (stored := keys.files.tensor(name))}
    if dtypes == {"F8_E4M3"}:
        return _FP8
    if not layout.quantized and not keys.unknown and "U8" in dtypes:
        raise CheckpointError(f"{keys.name} has packed weights, but all their scales are missing")
    return _UNQUANTISED if may_skip and dtypes and dtypes <= set(FLOATS) else None
