"""Tests finding nvcc, and the build cache. `make kernels` compiles the real kernels."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from fp4serve_kernels import DeviceError
from fp4serve_kernels._native import build, build_config, toolkit

SMALL = build_config.Library("small", (build_config.TranslationUnit("unit.cu"),))


def nvcc_of_release(folder, release):
    path = folder / f"nvcc-{release}"
    path.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
    path.chmod(0o755)
    return path


def test_an_old_nvcc_is_passed_over_and_named(tmp_path, monkeypatch):
    old, new = (nvcc_of_release(tmp_path, release) for release in ("12.4", "13.0"))
    monkeypatch.setattr(toolkit, "_candidates", lambda: [tmp_path / "absent", old, new])
    assert toolkit.find_nvcc() == new
    monkeypatch.setattr(toolkit, "_candidates", lambda: [old])
    with pytest.raises(DeviceError, match=r"needs nvcc 12\.8.*is release 12\.4.*pip install"):
        toolkit.find_nvcc()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "a $cache with spaces"
    monkeypatch.setenv("FP4SERVE_CACHE_DIR", str(folder))
    return folder


def test_without_nvcc_only_a_cached_library_will_do(cache, monkeypatch):
    monkeypatch.setattr(toolkit, "_candidates", list)
    with pytest.raises(DeviceError, match=r"none was found.*CUDA_HOME"):
        build.build_library()
    cache.mkdir()
    build.library_path().touch()
    assert build.build_library().parent == cache


def test_a_library_in_the_environment_needs_no_cache(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(toolkit, "_candidates", list)
    monkeypatch.setattr("sys.prefix", str(tmp_path))
    (installed := tmp_path / "lib" / build.library_path().name).parent.mkdir()
    installed.touch()
    assert build.build_library() == installed
    assert not cache.exists()


def test_the_name_follows_the_sources_and_flags_but_not_their_folder(tmp_path, monkeypatch):
    names = [build.library_path().name]
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "csrc"))
    assert build.library_path().name == names[0]
    (build.SOURCES / "ptx" / "mma.cuh").write_text("// changed")
    names.append(build.library_path().name)
    monkeypatch.setattr(build, "FLAGS", "-O2")
    assert len({*names, build.library_path().name}) == 3


@pytest.fixture
def unit(cache, tmp_path, monkeypatch):
    """Return the path of SMALL's one source file, which the real nvcc compiles."""
    (sources := tmp_path / "csrc").mkdir()
    monkeypatch.setattr(build, "SOURCES", sources)
    return sources / "unit.cu"


@pytest.mark.nvcc
def test_builders_that_race_compile_once_and_need_no_driver(unit, cache):
    unit.write_text("__global__ void kernel(int* x) { *x = 1; }")
    steps = []
    with ThreadPoolExecutor(3) as pool:
        (library,) = set(
            pool.map(build.build_library, [SMALL] * 3, [lambda *step: steps.append(step)] * 3)
        )
    assert steps == [(0, 2), (1, 2), (2, 2)]
    assert not [path for path in cache.iterdir() if path.is_dir()]
    assert "libcuda" not in subprocess.check_output(["ldd", library], text=True)


SPILLS = """
__global__ void __launch_bounds__(1024, 2) kernel(volatile float* x) {
  float kept[100];
  _Pragma("unroll") for (int i = 0; i < 100; ++i) kept[i] = x[i];
  _Pragma("unroll") for (int i = 0; i < 100; ++i) x[i] = kept[99 - i];
}
"""


@pytest.mark.nvcc
@pytest.mark.parametrize(("source", "said"), [("not C++", "error"), (SPILLS, "spill")], ids=len)
def test_a_failed_build_shows_the_compiler_s_words_and_publishes_nothing(unit, source, said):
    unit.write_text(source)
    with pytest.raises(DeviceError, match=f"(?s)could not compile.*unit.cu.*{said}"):
        build.build_library(SMALL)
    assert not build.library_path(SMALL).exists()


@pytest.mark.nvcc
def test_an_extra_needs_its_own_version_of_the_headers_or_a_cached_library(unit, cache):
    extra = SMALL._replace(cutlass="0.1")
    assert not build.is_wanted(extra)
    with pytest.raises(DeviceError, match=r"nvidia-cutlass 0\.1: the `cutlass` extra"):
        build.build_library(extra)
    build.library_path(extra).touch()
    assert build.is_wanted(extra)
    assert not build.is_wanted(SMALL._replace(cutlass="0.2"))


@pytest.mark.nvcc
def test_a_cache_that_cannot_be_written_is_named(unit, cache):
    cache.touch()
    with pytest.raises(DeviceError, match="Set FP4SERVE_CACHE_DIR"):
        build.build_library(SMALL)
