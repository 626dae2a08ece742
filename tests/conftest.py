import os
import shutil
import uuid

import hypothesis
import pytest
import torch

from fp4serve_kernels import DeviceError
from fp4serve_kernels._dispatch import selector
from fp4serve_kernels._dispatch.available import available_kernels
from fp4serve_kernels._dispatch.selftest import supervisor
from fp4serve_kernels._dispatch.selftest.supervisor import Outcome, SelfTestResult
from fp4serve_kernels._native.build_config import CUTLASS
from fp4serve_kernels._native.toolkit import find_cutlass, find_nvcc
from tests.support.fault_injector import FaultInjector
from tests.support.fleet import Dns
from tests.support.inputs import FP4
from tests.support.interpreted import B200
from tests.support.kernels import CPU_KERNEL, DEVICES, GPU_KERNELS, INTERPRETED_KERNELS, Kernel
from tests.support.plans import forget_plans

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200)
hypothesis.settings.register_profile(  # `make test-long` gives it a seed.
    "long", derandomize=False, database=None, deadline=None, max_examples=10_000
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """Child processes run the same source tree as the tests, installed or not."""
    roots = [*map(str, config.getini("pythonpath")), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, roots))


def _has_nvcc():
    try:
        return bool(find_nvcc())
    except DeviceError:
        return False


def _makes_sense(item):
    """FP4 tensor cores take no other `kind` of activations."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    fp4_only = any(isinstance(value, Kernel) and value.fp4_only for value in given.values())
    return not fp4_only or given.get("kind", FP4) == FP4


def pytest_collection_modifyitems(items):
    items[:] = filter(_makes_sense, items)
    for marker, needs, present in [
        ("gpu", "a CUDA GPU", torch.cuda.is_available()),
        ("cxx", "g++", shutil.which(os.environ.get("CXX", "g++"))),
        ("nvcc", "nvcc", _has_nvcc()),
        ("slow", "nvcc and the cutlass extra", _has_nvcc() and find_cutlass(CUTLASS.cutlass)),
    ]:
        for item in items:
            if not present and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=f"needs {needs}"))


@pytest.fixture(autouse=True, scope="session")
def _empty_inductor_cache(tmp_path_factory):
    """torch 2.13 reuses loops cached on a CPU of another vector width, which corrupt memory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


def _use_new_state_folder(patch, tmp_path_factory):
    """Keep default stores out of the user's folder. It is made only if a server uses it."""
    folder = tmp_path_factory.getbasetemp() / f"state-{uuid.uuid4().hex}"
    patch.setenv("XDG_STATE_HOME", str(folder))
    for name in ("FP4SERVE_STORE", "FP4SERVE_NO_STORE"):
        patch.delenv(name, raising=False)
    return folder


@pytest.fixture(autouse=True, scope="session")
def _state_folder_of_wider_fixtures(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        _use_new_state_folder(patch, tmp_path_factory)
        yield


@pytest.fixture(autouse=True)
def state_folder(tmp_path_factory):
    """Each test has its own, since a port that comes up again would bring back its uploads."""
    with pytest.MonkeyPatch.context() as patch:
        yield _use_new_state_folder(patch, tmp_path_factory)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _give_back_gpu_memory(request):
    """torch would otherwise keep a large test's memory, and leave none for later tests' servers."""
    yield
    if request.node.get_closest_marker("large"):
        torch.cuda.empty_cache()


@pytest.fixture(params=[CPU_KERNEL, *GPU_KERNELS, *INTERPRETED_KERNELS])
def kernel(request, monkeypatch):
    return request.param.require(monkeypatch)


@pytest.fixture(params=[*GPU_KERNELS, *INTERPRETED_KERNELS])
def native_kernel(request, monkeypatch):
    return request.param.require(monkeypatch)


@pytest.fixture(params=GPU_KERNELS)
def gpu_kernel(request, monkeypatch):
    return request.param.require(monkeypatch)


@pytest.fixture
def fresh_choices(monkeypatch):
    """Clear the dispatch caches, for tests that change a device or its kernels' results."""
    monkeypatch.setattr(selector, "_times", {})
    monkeypatch.setattr(supervisor, "_in_this_process", {})
    available_kernels.cache_clear()
    forget_plans()
    yield
    available_kernels.cache_clear()
    forget_plans()


@pytest.fixture
def no_selftest(monkeypatch, fresh_choices):
    """Every kernel counts as having passed."""

    def all_passed(device, variants):
        return {variant.name: SelfTestResult(Outcome.PASSED) for variant in variants}

    monkeypatch.setattr(supervisor, "results", all_passed)


@pytest.fixture
def b200(monkeypatch, no_selftest):
    """The CPU becomes an interpreted B200 whose kernels have all passed."""
    return B200().install(monkeypatch.setattr)


@pytest.fixture
def fault_injector(monkeypatch, tmp_path):
    return FaultInjector(monkeypatch, tmp_path)


@pytest.fixture
def dns(monkeypatch):
    return Dns(monkeypatch)


@pytest.fixture(params=DEVICES, scope="session")
def device(request):
    return request.param
