"""What to take from a checkpoint. The command line makes these before it imports torch."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from fp4serve_server.models.checkpoints.errors import CheckpointError

_Items = TypeVar("_Items", range, Sequence[str])


class Partition(NamedTuple):
    shard: int = 0
    shards: int = 1

    def of(self, items: _Items, what: str) -> _Items:
        """The shards' runs follow one another, and differ in length by at most one."""
        if (count := len(items)) < self.shards:
            raise CheckpointError(f"--shards is {self.shards}, but there are only {count} {what}")
        return items[self.shard * count // self.shards : (self.shard + 1) * count // self.shards]


class LoadOptions(NamedTuple):
    """The flags that say what to take from a checkpoint."""

    layers: Sequence[range] | None = None
    experts: range | None = None
    quantize: bool = False
    activations: str = "auto"
    layer_partition: Partition = Partition()
    expert_partition: Partition = Partition()

    @property
    def is_partial(self) -> bool:
        shards = self.layer_partition.shards * self.expert_partition.shards
        return bool(self.layers or self.experts or shards > 1)
