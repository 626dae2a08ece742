"""Telling checkpoints apart on servers that each read only their own share of one."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from fp4serve_server.models.checkpoints.errors import CheckpointError, as_checkpoint_error
from fp4serve_server.models.checkpoints.files import CONFIG, QUANT_CONFIG, CheckpointFiles
from fp4serve_server.models.checkpoints.layouts import split_name
from fp4serve_server.models.checkpoints.safetensors_file import StoredTensor

_SAMPLE_BYTES = 16 << 10  # of each matrix. Training, or quantising again, changes all of it
_READERS = 16  # since the reads are small, and the volume may be far away


def compute_fingerprints(files: CheckpointFiles) -> dict[str, str]:
    """Of the descriptions, and of the experts in each file that is at hand."""
    file_of = {name: file for name, file in files.shard_of.items() if split_name(name)}
    described = {file: files.json(file) for file in (CONFIG, QUANT_CONFIG)}
    described["the list of tensors"] = file_of
    prints = {key: _digest([_canonical(value)]) for key, value in described.items()}

    tensors: dict[str, list[StoredTensor]] = {}
    _open_common_file(files, file_of)
    at_hand = {file for file in set(file_of.values()) if os.path.lexists(files.folder / file)}
    for name, file in sorted(file_of.items()):
        with contextlib.suppress(CheckpointError):  # if the file were needed, the plan would say
            if file in at_hand and (stored := files.stored(name)):
                tensors.setdefault(file, []).append(stored)
    pool = ThreadPoolExecutor(_READERS)
    try:
        return prints | dict(zip(tensors, pool.map(_sample, tensors.values()), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)


def _open_common_file(files: CheckpointFiles, file_of: dict[str, str]) -> None:
    name, file = min(file_of.items(), key=lambda item: item[1])
    try:
        files.stored(name)
    except CheckpointError as error:
        reason = f"a server of any part of the model needs {file}, to be compared with others"
        raise CheckpointError(*error.faults, reason) from None


def _sample(tensors: list[StoredTensor]) -> str:
    def pieces(descriptor: int) -> Iterable[bytes]:
        for each in tensors:
            yield _canonical([each.name, each.dtype, each.shape])
            matrices = each.shape[0] if len(each.shape) == 3 else 1  # experts may be stacked
            step = each.nbytes // max(matrices, 1)
            for start in range(each.offset, each.offset + each.nbytes, max(step, _SAMPLE_BYTES)):
                end = min(start + _SAMPLE_BYTES, each.offset + each.nbytes)
                yield os.pread(descriptor, end - start, start)

    with as_checkpoint_error(), tensors[0].path.open("rb") as file:
        return _digest(pieces(file.fileno()))


def _canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True).encode()


def _digest(pieces: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()[:32]
