"""The resident weights, by name."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from grpc import StatusCode

from fp4serve_kernels import PreparedWeights
from fp4serve_kernels.resident import WeightSet, make_ready
from fp4serve_proto import codec
from fp4serve_server.errors import RequestError
from fp4serve_server.limits import MAX_NAME_LENGTH


@dataclass(frozen=True)
class Resident:
    """Never changed, so a call that holds one is safe from replacement and deletion."""

    weights: PreparedWeights
    version: str


def load(source: WeightSet, device: torch.device, kernel: str | None) -> Resident:
    """Blocks until the weights are ready for any stream."""
    return Resident(make_ready(source, device, kernel), _version(source))


def check_name(name: str) -> None:
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValueError(f"a name needs 1 to {MAX_NAME_LENGTH} characters, not {len(name)}")
    if not name.isprintable():
        raise ValueError(f"{name!r} has characters that cannot be printed")


class Registry:
    """Belongs to the event loop's thread."""

    def __init__(self, on_change: Callable[[list[PreparedWeights]], None]) -> None:
        self._residents: dict[str, Resident] = {}
        self._on_change = on_change

    def get(self, name: str) -> Resident:
        if name not in self._residents:
            check_name(name)
            raise RequestError(f"no weights are named {name!r}", StatusCode.NOT_FOUND)
        return self._residents[name]

    def items(self) -> list[tuple[str, Resident]]:
        return sorted(self._residents.items())

    def put(self, name: str, resident: Resident) -> None:
        self._residents[name] = resident
        self._changed()

    def delete(self, name: str) -> None:
        self.get(name)
        del self._residents[name]
        self._changed()

    def _changed(self) -> None:
        self._on_change([resident.weights for resident in self._residents.values()])


def _version(source: WeightSet) -> str:
    digest = hashlib.sha256(repr((*source.shape, source.split)).encode())
    for part in (source.codes, source.scales, source.global_scales, source.bias):
        if part is not None:
            digest.update(codec.flat_bytes(part).numpy().data)
    return digest.hexdigest()[:32]
