"""The Compose stack, as Compose renders it. No container runs: programs get what it would give."""

import contextlib
import functools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path, PurePosixPath

import pytest
import yaml

from fp4serve_client import Client
from tests.integrations.models import tiny_granite
from tests.support.checkpoints import DATA, SECOND
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.manual import GRANITE, ROOT, example
from tests.support.programs import needs
from tests.support.reference import Product
from tests.support.server import fp4serve

pytestmark = [pytest.mark.deploy, needs("docker-compose")]

LOOPBACK = {"FP4SERVE_LISTEN": "127.0.0.1:0", "FP4SERVE_METRICS": "127.0.0.1:0"}


@functools.cache
def rendered(**settings):
    command = ["docker-compose", "--env-file", os.devnull, "config", "--format", "json"]
    done = subprocess.run(
        command,
        cwd=ROOT / "deploy" / "compose",
        env={"PATH": os.environ["PATH"], **settings},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")  # an unset variable is only a warning
    return json.loads(done.stdout)["services"]


def mounted(service):
    """The host's files, by their paths in the container."""
    binds = [mount for mount in service["volumes"] if mount["type"] == "bind"]
    assert all(mount["read_only"] for mount in binds)
    return {PurePosixPath(mount["target"]): Path(mount["source"]) for mount in binds}


def address_of(name, index=0):
    return f"{name}:{rendered()[name]['ports'][index]['target']}"


def as_on_the_host(service, folder):
    """Its arguments and variables, with mounts where they are here, and volumes in the folder."""
    swaps = {mount["target"]: str(folder / mount["source"]) for mount in service["volumes"]}
    variables = {k: swaps.get(v, v) for k, v in service["environment"].items() if v is not None}
    return [swaps.get(word, word) for word in service["command"]], variables | LOOPBACK


@contextlib.contextmanager
def started(service, folder):
    arguments, variables = as_on_the_host(service, folder)
    command = [sys.executable, "-m", "fp4serve_server"]
    command += ["cpu" if word == "cuda" else word for word in arguments]
    environment = os.environ | variables
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = re.match(r"Serving on (\S+)", process.stdout.readline())
            assert ready, "the server did not start"
            with Client(ready[1]) as client:
                yield client
        finally:
            process.terminate()


def test_every_file_that_it_names_exists():
    """Docker would make a folder in place of a missing one."""
    build = rendered()["fp4serve"]["build"]
    files = [path for service in rendered().values() for path in mounted(service).values()]
    for path in (Path(build["context"], build["dockerfile"]), *files):
        assert path.is_file(), path


def test_ports_are_published_on_loopback_alone():
    services = rendered().values()
    assert {port.get("host_ip") for each in services for port in each["ports"]} == {"127.0.0.1"}
    assert not any("network_mode" in each for each in services)


def test_other_peoples_images_are_pinned():
    for name in ("prometheus", "grafana"):
        assert re.fullmatch(rf"\w+/{name}:v?\d+\.\d+\.\d+", rendered()[name]["image"])


@needs("promtool")
def test_prometheus_finds_its_rules_and_the_server(tmp_path):
    service = rendered()["prometheus"]
    for target, source in mounted(service).items():
        (copy := tmp_path / target.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)
    flags = dict(flag.split("=") for flag in service["command"])
    path = tmp_path / flags["--config.file"].lstrip("/")
    done = subprocess.run(["promtool", "check", "config", path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"[1-9]\d* rules found", done.stdout)

    metrics = address_of("fp4serve", 1)
    for job in yaml.safe_load(path.read_text())["scrape_configs"]:
        assert job["static_configs"] == [{"targets": [metrics]}]
    dockerfile = (ROOT / "Dockerfile").read_text()
    for variable, address in {"LISTEN": address_of("fp4serve"), "METRICS": metrics}.items():
        assert f"FP4SERVE_{variable}={address.replace('fp4serve', '0.0.0.0')}" in dockerfile


def test_grafana_finds_prometheus_and_the_dashboard():
    service = rendered()["grafana"]
    files = mounted(service)

    def only_file_in(folder):
        (path,) = [path for path in files if path.parent == PurePosixPath(folder)]
        return path, yaml.safe_load(files[path].read_text())

    (source,) = only_file_in("/etc/grafana/provisioning/datasources")[1]["datasources"]
    (provider,) = only_file_in("/etc/grafana/provisioning/dashboards")[1]["providers"]
    path, board = only_file_in(provider["options"]["path"])
    assert service["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"] == str(path)
    assert [v["query"] for v in board["templating"]["list"] if v["type"] == "datasource"] == [
        source["type"]
    ]
    assert source["url"] == f"http://{address_of('prometheus')}"
    config = mounted(rendered()["prometheus"])[PurePosixPath("/etc/prometheus/prometheus.yml")]
    interval = yaml.safe_load(config.read_text())["global"]["scrape_interval"]
    assert source["jsonData"]["timeInterval"] == interval


def test_it_reserves_a_gpu_and_fails_without_one(tmp_path):
    service = rendered()["fp4serve"]
    (wanted,) = service["deploy"]["resources"]["reservations"]["devices"]
    assert wanted == {"driver": "nvidia", "count": 1, "capabilities": ["gpu"]}
    arguments, variables = as_on_the_host(service, tmp_path)
    assert arguments[arguments.index("--device") + 1] == "cuda"
    assert "--allow-unauthenticated" in arguments  # in a container, it listens beyond loopback
    done = fp4serve(*arguments, **variables, CUDA_VISIBLE_DEVICES="")
    assert done.returncode != 0
    assert "cuda" in done.stderr.lower()


def test_with_no_settings_it_serves_and_keeps_uploads_in_a_volume(tmp_path):
    a, w = random_rows(5, 64), random_nvfp4(2, 32, 64)
    with started(rendered()["fp4serve"], tmp_path) as client:
        assert client.list_weights() == []
        client.put_weights("w", w)
    with started(rendered()["fp4serve"], tmp_path) as client:
        Product(a, w, [2, 3]).check(client.grouped_gemm(a, "w", [2, 3]))


def test_it_serves_part_of_a_checkpoint_folder(tmp_path):
    folder = str(DATA / "mo_qwen3_w4a16_odd")
    service = rendered(CHECKPOINT_FOLDER=folder, FP4SERVE_LAYERS="1")["fp4serve"]
    with started(service, tmp_path) as client:
        assert [weights.name for weights in client.list_weights()] == [SECOND]


def test_a_hugging_face_id_reaches_the_server_with_its_token():
    settings = {"FP4SERVE_MODEL": "owner/name", "FP4SERVE_QUANTIZE": "true", "HF_TOKEN": "made-up"}
    settings["FP4SERVE_REVISION"] = "v1"
    assert settings.items() <= rendered(**settings)["fp4serve"]["environment"].items()


def test_the_settings_on_the_page_start_a_server(tmp_path):
    change, *starts = example("docs/deployment.md", "docker compose up").splitlines()
    assert change == "cd deploy/compose"
    models = {
        "/models/Qwen3-30B-A3B-NVFP4": str(DATA / "mo_qwen3_w4a4"),
        GRANITE: str(tiny_granite().save(tmp_path / "granite")),
    }
    for layers, line in enumerate(starts):  # none, Qwen3's one, and Granite's two
        settings = (each.split("=") for each in line.partition("docker compose up")[0].split())
        service = rendered(**{name: models.get(value, value) for name, value in settings})[
            "fp4serve"
        ]
        with started(service, tmp_path) as client:
            assert len(client.list_weights()) == layers
