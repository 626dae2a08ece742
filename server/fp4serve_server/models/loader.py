"""Checks weights and layers, and makes them resident in the way that the server was told to."""

import hashlib
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fp4serve_kernels import MoELayer, NVFP4Tensor, PreparedLayer, PreparedWeights, runtime
from fp4serve_kernels.runtime import PADDING, LayerSource, WeightSet
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire.memory import host_bytes

# An upload can set these fields of its origin.
LABELS = {"revision": str, "digest": str, "total_experts": int, "servers": int}


class Projection(NamedTuple):
    matrices: Tensor | NVFP4Tensor
    bias: Tensor | NVFP4Tensor | None


class Origin(NamedTuple):
    """Says what weights were made from, in the fields of the protocol's WeightsInfo."""

    revision: str = ""
    digest: str = ""
    total_experts: int = 0
    servers: int = 0
    model: pb.Model | None = None
    restored: bool = False


class HostWeights(NamedTuple):
    """These are as they were uploaded, and not yet checked."""

    content: Projection | MoELayer
    origin: Origin = Origin()


@dataclass(frozen=True, eq=False)
class LoadedWeights:
    """These never change, so a request that holds them is safe from replacement and deletion."""

    weights: PreparedWeights | PreparedLayer
    version: str
    origin: Origin
    input_scale: float | None = None  # With FP4 activations, x is quantised with it.

    @property
    def read_only(self) -> bool:
        return self.origin.model is not None

    def info(self, name: str) -> pb.WeightsInfo:
        weights = self.weights
        if isinstance(weights, PreparedWeights):
            projections, layer = [weights], None
        else:
            projections = [weights.gate_up, weights.down]
            activation, router_weight_on_input, first_expert = weights.config
            layer = pb.LayerInfo(
                activation=activation.name,
                limit=activation.limit if activation.limit < math.inf else None,
                alpha=activation.alpha if activation.name == "swiglu_oai" else None,
                activations=weights.activations,
                input_scale=self.input_scale,
                router_weight_on_input=router_weight_on_input,
                first_expert=first_expert,
            )
        return pb.WeightsInfo(
            name=name,
            version=self.version,
            shape=list(weights.shape),
            has_bias=any(each.spec.has_bias for each in projections),
            resident_bytes=weights.nbytes,
            read_only=self.read_only,
            layer=layer,
            **self.origin._asdict(),
        )

    @cached_property
    def valid_ids(self) -> frozenset[int]:
        """Return what a layer's `topk_ids` may hold. It saves a call of 64 ids about 5 µs."""
        assert isinstance(self.weights, PreparedLayer)
        return frozenset((PADDING, *self.weights.experts))


@dataclass(frozen=True)
class WeightLoader:
    device: torch.device
    kernel: str | None = None
    activations: str = "auto"
    batch_invariant: bool = False

    def check(self, weights: Projection | MoELayer) -> WeightSet | LayerSource:
        """Check every scale, which takes too long for the event loop."""
        if isinstance(weights, MoELayer):
            return runtime.check_layer(
                weights, runtime.activations_on(self.device, self.activations)
            )
        return runtime.check_weights(*weights)

    def device_bytes(self, source: WeightSet | LayerSource) -> int:
        if isinstance(source, WeightSet):
            layout = runtime.available_kernels(self.device, self.kernel).layout
            return runtime.storage_bytes(source.spec(layout))
        scales = 0 if source.input_scales is None else source.input_scales.nbytes
        return self.device_bytes(source.gate_up) + self.device_bytes(source.down) + scales

    def load_inline(self, source: WeightSet) -> PreparedWeights:
        """Prepare weights for one request, on the current stream."""
        return runtime.prepare_weights(source, self.device, self.kernel, self.batch_invariant)

    def load(self, source: WeightSet | LayerSource, origin: Origin) -> LoadedWeights:
        """Prepare and autotune weights, and block until any stream may use them."""
        options = self.device, self.kernel, self.batch_invariant
        with ThreadPoolExecutor() as pool:  # Hashing is slower than the copy to a GPU.
            digests = pool.map(_digest, _hashed_values(source))
            weights = (
                runtime.prepare_and_tune(source, *options)
                if isinstance(source, WeightSet)
                else runtime.prepare_layer(source, *options)
            )
            version = hashlib.sha256(b"".join(digests)).hexdigest()[:32]
        scales = source.input_scales if isinstance(source, LayerSource) else None
        return LoadedWeights(weights, version, origin, None if scales is None else float(scales[0]))


def _hashed_values(source: WeightSet | LayerSource) -> list[object]:
    if isinstance(source, WeightSet):
        return [source.shape, *(tensor for part in source.parts for tensor in part)]
    activation, *config = source.config
    projections = (*_hashed_values(source.gate_up), *_hashed_values(source.down))
    return [tuple(activation), config, source.input_scales, *projections]


def _digest(value: object) -> bytes:
    data = host_bytes(value) if isinstance(value, Tensor) else repr(value).encode()
    return hashlib.sha256(data).digest()
