"""The real Dockerfile, built on Debian by buildah, and run read-only as its own user."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from fp4serve_client import Client
from fp4serve_kernels._native import build, build_config
from tests.support.checkpoints import SECOND, expected_layers, tokens_for
from tests.support.image import Image
from tests.support.inputs import FP4, random_nvfp4, random_rows
from tests.support.layers import LayerOutput, random_routing
from tests.support.programs import needs
from tests.support.reference import Product
from tests.support.server import free_address, wait_until

pytestmark = [
    pytest.mark.image,
    pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount and to change root"),
    needs("buildah", "debootstrap"),
]

COMPILERS = re.compile(r"(.*-)?(cc|gcc|g\+\+|c\+\+|clang|ld|as|cc1(plus)?|nvcc|cicc|ptxas)(-\d+)?")
LOAD = """
from fp4serve_kernels._native import library, build_config
for lib in build_config.ALL:
    print(library.load(lib)._name)
"""


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    with Image(tmp_path_factory.mktemp("image")) as built:
        yield built


@pytest.fixture
def loopback():
    return {"FP4SERVE_LISTEN": free_address(), "FP4SERVE_METRICS": free_address()}


def its_command(image):
    return *image.config["Entrypoint"], *image.config["Cmd"]


def test_it_serves_on_the_cpu_when_told_to_and_stops_cleanly(image, loopback):
    kind, *health_check = image.config["Healthcheck"]["Test"]
    assert kind == "CMD"
    assert image.run(*health_check, **loopback).returncode == 1

    settings = {"FP4SERVE_DEVICE": "cpu", "FP4SERVE_MODEL": "/mnt/ct_dsv3_w4a4", **loopback}
    settings["FP4SERVE_ACTIVATIONS"] = "fp4"
    with subprocess.Popen(image.command(*its_command(image), **settings)) as outer:
        try:
            wait_until(lambda: image.run(*health_check, **loopback).returncode == 0, seconds=120)
            with Client(loopback["FP4SERVE_LISTEN"]) as client:
                a, w = random_rows(10, 64, FP4), random_nvfp4(3, 40, 64)
                client.put_weights("w", w)
                Product(a, w, [4, 0, 6]).check(client.grouped_gemm(a, "w", [4, 0, 6]))
                layer = expected_layers("ct_dsv3_w4a4")[SECOND]
                inputs = tokens_for(layer), *random_routing(64, 8, 2)
                LayerOutput(layer, *inputs).check(client.moe(SECOND, *inputs))

            assert list(image.volume.rglob("w-*.safetensors"))
            pid = int(Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text())
            status = Path(f"/proc/{pid}/status").read_text()
            assert re.search(r"Uid:\s+10001\s", status)
            assert re.search(r"NSpid:.*\s1\n", status)  # for which signals have no defaults
            stopped_at = time.monotonic()
            os.kill(pid, signal.SIGTERM)
            assert outer.wait() == 0
            assert time.monotonic() - stopped_at < 10  # when Docker would kill it
        finally:
            outer.kill()


def test_it_had_nowhere_else_to_write(image):
    assert "Read-only file system" in image.run("touch", "/tmp/file").stderr


def test_by_default_it_insists_on_a_gpu_and_on_tokens(image, loopback):
    done = image.run(*its_command(image), CUDA_VISIBLE_DEVICES="", **loopback)
    assert (done.returncode, "cannot use the GPU" in done.stderr) == (1, True), done.stderr
    done = image.run(*its_command(image))
    assert (done.returncode, "--allow-unauthenticated" in done.stderr) == (1, True), done.stderr


def test_both_libraries_load_and_there_is_no_compiler(image):
    programs = [
        path for path in image.root.rglob("*") if path.is_file() and os.access(path, os.X_OK)
    ]
    assert len(programs) > 100
    assert not [path for path in programs if COMPILERS.fullmatch(path.name)]
    done = image.run("python", "-c", LOAD)
    expected = [f"/opt/fp4serve/lib/{build.library_path(lib).name}" for lib in build_config.ALL]
    assert done.stdout.split() == expected, done.stderr
