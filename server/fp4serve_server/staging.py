"""Moving one job's tensors to the device and back, and timing what happens between."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fp4serve_kernels.formats import round_up
from fp4serve_kernels.stopwatch import Stopwatch
from fp4serve_proto import codec
from fp4serve_server.limits import MAX_PROBLEMS

_ALIGNMENT = 256
_TENSORS_PER_PROBLEM = 4  # codes and scales, of activations and of inline weights

_Run = Callable[[Stopwatch | None], list[str]]  # returns the kernels that it launched


class Staging:
    """For the CPU, where nothing has to move. A job calls the methods in this order."""

    def begin(self) -> None:
        self._began = time.perf_counter()

    def send(self, tensor: Tensor) -> Tensor:
        return tensor

    def launch(self, run: _Run) -> list[str]:
        self._launched = time.perf_counter()
        kernels = run(None)
        self._finished = time.perf_counter()
        return kernels

    def fetch(self, tensors: Sequence[Tensor]) -> list[bytes]:
        return [codec.to_bytes(tensor) for tensor in tensors]

    def seconds(self) -> tuple[float, float]:
        """Until the first kernel started, and in kernels."""
        return self._launched - self._began, self._finished - self._launched


class GpuStaging(Staging):
    """Copies through one pinned buffer. Create it, and use it, on a thread of its own.

    Results overwrite inputs, which is safe because one stream orders all the copies.
    """

    def __init__(self, device: torch.device, max_bytes: int) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        torch.cuda.set_stream(self._stream)  # uploads are on the default stream, out of the way
        padding = MAX_PROBLEMS * _TENSORS_PER_PROBLEM * _ALIGNMENT
        self._pinned = torch.empty(max_bytes + padding, dtype=torch.uint8, pin_memory=True)
        self._stopwatch = Stopwatch()

    def begin(self) -> None:
        self._stream.synchronize()  # a job that failed may have left copies running
        self._used = 0
        self._stopwatch.start()

    def send(self, tensor: Tensor) -> Tensor:
        return self._reserve(tensor).copy_(tensor).to(self._device, non_blocking=True)

    def launch(self, run: _Run) -> list[str]:
        return run(self._stopwatch)

    def fetch(self, tensors: Sequence[Tensor]) -> list[bytes]:
        self._used = 0
        pinned = [self._reserve(tensor).copy_(tensor, non_blocking=True) for tensor in tensors]
        self._stream.synchronize()
        return super().fetch(pinned)

    def seconds(self) -> tuple[float, float]:
        return self._stopwatch.seconds_before_launch(), self._stopwatch.seconds_in_launches()

    def _reserve(self, like: Tensor) -> Tensor:
        start = self._used
        self._used = round_up(start + like.nbytes, _ALIGNMENT)
        return self._pinned[start : start + like.nbytes].view(like.dtype).view(like.shape)
