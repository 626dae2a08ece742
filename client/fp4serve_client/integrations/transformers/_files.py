"""The safetensors files of a checkpoint. A shard is fetched and opened only if it is read."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.utils.hub import cached_file

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


class Files:
    def __init__(self, path: str | os.PathLike[str], hub_options: dict[str, Any]) -> None:
        self._path, self._hub_options = path, hub_options
        self._opened: dict[str, Any] = {}
        if index := self.find(_INDEX):
            self._shards: dict[str, str] = json.loads(Path(index).read_text())["weight_map"]
        else:
            found = list(Path(path, hub_options.get("subfolder") or "").glob("*.safetensors"))
            name = found[0].name if len(found) == 1 else _SINGLE
            self._shards = dict.fromkeys(self._open(name).keys(), name)
        self.keys = self._shards.keys()

    def find(self, name: str) -> str | None:
        return cached_file(
            self._path, name, _raise_exceptions_for_missing_entries=False, **self._hub_options
        )

    def read(self, key: str) -> Tensor:
        tensor: Tensor = self._open(self._shards[key]).get_tensor(key)
        return tensor

    def _open(self, name: str) -> Any:
        if name not in self._opened:
            if not (file := self.find(name)):
                raise FileNotFoundError(f"{self._path} has no {name}")
            self._opened[name] = safe_open(file, "pt")
        return self._opened[name]
