"""Runs a layer on a GPU, on tokens that stay in the buffers of several requests."""

import functools
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fp4serve_kernels._moe.call import MoECall
from fp4serve_kernels._moe.layer import PreparedLayer
from fp4serve_kernels._moe.run import run_moe_in_slices
from fp4serve_kernels._native import abi, build_config, library
from fp4serve_kernels._nvfp4.formats import BLOCK

# These are the sizes of the C structs.
_SIGNAL_WORDS, _TALLY_WORDS, _TOKEN_ROWS_WORDS, _PIPELINE_WORDS = 4, 3, 3, 6


class InPlaceBatch(NamedTuple):
    """The kernels read the sources when they run, so one graph serves any batch of this shape."""

    layer: PreparedLayer
    tokens: int  # Those after the last source's are padding.
    top_k: int
    dtype: torch.dtype  # It is uint8 for packed FP4.
    out_dtype: torch.dtype
    num_sources: int
    is_pipelined: bool  # It then has one source, and fits the workspace whole.
    sources: int  # This is the address of an `abi.SOURCE` for each request, in pinned memory.
    report: int  # This is the address of an `abi.REPORT`, in pinned memory.


class InPlaceReport(NamedTuple):
    """This is the start of what a batch's last kernel tells the host."""

    nanoseconds: int
    clipped_x: int
    clipped_activations: int
    has_stalled: int
    routed_tokens: int
    rows: int
    experts: int

    @classmethod
    def read(cls, report: bytes | memoryview) -> Self:
        return cls._make(abi.REPORT.unpack_from(report))


def run_in_place(batch: InPlaceBatch, workspace_bytes: int) -> list[str]:
    """Queue the batch's kernels, and return the name of each GEMM's."""
    layer, tokens, top_k = batch[:3]
    device, hidden = layer.device, layer.gate_up.spec.k
    is_packed = batch.dtype is torch.uint8
    empty = functools.partial(library.empty_matrix, device)
    ids, weights = empty((tokens, top_k), torch.int32), empty((tokens, top_k), torch.float32)
    token_scales = empty((tokens, 1), torch.float32) if is_packed else None
    token_rows = empty((tokens, _TOKEN_ROWS_WORDS), torch.int64)
    words = _TALLY_WORDS + _SIGNAL_WORDS * batch.num_sources
    tally = empty((1, words), torch.int64)  # The signals follow it.
    pipeline = empty((1, _PIPELINE_WORDS), torch.int64) if batch.is_pipelined else None
    arguments = abi.IN_PLACE.pack(
        batch.sources,
        batch.report,
        *map(library.address, (ids, weights, token_scales, token_rows)),
        tally.data_ptr() + _TALLY_WORDS * tally.itemsize,
        tally.data_ptr(),
        library.address(pipeline),
        batch.num_sources,
        tokens,
        top_k,
        layer.experts.start,
        len(layer.experts),
        *((hidden // 2, hidden // BLOCK) if is_packed else (2 * hidden, 0)),
        hidden * batch.out_dtype.itemsize,
    )
    x, out = _stand_in(tokens, batch.dtype), _stand_in(tokens, batch.out_dtype)
    call = MoECall(layer, x, ids, weights, out, clipped=tally, token_rows=token_rows)
    call.pipeline = pipeline
    if is_packed:
        call.x_scales, call.token_scales = x, token_scales

    native = library.load(build_config.MAIN)
    library.call(device, lambda index, stream, _: native.fp4_collect(arguments, index, stream))
    kernels = run_moe_in_slices(call, workspace_bytes)
    library.call(device, lambda index, stream, _: native.fp4_announce(arguments, index, stream))
    return kernels


@functools.lru_cache
def _stand_in(tokens: int, dtype: torch.dtype) -> Tensor:
    """Return a tensor that gives a dtype and can be sliced by token, but is never read."""
    return torch.empty(1, dtype=dtype, device="cpu").expand(tokens, 1)
