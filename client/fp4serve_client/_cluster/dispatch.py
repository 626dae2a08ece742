"""Dispatches each shard's tokens to it, and combines the shards' results.

It uses numpy, since torch would wake its threads, which then spin and slow the call severalfold.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fp4serve_client._messages import errors, requests
from fp4serve_client._messages.requests import Activations, MoeArguments, Request, SpecCache
from fp4serve_kernels import NVFP4Tensor, runtime
from fp4serve_kernels.runtime import PADDING, dense_copy, is_dense
from fp4serve_proto.wire.memory import host_bytes

Tokens = NDArray[np.intp]


def dispatch(
    arguments: MoeArguments, hidden: int, runs: Sequence[range], cache: SpecCache
) -> list[tuple[int, Request, Tokens]]:
    """Build a request for each run of experts that has tokens, or for the last if none has any.

    Other shards' slots become padding, so k stays: a layer may quantise differently when it is 1.
    """
    layer, x, topk_ids, weights, out_dtype = arguments
    with errors.argument(layer):
        runtime.check_moe_call(hidden, x, topk_ids, weights, out_dtype)
        x = x.to("cpu") if isinstance(x, NVFP4Tensor) else _on_host(x)
        ids = _on_host(topk_ids).numpy()
        weights = _on_host(weights)
        if ids.size and (ids.min() < PADDING or ids.max() >= runs[-1].stop):
            runtime.check_ids(torch.from_numpy(ids), range(runs[-1].stop))
    shares: list[tuple[int, Request, Tokens]] = []
    for index, run in enumerate(runs):
        is_own = (ids >= run.start) & (ids < run.stop)
        tokens = np.flatnonzero(is_own.any(axis=1))
        if len(tokens) or not (shares or index + 1 < len(runs)):
            own = torch.from_numpy(np.where(is_own, ids, PADDING)[tokens])
            if isinstance(x, Tensor):
                rows: Activations = _rows(x, tokens)
            else:
                rows = NVFP4Tensor(_rows(x.data, tokens), _rows(x.scales, tokens), x.global_scale)
            routed = rows, own, _rows(weights, tokens)
            shares.append((index, requests.moe(layer, *routed, torch.float32, cache=cache), tokens))
    return shares


def combine(request: Request, partials: Iterable[tuple[Tokens, Tensor]]) -> Tensor:
    """Add partial results in float32, in the order given, and round once."""
    _, dtype, rows, hidden = request.spec.outputs[0]
    shape = rows, int(hidden)
    total = np.zeros(shape, np.float32)
    with np.errstate(all="ignore"):
        for tokens, partial in partials:
            for token, row in zip(tokens.tolist(), partial.numpy(), strict=True):
                total[token] += row  # Indexing with an array would copy twice.
    out = request.destination(0, dtype, shape)
    return out.copy_(torch.from_numpy(total).to(out.device))


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.is_cpu and is_dense(tensor) else dense_copy(tensor, "cpu")


def _rows(tensor: Tensor, tokens: Tokens) -> Tensor:
    if len(tokens) == len(tensor):
        return tensor
    if not len(tokens):
        return tensor[:0]
    rows = np.asarray(host_bytes(tensor)).reshape(len(tensor), -1)
    return torch.from_numpy(rows[tokens]).view(tensor.dtype)
