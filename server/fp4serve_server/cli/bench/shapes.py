"""The benchmark shapes. G and V are those of GPU MODE's grouped GEMM and GEMV tasks."""

import functools
import random
from bisect import bisect
from itertools import accumulate
from typing import NamedTuple


class GemmShape(NamedTuple):
    group_sizes: list[int]
    n: int
    k: int

    @property
    def weights(self) -> tuple[int, int, int]:
        return len(self.group_sizes), self.n, self.k


SHAPES = {
    "G1": GemmShape([80, 176, 128, 72, 64, 248, 96, 160], 4096, 7168),
    "G2": GemmShape([40, 76, 168, 72, 164, 148, 196, 160], 7168, 2048),
    "G3": GemmShape([192, 320], 3072, 4096),
    "G4": GemmShape([128, 384], 4096, 1536),
    "D1": GemmShape([1] * 32, 4096, 7168),
    "D4": GemmShape([4] * 32, 4096, 7168),
    "D16": GemmShape([16] * 32, 4096, 7168),
    "D32": GemmShape([32] * 32, 4096, 7168),
    "D128x4": GemmShape([4] * 128, 1536, 2048),
    "P": GemmShape([1024] * 8, 4096, 7168),
    "V1": GemmShape([1], 7168, 16384),
    "V2": GemmShape([1] * 8, 4096, 7168),
    "V3": GemmShape([1] * 4, 7168, 2048),
}


class ModelShape(NamedTuple):
    tokens: int
    experts: int
    top_k: int
    n: int
    k: int


# These are the experts, top-k, hidden size and intermediate size of DeepSeek-V3 and Qwen3-30B-A3B.
_MODELS = {"deepseek": (256, 8, 7168, 2048), "qwen3": (128, 8, 2048, 768)}

# A model's first projection is gate and up together, except in Nemotron, which has no gate.
_PROJECTIONS = {
    **{name: (e, k, 2 * i, h) for name, (e, k, h, i) in _MODELS.items()},
    "glm": (128, 8, 2 * 1408, 4096),  # 4.5-Air
    "gpt-oss": (128, 4, 2 * 2880, 2880),  # 120b
    "nemotron": (128, 6, 1856, 2688),  # 3-Nano
}

MODEL_SHAPES = {
    f"{model}-up-{tokens}": ModelShape(tokens, *sizes)
    for model, sizes in _PROJECTIONS.items()
    for tokens in (1, 64, 1024, 4096)
}


@functools.cache
def zipf_sizes(tokens: int, experts: int, top_k: int) -> tuple[int, ...]:
    """Count each expert's rows when every token draws distinct experts, weighted by 1 / rank."""
    draw = random.Random(0).random  # Python keeps only this method's results across versions.
    by_rank = sorted(range(experts), key=lambda _: draw())
    *bounds, total = accumulate(1 / rank for rank in range(1, experts + 1))
    sizes = [0] * experts
    for _ in range(tokens):
        chosen: set[int] = set()
        while len(chosen) < top_k:
            chosen.add(by_rank[bisect(bounds, draw() * total)])
        for expert in chosen:
            sizes[expert] += 1
    return tuple(sizes)


def gemm_shape(name: str) -> GemmShape:
    """A model's routing is drawn on demand, because drawing it at import would slow --help."""
    if name in SHAPES:
        return SHAPES[name]
    tokens, experts, top_k, n, k = MODEL_SHAPES[name]
    return GemmShape(list(zipf_sizes(tokens, experts, top_k)), n, k)


class MoEShape(NamedTuple):
    tokens: int
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    packed: bool = False  # The load generator sends the tokens as FP4.

    @property
    def projections(self) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        """Return [E, N, K] for gate and up together, and for down."""
        gate_up = (self.experts, 2 * self.intermediate, self.hidden)
        return gate_up, (self.experts, self.hidden, self.intermediate)


LAYER_SHAPES = {
    f"{model}-{tokens}": MoEShape(tokens, *sizes)
    for model, sizes in _MODELS.items()
    for tokens in (1, 16, 128, 1024, 8192)
}

# These measure the transports. With packed FP4 and 16-bit results, the request and the response
# are 32 KiB and 112 KiB for M, 292 KiB and 1 MiB for L, and 4.1 MB and 8.4 MB for XL.
PAYLOAD_SHAPES: dict[str, GemmShape | MoEShape] = {
    "M": MoEShape(8, 32, 8, 7168, 256, packed=True),
    "L": MoEShape(64, 32, 8, 8192, 256, packed=True),
    "XL": SHAPES["G1"],
}

LOCAL_SHAPES = (*SHAPES, *MODEL_SHAPES, *LAYER_SHAPES)
LOAD_SHAPES: dict[str, GemmShape | MoEShape] = {**SHAPES, **LAYER_SHAPES, **PAYLOAD_SHAPES}

# A CPU runs these in seconds. On a GPU their kernels are short, so host time matters most there.
SMALL_SHAPES = ("G4", "V3", "qwen3-1")


def shapes_of(part: str) -> list[str]:
    own = {"models": [*MODEL_SHAPES], "layers": [*LAYER_SHAPES], "host": [*SMALL_SHAPES]}
    return own.get(part, [*SHAPES])
