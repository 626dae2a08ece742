"""Makes random operands, and checks their product against float64."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp4serve_kernels._nvfp4.tensor import NVFP4Tensor


class WrongResultError(RuntimeError):
    pass


def random_nvfp4(*shape: int, device: torch.device | str = "cpu") -> NVFP4Tensor:
    """Draw from every code, block scales from 1/8 to 7.5, and a global scale for each matrix."""
    *leading, k = shape
    data = torch.randint(0, 256, (*leading, k // 2), dtype=torch.uint8, device=device)
    scales = torch.randint(0x20, 0x50, (*leading, k // 16), dtype=torch.uint8, device=device)
    return NVFP4Tensor(data, scales, (1 + torch.rand(leading[:-1])) / 16)


class Reference:
    def __init__(
        self,
        a: Tensor | NVFP4Tensor,
        w: NVFP4Tensor,
        sizes: Sequence[int],
        bias: Tensor | None = None,
    ) -> None:
        exact: list[Tensor] = []
        absolute = []
        for expert, rows in enumerate(_exact(a).split(list(sizes))):
            if exact and not len(rows):  # Dequantising an idle expert would only take time.
                continue
            matrix = _exact(w[expert]).T
            offset = matrix.new_zeros(()) if bias is None else bias[expert].double()
            exact.append(rows @ matrix + offset)
            absolute.append(rows.abs() @ matrix.abs() + offset.abs())
        self.product = torch.cat(exact)
        self._summation_error = (w.shape[-1] / 16 + 16) * 2.0**-23 * torch.cat(absolute)

    def check(self, out: Tensor, who: str, *, exact: bool = False) -> None:
        """Each element may be off by half an ulp, plus the error of a float32 sum."""
        info, got = torch.finfo(out.dtype), out.double()
        size = got.abs().clamp(min=info.tiny)
        half_ulp = info.eps / 4 * size / size.frexp().mantissa
        allowed = 0 if exact else half_ulp + self._summation_error
        close = got.isfinite() & ((got - self.product).abs() <= allowed)
        good = torch.where(self.product.isnan(), got.isnan(), close)
        if not good.all():
            raise WrongResultError(
                f"{who}: {int((~good).sum())} of {good.numel()} values are wrong"
            )


def check_roughly(out: Tensor, exact: Tensor, who: str) -> None:
    """Check a result whose weights, partial sums or intermediates were rounded to 16 bits."""
    error = float((out.double() - exact).norm() / exact.norm())
    if not error < 0.02:
        raise WrongResultError(f"{who}: the relative error is {error:.3g}")


def _exact(x: Tensor | NVFP4Tensor) -> Tensor:
    if isinstance(x, NVFP4Tensor):
        return NVFP4Tensor(x.data, x.scales).dequantize().double() * x.global_scale
    return x.double()
