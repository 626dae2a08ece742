"""A planned launch of a GEMM, and the Fp4Call that each use of it fills in."""

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from struct import Struct

from fp4serve_kernels._machine.stopwatch import Lap, handles_of
from fp4serve_kernels._native import abi, library
from fp4serve_kernels._native.recipes import Recipe
from fp4serve_kernels._operands.problem import Outline, Problem
from fp4serve_kernels._operands.weights import codes_offset

Block = ctypes.Array[ctypes.c_int64]  # an Fp4Call, then its problems, then any group sizes

_CALL_BYTES = abi.CALL.size
_SOMEWHERE = 1 << 12  # an address that is only compared with null


class Gemm:
    """For any problems of some outlines. It never changes, so threads may share it."""

    def __init__(
        self, recipe: Recipe, variant: int, workers: int, outlines: Sequence[Outline]
    ) -> None:
        loaded, self._device = library.load(recipe), outlines[0].weights.device
        self.function = loaded.fp4_gemm
        self._counts = abi.CALL_COUNTS.pack(len(outlines), variant, workers)
        self._constants = [_constants_of(outline) for outline in outlines]
        sizes = sum(each.groups for each in outlines if each.empty_groups is not None)
        self._pack, self._block, self._sizes_offset = _layout(len(outlines), sizes)

        table: list[object] = []
        for each, (shape, traits) in zip(outlines, self._constants, strict=True):
            scales = _SOMEWHERE * each.packed, _SOMEWHERE * each.has_row_scales
            table += (0, 0, *scales, 0, 1.0, shape, 0, traits)
        device_sizes = 0 if sizes else _SOMEWHERE
        self._blank = self._fill([*table, *[0] * sizes], device_sizes, None, 0, 0, 0)
        self.scratch_bytes: int = loaded.fp4_scratch_bytes(self._blank)
        self._pack_operands = Struct(f"{abi.OPERANDS.format}{sizes}i").pack
        self._launch_with: Callable[[bytes], bytes | None] = partial(
            loaded.fp4_gemm_with, ctypes.addressof(self._blank)
        )

    def launch(self, problems: Sequence[Problem], lap: Lap | None) -> None:
        table: list[object] = []
        host_sizes: list[int] = []
        device_sizes = 0
        for each, (shape, traits) in zip(problems, self._constants, strict=True):
            tensors = each.weights.storage, each.a, each.a_scales, each.row_scales, each.out
            table += map(library.address, tensors)
            table += (each.a_global_scale, shape, each.first_expert, traits)
            if isinstance(each.group_sizes, list):
                host_sizes += each.group_sizes
            else:
                device_sizes = each.group_sizes.data_ptr()
        fill = partial(self._fill, [*table, *host_sizes], device_sizes, lap)
        library.call(self._device, lambda *where: self.function(fill(*where)), self.scratch_bytes)

    def launch_at(
        self, weights: int, a: int, a_scales: int, scale: float, sizes: int | list[int], out: int
    ) -> None:
        """The same from addresses, at half the cost, for one problem with no row scales."""
        at, listed = (0, sizes) if isinstance(sizes, list) else (sizes, ())

        def run(index: int, stream: int, scratch: int) -> bytes | None:
            operands = self._pack_operands(
                weights, a, a_scales, out, at, scratch, stream, scale, index, *listed
            )
            return self._launch_with(operands)

        library.call(self._device, run, self.scratch_bytes)

    def call_at(
        self, addresses: Sequence[int], a_global_scale: float, index: int, stream: int
    ) -> Block:
        """For native code to launch: a lone problem, with its sizes on the device.

        The addresses are of the weights, a, a_scales, row_scales, out, the sizes and scratch.
        """
        (*operands, sizes, scratch), (shape, traits) = addresses, self._constants[0]
        table = (*operands, a_global_scale, shape, 0, traits)
        return self._fill(table, sizes, None, index, stream, scratch)

    def _fill(
        self,
        table: Sequence[object],
        device_sizes: int,
        lap: Lap | None,
        index: int,
        stream: int,
        scratch: int,
    ) -> Block:
        here = ctypes.addressof(block := self._block())
        problems, host_sizes = here + _CALL_BYTES, 0 if device_sizes else here + self._sizes_offset
        start, end = handles_of(lap) if lap else (0, 0)
        self._pack(
            block, 0,
            problems, host_sizes, device_sizes, scratch, stream, start, end,
            self._counts, index,
            *table,
        )  # fmt: skip
        return block


@lru_cache(maxsize=256)
def _layout(problems: int, sizes: int) -> tuple[Callable[..., None], type[Block], int]:
    """What packs a block, its type, and where in it the sizes start."""
    whole = Struct(f"{abi.CALL.format}{abi.PROBLEM.format * problems}{sizes}i0P")
    block = ctypes.c_int64 * (whole.size // 8)
    return whole.pack_into, block, _CALL_BYTES + problems * abi.PROBLEM.size


def _constants_of(outline: Outline) -> tuple[bytes, bytes]:
    spec, out_type = outline.weights.spec, abi.DTYPES.index(outline.out_dtype)
    flags = outline.a_scales_blocked, outline.is_plain, outline.skips_uncovered
    shape = abi.PROBLEM_SHAPE.pack(outline.rows, spec.n, spec.k)
    gating = (True, *outline.swiglu) if outline.swiglu else (False, 0, 0, 0)
    traits = outline.groups, out_type, *flags, *gating, codes_offset(spec)
    return shape, abi.PROBLEM_TRAITS.pack(*traits)
