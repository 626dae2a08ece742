"""Follows the README's steps in an empty environment, installing the last commit."""

import subprocess
import sys
import venv

import pytest

from tests.support.first_steps import take_first_steps
from tests.support.manual import ROOT, Terminal, example
from tests.support.programs import needs

pytestmark = [pytest.mark.install, needs("curl")]

# The name is a hash of the CUDA sources, so it shows that they all came along.
LIBRARY = "from fp4serve_kernels._native.build import library_path; print(library_path().name)"
DEMO_PASSED = "values match the float64 product"


@pytest.fixture
def clone(tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, folder := tmp_path / "clone"], check=True)
    return folder


def empty_environment(folder, clone):
    venv.create(folder / "venv", with_pip=True)
    terminal = Terminal(folder, "auto", folder / "venv" / "bin")
    terminal.variables["PIP_CONSTRAINT"] = str(clone / "constraints.txt")
    return terminal


def test_make_in_a_fresh_clone(clone):
    terminal = Terminal(clone, "auto", clone / ".venv" / "bin")
    for name in ("MAKEFLAGS", "MAKELEVEL"):
        terminal.variables.pop(name, None)
    terminal.variables["PYTEST_ADDOPTS"] = "tests/interface"  # the rest has just been run here
    printed = terminal.run(example("README.md", "make demo"))
    assert (DEMO_PASSED in printed, " passed" in printed) == (True, True)
    take_first_steps(terminal, example("README.md", "fp4serve serve").splitlines()[1])


@pytest.mark.parametrize("source", ["clone", "wheel", "git"])
def test_pip_install(source, clone, tmp_path):
    terminal = empty_environment(tmp_path, clone)
    if source == "wheel":
        build = [sys.executable, "-m", "build", "--quiet", "--outdir", tmp_path, clone]
        subprocess.run(build, check=True)
    bare, with_extra = {
        "clone": [clone, f"{clone}[transformers]"],
        "wheel": [wheel := next(tmp_path.glob("*.whl"), None), f"{wheel}[transformers]"],
        "git": [f"git+file://{clone}", f"fp4serve[transformers] @ git+file://localhost{clone}"],
    }[source]
    terminal.run(f"pip install --quiet '{bare}'")
    assert DEMO_PASSED in terminal.run("fp4serve demo")
    assert terminal.python(LIBRARY) == terminal.run(f"cd {clone}/kernels; python -c '{LIBRARY}'")
    terminal.swaps["pip install '.[transformers]'"] = f"pip install '{with_extra}'"
    take_first_steps(terminal, example("README.md", "pip install"))
