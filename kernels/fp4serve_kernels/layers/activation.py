"""The functions between a layer's two GEMMs. For the GPU: csrc/moe/activate.cuh and gate.cuh."""

import ctypes
import math
from numbers import Real
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4serve_kernels.problem import Swiglu
from fp4serve_kernels.tensor import describe

NAMES = ("swiglu", "swiglu_oai", "geglu", "geglu_tanh", "relu2")  # in Fp4Activation's order

_FLOAT32 = torch.finfo(torch.float32)

# The parameters that each takes, with their defaults.
_PARAMETERS = {"swiglu": {"limit": math.inf}, "swiglu_oai": {"limit": 7.0, "alpha": 1.702}}


class Activation(NamedTuple):
    name: str
    limit: float = math.inf
    alpha: float = 1.0

    @property
    def gated(self) -> bool:
        return self.name != "relu2"

    @property
    def swiglu(self) -> Swiglu | None:
        """Its limit, alpha and what it adds to up, if it is of that family."""
        if not self.name.startswith("swiglu"):
            return None
        return self.limit, self.alpha, float(self.name == "swiglu_oai")

    def apply(self, sums: Tensor) -> Tensor:
        """From float32 [rows, gate then up] to [rows, I]."""
        if not self.gated:
            return sums.clamp(min=0).square()
        gate, up = sums.chunk(2, dim=-1)
        if self.name.startswith("geglu"):
            return F.gelu(gate, approximate="none" if self.name == "geglu" else "tanh") * up
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up + (self.name == "swiglu_oai"))


def check_activation(name: str, limit: float | None, alpha: float | None) -> Activation:
    if name not in NAMES:
        raise ValueError(f"activation is {name!r}, not one of {', '.join(NAMES)}")
    parameters = dict(_PARAMETERS.get(name, {}))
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
