"""Describes a MoE layer, checks it, and makes it resident."""

import ctypes
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4serve_kernels._dispatch.available import available_kernels
from fp4serve_kernels._dispatch.resident import prepare_and_tune
from fp4serve_kernels._nvfp4.formats import MIN_GLOBAL_SCALE
from fp4serve_kernels._nvfp4.tensor import MAX_EXTENT, NVFP4Tensor, describe, naming, refuse_any
from fp4serve_kernels._operands.weights import PreparedWeights, WeightSet, check_weights
from fp4serve_kernels._utils import devices

ACTIVATION_FORMATS = ("auto", "fp4", "16bit")

# An expert's input scale may be this many powers of two from the median. Experts see similar x, and
# only the largest of its scales is used. Their activations differ by far more.
_SPREADS = {"input_scale": (-math.inf, 12), "down_input_scale": (-24, 24)}
_REMEDY = "To do without the input scales, ask for 16-bit activations (--activations 16bit)"
_FLOAT32 = torch.finfo(torch.float32)

# This gives each activation's default parameters. The order is Fp4Activation's.
_DEFAULTS: dict[str, dict[str, float]] = {
    "swiglu": {"limit": math.inf},
    "swiglu_oai": {"limit": 7.0, "alpha": 1.702},
    "geglu": {},
    "geglu_tanh": {},
    "relu2": {},
}
ACTIVATIONS = tuple(_DEFAULTS)
SWIGLU_OFFSETS = {"swiglu": 0.0, "swiglu_oai": 1.0}  # Each kind of SwiGLU adds this to up.


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MoELayer:
    """A set of routed experts, each of which computes down(activation(gate(x), up(x))).

    Args:
        gate, up: [E, I, H], each with its own global scales. "relu2" takes no gate.
        down: [E, H, I].
        activation: "swiglu", "swiglu_oai" (gpt-oss's), "geglu", "geglu_tanh" or "relu2".
        limit: clamps gate from above, and up from both sides. For "swiglu", and for "swiglu_oai",
            where it is 7 by default.
        alpha: the slope of the sigmoid in "swiglu_oai"; 1.702 by default.
        gate_bias, up_bias, down_bias: [E, I], [E, I] and [E, H].
        input_scale: the global scale, as a multiplier, that x is quantised with. Of a tensor,
            such as one value for each expert, the largest is used.
        down_input_scale: the same for the activation's result: one value, or one for each expert.
            With both input scales, a layer on a B200 runs with FP4 activations by default.
        router_weight_on_input: router weights multiply x, as in Llama 4, and not the results.
        first_expert: the id of the first of these experts, if they are a part of a larger layer.

    The tensors are shared, not copied. They are checked when the layer is prepared or uploaded.
    """

    gate: NVFP4Tensor | None = None
    up: NVFP4Tensor
    down: NVFP4Tensor
    activation: str = "swiglu"
    limit: float | None = None
    alpha: float | None = None
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    input_scale: float | Tensor | None = None
    down_input_scale: float | Tensor | None = None
    router_weight_on_input: bool = False
    first_expert: int = 0

    def __repr__(self) -> str:
        return f"MoELayer(up={self.up!r}, down={self.down!r}, activation={self.activation!r})"


class Activation(NamedTuple):
    name: str
    limit: float = math.inf
    alpha: float = 1.0

    @property
    def gated(self) -> bool:
        return self.name != "relu2"


class MoEConfig(NamedTuple):
    activation: Activation
    router_weight_on_input: bool
    first_expert: int


@dataclass(frozen=True)
class LayerSource:
    """This layer is checked, but not yet resident."""

    gate_up: WeightSet  # [E, gate then up, H]
    down: WeightSet
    input_scales: Tensor | None  # float32 [1 + E]: x's scale, then each expert's down scale
    config: MoEConfig


def activations_on(device: torch.device, asked: str) -> str:
    """Without FP4 tensor cores, FP4 activations are only slower and less accurate."""
    return "16bit" if asked == "auto" and not devices.has_fp4_tensor_cores(device) else asked


def check_layer(layer: MoELayer, activations: str = "auto") -> LayerSource:
    """The result has input scales only if it is to run with FP4 activations.

    `activations` comes from `activations_on`, so "auto" means FP4 if the layer has input scales.
    """
    activation = check_activation(layer.activation, layer.limit, layer.alpha)
    if activation.gated and layer.gate is None:
        raise ValueError(f"gate is missing, and {activation.name} needs one")
    if not activation.gated and not (layer.gate is None and layer.gate_bias is None):
        raise ValueError(f"{activation.name} takes no gate or gate_bias")

    gate_up = _projection(layer, "up")
    experts, inner, hidden = gate_up.shape
    down = _projection(layer, "down", (experts, hidden, inner))
    if activation.gated:
        gate_up = WeightSet(_projection(layer, "gate", gate_up.shape).parts + gate_up.parts)

    with naming("first_expert"):
        first = operator.index(layer.first_expert)
    if not 0 <= first <= MAX_EXTENT - experts:
        raise ValueError(f"first_expert is {first}: ids run from 0 to {MAX_EXTENT - 1}")
    config = MoEConfig(activation, bool(layer.router_weight_on_input), first)
    return LayerSource(
        gate_up, down, combine_input_scales(vars(layer), experts, activations), config
    )


