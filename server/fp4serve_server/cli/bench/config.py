"""What a run measures: a list of steps on this machine, or load on a server."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Annotated, ClassVar, Literal, NamedTuple

from fp4serve_server.cli.bench.shapes import LAYER_SHAPES, gemm_shape, shapes_of
from fp4serve_server.cli.options import flag

# Layers come last, because torch.compile leaves threads running that would disturb host times.
PARTS = ("kernels", "models", "host", "layers")

_Transport = Literal["auto", "shared", "stream", "unary"]  # The client's own type imports torch.


@dataclass(frozen=True)
class LoadConfig:
    title: ClassVar = "With an address"

    clients: Annotated[int, flag("Run this many clients.", min=1, max=256)] = 1
    seconds: Annotated[float, flag("Run each shape this long.", min=0, max=86400)] = 5
    rate: Annotated[
        float | None, flag("Pace each client at this many calls a second.", min=0.01, max=1e6)
    ] = None
    transport: Annotated[_Transport, flag("Use this transport.")] = "auto"
    weights: Annotated[str | None, flag("Call these resident weights, and upload nothing.")] = None
    rows: Annotated[
        int, flag("Send this many rows or tokens to --weights.", min=1, max=1 << 20)
    ] = 16
    top_k: Annotated[int, flag("Route each token to this many experts.", min=1)] = 8


class Step(NamedTuple):
    part: str
    dtype: str
    shape: str

    @property
    def weights(self) -> tuple[tuple[int, int, int], ...]:
        if self.shape in LAYER_SHAPES:
            return LAYER_SHAPES[self.shape].projections
        return (gemm_shape(self.shape).weights,)

    def describe(self, failures: Mapping[str, str]) -> list[str]:
        where = ", ".join(filter(None, self))
        return [f"{where}: {name} failed: {reason}" for name, reason in failures.items()]


def plan(
    parts: Collection[str], dtypes: Sequence[str], shapes: Collection[str] | None = None
) -> list[Step]:
    """List the steps, in an order that puts those that can share weights together."""
    groups: dict[object, list[Step]] = {}
    for part, dtype in product(PARTS, dtypes):
        for shape in shapes_of(part):
            if part in parts and (shapes is None or shape in shapes):
                step = Step(part, dtype, shape)
                groups.setdefault((part, dtype, step.weights), []).append(step)
    return [step for steps in groups.values() for step in steps]
