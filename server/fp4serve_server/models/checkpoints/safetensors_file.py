"""Reads the header and the tensors of one safetensors file.

Tensors are read, not mapped. Mapped pages count as the process's memory, and a mapped file that
is cut short kills it.
"""

import json
from pathlib import Path
from typing import NamedTuple, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fp4serve_server.models.checkpoints.errors import CheckpointError, as_checkpoint_error

DTYPES = {
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
}
FLOATS = ("BF16", "F16", "F32")

_LENGTH_BYTES = 8  # A file starts with its header's length.
_MAX_HEADER_BYTES = 100_000_000  # This is the format's own limit.
_LFS_POINTER = b"version "
_MALFORMED = (AttributeError, LookupError, RecursionError, TypeError, ValueError)


class StoredTensor(NamedTuple):
    name: str
    dtype: str  # "BF16", for example
    shape: tuple[int, ...]
    path: Path
    offset: int
    nbytes: int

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
        if not path.is_file():
            raise CheckpointError(f"{path} is missing: download or copy it again")
        size = path.stat().st_size
        with path.open("rb") as file:
            first = file.read(_LENGTH_BYTES)
            if first == _LFS_POINTER:
                raise CheckpointError(f"{path} is only a Git LFS pointer: run `git lfs pull`")
            length = int.from_bytes(first, "little")
            if length > _MAX_HEADER_BYTES:
                raise CheckpointError(f"{path} is not a safetensors file")
            start = _LENGTH_BYTES + length
            _check_size(path, size, start)
            text = file.read(length)
    try:
        entries = json.loads(text)
        entries.pop("__metadata__", None)
        end = max((entry["data_offsets"][1] for entry in entries.values()), default=0)
        _check_size(path, size, start + end)
        with safe_open(path, "numpy"):  # This checks the tensors' sizes, and that none overlap.
            pass
    except (*_MALFORMED, OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} has a damaged header: {error}") from None
    tensors = {}
    for name, entry in entries.items():
        dtype, shape = entry["dtype"], tuple(entry["shape"])
        if not isinstance(dtype, str):  # safetensors also accepts {"U8": null}.
            raise CheckpointError(f"{path} has a damaged header: the dtype of {name} is not text")
        begin, stop = entry["data_offsets"]
        tensors[name] = StoredTensor(name, dtype, shape, path, start + begin, stop - begin)
    return tensors


def _check_size(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise CheckpointError(
            f"{path} is cut off: it has {size:,} bytes, and needs at least {needed:,}. "
            "Download or copy it again"
        )
