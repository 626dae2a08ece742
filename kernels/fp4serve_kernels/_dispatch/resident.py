"""Makes weights resident for the kernels that serve a device."""

import torch

from fp4serve_kernels._backends.layouts import repack
from fp4serve_kernels._dispatch import selector
from fp4serve_kernels._dispatch.available import available_kernels
from fp4serve_kernels._operands.weights import PreparedWeights, WeightSet


def prepare_and_tune(
    source: WeightSet, device: torch.device, kernel: str | None, batch_invariant: bool
) -> PreparedWeights:
    """Block until the weights are resident, so that any stream may use them."""
    weights = prepare_weights(source, device, kernel, batch_invariant)
    if device.type == "cuda":
        selector.tune(weights)
        torch.cuda.current_stream(device).synchronize()
    return weights


def prepare_weights(
    source: WeightSet,
    device: torch.device,
    kernel: str | None = None,
    batch_invariant: bool = False,
) -> PreparedWeights:
    """On a GPU, the result is ready for work on the current stream."""
    return repack(source, device, available_kernels(device, kernel).layout, kernel, batch_invariant)
