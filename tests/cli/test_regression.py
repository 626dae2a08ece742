"""benchmarks/regression.py, which compares the transports' overhead with another checkout's."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support.bench_steps import BENCHMARKS

SLOW_CLIENT = """
import time

def _slow_moe(*arguments, moe=Client.moe, **options):
    time.sleep(0.05)
    return moe(*arguments, **options)

Client.moe = _slow_moe
"""


def regression(*arguments):
    command = [sys.executable, BENCHMARKS / "regression.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.examples
def test_each_side_runs_its_own_checkout(tmp_path):
    for package in ("client", "kernels", "proto", "server"):
        shutil.copytree(BENCHMARKS.parent / package, tmp_path / package)
    with (tmp_path / "client/fp4serve_client/_api.py").open("a") as source:
        source.write(SLOW_CLIENT)
    flags = ["--device", "cpu", "--payloads", "S", "--transports", "stream"]
    run = regression(tmp_path, *flags, "--pairs", "1", "--rounds", "3")
    assert run.returncode == ("MISSED" in run.stdout), run.stderr
    assert int(re.search(r"^S stream +baseline (\d+),", run.stdout)[1]) >= 50_000
    assert re.search(r"S stream over baseline +[\d.]+ +at most 1.05", run.stdout)


def test_a_folder_that_is_no_checkout_is_refused(tmp_path):
    run = regression(tmp_path)
    assert run.returncode == 2
    assert f"{tmp_path} is not a checkout: it has no client/" in run.stderr
