"""What every integration calls, whether the experts are on servers or in its own process."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from fp4serve_client._bound.layer import PendingResult
from fp4serve_client.integrations._checks import Module
from fp4serve_kernels.runtime import PADDING
from fp4serve_proto.checkpoints.hashing import layer_of
from fp4serve_proto.checkpoints.identity import Identity

_QUANTISED_KEY = re.compile(r"scale|packed|qweight")


class Share(NamedTuple):
    """Places a rank among those that have the same tokens, and whose results the engine adds up."""

    rank: int = 0
    ranks: int = 1


WHOLE = Share()


class Experts(ABC):
    """This rank's part of one layer. A CUDA graph or torch.compile can hold its calls."""

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def place(self, device: torch.device) -> None:
        """Get ready for tokens on this device. It blocks, and must come before the first call."""

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, is_padding: Tensor | None = None
    ) -> Tensor:
        return self.send(x, ids, weights, is_padding).wait()

    def send(
        self, x: Tensor, ids: Tensor, weights: Tensor, is_padding: Tensor | None = None
    ) -> PendingResult:
        """Start a call. Float32 is computed as bfloat16, and the result has the dtype of `x`.

        The rows that `is_padding` [T] marks may hold anything. Their ids are overwritten.
        """
        if is_padding is not None:
            ids.masked_fill_(is_padding[:, None], PADDING)
        if x.dtype != torch.float32:
            return self._send(x, ids, weights)
        pending = self._send(x.bfloat16(), ids, weights)
        return PendingResult(lambda: pending.wait().float())

    @abstractmethod
    def _send(self, x: Tensor, ids: Tensor, weights: Tensor) -> PendingResult: ...


class ExpertModel(ABC):
    """Matches an engine's modules to a checkpoint's layers. Its `str` says where those run."""

    is_local: bool
    has_failed = False  # Once `check` has raised, every call gives NaN until `recover`.

    def __init__(self, checkpoint: Identity) -> None:
        self._checkpoint = checkpoint
        self._available: Collection[str] = ()  # These layers can be bound.
        self._modules: dict[str, str] = {}  # It maps each claimed layer to its module.
        self._quantised: dict[str, bool] = {}  # It has every layer on disk.
        for key in checkpoint.weight_map:
            if name := layer_of(key):
                seen = self._quantised.get(name, False)
                self._quantised[name] = seen or bool(_QUANTISED_KEY.search(key, len(name)))
        if not self._quantised:
            raise ValueError("the checkpoint has no routed experts, so fp4serve has nothing to run")

    def find(self, module: str) -> str | None:
        """Return the layer of a module's experts, or None for ones that the engine keeps."""
        name = self._name_on_disk(module)
        if name not in self._available:
            self._check_may_stay(name)
            return None
        if (other := self._modules.setdefault(name, module)) != module:
            raise ValueError(f"{other} and {module} both match {name}: this model is unsupported")
        return name

    @abstractmethod
    def bind(self, module: Module, name: str, share: Share = WHOLE) -> Experts:
        """Check that the layer computes what the module would have."""

    def replaces(self, key: str) -> bool:
        """Say whether a tensor of the checkpoint belongs to a layer that `find` has returned."""
        return layer_of(key) in self._modules

    def check_bound(self) -> None:
        if not self._modules:
            raise ValueError(
                f"no module of the model can call the layers {self}: this model is unsupported"
            )

    @abstractmethod
    def check(self) -> None:
        """Raise if a call has failed. It waits for none, so read a step's results first."""

    @abstractmethod
    def recover(self) -> None:
        """Make calls work again after a failure. Graphs that hold them must be captured anew."""

    @abstractmethod
    def _check_may_stay(self, name: str) -> None:
        """Raise unless the engine may run this layer itself."""

    def _name_on_disk(self, module: str) -> str:
        """Frameworks rename the parts of a path, but keep its numbers."""
        if module in self._quantised:
            return module
        names = [name for name in self._quantised if _position(name) == _position(module)]
        if len(names) != 1:
            raise ValueError(
                f"the experts of {module} match {' and '.join(names) or 'nothing'} in the "
                "checkpoint, which must have exactly one layer with those numbers"
            )
        return names[0]


def _position(path: str) -> list[str]:
    """Draft layers, under "mtp", are numbered from 0 again."""
    return [part for part in path.split(".") if part.isdigit() or part == "mtp"]
