"""Faults in a real server's device, which a test turns on and off through a file.

On a GPU the faults are real: a failed assertion in a kernel, and a kernel that takes seconds.
"""

import contextlib
import time
from pathlib import Path

import torch

from tests.support.injection import run_in_children

GREEDY_ROWS = 13  # A batch with a call of this many rows asks for more memory than there is.
_BEYOND_ANY_ADDRESS = 2**58  # A host that overcommits would grant mere terabytes.
_LONG_KERNEL_CYCLES = 8 * 10**9  # about 4 s


class FaultInjector:
    """Injects faults into the servers that start after it is made."""

    def __init__(self, monkeypatch, folder):
        self._orders = folder / "orders"
        self._orders.mkdir()
        code = f"from tests.support.fault_injector import install; install({str(self._orders)!r})"
        run_in_children(monkeypatch, folder, code)

    def order(self, fault):
        """The next launch will "crash", or "hang", as it says."""
        (self._orders / fault).touch()

    @contextlib.contextmanager
    def holding(self, what="batches"):
        """Keeps batches on the CPU waiting, or the "store" from loading, or the "loop" still."""
        self.order(what)
        try:
            yield
        finally:
            (self._orders / what).unlink()


def install(folder):
    from fp4serve_server.engine.device import Device
    from fp4serve_server.engine.gemm import GemmRunner
    from fp4serve_server.engine.moe import MoeRunner
    from fp4serve_server.frontend.grpc.control import ControlCalls
    from fp4serve_server.models.store.folder import Store

    orders = Path(folder)
    real_check = Device.check
    crashed = []

    def wait_while(name):
        while (orders / name).exists():
            time.sleep(0.01)

    def inject(batch, device):
        wait_while("batches")
        if any(chunk.rows == GREEDY_ROWS for _, chunk in batch):
            torch.empty(_BEYOND_ANY_ADDRESS, dtype=torch.uint8, device=device)
        if (orders / "crash").exists() and device == "cuda":
            torch._assert_async(torch.zeros((), device=device))
        elif (orders / "crash").exists():
            crashed.append(RuntimeError("CUDA error: device-side assert triggered"))
            raise crashed[0]
        elif (orders / "hang").exists() and device == "cuda":
            torch.cuda._sleep(_LONG_KERNEL_CYCLES)
        else:
            wait_while("hang")

    def faulty(real_launch):
        def launch(self, batch, buffer):
            inject(batch, "cuda" if buffer.timer else "cpu")
            return real_launch(self, batch, buffer)

        return launch

    def check(self):
        if crashed:
            raise crashed[0]
        real_check(self)

    def held(real, name):
        return lambda *arguments: wait_while(name) or real(*arguments)

    GemmRunner.launch = faulty(GemmRunner.launch)
    MoeRunner.launch = faulty(MoeRunner.launch)
    Device.check = check
    Store.read = held(Store.read, "store")
    ControlCalls.list_weights = held(ControlCalls.list_weights, "loop")
