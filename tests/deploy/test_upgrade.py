"""Releases of the chart as it was in 0.1.0, upgraded to this one."""

import json
import re
import subprocess

import pytest

from tests.support.cluster import needs_cluster
from tests.support.helm import CHART, LEAST, MODEL, Refusal, run
from tests.support.manual import ROOT

pytestmark = [pytest.mark.deploy, needs_cluster]

RELEASE = "8dd632e"
OWN_STORE = {
    "extraArgs": ["--store", "/var/lib/fp4serve"],
    "extraVolumes": [{"name": "store", "persistentVolumeClaim": {"claimName": "uploads"}}],
    "extraVolumeMounts": [{"name": "store", "mountPath": "/var/lib/fp4serve"}],
}


@pytest.fixture
def install_old(space, tmp_path):
    chart = CHART.relative_to(ROOT)
    archive = subprocess.run(["git", "archive", RELEASE, chart], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {RELEASE} in git's history")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)

    def install(**values):
        given = json.dumps({key: LEAST[key] for key in ("image", "tokens")} | values)
        command = ["helm", "install", "moe", tmp_path / chart, "-n", space.name, "--values", "-"]
        run(*command, given=given, kubeconfig=space.kubeconfig)

    return install


def spec_of(space):
    (statefulset,) = space.all("statefulsets")
    return statefulset["spec"]


@pytest.mark.parametrize("flags", [(), ("--reuse-values",)], ids=["values", "reused"])
def test_one_that_serves_a_model_upgrades_in_place(space, install_old, flags):
    install_old(model=MODEL, shards=2)
    for name in space.pods(2):
        space.report(name)
    assert "refuse them" in space.install(*flags, model=MODEL, shards=2)
    assert "volumeClaimTemplates" not in spec_of(space)


def test_one_with_a_store_of_its_own_keeps_it(space, install_old):
    install_old(**OWN_STORE)
    space.install(**OWN_STORE)
    (container,) = spec_of(space)["template"]["spec"]["containers"]
    assert [each for each in container["args"] if "--store" in each] == ["--store"]
    mounts = [each for each in container["volumeMounts"] if "/var/lib" in each["mountPath"]]
    assert mounts == OWN_STORE["extraVolumeMounts"]


def test_one_that_kept_uploads_in_memory_is_told_the_step(space, install_old):
    install_old()
    with pytest.raises(Refusal, match="--reset-then-reuse-values"):
        space.install("--reuse-values")
    with pytest.raises(Refusal, match="from no claims to claims of 200Gi") as caught:
        space.install()
    space.install(extraArgs=["--no-store"])
    run(*re.search("`(.*)`", str(caught.value))[1].split(), kubeconfig=space.kubeconfig)
    space.install("--reset-then-reuse-values", extraArgs=[])
    space.pods(1, lambda pod: "store-moe-0" in str(pod["spec"]["volumes"]))
    space.install(replicas=2)
    space.pods(2)
    with pytest.raises(Refusal, match="from claims of 200Gi to claims of 1Ti"):
        space.install(store={"size": "1Ti"})
