"""What `--shards` gives each server, and the fingerprints that tell checkpoints apart."""

import json

import pytest

from fp4serve_proto.checkpoints.reader.files import CheckpointFiles
from fp4serve_proto.checkpoints.reader.options import Partition
from fp4serve_server.models.checkpoints.fingerprints import compute_fingerprints
from tests.support.checkpoints import DATA, FIRST, SECOND, Checkpoint, by_layer, plan_of, refusal
from tests.support.server import fp4serve

TWO_LAYERS = "mo_qwen3_w4a16_odd"


@pytest.mark.parametrize(("count", "shards"), [(256, 4), (58, 4), (384, 5), (7, 7), (3, 1)])
def test_the_shares_are_even_and_hold_everything_once(count, shards):
    runs = [Partition(index, shards).of(range(count), "things") for index in range(shards)]
    assert [item for run in runs for item in run] == list(range(count))
    assert max(map(len, runs)) - min(map(len, runs)) <= 1


def test_more_shards_than_there_are_things_to_share():
    said = refusal(DATA / TWO_LAYERS, expert_partition=Partition(0, 7))
    assert f"--shards is 7, but there are only 6 experts in {FIRST}" in said
    said = refusal(DATA / TWO_LAYERS, layer_partition=Partition(0, 2), layers=[range(1)])
    assert "--shards is 2, but there are only 1 layers to serve" in said


def test_layers_that_nobody_serves_are_in_no_share(tmp_path):
    checkpoint = Checkpoint.copy_of(TWO_LAYERS)
    for name, tensor in list(checkpoint.tensors.items()):
        if name.startswith(SECOND) and name.endswith(".weight"):
            for draft in ("layers.2.", "layers.3."):
                checkpoint.tensors[name.replace("layers.1.", draft)] = tensor.bfloat16()
    plans = [plan_of(checkpoint.save(tmp_path), layer_partition=Partition(n, 2)) for n in range(2)]
    assert [[layer.name for layer in plan.layers] for plan in plans] == [[FIRST], [SECOND]]
    assert [plan.layers_elsewhere for plan in plans] == [[SECOND], [FIRST]]


def test_the_ordinal_wraps_around():
    flags = ("--json", "--shards=4", "--ordinal=5", "--shard-by=experts")
    done = fp4serve("inspect", str(DATA / TWO_LAYERS), *flags)
    layers = json.loads(done.stdout)["layers"]
    assert [(each["first_expert"], each["experts"]) for each in layers] == [(1, 2)] * 2


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--model m --shards 2", "--shards and --ordinal go together"),
        ("--model m --ordinal 0", "--shards and --ordinal go together"),
        ("--shards 2 --ordinal 0", "it needs --model"),
        (
            "--model m --shards 2 --ordinal 0 --shard-by experts --experts 0-1",
            "chooses the experts already",
        ),
    ],
)
def test_flags_that_make_no_share(flags, said):
    done = fp4serve("serve", *flags.split(), COLUMNS="200")
    assert done.returncode == 2
    assert said in done.stderr


def fingerprints(folder):
    (files := CheckpointFiles(str(folder))).names()
    return compute_fingerprints(files)


def test_copies_agree_on_the_layers_that_both_have(tmp_path):
    checkpoint = Checkpoint.copy_of(TWO_LAYERS)
    whole = fingerprints(checkpoint.save(tmp_path / "whole", by_layer))
    checkpoint.config = dict(reversed(checkpoint.config.items()))
    folder = checkpoint.save(tmp_path / "part", by_layer)
    (folder / by_layer(SECOND)).unlink()
    del whole[SECOND]
    assert fingerprints(folder) == whole

    checkpoint.config["swiglu_limit"] = 3
    assert fingerprints(checkpoint.save(folder, by_layer))["config.json"] != whole["config.json"]


def test_fingerprints_never_change_since_a_rolling_update_mixes_releases():
    assert fingerprints(DATA / "mo_gptoss_w4a4") == {
        "config.json": "0502596beaae06315bdefd492bec0b5f",
        "hf_quant_config.json": "a18ef441ffe922c75a39c1dd80dd57dc",
        "quantization_config.json": "74234e98afe7498fb5daf1f36ac2d78a",
        "the list of tensors": "3687c1deec9d411ed0a5ba7fbc82a2ff",
        FIRST: "xxh3:545f369a1c38096c2da107902d431da9",
        SECOND: "xxh3:4144a4cfb86dbacddce0ec13ba9b95be",
    }
