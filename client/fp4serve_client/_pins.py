"""The versions that calls require: those that the caller gives, or that the client has seen."""

import copy
from collections.abc import Mapping, Sequence

from fp4serve_client._messages import Error, Request
from fp4serve_client._messages.errors import invalid, with_message
from fp4serve_kernels.runtime import describe
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire.versions import describe_weights


class Pins:
    """All of a model's layers are pinned at once, or one forward pass could mix two models."""

    def __init__(self) -> None:
        self.layers: dict[str, pb.WeightsInfo] = {}  # Calls require these versions.
        self.known: set[str] = set()  # A call to any other name lists the weights first.
        self._altered: set[str] = set()  # A restart has given these uploads other activations.

    def model_layers(self) -> list[str]:
        return [name for name, pinned in self.layers.copy().items() if pinned.read_only]

    def learn(self, listing: Sequence[pb.WeightsInfo]) -> None:
        for weights in listing:
            self.note(weights)
        self.known = {*self.model_layers(), *(weights.name for weights in listing)}

    def note(self, held: pb.WeightsInfo) -> None:
        """An upload's pin follows its replacements, and nothing else moves a pin."""
        pinned = self.layers.get(held.name)
        if pinned and held.restored and held.layer.activations != pinned.layer.activations:
            self._altered.add(held.name)
        elif held.HasField("layer") and not (pinned and pinned.read_only):
            self.layers[held.name] = copy.deepcopy(held)
            self._altered.discard(held.name)

    def forget_upload(self, name: str) -> None:
        if (pinned := self.layers.get(name)) and not pinned.read_only:
            self.layers.pop(name, None)
            self.known.discard(name)

    def for_call(self, name: str, version: str | None) -> pb.WeightsInfo | None:
        """Return a layer's pin, unless the caller's own version takes its place."""
        pinned = self.layers.get(name)
        if version is None or (pinned and pinned.read_only and pinned.version == version):
            return pinned
        return None

    def check_replaced(self, pinned: pb.WeightsInfo, mismatch: Error) -> None:
        """Unless a new upload explains it, raise a fuller error: only we know what was pinned."""
        if pinned.read_only or pinned.name in self._altered:
            advice = f"this client saw {describe_weights(pinned)}: restore it, or make a new client"
            raise with_message(mismatch, f"{mismatch.message}; {advice}") from None


def as_version(version: object, name: str = "version") -> str:
    """An empty one is refused, since it would require nothing."""
    if not (isinstance(version, str) and version.isalnum()):
        given = repr(version) if isinstance(version, str) else describe(version)
        raise invalid(f"{name} must be the version in a WeightsInfo, not {given}")
    return version


def versions_by_result(request: Request, by_name: object) -> tuple[str, ...]:
    if not isinstance(by_name, Mapping):
        raise invalid(f"versions must map names to versions, and is {describe(by_name)}")
    names = [output.columns for output in request.spec.outputs]
    for name, version in by_name.items():
        as_version(version, f"versions[{name!r}]")
        if not (isinstance(name, str) and name in names):
            raise invalid(f"versions has {name!r}, which no pair uses")
    return tuple(by_name.get(name, "") for name in names)
