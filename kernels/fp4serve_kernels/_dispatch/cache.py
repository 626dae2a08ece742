"""Caches self-test and autotuning results on disk, per GPU model, driver and package version."""

import contextlib
import hashlib
import json
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from fp4serve_kernels._native import build, build_config
from fp4serve_kernels._utils.devices import GpuInfo

_PACKAGE = Path(__file__).parents[1]

_Parsed = TypeVar("_Parsed")

_log = logging.getLogger(__name__)


class DiskCache:
    """Results can be measured again, so a broken cache is never an error."""

    def __init__(self, gpu: GpuInfo) -> None:
        libraries = [build.library_path(lib).name for lib in build_config.ALL]
        digest = hashlib.sha256(repr((tuple(gpu), libraries)).encode())
        for source in sorted(_PACKAGE.rglob("*.py")):  # Results depend on the Python code too.
            digest.update(source.read_bytes())
        self.folder = build.cache_folder() / f"gpu-{digest.hexdigest()[:16]}"

    def read(self, name: str, parse: Callable[[Any], _Parsed]) -> _Parsed | None:
        try:
            return parse(json.loads((self.folder / f"{name}.json").read_bytes()))
        except (OSError, ValueError, TypeError, AttributeError):
            return None

    def write(self, name: str, record: object) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as staging:
                draft = Path(staging, name)
                draft.write_text(json.dumps(record, indent=1))
                draft.replace(self.folder / f"{name}.json")
        except OSError as error:
            _log.info("the next start will measure this again: %s", error)

    def forget_times(self) -> None:
        with contextlib.suppress(OSError):
            for path in self.folder.glob("times-*.json"):
                path.unlink()
