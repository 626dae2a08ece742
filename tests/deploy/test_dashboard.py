"""The committed dashboard. Its queries go, as Grafana would send them, to a real Prometheus."""

import contextlib
import itertools
import json
import math
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

from fp4serve_client import Client
from tests.support.checkpoints import DATA
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.layers import random_layer
from tests.support.programs import needs
from tests.support.prometheus import instance_of, quickened, scraping, shipped_config, spelt
from tests.support.server import refused, serving, wait_until
from tests.support.wire import RawStream

FOLDER = Path(__file__).parents[2] / "deploy" / "grafana"
BOARD = json.loads((FOLDER / "fp4serve.json").read_text())
(SOURCE,) = yaml.safe_load((FOLDER / "datasources.yaml").read_text())["datasources"]
PANELS = {panel["title"]: panel for panel in BOARD["panels"] if panel["type"] != "row"}
VARIABLES = {variable["name"]: variable for variable in BOARD["templating"]["list"]}
BY_LAYER = [title for title, panel in PANELS.items() if "layer" in json.dumps(panel["targets"])]

SHARDED, REPLICATED, ALONE = (f"model.layers.{index}.mlp.experts" for index in range(3))
# For each server and layer, the first of the four experts that it holds, and those that get tokens.
LOADS = [
    {SHARDED: (0, [0, 1, 2, 3]), REPLICATED: (0, [0])},
    {SHARDED: (4, []), REPLICATED: (0, [1]), ALONE: (0, [0, 1, 2, 3])},
]
# The wait paces the load, and fills the queue.
FLAGS = ["--max-streams=1", "--max-wait-us=20000", "--activations=fp4"]
SLOWEST_SCRAPE = quickened("1m")


def substituted(text, **chosen):
    """All is its own value as it stands. Others are escaped for a regex, and again for a string."""

    def pattern(match):
        if match[1] not in chosen:
            return VARIABLES[match[1]]["allValue"]
        values = [re.sub(r"[][$^*{}+?.()|]", r"\\\\\g<0>", value) for value in chosen[match[1]]]
        return values[0] if len(values) == 1 else f"({'|'.join(values)})"

    return re.sub(r"\$(\w+)", pattern, text)


class Viewer:
    """Looks at the time from `start` to `end`, in which the servers were under load."""

    def __init__(self, prometheus, instances, start, end):
        self.prometheus, self.instances, self.start, self.end = prometheus, instances, start, end

    def target(self, target, **chosen):
        step = quickened(target.get("interval", SOURCE["jsonData"]["timeInterval"]))
        query = substituted(target["expr"].replace("$__rate_interval", spelt(4 * step)), **chosen)
        if target["instant"]:
            return self.prometheus.query(query, time=self.end)
        start = self.end - (self.end - self.start) // step * step
        return self.prometheus.query(query, start=start, end=self.end + step / 2, step=step)

    def panel(self, title, **chosen):
        """Each line's last value, by its legend."""
        return {
            legend(target, series.labels): series.values[-1]
            for target in PANELS[title]["targets"]
            for series in self.target(target, **chosen)
        }

    def options(self, name, **chosen):
        query = substituted(VARIABLES[name]["query"], **chosen)
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
        return set(self.prometheus.ask(f"label/{label}/values", {"match[]": selector}))


def legend(target, labels):
    text = re.sub(r"\{\{(\w+)\}\}", lambda match: labels[match[1]], target["legendFormat"])
    return text or str(labels)


def load(server, layers, stop):
    with Client(server.address, transport="stream") as client:
        client.put_weights("w", random_nvfp4(2, 64, 64))
        clipping = {"input_scale": 1e-4, "down_input_scale": 1.0}
        for name, (first, _) in layers.items():
            client.put_weights(name, random_layer(4, 32, 16, first_expert=first, **clipping))
        routes = {name: torch.tensor([ids] * 4) for name, (_, ids) in layers.items() if ids}
        while not stop.is_set():
            client.grouped_gemm(random_rows(8, 64), "w", [5, 3])
            for name, ids in routes.items():
                client.moe(name, random_rows(len(ids), 32), ids, torch.ones(ids.shape))
            with refused("NOT_FOUND"):
                client.grouped_gemm(random_rows(1, 64), "none", [1])
            with refused("RESOURCE_EXHAUSTED", "busy"), RawStream(server) as one_too_many:
                next(one_too_many.replies)


@pytest.fixture(scope="module")
def viewer(device):
    """Of two servers, and a third that is down."""
    stop, end = threading.Event(), 0

    def has_enough():
        nonlocal end
        assert not any(each.done() and not each.result() for each in loads)
        end = round(time.time() - SLOWEST_SCRAPE)  # no scrape from before then is still under way
        scrapes = f"count_over_time(fp4serve_expert_tokens_total[{spelt(4 * SLOWEST_SCRAPE)}])"
        query = f"count({scrapes} >= 3) == {4 * sum(map(len, LOADS))} and sum(up) == 4"
        return prometheus.query(query, time=end)

    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(serving(device, *FLAGS)) for _ in LOADS]
        deaf = stack.enter_context(socket.socket())
        deaf.bind(("127.0.0.1", 0))
        targets = [*servers, SimpleNamespace(metrics_url="//{}:{}".format(*deaf.getsockname()))]
        prometheus = stack.enter_context(scraping(targets, shipped_config()))
        with ThreadPoolExecutor() as pool:
            loads = [pool.submit(load, *each, stop) for each in zip(servers, LOADS, strict=True)]
            try:
                wait_until(has_enough, seconds=90)
            finally:
                stop.set()
        yield Viewer(prometheus, [*map(instance_of, targets)], end - 2 * SLOWEST_SCRAPE, end)


