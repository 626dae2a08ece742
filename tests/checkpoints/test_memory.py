"""What a model needs, whether it fits, and what loading it costs the host."""

import subprocess
import sys

import pytest
import torch

from fp4serve_kernels import NVFP4Tensor
from fp4serve_kernels._dispatch.available import available_kernels
from fp4serve_kernels._utils.devices import resolve_device
from fp4serve_server.errors import StartupError
from fp4serve_server.limits import Limits
from fp4serve_server.models import model
from fp4serve_server.models.checkpoints import memory
from fp4serve_server.models.loader import WeightLoader
from tests.support.checkpoints import DATA, PRODUCED, ROLES, Checkpoint, per_expert, plan_of

CPU, GIB = torch.device("cpu"), 1 << 30
SMALL = Limits(batch_bytes=1 << 20, workspace_bytes=1 << 20)

MEASURE = """
import re, sys, torch
from fp4serve_server.models.model import Limits, LoadOptions, WeightLoader, load_model, plan_model

def status(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

def load(path):
    limits = Limits(workspace_bytes=1 << 20)
    return load_model(plan_model(path, LoadOptions()), WeightLoader(torch.device("cpu")), limits)

load(sys.argv[1])  # This imports the code that a load runs.
before = status("VmRSS")
residents = load(sys.argv[2])
sizes = [resident.weights.nbytes for resident in residents.values()]
print(len(sizes), *((status(key) - before - sum(sizes)) / sizes[0] for key in ("VmHWM", "VmRSS")))
"""


@pytest.mark.parametrize("name", PRODUCED)
def test_the_bytes_needed_are_exact(device, name):
    activations = "fp4" if name.endswith("w4a4") else "16bit"
    placement = WeightLoader(resolve_device(device), activations=activations)
    plan = plan_of(DATA / name, experts=range(1, 4), activations=activations)
    need = memory.estimate(plan.layers, available_kernels(placement.device, None).layout, SMALL)
    residents = model.load_model(plan, placement, SMALL)
    beside = SMALL.workspace_bytes + 3 * SMALL.batch_bytes
    assert need.total == sum(each.weights.nbytes for each in residents.values()) + beside


def test_a_model_that_will_not_fit_is_refused_before_it_is_read(tmp_path, monkeypatch):
    plan = plan_of(Checkpoint.copy_of("mo_qwen3_w4a4").save(tmp_path))
    needed = memory.estimate(plan.layers, available_kernels(CPU, None).layout, SMALL).total
    monkeypatch.setattr(memory, "free_host_bytes", lambda: needed)
    assert model.load_model(plan, WeightLoader(CPU), SMALL)

    (tmp_path / "model.safetensors").unlink()
    monkeypatch.setattr(memory, "free_host_bytes", lambda: needed - 1)
    with pytest.raises(StartupError, match=f"{needed - 1:,} bytes .* free. It needs {needed:,} b"):
        model.load_model(plan, WeightLoader(CPU), SMALL)


def test_the_workspace_counts_against_the_devices_own_memory(device):
    plan, placement = plan_of(DATA / "mo_qwen3_w4a4"), WeightLoader(resolve_device(device))
    with pytest.raises(StartupError, match=f"will not fit on {device}"):
        model.load_model(plan, placement, Limits(workspace_bytes=1 << 50))


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/pod/app", {}, 64),
        ("0::/pod/app", {"pod/app/memory.max": "max", "pod/app/memory.current": 0}, 64),
        ("0::/", {"memory.max": 100 * GIB, "memory.current": GIB}, 64),
        (
            "0::/pod/app",
            {
                "pod/memory.max": 8 * GIB,
                "pod/memory.current": 7 * GIB,
                "pod/memory.stat": f"anon {4 * GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}",
            },
            4,
        ),
        (
            "4:memory:/docker/hidden\n0::/",
            {"memory/memory.limit_in_bytes": 8 * GIB, "memory/memory.usage_in_bytes": 3 * GIB},
            5,
        ),
    ],
)
def test_free_host_memory_heeds_cgroups(tmp_path, membership, files, free):
    tree = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    tree |= {"proc/self/cgroup": membership, "proc/meminfo": f"MemAvailable: {64 << 20} kB"}
    for name, content in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert memory.free_host_bytes(tmp_path) == free * GIB


def test_the_host_holds_about_one_layer_at_a_time_and_gives_it_back(tmp_path):
    """One file holds twelve layers. Layers this small are also copied whole on their way in."""
    w = NVFP4Tensor(torch.ones(16, 1024, 512, dtype=torch.uint8), torch.ones(16, 1024, 64))
    checkpoint = Checkpoint({})
    for number in range(12):
        prefix = f"model.layers.{number}.mlp.experts"
        checkpoint.tensors |= per_expert(prefix, **dict.fromkeys(ROLES, w))
    command = [sys.executable, "-c", MEASURE, DATA / "mo_qwen3_w4a4", checkpoint.save(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True)
    (tmp_path / "model.safetensors").unlink()
    assert done.returncode == 0, done.stderr
    loaded, at_the_peak, afterwards = map(float, done.stdout.split())
    assert loaded == 12
    assert at_the_peak < 3  # This counts layers, beside the resident ones.
    assert afterwards < 1
