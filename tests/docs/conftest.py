import tempfile

import pytest

from tests.support.checkpoints import Checkpoint, per_expert
from tests.support.inputs import random_nvfp4
from tests.support.manual import Terminal


@pytest.fixture
def terminal(tmp_path, device):
    return Terminal(tmp_path, device)


@pytest.fixture(scope="session")
def deepseek(tmp_path_factory):
    """Like DeepSeek-V3, this checkpoint has over 128 experts a layer, starting at layer 3."""
    tensors = {}
    for layer in range(3, 7):
        matrices = {role: random_nvfp4(130, 16, 16) for role in ("gate", "up", "down")}
        tensors |= per_expert(f"model.layers.{layer}.mlp.experts", **matrices)
    checkpoint = Checkpoint(tensors, {"model_type": "deepseek_v3"})
    return checkpoint.save(tmp_path_factory.mktemp("deepseek"))


@pytest.fixture
def short_folder():
    """pytest's paths can be too long for a socket."""
    with tempfile.TemporaryDirectory() as folder:
        yield folder
