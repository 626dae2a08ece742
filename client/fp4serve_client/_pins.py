"""The versions that calls require: those that the caller gives, and those of a server's model."""

from collections.abc import Mapping, Sequence

from fp4serve_client._messages import Request
from fp4serve_client._messages.errors import invalid
from fp4serve_kernels.runtime import describe
from fp4serve_proto.v1 import fp4serve_pb2 as pb


class Pins:
    """All of a model's layers are pinned at once, or one forward pass could mix two models."""

    def __init__(self) -> None:
        self.versions: dict[str, str] = {}  # It has the names from --model, and only ever grows.
        self.listed: frozenset[str] = frozenset()  # Any other name here is an upload's.

    def learn(self, listing: Sequence[pb.WeightsInfo]) -> None:
        for weights in listing:
            if weights.read_only:
                self.versions.setdefault(weights.name, weights.version)
        self.listed = frozenset(weights.name for weights in listing)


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
