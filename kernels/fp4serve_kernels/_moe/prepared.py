"""A resident MoE layer."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from fp4serve_kernels._dispatch.resident import prepare_and_tune
from fp4serve_kernels._moe.layer import LayerSource, MoEConfig
from fp4serve_kernels._operands.weights import PreparedWeights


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

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", self.down.device)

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
    """Block until the layer is resident, so that any stream may use it."""
    scales = None if source.input_scales is None else source.input_scales.to(device)
    gate_up = prepare_and_tune(source.gate_up, device, kernel, batch_invariant)
    down = prepare_and_tune(source.down, device, kernel, batch_invariant)
    return PreparedLayer(gate_up, down, scales, source.config)
