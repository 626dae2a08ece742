"""The commands, run as a user runs them."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
import typer
from typer.testing import CliRunner

from fp4serve_kernels._operands.sample import Reference, WrongResultError, check_roughly
from fp4serve_kernels._utils.devices import resolve_device
from fp4serve_server import __version__, cli
from fp4serve_server.cli.bench import cold_l2, suite
from fp4serve_server.cli.bench.shapes import LAYER_SHAPES, MoEShape
from tests.support.checkpoints import DATA
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.reference import Product
from tests.support.server import fp4serve

FREE_PORTS = ["--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]
FOR_ANOTHER_SERVER = {"FP4SERVE_MAX_UPLOAD_BYTES": "1", "FP4SERVE_CLIENT_TLS": "1"}


def test_demo(device, state_folder):
    done = fp4serve("demo", "--device", device, **FOR_ANOTHER_SERVER)
    assert done.returncode == 0, done.stderr
    assert "196,608 values match the float64 product" in done.stdout
    assert 'fp4serve_requests_total{operation="grouped_gemm",status="OK"}' in done.stdout
    assert not state_folder.exists()


@pytest.mark.endurance
def test_doctor(device):
    done = fp4serve("doctor", "--device", device, "--shape", "4x1024x512", COLUMNS="120")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\| (cpu|portable-8x32) +\| passed", done.stdout)
    assert ("| 4 x 128 " in done.stdout) == (device == "cuda")


def test_doctor_reports_what_it_can_of_a_gpu_that_it_cannot_use():
    done = fp4serve("doctor", "--device", "cuda", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert torch.__version__ in done.stdout
    assert "cannot use the GPU" in done.stderr


def test_bench_as_json(device):
    flags = ("--device", device, "--shapes", "G4", "--dtype", "float16", "--json")
    done = fp4serve("bench", *flags, **FOR_ANOTHER_SERVER)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    kernels, calls = results["kernels"]["G4"], results["calls"]["G4"]
    assert min(kernels["ours"], kernels["ours_fp4"]) > 0
    assert "cublas" not in kernels
    assert 0 < calls["kernel"] < calls["round_trip"]


def test_bench_of_a_layer(device, monkeypatch):
    monkeypatch.setitem(LAYER_SHAPES, "tiny", MoEShape(9, 8, 2, 256, 256))
    monkeypatch.setitem(cold_l2._COLD_BYTES, device, 1 << 20)
    results = suite.run_local(
        ["tiny"], ["kernels", "layers"], resolve_device(device), "bfloat16", None
    )
    times = results["layers"]["tiny"]
    assert "kernels" not in results
    assert not results["failures"]
    assert list(times)[:2] == ["ours", "ours_gemms"]
    assert min(times.values()) > 0


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["serve", "--listen", "50051"], "'50051' is not HOST:PORT"),
        (["serve", *FREE_PORTS, "--model", "/no/such"], "'/no/such' does not exist"),
        (["serve", "/models/qwen"], "a checkpoint goes after --model"),
        (["serve", "--model", "/models/qwen", "--quantize", "true"], "'true': a flag takes one"),
        (["serve", "--batch-bytes", "2 gigs"], "is not a size"),
        (["serve", "--max-message-bytes", "1.5GiB"], "1.5GiB is over 1GiB"),
        (["serve", "--stall-seconds", "nan"], "Invalid value for '--stall-seconds'"),
        (["bench", "127.0.0.1:1", "--seconds", "nan"], "Invalid value for '--seconds'"),
        (["demo", "--device", "gpu"], "device is 'gpu'"),
        (["demo", "--device", "cpu", "--kernel", "sm90"], "choose from cpu"),
        (["demo", "--device", "cuda"], "cannot use the GPU"),
        (["bench", "--shapes", "G1,G9"], "'G9' is not a shape"),
        (["bench", "--shapes", "G1", "--only", "layers"], "none of them is a shape of layers"),
        (["bench", "--only", "host"], "on a CPU, a call is all host time"),
        (["bench", "--only", "models"], "on a CPU, name the models' shapes"),
        (["bench", "127.0.0.1:1", "--shapes", "glm-up-1"], "glm-up-1 is not for an address"),
        (["bench", "--clients", "2"], "it needs an address"),
        (["bench", "127.0.0.1:1", "--kernel", "cpu"], "not for an address"),
        (["bench", "127.0.0.1:1", "--rows", "4"], "it needs --weights"),
        (["doctor", "--shape", "8,64"], "'8,64' is not E,N,K"),
        (["doctor", "--shape", "8,64,24"], "K = 24"),
        (["doctor", "--shape", "0,64,32"], "non-empty"),
        (["doctor", "--device", "cpu", "--kernel", "cutlass"], "a B200 and the `cutlass` extra"),
    ],
)
def test_a_mistake_is_explained_without_a_traceback(arguments, said):
    done = fp4serve(*arguments, CUDA_VISIBLE_DEVICES="", COLUMNS="200")
    assert done.returncode != 0
    assert said in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("size", "nbytes"), [("1048577", 2**20 + 1), ("64MiB", 2**26), (" 1.5 GB ", 15 * 10**8)]
)
def test_a_size_may_have_a_unit(size, nbytes):
    command = ["inspect", str(DATA / "ct_dsv3_w4a4"), "--json"]
    done = CliRunner().invoke(cli.app, command, env={"FP4SERVE_WORKSPACE_BYTES": size})
    assert json.loads(done.stdout)["bytes_needed"]["workspace"] == nbytes


def test_help_gives_sizes_in_units():
    shown = CliRunner().invoke(cli.app, ["serve", "-h"], env={"COLUMNS": "200"}).stdout
    assert re.search(r"--max-upload-bytes .*16GiB", shown)


def test_version():
    assert fp4serve("--version").stdout == f"fp4serve {__version__}\n"


def test_every_flag_has_its_variable():
    commands = typer.main.get_command(cli.app).commands
    assert list(commands) == ["serve", "demo", "bench", "doctor", "inspect", "build"]
    for command in commands.values():
        # With FP4SERVE_ADDRESS as its variable, a plain `bench` could load an engine's server.
        for option in (each for each in command.params if each.opts != ["address"]):
            name = "--model" if option.opts == ["path"] else option.opts[0]
            assert option.envvar == "FP4SERVE_" + name[2:].upper().replace("-", "_")


def test_importing_compiles_nothing_and_starts_no_cuda(tmp_path):
    program = (
        "import torch, fp4serve_client, fp4serve_kernels.gpumode, fp4serve_server.app;"
        "assert not torch.cuda.is_initialized()"
    )
    environment = os.environ | {"FP4SERVE_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert not list(tmp_path.iterdir())


def test_the_check_behind_demo_and_bench_can_fail(device):
    a, w = random_rows(300, 64, device=device), random_nvfp4(2, 300, 64, device=device)
    reference, right = Reference(a, w, [100, 200]), Product(a, w, [100, 200]).exact.bfloat16()
    reference.check(right, "it")
    check_roughly(right, reference.product, "it")
    for factor in (1 + 2**-6, torch.nan):
        wrong = right.clone()
        wrong[299, 0] *= factor
        with pytest.raises(WrongResultError, match="it: 1 of 90000"):
            reference.check(wrong, "it")
    with pytest.raises(WrongResultError):
        reference.check(right, "it", exact=True)
    with pytest.raises(WrongResultError):
        check_roughly(right * 1.05, reference.product, "it")
