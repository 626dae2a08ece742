"""Options for loading a checkpoint. The command line uses them before it imports torch."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from fp4serve_proto.checkpoints.reader.errors import CheckpointError

_Items = TypeVar("_Items", range, Sequence[str])


class Partition(NamedTuple):
    shard: int = 0
    shards: int = 1

    def of(self, items: _Items, what: str) -> _Items:
        """Return this shard's contiguous run. The runs differ in length by at most one."""
        count = len(items)
        if count < self.shards:
            raise CheckpointError(f"--shards is {self.shards}, but there are only {count} {what}")
        return items[self.shard * count // self.shards : (self.shard + 1) * count // self.shards]


class StatedActivation(NamedTuple):
    """The user's word for what the experts compute."""

    activation: str
    limit: float | None = None
    alpha: float | None = None


class LoadOptions(NamedTuple):
    layers: Sequence[range] | None = None
    experts: range | None = None
    quantize: bool = False
    activations: str = "auto"
    layer_partition: Partition = Partition()
    expert_partition: Partition = Partition()
    revision: str | None = None
    expert_activation: StatedActivation | None = None
    has_fp4_tensor_cores: bool = True  # `inspect` makes the checks that any device would need.

    @property
    def is_partial(self) -> bool:
        shards = self.layer_partition.shards * self.expert_partition.shards
        return bool(self.layers or self.experts or shards > 1)
