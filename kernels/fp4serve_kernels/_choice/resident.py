"""Making weights resident for the kernels that serve a device."""

import torch

from fp4serve_kernels._backends.layouts import lay_out
from fp4serve_kernels._choice import chooser
from fp4serve_kernels._choice.lineup import lineup
from fp4serve_kernels._operands.weight_set import WeightSet
from fp4serve_kernels._operands.weights import PreparedWeights


def make_ready(
    source: WeightSet, device: torch.device, kernel: str | None, batch_invariant: bool
) -> PreparedWeights:
    """Blocks until the weights are resident, so that any stream may use them."""
    weights = make_resident(source, device, kernel, batch_invariant)
    if device.type == "cuda":
        chooser.tune(weights)
        torch.cuda.current_stream(device).synchronize()
    return weights


def make_resident(
    source: WeightSet,
    device: torch.device,
    kernel: str | None = None,
    batch_invariant: bool = False,
) -> PreparedWeights:
    """On a GPU, the result is ready for work on the current stream."""
    return lay_out(source, device, lineup(device, kernel).layout, kernel, batch_invariant)
