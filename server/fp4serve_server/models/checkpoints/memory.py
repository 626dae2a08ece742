"""Checks that a model will fit, before any of it is read."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from fp4serve_kernels.runtime import Layout, WeightSpec, storage_bytes
from fp4serve_proto.checkpoints.reader.layer_plan import LayerPlan
from fp4serve_server.errors import StartupError
from fp4serve_server.limits import GPU_BATCH_BUFFERS, Limits


class MemoryEstimate(NamedTuple):
    layers: int  # bytes
    workspace: int
    batches: int

    @property
    def total(self) -> int:
        return self.layers + self.workspace + self.batches

    def __str__(self) -> str:
        layers, workspace, batches = map(format_size, self)
        return (
            f"{format_bytes(self.total)}: {layers} for layers, {workspace} of workspace and "
            f"{batches} for batches"
        )


class _CgroupFiles(NamedTuple):
    limit: str
    usage: str
    stat_prefix: str  # The page cache's keys in memory.stat start with this.


# A key names both a controller and its folder. The first is cgroup v2's, and the second v1's.
_CGROUP_FILES = {
    "": _CgroupFiles("memory.max", "memory.current", ""),
    "memory": _CgroupFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_PAGE_CACHE = ("active_file", "inactive_file")  # These count as used, but are reclaimable.


def format_size(count: int) -> str:
    unit, size = ("GiB", 1 << 30) if count >= 1 << 30 else ("MiB", 1 << 20)
    return f"{count / size:.1f} {unit}"


def format_bytes(count: int) -> str:
    return f"{count:,} bytes ({format_size(count)})"


def resident_bytes(plan: LayerPlan, layout: Layout) -> int:
    experts = len(plan.experts)
    total = 4 * (1 + experts) if plan.activations == "fp4" else 0
    for is_down in (False, True):
        joined = [each for each in plan.matrices if ("down" in each.roles) == is_down]
        roles = tuple(role for each in joined for role in each.roles)
        n, k = plan.shape.extents(roles)
        has_bias = any(each.bias for each in joined)
        total += storage_bytes(WeightSpec(experts, n, k, n // len(roles), has_bias, layout))
    return total


def estimate(plans: Sequence[LayerPlan], layout: Layout, limits: Limits) -> MemoryEstimate:
    layers = sum(resident_bytes(plan, layout) for plan in plans)
    return MemoryEstimate(layers, limits.workspace_bytes, GPU_BATCH_BUFFERS * limits.batch_bytes)


def check_fit(need: MemoryEstimate, device: torch.device) -> None:
    free = free_bytes(device)
    if free is not None and need.total > free:
        raise StartupError(
            f"the model will not fit on {device}, which has {format_bytes(free)} free. It needs "
            f"{need}. Serve a part of it with --shards, --layers or --experts, or lower "
            "--workspace-bytes"
        )


def free_bytes(device: torch.device) -> int | None:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_host_bytes()


def free_host_bytes(root: Path = Path("/")) -> int | None:
    """Return the least that the machine, or any cgroup of this process, has left."""
    free = []
    with contextlib.suppress(OSError, KeyError):
        free.append(1024 * _read_stats(root / "proc/meminfo")["MemAvailable:"])
    for folder, controller in _cgroups(root):
        with contextlib.suppress(OSError, ValueError):  # The files may be hidden, or say "max".
            limit = int((folder / controller.limit).read_text())
            used = int((folder / controller.usage).read_text())
            stat = _read_stats(folder / "memory.stat") if (folder / "memory.stat").exists() else {}
            cached = sum(stat.get(controller.stat_prefix + key, 0) for key in _PAGE_CACHE)
            free.append(max(0, limit - used + cached))
    return min(free, default=None)


def _cgroups(root: Path) -> Iterator[tuple[Path, _CgroupFiles]]:
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, names, path = line.split(":", 2)
        for name in _CGROUP_FILES.keys() & names.split(","):
            own = Path(path.lstrip("/"))
            for level in (own, *own.parents):
                yield root / "sys/fs/cgroup" / name / level, _CGROUP_FILES[name]


def _read_stats(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
