"""Giving each shard its own tokens, and adding up what they give back.

In numpy, since torch would wake its threads, which then spin and slow the call several times over.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fp4serve_client._messages import requests
from fp4serve_client._messages.errors import argument
from fp4serve_client._messages.requests import Activations, LayerArguments, Request
from fp4serve_kernels import NVFP4Tensor
from fp4serve_kernels.runtime import (
    PADDING,
    check_activations,
    check_ids,
    check_slots,
    dense_copy,
    desc_of,
    is_dense,
    result_dtype,
)
from fp4serve_proto.wire.memory import host_bytes

Tokens = NDArray[np.intp]


def split(
    call: LayerArguments, hidden: int, runs: Sequence[range]
) -> dict[int, tuple[Tokens, Request]]:
    """For the index of each run of experts that has tokens, or else for the last.

    Other shards' slots become padding, so k stays: a layer may quantise differently when it is 1.
    """
    with argument(call.layer):
        check_activations(call.x, hidden, "x")
        check_slots(call.x.shape[0], desc_of(call.ids), desc_of(call.weights))
        result_dtype(call.x, call.out_dtype)
        x = call.x.to("cpu") if isinstance(call.x, NVFP4Tensor) else _on_host(call.x)
        ids, weights = _on_host(call.ids).numpy(), _on_host(call.weights)
        if ids.size and (ids.min() < PADDING or ids.max() >= runs[-1].stop):
            check_ids(torch.from_numpy(ids), range(runs[-1].stop))
    shares: dict[int, tuple[Tokens, Request]] = {}
    for index, run in enumerate(runs):
        is_own = (ids >= run.start) & (ids < run.stop)
        tokens = np.flatnonzero(is_own.any(axis=1))
        if len(tokens) or not (shares or index + 1 < len(runs)):
            own = torch.from_numpy(np.where(is_own, ids, PADDING)[tokens])
            routed = _activations(x, tokens), own, _rows(weights, tokens)
            shares[index] = tokens, requests.moe(call.layer, *routed, torch.float32)
    return shares


def add_up(call: LayerArguments, partials: Iterable[tuple[Tokens, Tensor]]) -> Tensor:
    """In float32, in the order given, and rounded once."""
    total = np.zeros(call.x.shape, np.float32)
    with np.errstate(all="ignore"):
        for tokens, partial in partials:
            for token, row in zip(tokens.tolist(), partial.numpy(), strict=True):
                total[token] += row  # a row at a time, since an array of indices would copy twice
    return torch.from_numpy(total).to(call.x.device).to(result_dtype(call.x, call.out_dtype))


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.is_cpu and is_dense(tensor) else dense_copy(tensor, "cpu")


def _activations(x: Activations, tokens: Tokens) -> Activations:
    if isinstance(x, Tensor):
        return _rows(x, tokens)
    return NVFP4Tensor(_rows(x.data, tokens), _rows(x.scales, tokens), x.global_scale)


def _rows(tensor: Tensor, tokens: Tokens) -> Tensor:
    if len(tokens) == len(tensor):
        return tensor
    if not len(tokens):
        return tensor[:0]
    rows = np.asarray(host_bytes(tensor)).reshape(len(tensor), -1)
    return torch.from_numpy(rows[tokens]).view(tensor.dtype)
