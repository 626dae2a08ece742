import os

import pytest
import torch

from tests.support.kernels import DEVICES, GPU_KERNELS, KERNELS


def pytest_configure(config):
    """Child processes run the same source tree as the tests, installed or not."""
    roots = [*map(str, config.getini("pythonpath")), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, roots))


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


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
