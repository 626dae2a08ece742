"""A GPU that cannot be used is explained, and never swapped for the CPU."""

import pytest
import torch

from fp4serve_kernels import DeviceError
from fp4serve_kernels._utils import devices


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    """Make torch find no GPU, and use an empty folder as /dev and as the PCI bus."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path


def plug_in(machine, vendor, kind):
    (slot := machine / f"{vendor}-{kind}").mkdir()
    (slot / "vendor").write_text(f"{vendor}\n")
    (slot / "class").write_text(f"{kind}\n")


def test_without_an_nvidia_gpu_auto_is_the_cpu(machine):
    plug_in(machine, "0x8086", "0x030000")  # This is another maker's display adapter.
    plug_in(machine, "0x10de", "0x068000")  # This is an NVSwitch.
    assert devices.resolve_device("auto").type == "cpu"


def test_a_gpu_that_is_hidden_on_purpose_is_not_missed(machine, monkeypatch):
    (machine / "nvidia0").touch()
    with pytest.raises(DeviceError):
        devices.resolve_device("auto")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.resolve_device("auto").type == "cpu"


@pytest.mark.parametrize(
    ("driver", "torch_cuda", "said"),
    [
        (None, "13.0", r"driver \(libcuda.so.1\) is missing.*--gpus all"),
        (13000, None, "built without CUDA. Install a CUDA build"),
        (12040, "13.0", "supports CUDA 12.4, and torch needs 13.0. Upgrade the driver"),
        (13000, "13.0", "offers no device.*nvidia-smi"),
    ],
)
def test_an_unusable_gpu_says_why_and_how_to_mend_it(
    machine, monkeypatch, driver, torch_cuda, said
):
    plug_in(machine, "0x10de", "0x030200")
    monkeypatch.setattr(devices, "_driver_cuda_version", lambda: driver)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    with pytest.raises(DeviceError, match=said):
        devices.resolve_device("auto")
    assert devices.resolve_device("cpu").type == "cpu"
