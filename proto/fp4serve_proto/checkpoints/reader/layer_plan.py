"""Finds every tensor that one layer needs, and checks all that the headers can show."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from fp4serve_kernels.runtime import BLOCK, MAX_EXTENT, MAX_GROUPS
from fp4serve_proto.checkpoints.reader.errors import CheckpointError, ValidationErrors
from fp4serve_proto.checkpoints.reader.expert_config import ExpertConfig
from fp4serve_proto.checkpoints.reader.index import MAX_EXPERTS, ROUTERS, LayerKeys
from fp4serve_proto.checkpoints.reader.layouts import CheckpointLayout, Roles
from fp4serve_proto.checkpoints.reader.options import LoadOptions
from fp4serve_proto.checkpoints.reader.safetensors_file import FLOATS, StoredTensor
from fp4serve_proto.checkpoints.reader.schemes import Schemes
from fp4serve_proto.checkpoints.recipes import CONFIG

_USE_16_BITS = "ask for 16-bit activations (--activations 16bit)"
_ONLY_NVFP4 = "fp4serve serves only plain NVFP4"
_MX_SCALE_DTYPES = ("U8", "F8_E8M0")
_UNSUPPORTED = {
    r"pre_quant_scale": "AWQ",
    r"svdquant|lora": "SVD or LoRA",
    r"(_blocks|_proj_scales|\.scale)$": "MXFP4",
    r"transform|rotation|hadamard": "rotations",
    r"qweight|qzeros|g_idx|zero_point|weight_shape": "integer quantisation, such as AWQ or GPTQ",
}


class LayerShape(NamedTuple):
    experts: int
    intermediate: int
    hidden: int
    transposed: bool

    def extents(self, roles: Roles) -> tuple[int, int]:
        """Return N and K of the matrix that holds these projections."""
        if "down" in roles:
            return self.hidden, self.intermediate
        return len(roles) * self.intermediate, self.hidden


class Matrices(NamedTuple):
    """One module's tensors. Each field has an entry for every served expert, or is empty."""

    roles: Roles
    weights: Sequence[StoredTensor]
    bias: Sequence[StoredTensor] = ()
    scales: Sequence[StoredTensor] = ()
    global_scale: Sequence[StoredTensor] = ()
    # For gate and up, this covers the experts of every shard, so that the shards agree on it.
    input_scale: Sequence[StoredTensor] = ()


@dataclass(frozen=True)
class LayerPlan:
    name: str
    layout: CheckpointLayout
    shape: LayerShape
    experts: range  # These are the ones that are served.
    expert_config: ExpertConfig
    activations: str  # "fp4" or "16bit"
    activations_reason: str
    matrices: Sequence[Matrices]

    @property
    def format(self) -> str:
        if self.layout.quantized:
            return self.layout.name
        return f"{self.matrices[0].weights[0].dtype}, quantised at load"


def plan_layer(keys: LayerKeys, schemes: Schemes, options: LoadOptions) -> LayerPlan:
    layout = keys.layout
    expert_config = keys.expert_config
    _check_names(keys)
    weight_only = layout.quantized and schemes.check(keys.name)
    activations, reason = _choose_activations(keys, weight_only, options)

    shape = _infer_shape(keys)
    all_experts = range(_count_experts(keys, shape.experts))
    served = _choose_experts(keys.name, all_experts, options)
    faults = ValidationErrors()

    def gather(roles: Roles, kind: str) -> list[StoredTensor]:
        experts = all_experts if kind == "input_scale" and "down" not in roles else served
        tensors = []
        for module in keys.modules(keys.stems[roles], experts):
            name = module + getattr(layout.suffixes, kind)
            with faults.collect():
                stored = keys.files.tensor(name)
                if stored is None:
                    remedy = f": to load without it, {_USE_16_BITS}" * (kind == "input_scale")
                    raise CheckpointError(f"{name} is missing{remedy}")
                _check_tensor(stored, kind, roles, shape, layout)
                tensors += _unstack(stored, experts, shape) if layout.stacked else [stored]
        return tensors

    kinds = ["weights", *["scales", "global_scale"] * layout.quantized]
    kinds += ["input_scale"] * (activations == "fp4")
    matrices = []
    for roles, stem in keys.stems.items():
        biased = expert_config.family.biases or stem + layout.suffixes.bias in keys.templates
        tensors = {kind: gather(roles, kind) for kind in kinds + ["bias"] * biased}
        matrices.append(Matrices(roles, **tensors))
    faults.raise_any(keys.name)
    _check_shape(keys, shape)
    return LayerPlan(keys.name, layout, shape, served, expert_config, activations, reason, matrices)


