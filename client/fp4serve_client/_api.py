"""The public names, which the package imports when the first of them is used."""

from fp4serve_client._aio import AsyncClient
from fp4serve_client._bound.layer import BoundLayer, PendingResult
from fp4serve_client._client import Client
from fp4serve_client._messages.errors import Error
from fp4serve_client._messages.types import (
    ExcludedKernel,
    LayerInfo,
    Limits,
    ModelInfo,
    Report,
    ServerInfo,
    Timings,
    WeightsInfo,
)
from fp4serve_client._transport.channel import Credentials, Transport
from fp4serve_kernels import MoELayer, NVFP4Tensor, quantize

__all__ = [
    "AsyncClient",
    "BoundLayer",
    "Client",
    "Credentials",
    "Error",
    "ExcludedKernel",
    "LayerInfo",
    "Limits",
    "MoELayer",
    "ModelInfo",
    "NVFP4Tensor",
    "PendingResult",
    "Report",
    "ServerInfo",
    "Timings",
    "Transport",
    "WeightsInfo",
    "quantize",
]
