"""The benchmark shapes. G and V are those of GPU MODE's grouped GEMM and GEMV tasks."""

from typing import NamedTuple


class Shape(NamedTuple):
    group_sizes: list[int]
    n: int
    k: int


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


class LayerShape(NamedTuple):
    tokens: int
    experts: int
    top_k: int
    hidden: int
    inner: int
    packed: bool = False  # whether a load generator sends its tokens as FP4


_MODELS = {"deepseek": (256, 8, 7168, 2048), "qwen3": (128, 8, 2048, 768)}  # V3, and 30B-A3B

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

CPU_SHAPES = ("G4", "V3", "qwen3-1")  # those that a CPU gets through in seconds
