"""The activation functions between a layer's two GEMMs. cpu.py and csrc/moe/ compute them."""

import ctypes
import math
from numbers import Real
from typing import NamedTuple

import torch

from fp4serve_kernels._nvfp4.checks import describe

_FLOAT32 = torch.finfo(torch.float32)

# Each activation takes these parameters, with these defaults. The order is Fp4Activation's.
_DEFAULTS: dict[str, dict[str, float]] = {
    "swiglu": {"limit": math.inf},
    "swiglu_oai": {"limit": 7.0, "alpha": 1.702},
    "geglu": {},
    "geglu_tanh": {},
    "relu2": {},
}
NAMES = tuple(_DEFAULTS)
SWIGLU_OFFSETS = {"swiglu": 0.0, "swiglu_oai": 1.0}  # Each kind of SwiGLU adds this to up.


class Activation(NamedTuple):
    name: str
    limit: float = math.inf
    alpha: float = 1.0

    @property
    def gated(self) -> bool:
        return self.name != "relu2"


def check_activation(name: str, limit: float | None, alpha: float | None) -> Activation:
    if name not in NAMES:
        raise ValueError(f"activation is {name!r}, not one of {', '.join(NAMES)}")
    parameters = dict(_DEFAULTS[name])
    for parameter, value in {"limit": limit, "alpha": alpha}.items():
        if value is None:
            continue
        if parameter not in parameters:
            raise ValueError(f"{parameter} is {value}, but {name} takes none")
        if not isinstance(value, int | float | Real) or isinstance(value, bool):
            raise TypeError(f"{parameter} must be a number, not {describe(value)}")
        if not _FLOAT32.tiny <= value <= _FLOAT32.max:
            raise ValueError(f"{parameter} is {value}: it must be finite and above 0")
        parameters[parameter] = ctypes.c_float(value).value  # The wire and kernels use float32.
    return Activation(name, **parameters)
