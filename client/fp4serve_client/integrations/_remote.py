"""Finds the server's layer for a module of a model, and calls it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fp4serve_client._client import Client
from fp4serve_client._cluster.addresses import Addresses, parse
from fp4serve_client._transport.channel import Credentials
from fp4serve_client.integrations._checks import Module, check_layer
from fp4serve_kernels.runtime import disable_dynamo
from fp4serve_proto.checkpoints.hashing import layer_of
from fp4serve_proto.checkpoints.identity import Identity

_QUANTISED_KEY = re.compile(r"scale|packed|qweight")
_PADDING_BYTES = 64  # A payload needs less than this between its tensors.


@dataclass(frozen=True)
class RemoteLayer:
    client: Client
    name: str
    version: str
    max_call_bytes: int

    @disable_dynamo
    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Call `Client.moe` for any number of tokens. Float32 is sent as bfloat16."""
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"{self.name} runs on a server, so no CUDA graph can capture it")
        sent = x.bfloat16() if x.dtype == torch.float32 else x
        row_bytes = x.shape[1] * torch.float32.itemsize  # Shards answer in float32.
        token_bytes = row_bytes + ids.shape[1] * (ids.itemsize + weights.itemsize)
        tokens = max(1, (self.max_call_bytes - _PADDING_BYTES) // token_bytes)
        slices = zip(sent.split(tokens), ids.split(tokens), weights.split(tokens), strict=True)
        outs = [
            self.client.moe(self.name, *each, version=self.version, out_dtype=x.dtype)
            for each in slices
        ]
        if len(outs) == 1:
            return outs[0]
        with torch.autocast("cpu", enabled=False):  # Under it, cat refuses the other 16-bit dtype.
            return torch.cat(outs)


class RemoteModel:
    """Matches a checkpoint, whose tensors are named `keys`, to the layers on its servers."""

    def __init__(
        self,
        address: Addresses,
        keys: Iterable[str],
        checkpoint: Identity,
        credentials: Credentials | None = None,
    ) -> None:
        self._address = ", ".join(parse(address))
        self._checkpoint = checkpoint
        self._client = Client(address, credentials=credentials)
        self._served = {each.name: each for each in self._client.list_weights()}
        limits = self._client.info().limits  # A payload and its results are in flight together.
        self._max_call_bytes = min(limits.max_call_bytes, limits.max_inflight_bytes // 4)
        self._modules: dict[str, str] = {}  # It maps each bound layer to its module.
        self._quantised: dict[str, bool] = {}  # It has every layer on disk.
        for key in keys:
            if name := layer_of(key):
                seen = self._quantised.get(name, False)
                self._quantised[name] = seen or bool(_QUANTISED_KEY.search(key, len(name)))
        if not self._quantised:
            raise ValueError("the checkpoint has no routed experts, so it needs no server")
        if not self._served.keys() & self._quantised.keys():
            raise ValueError(
                f"the server at {self._address} holds no layer of this checkpoint, such as "
                f"{min(self._quantised)}: start it with --model and the same checkpoint, and with "
                "--quantize if the experts are 16-bit"
            )

    def find(self, module: str) -> str | None:
        """Return the served name of a module's experts, or None for 16-bit ones that stay local."""
        name = self._name_on_disk(module)
        if name in self._served:
            return name
        if self._quantised[name]:
            raise ValueError(
                f"the server at {self._address} does not hold {name}, which is quantised and "
                "cannot run locally: give the address of every shard, or start it without --layers"
            )
        return None

    def bind(self, module: Module, name: str) -> RemoteLayer:
        """Check that the layer is the module's, and pin the version that was checked."""
        if (other := self._modules.setdefault(name, module.path)) != module.path:
            raise ValueError(
                f"{other} and {module.path} both match {name}: this model is unsupported"
            )
        held = self._served[name]
        check_layer(held, module, self._checkpoint, f"{name} on the server at {self._address}")
        return RemoteLayer(self._client, name, held.version, self._max_call_bytes)

    def replaces(self, key: str) -> bool:
        """Say whether a tensor of the checkpoint belongs to a layer that has been bound."""
        return layer_of(key) in self._modules

    def check_bound(self) -> None:
        if not self._modules:
            raise ValueError(
                f"no module of the model can call the layers on the server at {self._address}: "
                "this model is unsupported"
            )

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
