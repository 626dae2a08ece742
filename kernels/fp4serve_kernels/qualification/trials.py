"""What a kernel must get right before it serves. Each trial aims at one way of being wrong."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from fp4serve_kernels import devices, formats
from fp4serve_kernels.backends import Variant
from fp4serve_kernels.checks import MAX_GROUPS
from fp4serve_kernels.problem import FP4, Problem
from fp4serve_kernels.resident import check_weights, lay_out
from fp4serve_kernels.sample import Reference, WrongResultError, random_nvfp4
from fp4serve_kernels.tensor import NVFP4Tensor
from fp4serve_kernels.weights import Layout, PreparedWeights

_GUARD_ROWS = 256  # beyond the output, which no kernel may write
_TILES_PER_WORKER = 3  # the third is the first to reuse an accumulator
_WIDEST_TILE = 256


class Trial:
    """The activations are packed, and exact in 16 bits, so one reference serves for every type."""

    def __init__(
        self,
        name: str,
        a: NVFP4Tensor,
        w: NVFP4Tensor,
        sizes: list[int],
        dtype: torch.dtype,
        *,
        bias: Tensor | None = None,
        workers: int | None = None,
        exact: bool = False,
    ) -> None:
        self.name, self._a, self._dtype = name, NVFP4Tensor(a.data, a.scales), dtype
        self._workers, self._exact = workers, exact
        self._source, self._reference = check_weights(w, bias), Reference(self._a, w, sizes, bias)
        on_gpu = devices.gpu_of(a.device) is not None
        self._sizes = torch.tensor(sizes, dtype=torch.int32, device=a.device) if on_gpu else sizes
        self._weights: dict[Layout, PreparedWeights] = {}

    def prepare(self, layout: Layout) -> None:
        self._weights[layout] = lay_out(self._source, self._a.device, layout)

    def run(self, variant: Variant) -> None:
        """Raises WrongResultError, or whatever a crash raises."""
        if variant.operand_dtype != torch.float16:
            self._check(variant, self._a.data, self._a.scales)
        if variant.operand_dtype != FP4:
            self._check(variant, self._a.dequantize().to(variant.operand_dtype), None)

    def _check(self, variant: Variant, a: Tensor, a_scales: Tensor | None) -> None:
        weights, rows = self._weights[variant.layout], len(a)
        out = a.new_full((rows + _GUARD_ROWS, weights.spec.n), torch.nan, dtype=self._dtype)
        limited = variant._replace(workers=self._workers or variant.workers)
        limited.launch([Problem(a, a_scales, weights, self._sizes, out[:rows])])
        self._reference.check(out[:rows], self.name, exact=self._exact)
        if not out[rows:].isnan().all():
            raise WrongResultError(f"{self.name}: it wrote beyond the output")


def make_trials(device: torch.device, layouts: Collection[Layout]) -> Sequence[Trial]:
    torch.manual_seed(0)

    def operands(sizes: list[int], n: int, k: int) -> tuple[NVFP4Tensor, NVFP4Tensor, list[int]]:
        a = random_nvfp4(sum(sizes), k, device=device)
        return a, random_nvfp4(len(sizes), n, k, device=device), sizes

    # A pair of CTAs whose weight rows end at 259 has a second tile with nothing for its peer.
    a, w, ragged = operands([0, 1, 0, 7, 33, 200, 65, 0], n=259, k=80)
    a.scales.view(torch.uint8)[20, 1] = formats.NAN_SCALE
    bias = torch.randn(w.shape[:2], device=device)
    trials = [Trial("ragged groups", a, w, ragged, torch.bfloat16, bias=bias)]

    trials.append(Trial("deep K", *operands([3, 0, 70], n=160, k=2880), torch.float16))
    trials.append(Trial("one worker", *operands([300], n=512, k=64), torch.float16, workers=1))

    gpu = devices.gpu_of(device)
    groups = min(_TILES_PER_WORKER * (gpu.multiprocessors if gpu else 1), MAX_GROUPS)
    sizes = [1 + 7 * group % 40 for group in range(groups)]
    trials.append(Trial("many tiles", *operands(sizes, n=_WIDEST_TILE, k=320), torch.bfloat16))

    # With scales of 1 and 2, or one block to a row, no sum is rounded.
    a, w, sizes = operands([9], n=72, k=4096)
    a, w = (NVFP4Tensor(x.data, (x.scales.view(torch.uint8) % 2 + 1).float()) for x in (a, w))
    trials.append(Trial("every code", a, w, sizes, torch.float32, exact=True))

    finite = torch.arange(formats.NAN_SCALE, dtype=torch.uint8, device=device)[:, None]
    a, w, sizes = operands([len(finite)], n=len(finite), k=formats.BLOCK)
    a, w = NVFP4Tensor(a.data, finite), NVFP4Tensor(w.data, finite[None])
    trials.append(Trial("every scale", a, w, sizes, torch.float32, exact=True))

    for trial in trials:
        for layout in layouts:
            trial.prepare(layout)
    return trials
