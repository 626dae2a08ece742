"""Plans a GEMM launch, and packs an Fp4Call for each use."""

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from struct import Struct

from fp4serve_kernels._native import abi, library
from fp4serve_kernels._native.build_config import Library
from fp4serve_kernels._operands.problem import GemmDesc, Problem
from fp4serve_kernels._operands.weights import codes_offset

Block = ctypes.Array[ctypes.c_int64]  # It holds an Fp4Call, its problems, and any group sizes.

_CALL_BYTES = abi.CALL.size
_NON_NULL = 1 << 12  # This address is only ever compared with null.


class NativeGemm:
    """Launches any problems that match `descs`. It is immutable, so threads may share it."""

    def __init__(self, lib: Library, kernel: int, max_ctas: int, descs: Sequence[GemmDesc]) -> None:
        loaded = library.load(lib)
        self._device = descs[0].weights.device
        self.function = loaded.fp4_gemm
        self._counts = abi.CALL_COUNTS.pack(len(descs), kernel, max_ctas)
        self._constants = [_constants_of(desc) for desc in descs]
        sizes = sum(each.groups for each in descs if each.empty_groups is not None)
        self._pack, self._block, self._sizes_offset = _layout(len(descs), sizes)

        table: list[object] = []
        for each, (shape, traits) in zip(descs, self._constants, strict=True):
            scales = _NON_NULL * each.packed, _NON_NULL * each.has_row_scales
            table += (0, 0, *scales, 0, 1.0, shape, 0, traits)
        device_sizes = 0 if sizes else _NON_NULL
        self._template = self._fill([*table, *[0] * sizes], device_sizes, None, 0, 0, 0)
        self.scratch_bytes: int = loaded.fp4_scratch_bytes(self._template)
        self._pack_operands = Struct(f"{abi.OPERANDS.format}{sizes}i").pack
        self._launch_with: Callable[[bytes], bytes | None] = partial(
            loaded.fp4_gemm_with, ctypes.addressof(self._template)
        )

    def __call__(self, problems: Sequence[Problem], events: library.EventPair | None) -> None:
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
        fill = partial(self._fill, [*table, *host_sizes], device_sizes, events)
        library.call(self._device, lambda *where: self.function(fill(*where)), self.scratch_bytes)

    def launch_at(
        self, weights: int, a: int, a_scales: int, scale: float, sizes: int | list[int], out: int
    ) -> None:
        """Launch one problem without row scales from raw addresses, at half the host cost."""
        sizes_ptr, listed = (0, sizes) if isinstance(sizes, list) else (sizes, ())

        def run(index: int, stream: int, scratch: int) -> bytes | None:
            operands = self._pack_operands(
                weights, a, a_scales, out, sizes_ptr, scratch, stream, scale, index, *listed
            )
            return self._launch_with(operands)

        library.call(self._device, run, self.scratch_bytes)

    def call_at(
        self, addresses: Sequence[int], a_global_scale: float, index: int, stream: int
    ) -> Block:
        """Pack one problem, whose sizes are on the device, for native code to launch.

        The addresses are of the weights, a, a_scales, row_scales, out, the sizes and scratch.
        """
        *operands, sizes, scratch = addresses
        shape, traits = self._constants[0]
        table = (*operands, a_global_scale, shape, 0, traits)
        return self._fill(table, sizes, None, index, stream, scratch)

    def _fill(
        self,
        table: Sequence[object],
        device_sizes: int,
        events: library.EventPair | None,
        index: int,
        stream: int,
        scratch: int,
    ) -> Block:
        block = self._block()
        here = ctypes.addressof(block)
        host_sizes = 0 if device_sizes else here + self._sizes_offset
        start, end = library.handles_of(events) if events else (0, 0)
        self._pack(
            block, 0,
            here + _CALL_BYTES, host_sizes, device_sizes, scratch, stream, start, end,
            self._counts, index,
            *table,
        )  # fmt: skip
        return block


@lru_cache(maxsize=256)  # A multi-problem launch has no cached plan, so it asks every time.
def _layout(problems: int, sizes: int) -> tuple[Callable[..., None], type[Block], int]:
    """Return a block's pack function, its ctypes type, and the offset of its sizes."""
    whole = Struct(f"{abi.CALL.format}{abi.PROBLEM.format * problems}{sizes}i0P")
    block = ctypes.c_int64 * (whole.size // 8)
    return whole.pack_into, block, _CALL_BYTES + problems * abi.PROBLEM.size


def _constants_of(desc: GemmDesc) -> tuple[bytes, bytes]:
    spec = desc.weights.spec
    flags = desc.a_scales_blocked, desc.is_plain, desc.skips_uncovered
    shape = abi.PROBLEM_SHAPE.pack(desc.rows, spec.n, spec.k)
    swiglu = (True, *desc.swiglu) if desc.swiglu else (False, 0, 0, 0)
    traits = desc.groups, abi.DTYPES.index(desc.out_dtype), *flags, *swiglu, codes_offset(spec)
    return shape, abi.PROBLEM_TRAITS.pack(*traits)
