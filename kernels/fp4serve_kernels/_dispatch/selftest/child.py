"""This process runs the self-test's cases, each of which targets one kind of fault."""

import dataclasses
import json
import os
import signal
import sys
from collections.abc import Collection, Sequence
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from fp4serve_kernels._backends import candidates
from fp4serve_kernels._backends.base import KernelConfig
from fp4serve_kernels._dispatch.resident import repack
from fp4serve_kernels._dispatch.selftest.supervisor import MARK, Outcome, SelfTestResult
from fp4serve_kernels._nvfp4 import formats
from fp4serve_kernels._nvfp4.tensor import MAX_GROUPS, NVFP4Tensor
from fp4serve_kernels._operands.problem import FP4, OUT_DTYPES, Problem
from fp4serve_kernels._operands.sample import Reference, WrongResultError, random_nvfp4
from fp4serve_kernels._operands.weights import Layout, check_weights
from fp4serve_kernels._utils import devices

_MACHINE_FAULTS = ("out of memory", "busy or unavailable", "uncorrectable")
_GUARD_ROWS = 256  # These follow the output, and no kernel may write them.
_TILES_PER_CTA = 3  # The third tile is the first to reuse an accumulator.
_WIDEST_TILE = 256

_Operands = tuple[NVFP4Tensor, NVFP4Tensor, list[int]]


class TestInput:
    """One input serves every dtype, since packed values are exact in 16 bits."""

    def __init__(
        self,
        layouts: Collection[Layout],
        operands: _Operands,
        dtype: torch.dtype,
        *,
        bias: Tensor | None = None,
        scaled: bool = False,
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
        self._scale = 0.75 if scaled else 1.0
        self._row_scales = 1 + torch.rand(sum(sizes), device=device) if scaled else None
        by_row = 1 if self._row_scales is None else self._row_scales[:, None]
        self.reference = Reference(self._values.double() * self._scale * by_row, w, sizes, bias)

    def problem(self, dtype: torch.dtype, layout: Layout) -> tuple[Problem, Tensor]:
        """The output, and the guard rows after it, are filled with NaN."""
        weights = self._weights[layout]
        rows = len(self._values)
        shape = (rows + _GUARD_ROWS, weights.spec.n)
        out, guard = self._values.new_full(shape, torch.nan, dtype=self._dtype).tensor_split([rows])
        if dtype == FP4:
            a, scales = self._a.data, self._a.blocked_scales() if self._blocked else self._a.scales
        else:
            a, scales = self._values.to(dtype), None
        problem = Problem(a, scales, weights, self._sizes, out, 0, self._scale, self._row_scales)
        problem.a_scales_blocked = self._blocked and dtype == FP4
        return problem, guard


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
            for given, (problem, guard) in zip(self.inputs, built, strict=True):
                given.reference.check(problem.out, self.name, exact=self.exact)
                if not guard.isnan().all():
                    raise WrongResultError(f"{self.name}: it wrote beyond the output")


def make_cases(device: torch.device, layouts: Collection[Layout]) -> Sequence[TestCase]:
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
        make(random([rows], n=40 + rows, k=16 + rows // 48 * 48), dtype, scaled=True)
        for rows, dtype in zip(range(5, 180, 8), cycle(OUT_DTYPES))
    ]

    # With scales of 1 and 2, or one block to a row, no sum is rounded.
    a, w, sizes = random([9], n=72, k=4096)
    a, w = (NVFP4Tensor(x.data, (x.scales.view(torch.uint8) % 2 + 1).float()) for x in (a, w))
    codes = make((a, w, sizes), torch.float32)
    finite = torch.arange(formats.NAN_SCALE, dtype=torch.uint8, device=device)[:, None]
    a, w, sizes = random([len(finite)], n=len(finite), k=formats.BLOCK)
    scales = (NVFP4Tensor(a.data, finite), NVFP4Tensor(w.data, finite[None]), sizes)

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
    ]


def main(device_name: str, seconds: str, *names: str) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # The default action ends even a stuck process.
    device = torch.device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    kernels = [[v for v in candidates(device, name) if v.name == name] for name in names]
    cases = make_cases(device, {variants[0].layout for variants in kernels})
    print(MARK, "ready", flush=True)

    for variants in kernels:
        signal.alarm(int(seconds))
        result = check_kernel(variants, cases)
        print(MARK, json.dumps(result), flush=True)
        if result.outcome != Outcome.PASSED:
            break  # The kernel may have corrupted memory or the context.
    os._exit(0)


def check_kernel(variants: Sequence[KernelConfig], cases: Sequence[TestCase]) -> SelfTestResult:
    if failure := max(variant.failure for variant in variants):  # It had loaded in the parent.
        return SelfTestResult(Outcome.UNTESTED, failure)
    for case in cases:
        try:
            for variant in variants:
                case.run(variant)
        except WrongResultError as error:
            return SelfTestResult(Outcome.WRONG, str(error))
        except RuntimeError as error:
            message = str(error).partition("\n")[0]
            blameless = any(fault in message for fault in _MACHINE_FAULTS)
            outcome = Outcome.UNTESTED if blameless else Outcome.CRASHED
            return SelfTestResult(outcome, f"{case.name}: {message}")
    return SelfTestResult(Outcome.PASSED)


if __name__ == "__main__":
    main(*sys.argv[1:])
