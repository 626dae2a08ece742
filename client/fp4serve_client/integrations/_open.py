"""Opens the experts of an engine's checkpoint, wherever the address says that they run."""

import os
from collections.abc import Iterable
from pathlib import Path

from fp4serve_client._cluster.addresses import Addresses
from fp4serve_client._transport.channel import Credentials
from fp4serve_client.integrations._experts import ExpertModel
from fp4serve_client.integrations._local import LocalModel
from fp4serve_client.integrations._served import ServedModel
from fp4serve_client.integrations._settings import LOCAL
from fp4serve_proto.checkpoints.header import read_entries
from fp4serve_proto.checkpoints.identity import Identity


def open_model(
    address: Addresses,
    checkpoint: Identity,
    max_tokens: int,
    credentials: Credentials | None = None,
) -> ExpertModel:
    """Wait for the servers, if there are any. A call of over `max_tokens` is sent in slices."""
    if address == LOCAL:
        return LocalModel(checkpoint)
    return ServedModel(address, checkpoint, max_tokens, credentials)


def identify(folder: str, files: Iterable[str], is_from_hub: bool) -> Identity:
    """Describe the safetensors files that an engine has found, or has downloaded already."""
    weight_map = {
        entry.name: os.path.relpath(file, folder)
        for file in files
        for entry in read_entries(Path(file))
    }
    return Identity(Path(folder), weight_map, (lambda file: None) if is_from_hub else None)
