"""One name's weights as a safetensors file. docs/protocol.md defines the format."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fp4serve_kernels import MoELayer, NVFP4Tensor
from fp4serve_proto.checkpoints.reader.errors import CheckpointError
from fp4serve_proto.checkpoints.reader.safetensors_file import DTYPES, read_header
from fp4serve_proto.wire import codec
from fp4serve_proto.wire.memory import host_bytes
from fp4serve_server.models.loader import LABELS, HostWeights, Origin, Projection

VERSION = "1"

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_ALIGNMENT = _LENGTH_BYTES = 8


class UnreadableError(Exception):
    """A file is damaged, or is not ours to read."""


def write(file: BinaryIO, name: str, weights: HostWeights) -> None:
    """Write the file ourselves, since some safetensors releases copy tensors, holding the GIL."""
    metadata = {"format": "pt", "fp4serve_store": VERSION, "name": name}
    content, origin = weights
    metadata |= {label: str(value) for label in LABELS if (value := getattr(origin, label))}
    if isinstance(content, MoELayer):
        metadata["layer"] = json.dumps({key: getattr(content, key) for key in codec.LAYER_SETTINGS})
    widest_first = sorted(_tensors(content).items(), key=lambda item: -item[1].itemsize)
    tensors = dict(widest_first)
    end = 0
    header: dict[str, object] = {
        "__metadata__": metadata | {"sha256": _checksum(metadata, tensors)}
    }
    for key, tensor in tensors.items():
        header[key] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (end, end + tensor.nbytes),
        }
        end += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for tensor in tensors.values():
        file.write(host_bytes(tensor))


def read(path: Path) -> tuple[str, HostWeights]:
    try:
        stored = read_header(path)
        with safe_open(path, "numpy") as opened:
            metadata = dict(opened.metadata() or {})
        version = metadata.get("fp4serve_store")
        if version != VERSION:
            said = f"format version {version!r}" if version else "no format version"
            raise UnreadableError(f"it has {said}, and this release reads version {VERSION}")
        tensors = {key: each.read() for key, each in stored.items()}
        if metadata.pop("sha256", None) != _checksum(metadata, tensors):
            raise UnreadableError("its checksum does not match its contents")
        origin = Origin(
            **{key: kind(metadata[key]) for key, kind in LABELS.items() if key in metadata}
        )
        return metadata["name"], HostWeights(_content(metadata, tensors), origin)
    except (CheckpointError, OSError, SafetensorError) as error:
        raise UnreadableError(str(error)) from None
    except (LookupError, TypeError, ValueError) as error:
        raise UnreadableError(f"it does not hold weights or a layer: {error!r}") from None


def _checksum(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    def entry(tensor: Tensor) -> list[object]:
        digest = hashlib.sha256(host_bytes(tensor)).hexdigest()
        return [_DTYPE_NAMES[tensor.dtype], tensor.shape, digest]

    with ThreadPoolExecutor() as pool:
        entries = dict(zip(tensors, pool.map(entry, tensors.values()), strict=True))
    text = json.dumps([metadata, entries], sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _tensors(weights: Projection | MoELayer) -> dict[str, Tensor]:
    found: dict[str, Any] = {}
    if isinstance(weights, Projection):
        projections = {"weights": weights}
    else:
        found = {key: getattr(weights, key) for key in codec.INPUT_SCALES}
        projections = {
            key: Projection(getattr(weights, key), getattr(weights, f"{key}_bias"))
            for key in codec.PROJECTIONS
        }
    for key, (w, bias) in projections.items():
        if isinstance(w, NVFP4Tensor):
            found[f"{key}.data"], found[f"{key}.scales"] = w.data, w.scales
            found[f"{key}.global_scale"], found[f"{key}.bias"] = _floats(w.global_scale), bias
    return {
        key: _floats(value) if key in codec.INPUT_SCALES else value
        for key, value in found.items()
        if value is not None
    }


def _floats(value: float | Tensor) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float32)


def _content(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> Projection | MoELayer:
    def projection(key: str) -> Projection:
        data, scales, scale = (tensors[f"{key}.{p}"] for p in ("data", "scales", "global_scale"))
        w = NVFP4Tensor(data, scales, scale if scale.ndim else float(scale))
        return Projection(w, tensors.get(f"{key}.bias"))

    if "layer" not in metadata:
        return projection("weights")
    given: dict[str, Any] = {key: tensors.get(key) for key in codec.INPUT_SCALES}
    for key in codec.PROJECTIONS:
        if f"{key}.data" in tensors:
            given[key], given[f"{key}_bias"] = projection(key)
    return MoELayer(**given, **json.loads(metadata["layer"]))
