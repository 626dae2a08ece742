"""Fingerprints tell checkpoints apart when each server reads only its own part of one."""

import contextlib
import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor

from fp4serve_server.models.checkpoints.errors import CheckpointError, as_checkpoint_error
from fp4serve_server.models.checkpoints.files import CONFIG, QUANT_CONFIG, CheckpointFiles
from fp4serve_server.models.checkpoints.layouts import split_name
from fp4serve_server.models.checkpoints.safetensors_file import StoredTensor

_SAMPLE_BYTES = 16 << 10  # A sample is enough, as training or quantising changes a whole matrix.
_READERS = 16  # The reads are small, and the volume may be remote.


def compute_fingerprints(files: CheckpointFiles) -> dict[str, str]:
    """Hash the configs, and a sample of the experts in each file that is present locally."""
    file_of = {name: file for name, file in files.weight_map.items() if split_name(name)}
    documents = {file: files.json(file) for file in (CONFIG, QUANT_CONFIG)}
    documents["the list of tensors"] = file_of
    prints = {key: hashlib.sha256(_canonical(it)).hexdigest() for key, it in documents.items()}

    tensors: dict[str, list[StoredTensor]] = {}
    _open_common_file(files, file_of)
    present = {file for file in set(file_of.values()) if os.path.lexists(files.folder / file)}
    for name, file in sorted(file_of.items()):
        with contextlib.suppress(CheckpointError):  # The plan reports a file that it needs.
            if file in present and (stored := files.tensor(name)):
                tensors.setdefault(file, []).append(stored)
    with ThreadPoolExecutor(_READERS) as pool:  # After an error, `map` cancels the other reads.
        prints.update(zip(tensors, pool.map(_sample, tensors.values()), strict=True))
    return {key: digest[:32] for key, digest in prints.items()}


def _open_common_file(files: CheckpointFiles, file_of: dict[str, str]) -> None:
    name, file = min(file_of.items(), key=lambda item: item[1])
    try:
        files.tensor(name)
    except CheckpointError as error:
        reason = f"a server of any part of the model needs {file}, to be compared with others"
        raise CheckpointError(*error.faults, reason) from None


def _sample(tensors: list[StoredTensor]) -> str:
    digest = hashlib.sha256()
    with as_checkpoint_error(), tensors[0].path.open("rb") as file:
        for each in tensors:
            digest.update(_canonical([each.name, each.dtype, each.shape]))
            matrices = each.shape[0] if len(each.shape) == 3 else 1  # Experts may be stacked.
            step = max(each.nbytes // max(matrices, 1), _SAMPLE_BYTES)
            for start in range(0, each.nbytes, step):
                size = min(_SAMPLE_BYTES, each.nbytes - start)
                digest.update(os.pread(file.fileno(), size, each.offset + start))
    return digest.hexdigest()


def _canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True).encode()
