"""Making checked weights and layers resident, in the way that the server was told to."""

import hashlib
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4serve_kernels import MoELayer, NVFP4Tensor, PreparedLayer, PreparedWeights
from fp4serve_kernels.runtime import (
    LayerSource,
    WeightSet,
    available_kernels,
    check_layer,
    check_weights,
    prepare_and_tune,
    prepare_layer,
    prepare_weights,
    storage_bytes,
)
from fp4serve_proto.wire.memory import host_bytes


class Projection(NamedTuple):
    matrices: Tensor | NVFP4Tensor
    bias: Tensor | NVFP4Tensor | None


Content = Projection | MoELayer  # as it was uploaded, and not yet checked


@dataclass(frozen=True, eq=False)
class LoadedWeights:
    """Its weights never change, so a call that holds one is safe from replacement and deletion."""

    weights: PreparedWeights | PreparedLayer
    version: str
    read_only: bool = False
    # batches/graphs.py keeps these here, so that a graph cannot outlive the addresses in it.
    graphs: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    sighted: dict[Hashable, int] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class WeightLoader:
    device: torch.device
    kernel: str | None = None
    activations: str = "auto"  # what `check_layer` is told
    batch_invariant: bool = False

    def check(self, content: Content) -> WeightSet | LayerSource:
        """Reads every scale, so it is no job for the event loop."""
        if isinstance(content, MoELayer):
            return check_layer(content, self.activations)
        return check_weights(*content)

    def bytes_for(self, source: WeightSet | LayerSource) -> int:
        """What it will occupy."""
        if isinstance(source, WeightSet):
            return storage_bytes(source.spec(available_kernels(self.device, self.kernel).layout))
        scales = 0 if source.input_scales is None else source.input_scales.nbytes
        return self.bytes_for(source.gate_up) + self.bytes_for(source.down) + scales

    def load_inline(self, source: WeightSet) -> PreparedWeights:
        """For one call, on the current stream."""
        return prepare_weights(source, self.device, self.kernel, self.batch_invariant)

    def load(self, source: WeightSet | LayerSource, *, read_only: bool = False) -> LoadedWeights:
        """Blocks until it is ready for any stream."""
        with ThreadPoolExecutor() as pool:  # hashing is slower than the copy to a GPU
            digests = pool.map(_digest, _content(source))
            weights = (
                prepare_and_tune(source, self.device, self.kernel, self.batch_invariant)
                if isinstance(source, WeightSet)
                else prepare_layer(source, self.device, self.kernel, self.batch_invariant)
            )
            return LoadedWeights(
                weights, hashlib.sha256(b"".join(digests)).hexdigest()[:32], read_only
            )


def _content(source: WeightSet | LayerSource) -> list[object]:
    if isinstance(source, WeightSet):
        return [source.shape, *(tensor for part in source.parts for tensor in part)]
    activation, *rules = source.config
    projections = (*_content(source.gate_up), *_content(source.down))
    return [tuple(activation), rules, source.input_scales, *projections]


def _digest(value: object) -> bytes:
    if isinstance(value, Tensor):
        return hashlib.sha256(host_bytes(value)).digest()
    return hashlib.sha256(repr(value).encode()).digest()
