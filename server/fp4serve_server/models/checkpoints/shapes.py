"""Working out a layer's E, I and H, and holding each tensor to them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

from fp4serve_kernels.runtime import BLOCK, MAX_EXTENT
from fp4serve_server.models.checkpoints.config import ModelConfig
from fp4serve_server.models.checkpoints.errors import CheckpointError
from fp4serve_server.models.checkpoints.files import CONFIG, CheckpointFiles
from fp4serve_server.models.checkpoints.index import MAX_EXPERTS, ROUTERS, LayerKeys, layer_number
from fp4serve_server.models.checkpoints.layouts import CheckpointLayout
from fp4serve_server.models.checkpoints.safetensors_file import FLOATS, StoredTensor

_POWERS_OF_TWO = ("U8", "F8_E8M0")


class LayerShape(NamedTuple):
    experts: int
    inner: int
    hidden: int
    transposed: bool

    def extents(self, roles: Sequence[str]) -> tuple[int, int]:
        """N and K of the matrix that holds these projections."""
        if "down" in roles:
            return self.hidden, self.inner
        return len(roles) * self.inner, self.hidden


def count_experts(
    found: LayerKeys, on_disk: int, files: CheckpointFiles, config: ModelConfig
) -> int:
    """Where E differs by layer the config may give only one, so the router has a say too."""
    stated, witness = config.expert_count(layer_number(found.name)), CONFIG
    if stated != on_disk:
        for router in filter(None, (files.stored(f"{found.parent}.{n}") for n in ROUTERS)):
            if len(router.shape) == 2:
                stated, witness = router.shape[0], router.name
    stated = stated or on_disk
    if not found.layout.stacked and len(found.numbers) < stated:
        first = min(set(range(len(found.numbers) + 1)) - found.numbers)
        raise CheckpointError(
            f"{found.name}.{first} is missing: the layer has only {len(found.numbers)} of its "
            f"{stated} experts"
        )
    if on_disk != stated:
        raise CheckpointError(f"{found.name} has {on_disk} experts, but {witness} has {stated}")
    if stated > MAX_EXPERTS:
        raise CheckpointError(f"{found.name} has {stated} experts, and the limit is {MAX_EXPERTS}")
    return stated


def measure(
    found: LayerKeys,
    modules: Iterable[tuple[Sequence[str], str]],
    files: CheckpointFiles,
    config: ModelConfig,
) -> LayerShape:
    """By a vote of the matrices, so that the blame for a wrong shape falls on the odd one.

    Fused gate and up are 2I by H, so with down they fit one orientation at most, even if I = H.
    """
    layout, votes = found.layout, Counter[LayerShape]()
    numbered = max(found.numbers, default=0) + 1
    values_per_entry = {layout.suffixes.weights: 2 if layout.quantized else 1}
    values_per_entry |= {layout.suffixes.scales: BLOCK} if layout.suffixes.scales else {}
    for (roles, module), suffix in product(modules, values_per_entry):
        if (stored := files.stored(module + suffix)) is None:
            continue
        if len(stored.shape) != 2 + layout.stacked or 0 in stored.shape:
            wanted = "one matrix for each expert" if layout.stacked else "a matrix"
            raise CheckpointError(f"{stored.name} has shape {list(stored.shape)}, not {wanted}")
        experts = stored.shape[0] if layout.stacked else numbered
        for transposed in layout.transposed:
            n, k = stored.shape[-2:][:: -1 if transposed else 1]
            k *= values_per_entry[suffix]
            inner, hidden = (k, n) if "down" in roles else (n // len(roles), k)
            votes[LayerShape(experts, inner, hidden, transposed)] += 1
    if not votes:
        raise CheckpointError(f"{found.name} has no weights: all of them are missing")
    widths = config.widths
    return max(votes, key=lambda each: (votes[each], each.hidden in widths))


def check_geometry(name: str, geometry: LayerShape, config: ModelConfig) -> None:
    _, inner, hidden, _ = geometry
    if inner % BLOCK or hidden % BLOCK or not inner:
        raise CheckpointError(
            f"{name} has I = {inner} and H = {hidden}, and NVFP4 needs multiples of {BLOCK}"
        )
    if inner * hidden > MAX_EXTENT:  # a matrix is read whole, even by `inspect`
        raise CheckpointError(
            f"{name} has I = {inner} and H = {hidden}, and an expert's projection can have at most "
            f"{MAX_EXTENT:,} weights"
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
    geometry: LayerShape,
    layout: CheckpointLayout,
) -> None:
    """`kind` is a field of Suffixes."""
    n, k = geometry.extents(roles)
    stack = (geometry.experts,) * layout.stacked

    def matrix(values_per_entry: int) -> tuple[int, ...]:
        return stack + (n, k // values_per_entry)[:: -1 if geometry.transposed else 1]

    dtypes: Sequence[str]
    match kind:
        case "weights":
            dtypes, shapes = (["U8"], [matrix(2)]) if layout.quantized else (FLOATS, [matrix(1)])
        case "scales":
            dtypes, shapes = ["F8_E4M3"], [matrix(BLOCK)]
            if stored.shape == matrix(2 * BLOCK):
                what = "is MXFP4, with" if stored.dtype in _POWERS_OF_TWO else "has"
                raise CheckpointError(
                    f"{stored.name} {what} block size {2 * BLOCK}: fp4serve serves only NVFP4 with "
                    f"block size {BLOCK}"
                )
        case "bias":
            dtypes, shapes = FLOATS, [(*stack, n)]
        case _:
            dtypes, shapes = ["F32"], [(), (1,), stack]
    if stored.dtype not in dtypes:
        raise CheckpointError(f"{stored.name} has dtype {stored.dtype}, not {' or '.join(dtypes)}")
    if stored.shape not in shapes:
        raise CheckpointError(
            f"{stored.name} has shape {list(stored.shape)}, but a layer with "
            f"E = {geometry.experts}, I = {geometry.inner} and H = {geometry.hidden} needs "
            f"{list(shapes[0])}"
        )