def _unstack(stored: StoredTensor, experts: range, shape: LayerShape) -> list[StoredTensor]:
    one_for_all = stored.shape[:1] != (shape.experts,)
    return [stored if one_for_all else stored.select(expert) for expert in experts]


def _check_names(keys: LayerKeys) -> None:
    faults = ValidationErrors()
    for name in keys.unknown:
        for pattern, method in _UNSUPPORTED.items():
            if re.search(pattern, name):
                raise CheckpointError(f"{name} belongs to {method}: {_ONLY_NVFP4}")
        faults.append(
            f"{name} is an unknown tensor among {keys.layout.name} experts, and leaving it out "
            "could change the result"
        )
    faults.raise_any(keys.name)

    expert_config = keys.expert_config
    stems = keys.layout.stems
    gates = tuple(stem for roles, stem in stems.items() if "gate" in roles)
    gate = next((name for it, name in keys.templates.items() if it.startswith(gates)), None)
    if gate and not expert_config.gated:
        raise CheckpointError(f"{gate} is a gate, but the config's {expert_config} takes none")
    if expert_config.gated and not gates:
        raise CheckpointError(
            f"{keys.name} has no gate, and the config's {expert_config} needs one"
        )
    if expert_config.family.interleaved is None and ("gate", "up") in stems:
        raise CheckpointError(
            f"{gate or keys.name} holds gate and up, in an order that is not known for model "
            f"type {expert_config.model_type!r}: export each expert's projections separately"
        )


def _choose_activations(
    keys: LayerKeys, weight_only: bool, options: LoadOptions
) -> tuple[str, str]:
    asked = options.activations
    if asked == "16bit":
        return asked, "as asked"
    if not keys.layout.quantized:
        reason = "quantising at load gives no input scales"
    elif weight_only:
        reason = "the checkpoint is weight-only"
    elif not keys.has(keys.layout.suffixes.input_scale):
        reason = "the checkpoint has no input scales"
    elif asked == "fp4":
        return asked, "as asked"
    elif not options.has_fp4_tensor_cores:
        reason = "the device has no FP4 tensor cores"
    else:
        return "fp4", "on a GPU with FP4 tensor cores"
    if asked == "fp4":
        raise CheckpointError(
            f"--activations fp4 cannot be used for {keys.name}, since {reason}: leave the flag "
            f"out, or {_USE_16_BITS}"
        )
    return "16bit", reason


def _choose_experts(name: str, all_experts: range, options: LoadOptions) -> range:
    served = options.experts or options.expert_partition.of(all_experts, f"experts in {name}")
    if served.stop > all_experts.stop:
        raise CheckpointError(
            f"--experts runs to {served[-1]}, but {name} has experts 0-{all_experts[-1]}"
        )
    if len(served) > MAX_GROUPS:
        raise CheckpointError(
            f"{name} would have {len(served)} experts, and the limit is {MAX_GROUPS}: share them "
            "between servers with --shards or --experts"
        )
    return served


def _count_experts(keys: LayerKeys, on_disk: int) -> int:
    """If E differs between layers, the config may give only one, so the router overrides it."""
    stated = keys.config.expert_count(keys.number)
    source = CONFIG
    if stated != on_disk:
        for router in filter(None, (keys.files.tensor(f"{keys.parent}.{n}") for n in ROUTERS)):
            if len(router.shape) == 2:
                stated = router.shape[0]
                source = router.name
    stated = stated or on_disk
    if not keys.layout.stacked and len(keys.expert_ids) < stated:
        first = min(set(range(len(keys.expert_ids) + 1)) - keys.expert_ids)
        raise CheckpointError(
            f"{keys.name}.{first} is missing: the layer has only {len(keys.expert_ids)} of its "
            f"{stated} experts"
        )
    if on_disk != stated:
        raise CheckpointError(f"{keys.name} has {on_disk} experts, but {source} has {stated}")
    if stated > MAX_EXPERTS:
        raise CheckpointError(f"{keys.name} has {stated} experts, and the limit is {MAX_EXPERTS}")
    return stated


