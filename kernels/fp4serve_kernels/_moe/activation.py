"""The functions between a layer's two GEMMs. For the GPU: csrc/moe/activate.cuh and gate.cuh."""

import ctypes
import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4serve_kernels._nvfp4.checks import describe
from fp4serve_kernels._operands.problem import Swiglu

_FLOAT32 = torch.finfo(torch.float32)


class Activation(NamedTuple):
    name: str
    limit: float = math.inf
    alpha: float = 1.0

    @property
    def gated(self) -> bool:
        return _KINDS[self.name].gated

    @property
    def swiglu(self) -> Swiglu | None:
        """Its limit, alpha and what it adds to up, if it is of that family."""
        kind = _KINDS[self.name]
        return (self.limit, self.alpha, kind.adds_to_up) if kind.formula is _swiglu else None

    def apply(self, sums: Tensor) -> Tensor:
        """From float32 [rows, gate then up] to [rows, I]."""
        halves = sums.chunk(2, dim=-1) if self.gated else [sums]
        return _KINDS[self.name].formula(*halves, *self.swiglu or ())


def _swiglu(gate: Tensor, up: Tensor, limit: float, alpha: float, adds_to_up: float) -> Tensor:
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * torch.sigmoid(alpha * gate) * (up + adds_to_up)


class _Kind(NamedTuple):
    formula: Callable[..., Tensor]
    parameters: Mapping[str, float] = {}  # with their defaults; only _swiglu is given any
    adds_to_up: float = 0.0
    gated: bool = True


_KINDS = {  # in Fp4Activation's order
    "swiglu": _Kind(_swiglu, {"limit": math.inf}),
    "swiglu_oai": _Kind(_swiglu, {"limit": 7.0, "alpha": 1.702}, adds_to_up=1.0),
    "geglu": _Kind(lambda gate, up: F.gelu(gate) * up),
    "geglu_tanh": _Kind(lambda gate, up: F.gelu(gate, approximate="tanh") * up),
    "relu2": _Kind(lambda up: up.clamp(min=0).square(), gated=False),
}
NAMES = tuple(_KINDS)


def check_activation(name: str, limit: float | None, alpha: float | None) -> Activation:
    if name not in NAMES:
        raise ValueError(f"activation is {name!r}, not one of {', '.join(NAMES)}")
    parameters = dict(_KINDS[name].parameters)
    for parameter, value in {"limit": limit, "alpha": alpha}.items():
        if value is None:
            continue
        if parameter not in parameters:
            raise ValueError(f"{parameter} is {value}, but {name} takes none")
        if not isinstance(value, int | float | Real) or isinstance(value, bool):
            raise TypeError(f"{parameter} must be a number, not {describe(value)}")
        if not _FLOAT32.tiny <= value <= _FLOAT32.max:
            raise ValueError(f"{parameter} is {value}: it must be finite and above 0")
        parameters[parameter] = ctypes.c_float(value).value  # as the wire and the kernels hold it
    return Activation(name, **parameters)
