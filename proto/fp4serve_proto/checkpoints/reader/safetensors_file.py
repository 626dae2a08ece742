"""Reads the header and the tensors of one safetensors file.

Tensors are read, not mapped. Mapped pages count as the process's memory, and a mapped file that
is cut short kills it.
"""

from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fp4serve_proto.checkpoints.header import read_entries
from fp4serve_proto.checkpoints.reader.errors import CheckpointError, as_checkpoint_error

DTYPES = {
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
}
FLOATS = ("BF16", "F16", "F32")


class StoredTensor(NamedTuple):
    name: str
    dtype: str  # "BF16", for example
    shape: tuple[int, ...]
    offset: int
    nbytes: int
    path: Path

    def select(self, index: int) -> Self:
        name = f"{self.name}[{index}]"
        nbytes = self.nbytes // self.shape[0]
        offset = self.offset + index * nbytes
        return self._replace(name=name, shape=self.shape[1:], offset=offset, nbytes=nbytes)

    def read(self) -> Tensor:
        raw = torch.empty(self.nbytes, dtype=torch.uint8)
        with as_checkpoint_error(f"cannot read {self.name}: "), self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(raw.numpy().data) != len(raw):
                raise CheckpointError(f"{self.path} was cut off while {self.name} was being read")
        return raw.view(DTYPES[self.dtype]).view(self.shape)


def read_header(path: Path) -> dict[str, StoredTensor]:
    with as_checkpoint_error():
        return {entry.name: StoredTensor(*entry, path) for entry in read_entries(path)}
