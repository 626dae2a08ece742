"""The roofline of a grouped GEMM with 16-bit activations and results."""

from fp4serve_server.cli.bench.shapes import GemmShape

# These bytes and 16-bit flops per microsecond were measured, and are below the data sheets'.
_RATES = {"NVIDIA H100 80GB HBM3": (3.20e6, 793e6), "NVIDIA H200": (4.3e6, 788e6)}


def nvfp4_bytes(n: int, k: int) -> int:
    return n * (k // 2 + k // 16)


def roofline_microseconds(shape: GemmShape, gpu: str) -> float | None:
    if gpu not in _RATES:
        return None
    byte_rate, flop_rate = _RATES[gpu]
    sizes, n, k = shape
    rows = sum(sizes)
    moved = sum(map(bool, sizes)) * nvfp4_bytes(n, k) + 2 * rows * (n + k)
    return max(moved / byte_rate, 2 * rows * n * k / flop_rate)