def check_activation(name: str, limit: float | None, alpha: float | None) -> Activation:
    if name not in ACTIVATIONS:
        raise ValueError(f"activation is {name!r}, not one of {', '.join(ACTIVATIONS)}")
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


def check_input_scales(scales: Tensor, name: str) -> None:
    """Calibration leaves a multiplier of 0 or infinity on an expert that it never reached."""
    good = (scales >= MIN_GLOBAL_SCALE) & (scales <= 1 / MIN_GLOBAL_SCALE)
    refuse_any(~good, scales, name, f"an input scale must be from 2**-117 to 2**117. {_REMEDY}")


def check_spread(scales: Tensor, argument: str, name_of: Callable[[int], str]) -> None:
    """Refuse outliers. A single huge scale for x would round every expert's input to zero."""
    log_ratio = scales.log2() - scales.median().log2()
    lowest, highest = _SPREADS[argument]
    outlying = (log_ratio < lowest) | (log_ratio > highest)
    if outlying.any():
        index = int(outlying.nonzero()[0])
        raise ValueError(
            f"{name_of(index)} is about 2**{abs(log_ratio[index]):.0f} times off the layer's "
            f"median, which calibration cannot have measured. {_REMEDY}"
        )


def as_input_scales(given: float | Tensor, name: str) -> Tensor:
    if not isinstance(given, Real) and not (torch.is_tensor(given) and given.is_floating_point()):
        raise TypeError(f"{name} must be a number or a float tensor, not {describe(given)}")
    return torch.as_tensor(given, dtype=torch.float32, device="cpu").detach().flatten()


def _projection(layer: MoELayer, name: str, shape: tuple[int, ...] | None = None) -> WeightSet:
    with naming(name):
        checked = check_weights(getattr(layer, name), getattr(layer, f"{name}_bias"))
    if shape not in (None, checked.shape):
        raise ValueError(
            f"{name} has shape {list(checked.shape)}, but up of shape {list(layer.up.shape)} "
            f"needs {list(shape or ())}"
        )
    return checked


def combine_input_scales(
    arguments: Mapping[str, Any], experts: int, activations: str
) -> Tensor | None:
    """Check the input scales among a layer's arguments, and return them as in LayerSource."""
    if activations not in ACTIVATION_FORMATS:
        raise ValueError(
            f"activations is {activations!r}, not one of {', '.join(ACTIVATION_FORMATS)}"
        )
    neither = all(arguments.get(name) is None for name in _SPREADS)
    if activations == "16bit" or (activations == "auto" and neither):
        return None

    def read(name: str) -> Tensor:
        given = arguments.get(name)
        if given is None or not len(scales := as_input_scales(given, name)):
            raise ValueError(
                f"{name} is missing, and FP4 activations need it: give both input scales, or ask "
                "for 16-bit activations"
            )
        check_input_scales(scales, name)
        check_spread(scales, name, lambda index: f"{name}[{index}]")
        return scales

    x_scales, down_scales = read("input_scale"), read("down_input_scale")
    if len(down_scales) not in (1, experts):
        raise ValueError(
            f"down_input_scale has {len(down_scales)} values: it needs one, or one for each of "
            f"{experts} experts"
        )
    return torch.cat([x_scales.max()[None], down_scales.expand(experts)])


@dataclass(frozen=True, eq=False, repr=False)
class PreparedLayer:
    """An immutable layer in the layout that a device's kernels read. `prepare` makes it.

    Of its attributes, `shape`, `experts`, `activations`, `device`, `nbytes` and `batch_invariant`
    are public.
    """

    gate_up: PreparedWeights
    down: PreparedWeights
    input_scales: Tensor | None  # See LayerSource.
    config: MoEConfig
    device: torch.device = field(init=False)
    on_gpu: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", self.down.device)
        object.__setattr__(self, "on_gpu", devices.gpu_of(self.device) is not None)

    @property
    def shape(self) -> torch.Size:
        """The shape is [E, I, H]."""
        experts, hidden, inner = self.down.shape
        return torch.Size((experts, inner, hidden))

    @cached_property
    def experts(self) -> range:
        """The layer holds the experts with these ids."""
        return range(self.config.first_expert, self.config.first_expert + self.down.spec.experts)

    @property
    def activations(self) -> str:
        """The GEMMs take their inputs in this format: "fp4" or "16bit"."""
        return "16bit" if self.input_scales is None else "fp4"

    @property
    def batch_invariant(self) -> bool:
        """If true, a token's bits do not depend on the other tokens of its call."""
        return self.down.batch_invariant

    @property
    def nbytes(self) -> int:
        scales = 0 if self.input_scales is None else self.input_scales.nbytes
        return self.gate_up.nbytes + self.down.nbytes + scales

    def __repr__(self) -> str:
        return (
            f"PreparedLayer(shape={list(self.shape)}, activation={self.config.activation.name}, "
            f"activations={self.activations}, device={self.device})"
        )


def prepare_layer(
    source: LayerSource, device: torch.device, kernel: str | None, batch_invariant: bool
) -> PreparedLayer:
    """Block until any stream may use the layer."""
    available_kernels(device, kernel).check_layers()
    scales = None if source.input_scales is None else source.input_scales.to(device)
    gate_up = prepare_and_tune(source.gate_up, device, kernel, batch_invariant)
    down = prepare_and_tune(source.down, device, kernel, batch_invariant)
    return PreparedLayer(gate_up, down, scales, source.config)
