"""What a kernel must get right before it serves. Each trial aims at one way of being wrong."""

import dataclasses
from collections.abc import Collection, Sequence
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from fp4serve_kernels._backends import KernelConfig
from fp4serve_kernels._backends.layouts import repack
from fp4serve_kernels._nvfp4 import formats
from fp4serve_kernels._nvfp4.checks import MAX_GROUPS
from fp4serve_kernels._nvfp4.tensor import NVFP4Tensor
from fp4serve_kernels._operands.problem import FP4, OUT_DTYPES, Problem
from fp4serve_kernels._operands.sample import Reference, WrongResultError, random_nvfp4
from fp4serve_kernels._operands.weight_set import check_weights
from fp4serve_kernels._operands.weights import Layout
from fp4serve_kernels._utils import devices

_GUARD_ROWS = 256  # beyond the output, which no kernel may write
_TILES_PER_WORKER = 3  # the third is the first to reuse an accumulator
_WIDEST_TILE = 256

_Operands = tuple[NVFP4Tensor, NVFP4Tensor, list[int]]


class TestInput:
    """One problem and its answer. Packed values are exact in 16 bits, so it serves every type."""

    def __init__(
        self,
        layouts: Collection[Layout],
        operands: _Operands,
        dtype: torch.dtype,
        *,
        bias: Tensor | None = None,
        scaled: bool = False,  # by row, and as a whole
        blocked: bool = False,
        sizes_on_device: bool = False,
    ) -> None:
        a, w, sizes = operands
        self._a, self._dtype, device = NVFP4Tensor(a.data, a.scales), dtype, a.device
        on_gpu = devices.gpu_of(device) is not None
        self._blocked = blocked and on_gpu
        self._sizes: list[int] | Tensor = sizes
        if sizes_on_device and on_gpu:
            self._sizes = torch.tensor(sizes, dtype=torch.int32, device=device)
        self._weights = {each: repack(check_weights(w, bias), device, each) for each in layouts}

        self._values = self._a.dequantize()
        self._scale = 0.75 if scaled else 1.0
        self._row_scales = 1 + torch.rand(sum(sizes), device=device) if scaled else None
        by_row = 1 if self._row_scales is None else self._row_scales[:, None]
        self.reference = Reference(self._values.double() * self._scale * by_row, w, sizes, bias)

    def pose(self, dtype: torch.dtype, layout: Layout) -> tuple[Problem, Tensor]:
        """With activations of that type. The output is poisoned, and so is the guard after it."""
        weights, rows = self._weights[layout], len(self._values)
        shape = (rows + _GUARD_ROWS, weights.spec.n)
        out, guard = self._values.new_full(shape, torch.nan, dtype=self._dtype).tensor_split([rows])
        a, scales = self._a.data, self._a.blocked_scales() if self._blocked else self._a.scales
        problem = Problem(a, scales, weights, self._sizes, out, 0, self._scale, self._row_scales)
        if dtype == FP4:
            return dataclasses.replace(problem, a_scales_blocked=self._blocked), guard
        return dataclasses.replace(problem, a=self._values.to(dtype), a_scales=None), guard


@dataclasses.dataclass
class TestCase:
    name: str
    questions: Sequence[TestInput]  # which share a launch
    max_resident_ctas: int | None = None
    exact: bool = False

    def run(self, variant: KernelConfig) -> None:
        """Raises WrongResultError, or whatever a crash raises."""
        variant = variant._replace(
            max_resident_ctas=self.max_resident_ctas or variant.max_resident_ctas
        )
        own = variant.operand_dtype
        for dtype in (own, FP4) if own == torch.bfloat16 else (own,):
            posed = [question.pose(dtype, variant.layout) for question in self.questions]
            variant.launch([problem for problem, _ in posed])
            for question, (problem, guard) in zip(self.questions, posed, strict=True):
                question.reference.check(problem.out, self.name, exact=self.exact)
                if not guard.isnan().all():
                    raise WrongResultError(f"{self.name}: it wrote beyond the output")


def make_cases(device: torch.device, layouts: Collection[Layout]) -> Sequence[TestCase]:
    torch.manual_seed(0)
    ask, gpu = partial(TestInput, layouts), devices.gpu_of(device)

    def random(sizes: list[int], n: int, k: int) -> _Operands:
        a = random_nvfp4(sum(sizes), k, device=device)
        return a, random_nvfp4(len(sizes), n, k, device=device), sizes

    # Where weight rows end at 259, a pair of CTAs has a tile with nothing for its peer.
    a, w, sizes = random([0, 1, 0, 7, 33, 200, 65, 0], n=259, k=80)
    a.scales.view(torch.uint8)[20, 1] = formats.NAN_SCALE
    bias = torch.randn(w.shape[:2], device=device)
    ragged = ask((a, w, sizes), torch.bfloat16, bias=bias, sizes_on_device=True)

    groups = min(_TILES_PER_WORKER * (gpu.multiprocessors if gpu else 1), MAX_GROUPS)
    many = random([1 + 7 * group % 40 for group in range(groups)], n=_WIDEST_TILE, k=320)

    # Every height of MMA, in more problems than a kernel's parameters have room for. With a
    # worker for each, Hopper would cut them all into short tiles.
    mixed = [
        ask(random([rows], n=40 + rows, k=16 + rows // 48 * 48), dtype, scaled=True)
        for rows, dtype in zip(range(5, 180, 8), cycle(OUT_DTYPES))
    ]

    # With scales of 1 and 2, or one block to a row, no sum is rounded.
    a, w, sizes = random([9], n=72, k=4096)
    a, w = (NVFP4Tensor(x.data, (x.scales.view(torch.uint8) % 2 + 1).float()) for x in (a, w))
    codes = ask((a, w, sizes), torch.float32)
    finite = torch.arange(formats.NAN_SCALE, dtype=torch.uint8, device=device)[:, None]
    a, w, sizes = random([len(finite)], n=len(finite), k=formats.BLOCK)
    scales = (NVFP4Tensor(a.data, finite), NVFP4Tensor(w.data, finite[None]), sizes)

    return [
        TestCase("ragged groups", [ragged]),
        TestCase("deep K", [ask(random([3, 0, 70], n=160, k=2880), torch.float16)]),
        TestCase("one worker", [ask(random([300], n=512, k=64), torch.float16, blocked=True)], 1),
        TestCase(
            "relay", [ask(random([3, 0, 70, 20, 9, 33, 1, 1], n=40, k=2112), torch.float32)], 2
        ),
        TestCase("many tiles", [ask(many, torch.bfloat16, sizes_on_device=True)]),
        TestCase("mixed shapes", mixed, 2),
        TestCase("every code", [codes], exact=True),
        TestCase("every scale", [ask(scales, torch.float32)], exact=True),
    ]
