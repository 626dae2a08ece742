"""The self-test's GEMM cases, each of which targets one kind of fault."""

import dataclasses
from collections.abc import Collection, Sequence
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from fp4serve_kernels._backends.base import KernelConfig
from fp4serve_kernels._dispatch.resident import repack
from fp4serve_kernels._nvfp4 import formats
from fp4serve_kernels._nvfp4.tensor import MAX_GROUPS, NVFP4Tensor
from fp4serve_kernels._operands.problem import FP4, OUT_DTYPES, Problem
from fp4serve_kernels._operands.sample import Reference, WrongResultError, random_nvfp4
from fp4serve_kernels._operands.weights import Layout, check_weights
from fp4serve_kernels._utils import devices

_GUARD_ROWS = 256  # These follow the output, and no kernel may write them.
_TILES_PER_CTA = 3  # The third tile is the first to reuse an accumulator.
_WIDEST_TILE = 256

_Operands = tuple[NVFP4Tensor, NVFP4Tensor, list[int]]


class GuardedOutput:
    """An output and the guard rows after it, all filled with NaN."""

    def __init__(self, rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> None:
        whole = torch.full((rows + _GUARD_ROWS, columns), torch.nan, dtype=dtype, device=device)
        self.out, self._guard = whole.tensor_split([rows])

    def check_guard(self, who: str) -> None:
        if not self._guard.isnan().all():
            raise WrongResultError(f"{who}: it wrote beyond the output")


class TestInput:
    """One input serves every dtype, since packed values are exact in 16 bits."""

    def __init__(
        self,
        layouts: Collection[Layout],
        operands: _Operands,
        dtype: torch.dtype,
        *,
        bias: Tensor | None = None,
        scale: float = 1.0,
        row_scales: bool = False,
        blocked: bool = False,
        sizes_on_device: bool = False,
    ) -> None:
        a, w, sizes = operands
        device = a.device
        self._a = NVFP4Tensor(a.data, a.scales)  # `_scale` replaces its global scale.
        self._dtype = dtype
        on_gpu = devices.gpu_of(device) is not None
        self._blocked = blocked and on_gpu
        self._sizes: list[int] | Tensor = sizes
        if sizes_on_device and on_gpu:
            self._sizes = torch.tensor(sizes, dtype=torch.int32, device=device)
        self._weights = {each: repack(check_weights(w, bias), device, each) for each in layouts}

        self._values = self._a.dequantize()
        self._scale = scale
        self._row_scales = (
            1 + torch.rand(sum(sizes), device=device).double() if row_scales else None
        )
        by_row = 1 if self._row_scales is None else self._row_scales[:, None]
        self.reference = Reference(self._values.double() * self._scale * by_row, w, sizes, bias)

    def problem(self, dtype: torch.dtype, layout: Layout) -> tuple[Problem, GuardedOutput]:
        weights = self._weights[layout]
        output = GuardedOutput(len(self._values), weights.spec.n, self._dtype, weights.device)
        if dtype == FP4:
            a, scales = self._a.data, self._a.blocked_scales() if self._blocked else self._a.scales
        else:
            a, scales = self._values.to(dtype), None
        problem = Problem(
            a, scales, weights, self._sizes, output.out, 0, self._scale, self._row_scales
        )
        problem.a_scales_blocked = self._blocked and dtype == FP4
        return problem, output


@dataclasses.dataclass
class TestCase:
    name: str
    inputs: Sequence[TestInput]  # These share one launch.
    max_resident_ctas: int | None = None
    exact: bool = False

    def run(self, variant: KernelConfig) -> None:
        if self.max_resident_ctas:
            variant = variant._replace(max_resident_ctas=self.max_resident_ctas)
        own = variant.operand_dtype
        for dtype in (own, FP4) if own == torch.bfloat16 else (own,):
            built = [given.problem(dtype, variant.layout) for given in self.inputs]
            variant.launch([problem for problem, _ in built])
            for given, (_, output) in zip(self.inputs, built, strict=True):
                given.reference.check(output.out, self.name, exact=self.exact)
                output.check_guard(self.name)


def gemm_cases(device: torch.device, layouts: Collection[Layout]) -> Sequence[TestCase]:
    torch.manual_seed(0)
    make = partial(TestInput, layouts)
    gpu = devices.gpu_of(device)

    def random(sizes: list[int], n: int, k: int) -> _Operands:
        a = random_nvfp4(sum(sizes), k, device=device)
        return a, random_nvfp4(len(sizes), n, k, device=device), sizes

    # With N = 259, the last tile of a CTA pair has no columns for its second CTA.
    a, w, sizes = random([0, 1, 0, 7, 33, 200, 65, 0], n=259, k=80)
    a.scales.view(torch.uint8)[20, 1] = formats.NAN_SCALE
    bias = torch.randn(w.shape[:2], device=device)
    ragged = make((a, w, sizes), torch.bfloat16, bias=bias, sizes_on_device=True)

    groups = min(_TILES_PER_CTA * (gpu.multiprocessors if gpu else 1), MAX_GROUPS)
    many = random([1 + 7 * group % 40 for group in range(groups)], n=_WIDEST_TILE, k=320)

    # These cover every MMA height, in more problems than fit in a kernel's parameters. They run on
    # two CTAs, because with a CTA for each, Hopper would cut them all into short tiles.
    mixed = [
        make(
            random([rows], n=40 + rows, k=16 + rows // 48 * 48), dtype, scale=0.75, row_scales=True
        )
        for rows, dtype in zip(range(5, 180, 8), cycle(OUT_DTYPES))
    ]

    # With scales of 1 and 2, or one block to a row, no sum is rounded.
    a, w, sizes = random([9], n=72, k=4096)
    a, w = (NVFP4Tensor(x.data, (x.scales.view(torch.uint8) % 2 + 1).float()) for x in (a, w))
    codes = make((a, w, sizes), torch.float32)
    finite = torch.arange(formats.NAN_SCALE, dtype=torch.uint8, device=device)[:, None]
    a, w, sizes = random([len(finite)], n=len(finite), k=formats.BLOCK)
    scales = (NVFP4Tensor(a.data, finite), NVFP4Tensor(w.data, finite[None]), sizes)

    # The global scales multiply to a subnormal, and the largest block scales bring the result back.
    a, w, sizes = random([2, 20], n=40, k=64)
    a, w = (NVFP4Tensor(x.data, x.scales.view(torch.uint8) % 8 + 0x76, 1e-22) for x in (a, w))
    extreme = make((a, w, sizes), torch.bfloat16, scale=2.0**-72)

    deep = make(random([3, 0, 70], n=160, k=2880), torch.float16)
    one_cta = make(random([300], n=512, k=64), torch.float16, blocked=True)
    stream_k = make(random([3, 0, 70, 20, 9, 33, 1, 1], n=40, k=2112), torch.float32)
    return [
        TestCase("ragged groups", [ragged]),
        TestCase("deep K", [deep]),
        TestCase("one CTA", [one_cta], 1),
        TestCase("stream-K", [stream_k], 2),
        TestCase("many tiles", [make(many, torch.bfloat16, sizes_on_device=True)]),
        TestCase("mixed shapes", mixed, 2),
        TestCase("every code", [codes], exact=True),
        TestCase("every scale", [make(scales, torch.float32)], exact=True),
        TestCase("extreme global scales", [extreme]),
    ]