def test_the_json_is_what_the_generator_makes(tmp_path):
    pytest.importorskip("grafana_foundation_sdk")
    subprocess.run([sys.executable, FOLDER / "generate.py", tmp_path / "made"], check=True)
    assert json.loads((tmp_path / "made").read_text()) == BOARD, "run `make dashboard`"


def test_panels_fill_the_grid_and_have_ids_of_their_own():
    cells = [
        cell
        for at in (panel["gridPos"] for panel in BOARD["panels"])
        for cell in itertools.product(
            range(at["y"], at["y"] + at["h"]), range(at["x"], at["x"] + at["w"])
        )
    ]
    assert sorted(cells) == list(itertools.product(range(len(cells) // 24), range(24)))
    assert len({panel["id"] for panel in BOARD["panels"]}) == len(BOARD["panels"])
    assert len(PANELS) == sum(panel["type"] != "row" for panel in BOARD["panels"])


def test_every_query_goes_to_the_chosen_data_source():
    assert VARIABLES["datasource"]["query"] == SOURCE["type"]
    targets = [target for panel in PANELS.values() for target in panel["targets"]]
    for each in (*PANELS.values(), *targets, VARIABLES["instance"], VARIABLES["layer"]):
        assert each["datasource"] == {"type": SOURCE["type"], "uid": "${datasource}"}


@needs("prometheus")
@pytest.mark.parametrize("title", PANELS)
def test_every_query_of_a_panel_returns_data(viewer, device, title):
    legends = []
    for target in PANELS[title]["targets"]:
        found = viewer.target(target)
        assert found, target["expr"]
        for series in found:  # NaN is a gap, where no call ended in a window
            assert any(map(math.isfinite, series.values)), series
            assert not any(value < 0 or math.isinf(value) for value in series.values), series
        legends += [legend(target, series.labels) for series in found]

        moved = any(value > 0 for series in found for value in series.values)
        healthy = title in ("Server faults", "Excluded kernels", "Servers")
        if healthy or (device == "cpu" and "gpu_memory" in target["expr"]):
            assert not moved, found
        elif title != "Slow launches":  # which depends on what else the machine is doing
            assert moved, found
    assert len(set(legends)) == len(legends)


@needs("prometheus")
def test_the_variables_offer_what_there_is(viewer):
    first, second, _ = viewer.instances
    assert viewer.options("instance") == set(viewer.instances)
    assert viewer.options("layer") == {SHARDED, REPLICATED, ALONE}
    assert viewer.options("layer", instance=[first]) == {SHARDED, REPLICATED}
    assert viewer.options("layer", instance=[first, second]) == {SHARDED, REPLICATED, ALONE}


@needs("prometheus")
def test_every_panel_shows_only_the_chosen_servers(viewer):
    first, second, down = viewer.instances
    for title in PANELS:
        shown = viewer.panel(title, instance=[first])
        assert shown, title
        assert not any(second in name or ALONE in name for name in shown), title
        without_data = {"Serving": {title: 0}, "Down or starting": {title: 1}}.get(title, {})
        assert viewer.panel(title, instance=[down]) == without_data
    assert viewer.panel("Serving", instance=[first, down]) == {"Serving": 1}
    assert viewer.panel("Serving") == {"Serving": 2}


@needs("prometheus")
@pytest.mark.parametrize("layers", [{ALONE}, {SHARDED, REPLICATED}], ids=["one", "two"])
def test_panels_of_layers_show_only_the_chosen_ones(viewer, layers):
    assert BY_LAYER
    for title in BY_LAYER:
        assert {name.split()[0] for name in viewer.panel(title, layer=layers)} == layers, title


@needs("prometheus")
def test_imbalance_tells_shards_from_replicas(viewer):
    within, between, of_all = (
        viewer.panel(f"Imbalance {kind}")
        for kind in ("within a server", "between servers", "of all experts")
    )
    # One shard has all of the tokens, and spreads them evenly.
    assert [within[SHARDED], between[SHARDED], of_all[SHARDED]] == pytest.approx([1, 2, 2])
    # Each replica has about half, all for an expert of its own.
    assert within[REPLICATED] == pytest.approx(4)
    assert 1 <= between[REPLICATED] < 1.75
    assert 2 <= of_all[REPLICATED] < 3.5
    assert viewer.panel("Idle experts") == {SHARDED: 4, REPLICATED: 2, ALONE: 0}


@needs("prometheus")
def test_refusals_show_by_their_cause(viewer):
    def moving(title):
        return {name for name, value in viewer.panel(title).items() if value > 0}

    assert moving("Failures") == {"NOT_FOUND", "RESOURCE_EXHAUSTED"}
    assert moving("Told to wait") == {"streams"}
    assert viewer.panel("Limits taken")["streams"] == 1


@needs("prometheus")
def test_servers_are_counted_by_their_checkpoint():
    (target,) = PANELS["Models"]["targets"]
    with (
        serving("cpu", "--model", str(DATA / "mo_qwen3_w4a4")) as server,
        scraping([server], shipped_config()) as prometheus,
    ):
        wait_until(lambda: prometheus.query(substituted(target["expr"])))
        (row,) = prometheus.query(substituted(target["expr"]))
    assert (row.labels["model"].endswith("mo_qwen3_w4a4"), row.values[-1]) == (True, 1)
    assert row.labels["digest"]
