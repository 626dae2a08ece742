import os
import shutil

import pytest
import torch

from tests.support.kernels import DEVICES, GPU_KERNELS, KERNELS


def pytest_configure(config):
    """Child processes run the same source tree as the tests, installed or not."""
    roots = [*map(str, config.getini("pythonpath")), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, roots))


def pytest_collection_modifyitems(items):
    for marker, needs, present in [
        ("gpu", "a CUDA GPU", torch.cuda.is_available()),
        ("cxx", "g++", shutil.which(os.environ.get("CXX", "g++"))),
    ]:
        for item in items:
            if not present and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=f"needs {needs}"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=KERNELS)
def kernel(request):
    return request.param.require()


@pytest.fixture(params=GPU_KERNELS)
def gpu_kernel(request):
    return request.param.require()


@pytest.fixture(params=DEVICES, scope="session")
def device(request):
    return request.param
