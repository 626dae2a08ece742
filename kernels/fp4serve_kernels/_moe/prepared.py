"""A resident MoE layer."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fp4serve_kernels._dispatch.resident import prepare_and_tune
from fp4serve_kernels._moe.layer import LayerSource, MoEConfig
from fp4serve_kernels._operands.weights import PreparedWeights


@dataclass(frozen=True, eq=False, repr=False)
class PreparedLayer:
    """A layer in the form that a device's kernels read. Made by `prepare`, and never changed.

    Of its attributes, `shape`, `experts`, `activations`, `device`, `nbytes` and `batch_invariant`
    are public.
    """

    gate_up: PreparedWeights
    down: PreparedWeights
    input_scales: Tensor | None  # as in LayerSource
    config: MoEConfig

    @property
    def shape(self) -> torch.Size:
        """[E, I, H]."""
        experts, hidden, inner = self.down.shape
        return torch.Size((experts, inner, hidden))

    @cached_property
    def experts(self) -> range:
        """The ids that it takes."""
        return range(self.config.first_expert, self.config.first_expert + self.down.spec.experts)

    @property
    def activations(self) -> str:
        """What the GEMMs are given: "fp4" or "16bit"."""
        return "16bit" if self.input_scales is None else "fp4"

    @property
    def batch_invariant(self) -> bool:
        """Whether a token's bits are the same whatever the other tokens of its call."""
        return self.down.batch_invariant

    @property
    def device(self) -> torch.device:
        return self.down.device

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
    """Blocks until the layer is resident, so that any stream may use it."""
    scales = None if source.input_scales is None else source.input_scales.to(device)
    gate_up, down = (
        prepare_and_tune(each, device, kernel, batch_invariant)
        for each in (source.gate_up, source.down)
    )
    return PreparedLayer(gate_up, down, scales, source.config)
