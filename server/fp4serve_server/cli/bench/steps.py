"""A run as a list of steps, each of them one shape of one part in one dtype."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from fp4serve_server.cli.bench.shapes import LAYER_SHAPES, gemm_shape, shapes_of

PARTS = ("kernels", "models", "host", "layers")  # layers last: torch's compiler leaves threads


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
        return [f"{where}: {who} failed: {why}" for who, why in failures.items()]


def plan(
    parts: Collection[str], dtypes: Sequence[str], shapes: Collection[str] | None = None
) -> list[Step]:
    """Shapes that can share weights follow each other."""
    alike: dict[object, list[Step]] = {}
    for part in (part for part in PARTS if part in parts):
        for dtype in dtypes:
            for shape in shapes_of(part):
                if shapes is None or shape in shapes:
                    step = Step(part, dtype, shape)
                    alike.setdefault((part, dtype, step.weights), []).append(step)
    return [step for steps in alike.values() for step in steps]
