"""The versions that calls require: those that the caller gives, and those of a server's model."""

import copy
from collections.abc import Mapping, Sequence

from fp4serve_client._messages import Error, Request
from fp4serve_client._messages.errors import invalid, precondition, with_message
from fp4serve_kernels.runtime import describe
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire.versions import describe_mismatch, describe_weights


class Pins:
    """All of a model's layers are pinned at once, or one forward pass could mix two models."""

    def __init__(self) -> None:
        self.layers: dict[str, pb.WeightsInfo] = {}  # These came from --model, and never change.
        self.listed: dict[str, pb.WeightsInfo] = {}  # It has those, and the uploads as last seen.
        self._uploads: dict[str, pb.WeightsInfo] = {}  # These are as calls expect them.

    def learn(self, listing: Sequence[pb.WeightsInfo]) -> None:
        for weights in listing:
            if weights.read_only:
                self.layers.setdefault(weights.name, copy.deepcopy(weights))
        self.listed = {weights.name: weights for weights in listing} | self.layers

    def has_changed(self, name: str, version: str) -> bool:
        """Say whether a call to an upload has used another version than was expected."""
        if name not in self._uploads and (held := self.listed.get(name)):
            self._uploads[name] = copy.deepcopy(held)
        return name not in self._uploads or self._uploads[name].version != version

    def follow_upload(self, name: str) -> None:
        """Accept a layer that has been replaced, but not one that a restart has changed."""
        if not (held := self.listed.get(name)):
            return
        before = self._uploads.get(name, held)
        if held.restored and held.layer.activations != before.layer.activations:
            raise precondition(
                f"version: {describe_mismatch(before.version, held)}; this client saw it with "
                f"{before.layer.activations} ones: restore the server's --activations, upload the "
                "layer again, or make a new client"
            )
        self._uploads[name] = copy.deepcopy(held)

    def explain(self, name: str, error: Error) -> None:
        """Raise a fuller error for a pinned version, since only we know which model it was from."""
        pinned = self.layers.get(name)
        if pinned and f"requires version {pinned.version}" in error.message:
            advice = f"this client saw {describe_weights(pinned)}: restore it, or make a new client"
            raise with_message(error, f"{error.message}; {advice}") from None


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
