"""Fingerprints tell checkpoints apart when each server holds only its own part of one."""

import hashlib
import json

from fp4serve_proto.checkpoints.reader.files import CheckpointFiles
from fp4serve_proto.checkpoints.reader.layouts import split_name
from fp4serve_proto.checkpoints.recipes import CONFIG, SIDE_FILES


def compute_fingerprints(files: CheckpointFiles) -> dict[str, str]:
    """Hash the configs, and add the digest of every layer that is known, served or not."""
    documents = {file: files.json(file) for file in (CONFIG, *SIDE_FILES)}
    documents["the list of tensors"] = {n: f for n, f in files.weight_map.items() if split_name(n)}
    prints = {key: _hash_json(document) for key, document in documents.items()}
    return prints | files.identity.known_layers()


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
