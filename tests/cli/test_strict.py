"""No setting is silently ignored."""

import argparse
import re
import sys

import pytest
import typer
from typer.testing import CliRunner

from fp4serve_server import cli
from tests.support.checkpoints import DATA
from tests.support.manual import ROOT

COMMANDS = typer.main.get_command(cli.app).commands
INSPECT = ["inspect", str(DATA / "ct_dsv3_w4a4")]
SERVE = ["serve", "--listen", "nowhere"]  # so that it stops in any case


def run(*arguments, **variables):
    return CliRunner().invoke(cli.app, arguments, env={"COLUMNS": "200"} | variables)


@pytest.mark.parametrize("name", [name for name, each in COMMANDS.items() if each.params])
def test_no_flag_may_be_given_twice(name):
    for option in (each for each in COMMANDS[name].params if each.opts[0].startswith("--")):
        flag = option.opts[0]
        spellings = [[flag]] if option.is_flag else [[flag, "1"], [f"{flag}=2"]]
        for second in spellings:
            done = run(name, *spellings[0], *second, "--help")  # which keeps it from running
            assert (done.exit_code, f"{flag} is given more than once" in done.stderr) == (2, True)


def test_a_value_that_looks_like_its_flag_is_not_a_repeat():
    assert run("serve", "--model", "--model", "--help").exit_code == 0


@pytest.mark.parametrize("value", ["fp4", ""])
def test_a_flag_overrides_its_variable(value):
    done = run(*INSPECT, "--activations", "16bit", FP4SERVE_ACTIVATIONS=value)
    assert "16bit activations (as asked)" in done.stdout


@pytest.mark.parametrize("name", ["REVISION", "ACTIVATIONS", "EXPERTS", "BATCH_INVARIANT"])
def test_an_empty_variable_is_an_error(name):
    assert f"FP4SERVE_{name} is empty" in run(*SERVE, **{f"FP4SERVE_{name}": ""}).stderr


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("WEIGHTS_TOKEN", "did you mean FP4SERVE_WEIGHTS_TOKENS?"),
        ("store", "did you mean FP4SERVE_STORE?"),
        ("XYZ", "unset it"),
    ],
)
def test_an_unknown_variable_is_an_error(name, said):
    done = run(*SERVE, **{f"FP4SERVE_{name}": "x"})
    assert f"FP4SERVE_{name} is not a setting: {said}" in done.stderr


def test_the_variables_of_other_commands_the_client_and_kubernetes_pass():
    pinned = (ROOT / "tests/interface/pinned.txt").read_text()
    names = re.findall(r"^variable FP4SERVE_(\w+)", pinned, re.MULTILINE)
    names += ["TOP_K", "PORT", "PORT_50051_TCP_ADDR", "SERVICE_HOST", "V3_SERVICE_PORT_GRPC"]
    done = run(*INSPECT, **{f"FP4SERVE_{name}": "1" for name in names})
    assert done.exit_code == 0, done.stderr


def test_the_benchmarks_refuse_a_repeated_flag(module, monkeypatch, capsys):
    parser = argparse.ArgumentParser()
    parser.add_argument("--shapes")
    monkeypatch.setattr(sys, "argv", ["script", "--shapes", "G1", "--shapes=G2"])
    with pytest.raises(SystemExit):
        module("arguments").parse(parser)
    assert "--shapes is given more than once" in capsys.readouterr().err
