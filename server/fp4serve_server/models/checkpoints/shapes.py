"""Infers a layer's experts (E), intermediate size (I) and hidden size (H), and checks tensors."""

from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from fp4serve_kernels.runtime import BLOCK, MAX_EXTENT
from fp4serve_server.models.checkpoints.config import ModelConfig
from fp4serve_server.models.checkpoints.errors import CheckpointError
from fp4serve_server.models.checkpoints.files import CONFIG
from fp4serve_server.models.checkpoints.index import MAX_EXPERTS, ROUTERS, LayerKeys
from fp4serve_server.models.checkpoints.layouts import CheckpointLayout
from fp4serve_server.models.checkpoints.safetensors_file import FLOATS, StoredTensor

_MX_SCALE_DTYPES = ("U8", "F8_E8M0")


class LayerShape(NamedTuple):
    experts: int
    intermediate: int
    hidden: int
    transposed: bool

    def extents(self, roles: Sequence[str]) -> tuple[int, int]:
        """Return N and K of the matrix that holds these projections."""
        if "down" in roles:
            return self.hidden, self.intermediate
        return len(roles) * self.intermediate, self.hidden


def count_experts(keys: LayerKeys, on_disk: int) -> int:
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


def infer_shape(keys: LayerKeys) -> LayerShape:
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


def check_shape(name: str, shape: LayerShape, config: ModelConfig) -> None:
    _, intermediate, hidden, _ = shape
    sizes = f"{name} has I = {intermediate} and H = {hidden}"
    if intermediate % BLOCK or hidden % BLOCK or not intermediate:
        raise CheckpointError(f"{sizes}, and NVFP4 needs multiples of {BLOCK}")
    if intermediate * hidden > MAX_EXTENT:  # Even `inspect` reads a matrix whole.
        raise CheckpointError(
            f"{sizes}, and an expert's projection can have at most {MAX_EXTENT:,} weights"
        )
    if config.widths and hidden not in config.widths:
        raise CheckpointError(
            f"{name} has H = {hidden}, but {CONFIG} has hidden_size {config.model['hidden_size']}: "
            "is it another model's?"
        )


def check_tensor(
    stored: StoredTensor,
    kind: str,
    roles: Sequence[str],
    shape: LayerShape,
    layout: CheckpointLayout,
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
