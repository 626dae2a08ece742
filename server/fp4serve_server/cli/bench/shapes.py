"""The benchmark shapes. G and V are those of GPU MODE's grouped GEMM and GEMV tasks."""

from typing import NamedTuple

from fp4serve_server.cli.bench.routing import zipf_sizes


class Shape(NamedTuple):
    group_sizes: list[int]
    n: int
    k: int

    @property
    def weights(self) -> tuple[int, int, int]:
        return len(self.group_sizes), self.n, self.k


SHAPES = {
    "G1": Shape([80, 176, 128, 72, 64, 248, 96, 160], 4096, 7168),
    "G2": Shape([40, 76, 168, 72, 164, 148, 196, 160], 7168, 2048),
    "G3": Shape([192, 320], 3072, 4096),
    "G4": Shape([128, 384], 4096, 1536),
    "D1": Shape([1] * 32, 4096, 7168),
    "D4": Shape([4] * 32, 4096, 7168),
    "D16": Shape([16] * 32, 4096, 7168),
    "D32": Shape([32] * 32, 4096, 7168),
    "D128x4": Shape([4] * 128, 1536, 2048),
    "P": Shape([1024] * 8, 4096, 7168),
    "V1": Shape([1], 7168, 16384),
    "V2": Shape([1] * 8, 4096, 7168),
    "V3": Shape([1] * 4, 7168, 2048),
}


class ModelShape(NamedTuple):
    tokens: int
    experts: int
    top_k: int
    n: int
    k: int


# E, k, H and I of DeepSeek-V3 and Qwen3-30B-A3B.
_MODELS = {"deepseek": (256, 8, 7168, 2048), "qwen3": (128, 8, 2048, 768)}

# Each model's first projection: gate and up together, but for Nemotron, which has no gate.
_PROJECTIONS = {
    **{name: (e, k, 2 * inner, hidden) for name, (e, k, hidden, inner) in _MODELS.items()},
    "glm": (128, 8, 2 * 1408, 4096),  # 4.5-Air
    "gpt-oss": (128, 4, 2 * 2880, 2880),  # 120b
    "nemotron": (128, 6, 1856, 2688),  # 3-Nano
}

MODEL_SHAPES = {
    f"{model}-up-{tokens}": ModelShape(tokens, *sizes)
    for model, sizes in _PROJECTIONS.items()
    for tokens in (1, 64, 1024, 4096)
}


def gemm_shape(name: str) -> Shape:
    """A model's routing is drawn only here, as drawing it all would slow every command's start."""
    if name in SHAPES:
        return SHAPES[name]
    tokens, experts, top_k, n, k = MODEL_SHAPES[name]
    return Shape(list(zipf_sizes(tokens, experts, top_k)), n, k)


class LayerShape(NamedTuple):
    tokens: int
    experts: int
    top_k: int
    hidden: int
    inner: int
    packed: bool = False  # whether a load generator sends its tokens as FP4

    @property
    def projections(self) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        """[E, N, K] of gate and up together, and of down."""
        return (self.experts, 2 * self.inner, self.hidden), (self.experts, self.hidden, self.inner)


LAYER_SHAPES = {
    f"{model}-{tokens}": LayerShape(tokens, *sizes)
    for model, sizes in _MODELS.items()
    for tokens in (1, 16, 128, 1024, 8192)
}

# Sizes of call for measuring transports. With packed FP4 and 16-bit results, M is 32 KiB out and
# 112 KiB back, L 292 KiB and 1 MiB, and XL 4.1 MB and 8.4 MB.
PAYLOAD_SHAPES: dict[str, Shape | LayerShape] = {
    "M": LayerShape(8, 32, 8, 7168, 256, packed=True),
    "L": LayerShape(64, 32, 8, 8192, 256, packed=True),
    "XL": SHAPES["G1"],
}

EVERY_SHAPE: dict[str, Shape | LayerShape] = {**SHAPES, **LAYER_SHAPES, **PAYLOAD_SHAPES}

# A call's host time hardly depends on its shape, and matters most where the kernel is short.
HOST_SHAPES = ("G4", "V3", "qwen3-1")

CPU_SHAPES = ("G4", "V3", "qwen3-1")  # those that a CPU gets through in seconds


def shapes_of(part: str) -> list[str]:
    own = {"models": [*MODEL_SHAPES], "layers": [*LAYER_SHAPES], "host": [*HOST_SHAPES]}
    return own.get(part, [*SHAPES])
