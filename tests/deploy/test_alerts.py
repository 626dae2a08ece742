"""The alerts, under promtool and against a real server."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from fp4serve_client import Client
from tests.support.programs import needs
from tests.support.prometheus import FOLDER, scraping, shipped_config
from tests.support.server import serving, wait_until

PAGE = (Path(__file__).parents[2] / "docs" / "observability.md").read_text()
(GROUP,) = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"]
RULES = {rule["alert"]: rule for rule in GROUP["rules"]}


@needs("promtool")
@pytest.mark.parametrize(
    "command", ["check rules --lint-fatal alerts.yml", "test rules alerts.test.yml"]
)
def test_promtool_finds_no_fault(command):
    done = subprocess.run(["promtool", *command.split()], cwd=FOLDER, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def test_each_alert_has_a_case_in_which_it_fires_and_one_in_which_it_does_not():
    tests = yaml.safe_load((FOLDER / "alerts.test.yml").read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    covered = {(case["alertname"], bool(case.get("exp_alerts"))) for case in cases}
    assert covered == {(name, fires) for name in RULES for fires in (True, False)}


def test_the_manual_says_what_each_alert_says_to_do():
    rows = re.findall(r"^\| `(Fp4serve\w+)` \| (\w+) \| .* \| (.*) \|$", PAGE, re.MULTILINE)
    assert [(name, severity, action.replace("`", "")) for name, severity, action in rows] == [
        (name, rule["labels"]["severity"], rule["annotations"]["action"].replace("`", ""))
        for name, rule in RULES.items()
    ]


@pytest.fixture(scope="module")
def watched(device):
    with serving(device) as server, scraping([server], shipped_config()) as prometheus:
        wait_until(lambda: prometheus.query("fp4serve_server_info"))
        yield server, prometheus


@needs("prometheus")
@pytest.mark.parametrize("name", RULES)
def test_a_new_server_exports_every_series_that_a_rule_selects(watched, name):
    expression = RULES[name]["expr"]
    selectors = re.findall(r"\w+\{.*?\}", expression, re.DOTALL)
    assert len(selectors) == len(re.findall(r"\b(up|fp4serve_\w+|process_\w+)\b", expression)) > 0
    for selector in selectors:
        wait_until(lambda selector=selector: watched[1].query(selector), seconds=10)


@needs("prometheus")
@pytest.mark.parametrize("name", ["Fp4serveErrors", "Fp4serveBusy", "Fp4serveOutOfRoom"])
def test_a_healthy_server_has_ratios_of_zero(watched, name):
    """They would be absent if the labels of a real server's two sides did not match."""
    server, prometheus = watched
    ratio = RULES[name]["expr"].rpartition(">")[0]

    def is_zero():
        client.list_weights()
        return {each.values[0] for each in prometheus.query(ratio)} == {0}

    with Client(server.address) as client:
        wait_until(is_zero)


@needs("prometheus")
def test_no_alert_is_even_pending_on_a_healthy_server(watched):
    def states():
        (group,) = watched[1].ask("rules")["groups"]
        return {rule["name"]: (rule["health"], rule["state"]) for rule in group["rules"]}

    wait_until(lambda: states() == dict.fromkeys(RULES, ("ok", "inactive")))
