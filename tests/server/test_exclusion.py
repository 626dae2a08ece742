"""Real servers are built from sources with faults injected into some of their kernels."""

import subprocess
import sys

import pytest
import torch

from fp4serve_client import Client
from fp4serve_server.cli.local import LocalServer
from fp4serve_server.errors import StartupError
from tests.support.injection import run_in_children, sm100_with, sources_with
from tests.support.inputs import random_nvfp4
from tests.support.interpreted import B200
from tests.support.kernels import SM90
from tests.support.reference import Product
from tests.support.server import Scrape


def check_server(device, excluded, next_backend):
    """Check which kernels the server excludes, and return its log."""
    reports = []
    with LocalServer(device) as server, Client(server.address, on_report=reports.append) as client:
        info, scrape = client.info(), Scrape(server)
        assert {each.name: each.verdict for each in info.excluded_kernels} == excluded
        assert not set(excluded) & set(info.kernels)
        assert scrape.total("kernel_excluded") == len(excluded)
        for name, verdict in excluded.items():
            assert scrape.total("kernel_excluded", kernel=name) == 1
            assert f"kernel {name} is excluded: {verdict}" in server.log()

        a, w, sizes = random_nvfp4(500, 128), random_nvfp4(2, 256, 128), [300, 200]
        client.put_weights("w", w)
        Product(a, w, sizes).check(client.grouped_gemm(a, "w", sizes))
        assert reports[0].kernels[0].rpartition("-")[0] == next_backend
        return server.log()


@pytest.mark.nvcc
def test_an_interpreted_b200_serves_with_the_one_native_kernel_that_is_left(monkeypatch, tmp_path):
    edits = {
        "tokens.scales += skipped_scales;": "",  # Only the narrow tile needs this.
        "expect_tx(C::kStageBytes)": "expect_tx(C::kStageBytes + (C::kCtas - 1) * 16)",
    }
    B200(2, sm100_source=sm100_with(tmp_path, edits)).in_children(monkeypatch, tmp_path)
    excluded = {"sm100-128x256": "crashed", "sm100-64x128": "wrong"}
    assert "testing 7 kernels" in check_server("cpu", excluded, "sm100")
    assert "testing" not in check_server("cpu", excluded, "sm100")
    with pytest.raises(StartupError, match="kernel 'sm100-64x128' cannot serve"):
        LocalServer("cpu", "sm100-64x128")


@pytest.fixture
def hopper_with(monkeypatch, tmp_path):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")

    def plant(name, edits):
        sources = sources_with(tmp_path, name, edits)
        imports = "from pathlib import PosixPath; from fp4serve_kernels._native import build"
        run_in_children(monkeypatch, tmp_path, f"{imports}; build.SOURCES = {sources!r}")
        monkeypatch.setenv("FP4SERVE_CACHE_DIR", str(tmp_path / "cache"))

    return plant


@pytest.mark.gpu
def test_a_wrong_kernel_and_a_crashing_one_are_excluded_on_hopper(hopper_with):
    store = "acc.store(epilogue, weight_row"
    faults = """
        if (C::kMaxTokens != 176 && slot.work.stages > 5) acc.values[0][0] = 0;
        if (C::kMaxTokens == 176 && slot.work.tile.expert == 5) __trap();
    """
    hopper_with("sm90/consumer.cuh", {store: faults + store})
    excluded = dict.fromkeys(SM90, "wrong") | {"sm90-176x256": "crashed"}
    check_server("cuda", excluded, "portable-hopper")

    command = [sys.executable, "-m", "fp4serve_server", "doctor", "--shape", "1,64,64"]
    doctor = subprocess.run(command, capture_output=True, text=True)
    assert doctor.returncode == 1
    assert "| crashed " in doctor.stdout


@pytest.mark.gpu
def test_with_every_kernel_of_its_layout_wrong_hopper_serves_on_the_b200_s(hopper_with):
    hopper_with("sm90/repack_weights.cu", {"byte >> 4": "byte >> 5"})
    tiles = ("8x32", "16x64", "16x128", "64x256")
    names = [*SM90, *(f"portable-hopper-{tile}" for tile in tiles)]
    check_server("cuda", dict.fromkeys(names, "wrong"), "portable")
