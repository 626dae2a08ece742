"""Calls into the compiled libraries. All work goes to torch's current stream, and none waits."""

import array
import ctypes
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fp4serve_kernels.errors import DeviceError
from fp4serve_kernels.native import abi
from fp4serve_kernels.native.build import build
from fp4serve_kernels.native.recipes import MAIN, Recipe
from fp4serve_kernels.problem import Problem
from fp4serve_kernels.stopwatch import Lap
from fp4serve_kernels.weights import PreparedWeights


@functools.cache
def load(recipe: Recipe) -> ctypes.CDLL:
    path = build(recipe)
    try:
        return abi.declare(ctypes.CDLL(str(path)))
    except OSError as error:
        raise DeviceError(f"cannot load the kernels ({error}): delete {path} to rebuild") from None


@functools.cache
def open_device(recipe: Recipe, device: torch.device) -> Sequence[tuple[abi.Variant, str]]:
    """Each variant, with the reason if it could not be loaded."""
    library, opened = load(recipe), []
    for number in range(library.fp4_variant_count()):
        variant, failure = abi.Variant(), ""
        try:
            _call(device, lambda index, _: library.fp4_open(number, index, variant))  # noqa: B023
        except DeviceError as error:
            failure = str(error)
        opened.append((variant, failure))
    return opened


def pack(weights: PreparedWeights, first_expert: int, codes: Tensor, scales: Tensor) -> None:
    source = (address(codes), address(scales), first_expert, len(codes))
    _call(weights.device, functools.partial(load(MAIN).fp4_pack, _weights(weights), *source))


def describe(weights: Sequence[PreparedWeights], descriptors: Tensor) -> None:
    table = (abi.Weights * len(weights))(*map(_weights, weights))
    arguments = (table, len(weights), address(descriptors))
    _call(descriptors.device, functools.partial(load(MAIN).fp4_describe, *arguments))


class Gemm:
    """One launch, ready for its library. It keeps alive all that the call points to.

    Its scratch memory may be freed once it is queued: torch reuses that only for later work on the
    same stream.
    """

    def __init__(
        self, recipe: Recipe, variant: int, workers: int, problems: Sequence[Problem]
    ) -> None:
        self.library, self.device = load(recipe), problems[0].out.device
        table = (abi.Problem * len(problems))(*map(_problem, problems))
        self.call = abi.Call(table, num_problems=len(problems), variant=variant, workers=workers)
        self._sizes = array.array("i")
        for problem in problems:
            if isinstance(problem.group_sizes, list):
                self._sizes.fromlist(problem.group_sizes)
                self.call.host_sizes = self._sizes.buffer_info()[0]
            else:
                self.call.device_sizes = address(problem.group_sizes)
        if needed := self.library.fp4_scratch_bytes(self.call):
            self._scratch = _scratch(needed, self.device)
            self.call.scratch = address(self._scratch)

    def launch(self, lap: Lap | None) -> None:
        _time(self.call, lap)
        _call(self.device, lambda *place: self.library.fp4_gemm(self.aimed(*place)))

    def aimed(self, index: int, stream: int) -> abi.Call:
        self.call.device, self.call.stream = index, stream
        return self.call


def moe(arguments: abi.Moe, gate_up: Gemm, down: Gemm, lap: Lap | None) -> None:
    """One native call, although either GEMM may be in another library than the rest."""
    _time(arguments, lap)

    def launch(index: int, stream: int) -> bytes | None:
        for field, gemm in ((arguments.gate_up, gate_up), (arguments.down, down)):
            field.run = ctypes.cast(gemm.library.fp4_gemm, ctypes.c_void_p)
            field.call = ctypes.pointer(gemm.aimed(index, stream))
        message: bytes | None = load(MAIN).fp4_moe(arguments)
        return message

    _call(down.device, launch)


def _time(call: abi.Call | abi.Moe, lap: Lap | None) -> None:
    if lap:
        call.start_event, call.end_event = (event.cuda_event for event in lap)


def _call(device: torch.device, function: Callable[[int, int], bytes | None]) -> None:
    """`function` takes the device's index and a stream, and returns an error message or None."""
    # The public forms of these two, which torch's own compiler also skips, take 8 µs.
    index = device.index
    previous = torch._C._cuda_exchangeDevice(index)
    try:
        message = function(index, torch._C._cuda_getCurrentRawStream(index))
    finally:
        torch._C._cuda_maybeExchangeDevice(previous)
    if message is not None:
        raise DeviceError(message.decode())


def _scratch(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def address(tensor: Tensor | None) -> int | None:
    return tensor.data_ptr() if tensor is not None and tensor.numel() else None


def _weights(weights: PreparedWeights) -> abi.Weights:
    parts, spec = weights.sections, weights.spec
    addresses = map(address, (parts.codes, parts.scales, parts.global_scales, parts.bias))
    return abi.Weights(*addresses, spec.experts, spec.n, spec.k, spec.split, spec.layout)


def _problem(problem: Problem) -> abi.Problem:
    spec = problem.weights.spec
    return abi.Problem(
        problem.weights.storage.data_ptr(),  # the descriptor is the first section
        problem.a.data_ptr(),
        address(problem.a_scales),
        address(problem.row_scales),
        problem.out.data_ptr(),
        problem.a_global_scale,
        problem.rows,
        spec.n,
        spec.k,
        problem.first_expert,
        len(problem.group_sizes),
        abi.DTYPES.index(problem.out.dtype),
        problem.a_scales_blocked,
        problem.is_plain,
        problem.skips_uncovered,
    )
