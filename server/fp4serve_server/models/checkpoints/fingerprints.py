"""Fingerprints tell checkpoints apart when each server holds only its own part of one."""

import hashlib
import json

from fp4serve_proto.checkpoints.recipes import CONFIG, SIDE_FILES
from fp4serve_server.models.checkpoints.errors import CheckpointError, as_checkpoint_error
from fp4serve_server.models.checkpoints.files import CheckpointFiles
from fp4serve_server.models.checkpoints.layouts import split_name


def compute_fingerprints(files: CheckpointFiles) -> dict[str, str]:
    """Hash the configs, and add every digest that is known of a file with experts."""
    documents = {file: files.json(file) for file in (CONFIG, *SIDE_FILES)}
    documents["the list of tensors"] = {n: f for n, f in files.weight_map.items() if split_name(n)}
    prints = {key: _hash_json(document) for key, document in documents.items()}

    identity = files.identity
    common = identity.files[0]
    try:
        with as_checkpoint_error():
            identity.hash_file(common)
    except CheckpointError as error:
        reason = f"a server of any part of the model needs {common}, to be compared with others"
        raise CheckpointError(*error.faults, reason) from None
    prints |= {f"the experts in {file}": it for file, it in identity.file_digests().items()}
    return prints | {f"the hub's {file}": digest for file, digest in identity.hub_digests.items()}


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
