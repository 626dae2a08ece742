"""`fp4serve inspect`, and the flags that it shares with `serve`."""

import json

import pytest
import torch
from typer.testing import CliRunner

from fp4serve_proto.checkpoints.reader.plan import ModelPlan
from fp4serve_server import cli
from fp4serve_server.models.checkpoints import report
from tests.support.checkpoints import DATA, FIRST, SECOND, Checkpoint


def fp4serve(*arguments, **variables):
    arguments, variables = list(map(str, arguments)), {"COLUMNS": "200"} | variables
    return CliRunner().invoke(cli.app, arguments, env=variables, catch_exceptions=False)


def test_a_sound_checkpoint():
    done = fp4serve("inspect", DATA / "mo_llama4_w4a4")
    assert done.exit_code == 0
    for said in (
        "model.layers.0.feed_forward.experts: ModelOpt fused; experts 0-3 of 4, H = 128, I = 96",
        "swiglu, router weight on the input; fp4 activations (on a GPU with FP4 tensor cores)",
        "model.layers.0.feed_forward.shared_expert: shared experts are left to the client",
        "2.0 GiB of workspace",
    ):
        assert said in done.stdout


def test_as_json_with_a_selection():
    flags = ["--json", "--layers", " 1 - 3,7", "--activations", "16bit", "--workspace-bytes", 2**20]
    done = fp4serve("inspect", DATA / "mo_gptoss_w4a4", *flags, FP4SERVE_EXPERTS="3")
    report = json.loads(done.stdout)
    (layer,), needed = report["layers"], report["bytes_needed"]
    shown = {"name": SECOND, "first_expert": 3, "experts": 1, "hidden": 160, "intermediate": 96}
    shown |= {"activation": "swiglu_oai", "limit": 7, "has_bias": True, "activations": "16bit"}
    assert shown.items() <= layer.items()
    assert report["skipped"] == [{"name": FIRST, "reason": "not in --layers"}]
    assert needed["layers"] > 3 * 160 * 96 * 4.5 / 8
    assert needed["total"] == needed["layers"] + (385 << 20)


def test_an_unknown_model_type_needs_its_activation_stated(tmp_path):
    checkpoint = Checkpoint.copy_of("mo_qwen3_w4a4")
    checkpoint.config["model_type"] = "new"
    done = fp4serve("inspect", checkpoint.save(tmp_path))
    assert done.exit_code == 1
    assert "model_type 'new'" in done.stdout
    assert "--expert-activation" in done.stdout
    flags = ["--json", "--expert-activation", "swiglu_oai, alpha=1.5, limit=4"]
    (layer,) = json.loads(fp4serve("inspect", tmp_path, *flags).stdout)["layers"]
    assert (layer["activation"], layer["limit"], layer["alpha"]) == ("swiglu_oai", 4, 1.5)


def test_the_faults_of_every_layer_are_listed(tmp_path):
    checkpoint = Checkpoint.copy_of("mo_qwen3_w4a16_odd")
    checkpoint.drop(missing := f"{FIRST}.4.up_proj.weight_scale_2")
    for expert in range(6):
        checkpoint.tensors[f"{SECOND}.{expert}.down_proj.weight_scale_2"].fill_(torch.nan)
    done = fp4serve("inspect", checkpoint.save(tmp_path))
    faults = json.loads(fp4serve("inspect", tmp_path, "--json").stdout)["faults"]
    assert done.exit_code == 1
    assert all(fault in done.stdout for fault in faults)
    assert faults[0] == f"{missing} is missing"
    assert faults[1].startswith(f"{SECOND}.0.down_proj.weight_scale_2 is nan")
    assert faults[5:] == [f"{SECOND} has 2 more faults"]


def test_a_checkpoint_that_cannot_be_opened_still_gives_json(tmp_path):
    done = fp4serve("inspect", tmp_path, "--json")
    assert done.exit_code == 1
    assert "has no config.json" in json.loads(done.stdout)["faults"][0]


def test_names_that_differ_in_a_number_are_told_together():
    reasons = {f"model.layers.{number}.mlp": "one" for number in (3, 4, 5, 9, 11, 12)}
    plan = ModelPlan(skipped=reasons | {"model.layers.6.mlp": "another", "mtp.experts": "one"})
    assert dict(report.skipped(plan)) == {
        "model.layers.{3-5,9,11-12}.mlp": "one",
        "model.layers.6.mlp": "another",
        "mtp.experts": "one",
    }


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["inspect", ".", "--layers", "3-1"], "'3-1' is not"),
        (["inspect", ".", "--layers", "1,,2"], "'' is not"),
        (["inspect", ".", "--layers", ""], "'' is not"),
        (["inspect", ".", "--experts", "0-3,8-11"], "one rising range"),
        (["inspect", ".", "--experts", "-1"], "'-1' is not"),
        (["inspect", ".", "--expert-activation", ""], "'' is not a function"),
        (["inspect", ".", "--expert-activation", "swiglu,7"], "is not a function"),
        (["inspect", ".", "--expert-activation", "swiglu,beta=1"], "is not a function"),
        (["inspect", ".", "--expert-activation", "swiglu,limit=1,limit=2"], "is not a function"),
        (
            ["serve", "--listen", "x", "--expert-activation", "geglu"],
            "-activation: it needs --model",
        ),
        (["serve", "--listen", "x", "--layers", "0"], "--layers: it needs --model"),
        (["serve", "--listen", "x", "--experts", "0"], "--experts: it needs --model"),
        (["serve", "--listen", "x", "--quantize"], "--quantize: it needs --model"),
    ],
)
def test_a_mistake_in_a_selection(arguments, said):
    done = fp4serve(*arguments)
    assert done.exit_code == 2
    assert said in done.stderr