def _infer_shape(keys: LayerKeys) -> LayerShape:
    """Let the matrices vote, so that a wrong shape is blamed on the odd one out.

    Fused gate and up are 2I by H, so with down they fit one orientation at most, even if I = H.
    """
    layout = keys.layout
    votes = Counter[LayerShape]()
    numbered = max(keys.expert_ids, default=0) + 1
    values_per_entry = {layout.suffixes.weights: 2 if layout.quantized else 1}
    values_per_entry |= {layout.suffixes.scales: BLOCK} if layout.suffixes.scales else {}
    for (module, roles), suffix in product(keys.modules_on_disk().items(), values_per_entry):
        stored = keys.files.tensor(module + suffix)
        if stored is None:
            continue
        if len(stored.shape) != 2 + layout.stacked or 0 in stored.shape:
            wanted = "one matrix for each expert" if layout.stacked else "a matrix"
            raise CheckpointError(f"{stored.name} has shape {list(stored.shape)}, not {wanted}")
        experts = stored.shape[0] if layout.stacked else numbered
        for transposed in layout.transposed:
            n, k = stored.shape[-2:][:: -1 if transposed else 1]
            k *= values_per_entry[suffix]
            intermediate, hidden = (k, n) if "down" in roles else (n // len(roles), k)
            votes[LayerShape(experts, intermediate, hidden, transposed)] += 1
    if not votes:
        raise CheckpointError(f"{keys.name} has no weights: all of them are missing")
    return max(votes, key=lambda each: (votes[each], each.hidden in keys.config.widths))


def _check_shape(keys: LayerKeys, shape: LayerShape) -> None:
    config = keys.config
    _, intermediate, hidden, _ = shape
    sizes = f"{keys.name} has I = {intermediate} and H = {hidden}"
    if intermediate % BLOCK or hidden % BLOCK or not intermediate:
        raise CheckpointError(f"{sizes}, and NVFP4 needs multiples of {BLOCK}")
    if intermediate * hidden > MAX_EXTENT:  # Even `inspect` reads a matrix whole.
        raise CheckpointError(
            f"{sizes}, and an expert's projection can have at most {MAX_EXTENT:,} weights"
        )
    if config.widths and hidden not in config.widths:
        raise CheckpointError(
            f"{keys.name} has H = {hidden}, but {CONFIG} has hidden_size "
            f"{config.model['hidden_size']}: is it another model's?"
        )


def _check_tensor(
    stored: StoredTensor, kind: str, roles: Roles, shape: LayerShape, layout: CheckpointLayout
) -> None:
    """`kind` is a field of Suffixes."""
    n, k = shape.extents(roles)
    stack = (shape.experts,) * layout.stacked

    def matrix(values_per_entry: int) -> tuple[int, ...]:
        return stack + (n, k // values_per_entry)[:: -1 if shape.transposed else 1]

    dtypes: Sequence[str]
    match kind:
        case "weights":
            dtypes, allowed = (["U8"], [matrix(2)]) if layout.quantized else (FLOATS, [matrix(1)])
        case "scales":
            dtypes, allowed = ["F8_E4M3"], [matrix(BLOCK)]
            if stored.shape == matrix(2 * BLOCK):
                what = "is MXFP4, with" if stored.dtype in _MX_SCALE_DTYPES else "has"
                raise CheckpointError(
                    f"{stored.name} {what} block size {2 * BLOCK}: fp4serve serves only NVFP4 with "
                    f"block size {BLOCK}"
                )
        case "bias":
            dtypes, allowed = FLOATS, [(*stack, n)]
        case _:
            dtypes, allowed = ["F32"], [(), (1,), stack]
    if stored.dtype not in dtypes:
        raise CheckpointError(f"{stored.name} has dtype {stored.dtype}, not {' or '.join(dtypes)}")
    if stored.shape not in allowed:
        raise CheckpointError(
            f"{stored.name} has shape {list(stored.shape)}, but a layer with "
            f"E = {shape.experts}, I = {shape.intermediate} and H = {shape.hidden} needs "
            f"{list(allowed[0])}"
        )
