"""Reads a checkpoint's tensors as if they had never been quantised."""

import functools
import json
import operator
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils.hub import cached_file, extract_commit_hash

from fp4serve_kernels.runtime import BLOCK, check_block_scales, decode_nvfp4, refuse_any
from fp4serve_proto.checkpoints.identity import Identity
from fp4serve_proto.checkpoints.recipes import CONFIG, read_recipes

ATTENTION_SCALE = re.compile(r"\.(q|k|v|kv|prob)_scale$")  # A quantised cache has these.

_QUANTISED_PART = re.compile(r"weight_(packed|scale.*|global_scale)|qweight|pre_quant_scale")
_INPUT_SCALES = {"input_scale", "input_global_scale"}
_RULE = "of quantised linears only plain NVFP4 can be loaded, so leave the others 16-bit"
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


class Files:
    """Fetches and opens each safetensors file only when it is read."""

    def __init__(self, path: str | os.PathLike[str], hub_options: dict[str, Any]) -> None:
        self._path = path
        self._hub_options = hub_options
        self._opened: dict[str, Any] = {}
        if index := self.find(_INDEX):
            self._shards: dict[str, str] = json.loads(Path(index).read_bytes())["weight_map"]
        else:
            found = list(Path(path, hub_options.get("subfolder") or "").glob("*.safetensors"))
            name = found[0].name if len(found) == 1 else _SINGLE
            self._shards = dict.fromkeys(self._open(name).keys(), name)
        self.keys = self._shards.keys()

    def identity(self) -> Identity:
        located = self.find(_INDEX) or self._fetch(next(iter(self._shards.values())))
        download = None if Path(self._path).is_dir() else self._fetch
        return Identity(Path(located).parent, self._shards, download, self._hub_options)

    def find(self, name: str) -> str | None:
        return _find(self._path, name, self._hub_options)

    def read(self, key: str) -> Tensor:
        tensor: Tensor = self._open(self._shards[key]).get_tensor(key)
        return tensor

    def _open(self, name: str) -> Any:
        if name not in self._opened:
            self._opened[name] = safe_open(self._fetch(name), "pt")
        return self._opened[name]

    def _fetch(self, name: str) -> str:
        if not (file := self.find(name)):
            raise FileNotFoundError(f"{self._path} has no {name}")
        return file


def _find(path: str | os.PathLike[str], name: str, hub_options: dict[str, Any]) -> str | None:
    return cached_file(path, name, _raise_exceptions_for_missing_entries=False, **hub_options)


def pin_revision(path: str | os.PathLike[str], hub_options: dict[str, Any]) -> dict[str, Any]:
    """Resolve a branch once, so that a push during the load cannot mix two commits' files."""
    if Path(path).is_dir():
        return hub_options
    commit = extract_commit_hash(cached_file(path, CONFIG, **hub_options), None)
    return hub_options | {"revision": commit}


class _Producer(NamedTuple):
    codes: str
    global_scale: str
    apply: Callable[[Tensor, Tensor], Tensor]


_PRODUCERS = (
    _Producer("weight", "weight_scale_2", operator.mul),  # ModelOpt
    _Producer("weight_packed", "weight_global_scale", operator.truediv),  # compressed-tensors
)


@dataclass(frozen=True)
class LazyWeight:
    """transformers indexes the tensors that its model has, one at a time, and no others."""

    read: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


def check_scheme(
    path: str | os.PathLike[str], hub_options: dict[str, Any], config: dict[str, Any]
) -> None:
    """Check the checkpoint's own recipes, and those of `config`, which the caller may have made."""

    def read_json(name: str) -> Any:
        file = _find(path, name, hub_options)
        return json.loads(Path(file).read_bytes()) if file else None

    read_recipes(read_json)
    read_recipes({CONFIG: config}.get)


def dense(files: Files, keys: Iterable[str]) -> dict[str, LazyWeight]:
    modules: dict[str, set[str]] = defaultdict(set)
    for key in keys:
        part = key.rpartition(".")[2]
        modules[key.removesuffix(part)].add(part)

    state = {}
    for stem, parts in modules.items():
        plain = parts
        if any(map(_QUANTISED_PART.fullmatch, parts)):
            plain = {
                part for part in parts if part == "bias" or ATTENTION_SCALE.search(stem + part)
            }
            read = functools.partial(_dequantise, files, stem, parts - plain - _INPUT_SCALES)
            state[f"{stem}weight"] = LazyWeight(read)
        for part in plain:
            state[stem + part] = LazyWeight(functools.partial(_plain, files, stem + part))
    return state


def _plain(files: Files, key: str) -> Tensor:
    tensor = files.read(key)
    if tensor.itemsize == 1 and tensor.dtype != torch.bool:
        raise ValueError(f"{key} is {tensor.dtype}: {_RULE}")
    return tensor


def _dequantise(files: Files, stem: str, parts: set[str]) -> Tensor:
    for producer in _PRODUCERS:
        names = (producer.codes, "weight_scale", producer.global_scale)
        if parts == set(names):
            break
    else:
        raise ValueError(f"{stem[:-1]} has {', '.join(sorted(parts))}: {_RULE}")

    codes, scales, global_scale = (files.read(stem + name) for name in names)
    if (codes.dtype, scales.dtype) != (torch.uint8, torch.float8_e4m3fn):
        raise ValueError(f"{stem[:-1]} is {codes.dtype} with {scales.dtype} scales: {_RULE}")
    shape = [*codes.shape[:-1], 2 * codes.shape[-1]]
    if shape != [*scales.shape[:-1], BLOCK * scales.shape[-1]] or global_scale.numel() != 1:
        raise ValueError(
            f"{stem[:-1]} has {shape} values, {list(scales.shape)} block scales and "
            f"{global_scale.numel()} global ones, but NVFP4 has block size 16 and one: {_RULE}"
        )
    check_block_scales(scales, stem + names[1], allow_nan=False)
    global_scale = global_scale.float().reshape(())
    factors = producer.apply(scales.float(), global_scale)
    bad = ~(global_scale.isfinite() & (global_scale >= 0) & factors.isfinite().all())
    refuse_any(bad, global_scale, stem + names[2], "it must give finite weights of the right sign")
    return decode_nvfp4(codes, factors)
