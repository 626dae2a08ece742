"""Calling an fp4serve server from Python."""

from fp4serve_client.async_client import AsyncClient
from fp4serve_client.client import Client
from fp4serve_client.credentials import Credentials
from fp4serve_client.errors import Error
from fp4serve_client.links.choice import Transport
from fp4serve_client.records import (
    ExcludedKernel,
    LayerInfo,
    Limits,
    Report,
    ServerInfo,
    Timings,
    WeightsInfo,
)
from fp4serve_kernels import MoELayer, NVFP4Tensor, quantize

__all__ = [
    "AsyncClient",
    "Client",
    "Credentials",
    "Error",
    "ExcludedKernel",
    "LayerInfo",
    "Limits",
    "MoELayer",
    "NVFP4Tensor",
    "Report",
    "ServerInfo",
    "Timings",
    "Transport",
    "WeightsInfo",
    "quantize",
]
