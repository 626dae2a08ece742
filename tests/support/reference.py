"""Computes float64 references from the format's definition, sharing no code with a backend."""

import torch

from fp4serve_kernels import NVFP4Tensor


def minifloat(bits, exponent_bits, mantissa_bits):
    bias = 2 ** (exponent_bits - 1) - 1
    negative, rest = divmod(bits, 2 ** (exponent_bits + mantissa_bits))
    exponent, mantissa = divmod(rest, 2**mantissa_bits)
    size = (mantissa / 2**mantissa_bits + (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias)
    return -size if negative else size


E2M1 = torch.tensor([minifloat(code, 2, 1) for code in range(16)], dtype=torch.float64)
E4M3 = torch.tensor([minifloat(byte, 4, 3) for byte in range(127)] + [torch.nan], dtype=E2M1.dtype)


def values(x):
    """Return a matrix, NVFP4 or not, in float64."""
    if not isinstance(x, NVFP4Tensor):
        return x.double()
    codes = torch.stack([x.data % 16, x.data // 16], dim=-1).flatten(-2).long()
    scales = E4M3.to(x.device)[x.scales.view(torch.uint8).long()].repeat_interleave(16, dim=-1)
    return E2M1.to(x.device)[codes] * scales * x.global_scale


WRONG = r"\d+ of \d+ wrong"  # Product reports a mismatch this way.


class Product:
    """Holds each group's rows times its expert, and the error that each element is allowed."""

    def __init__(self, a, w, sizes, bias=None):
        exact, absolute = [], []
        for expert, rows in enumerate(values(a).to(w.device).split(list(sizes))):
            if len(rows) or expert == 0:
                matrix = values(w[expert] if len(w.shape) == 3 else w)
                offset = 0.0 if bias is None else bias[expert].to(matrix)
                exact.append(rows @ matrix.T + offset)
                absolute.append(rows.abs() @ matrix.abs().T + abs(offset))
        self.exact = torch.cat(exact)
        self.summation_error = (a.shape[-1] / 16 + 16) * 2.0**-23 * torch.cat(absolute)

    def check(self, out, label=""):
        label = getattr(label, "name", label)
        assert out.shape == self.exact.shape, label
        info = torch.finfo(out.dtype)
        got = out.to(self.exact)
        binade = torch.exp2(got.abs().clamp(min=info.tiny).frexp().exponent.double() - 1)
        allowed = binade * info.eps / 2 + self.summation_error
        wrong = ~got.isfinite() | ~((got - self.exact).abs() <= allowed)
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{label}: {int(wrong.sum())} of {wrong.numel()} wrong, "
                f"first at {at}: {got[at].item()} for {self.exact[at].item()}"
            )
